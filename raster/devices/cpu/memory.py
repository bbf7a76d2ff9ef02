"""Aligned host memory, with large blocks kept for reuse."""

import ctypes
import os
import weakref
from typing import Any

import numpy as np

from raster.devices.base import Bytes, Usage
from raster.errors import RasterMemoryError

_ALIGNMENT = 64
KEPT_FROM = 128 << 10  # bytes; malloc itself reuses smaller blocks
_KEPT_BYTES = 1 << 30
_KEPT_BLOCKS = 32


def total_memory() -> int:
    if not hasattr(os, "sysconf"):
        return 8 << 30  # Windows; the figure only bounds caches and scales benchmarks
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class _Count:
    used = peak = 0


class HostMemory:
    """`np.asarray(memory)` is its bytes, and keeps it alive."""

    _count = _Count()
    _nbytes = 0

    def __init__(self, block: Bytes, address: int, nbytes: int) -> None:
        self._block, self.address, self._nbytes = block, address, nbytes
        self._count.used += nbytes
        self._count.peak = max(self._count.peak, self._count.used)

    def __del__(self) -> None:
        self._count.used -= self._nbytes

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"shape": (self._nbytes,), "typestr": "|u1", "data": (self.address, False), "version": 3}


def _aligned(nbytes: int) -> tuple[Bytes, int]:
    try:
        raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError, OverflowError):
        raise RasterMemoryError(f"cannot allocate {nbytes:,} bytes on cpu") from None
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # quicker than raw.ctypes.data
    skipped = -address % _ALIGNMENT
    return raw[skipped : skipped + nbytes], address + skipped


class Blocks:
    """Keeps the large blocks that were last released: mapping fresh pages takes longer than filling them.

    Blocks come back from finalizers, on any thread and at any moment, so there is no lock to wait for:
    whoever pops a block owns it.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._free: dict[int, Bytes] = {}  # by address, oldest first

    def allocate(self, nbytes: int) -> HostMemory:
        if not KEPT_FROM <= nbytes <= self._limit:
            return HostMemory(*self._fresh(nbytes), nbytes)
        grain = 1 << nbytes.bit_length() - 4  # so that nearby sizes share blocks
        block, address = self._reused(-(-nbytes // grain) * grain)
        memory = HostMemory(block, address, nbytes)
        weakref.finalize(memory, self._release, block, address).atexit = False
        return memory

    def usage(self) -> Usage:
        count, pooled = HostMemory._count, sum(map(len, self._free.copy().values()))
        return Usage(count.used, pooled, count.peak, count.used + pooled)

    def release(self) -> None:
        self._free.clear()

    def _reused(self, nbytes: int) -> tuple[Bytes, int]:
        for address, block in reversed(self._free.copy().items()):
            if len(block) == nbytes and self._free.pop(address, None) is block:
                return block, address
        return self._fresh(nbytes)

    def _fresh(self, nbytes: int) -> tuple[Bytes, int]:
        try:
            return _aligned(nbytes)
        except RasterMemoryError:
            self._free.clear()
            return _aligned(nbytes)

    def _release(self, block: Bytes, address: int) -> None:
        self._free[address] = block
        total = 0
        for age, (address, block) in enumerate(reversed(self._free.copy().items())):
            total += len(block)
            if total > self._limit or age >= _KEPT_BLOCKS:
                self._free.pop(address, None)


pool = Blocks(min(_KEPT_BYTES, total_memory() // 16))
allocate = pool.allocate
