"""Aligned host memory, with released blocks kept for reuse."""

import ctypes
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from raster.devices.base import Bytes, Usage
from raster.errors import RasterMemoryError

_ALIGNMENT = 64
LARGE = 128 << 10  # bytes; from here on malloc maps fresh pages, which takes longer than filling them
_KEPT_BYTES = 1 << 30
_KEPT_LARGE, _KEPT_SMALL = 32, 4  # blocks in all, and of each size

Block = tuple[Bytes, int]  # and its address


def total_memory() -> int:
    if not hasattr(os, "sysconf"):
        return 8 << 30  # Windows; the figure only bounds caches and scales benchmarks
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class HostMemory:
    """`np.asarray(memory)` is its bytes, and keeps it alive. Only `Blocks` makes one."""

    __slots__ = ("__weakref__", "address", "block", "keep", "nbytes", "pool")
    address: int
    block: Block
    keep: Callable[[Block], None]
    nbytes: int
    pool: "Blocks"

    def __del__(self) -> None:
        try:
            self.pool.used -= self.nbytes
        except AttributeError:  # an interrupt came while it was being made
            return
        self.keep(self.block)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": (self.address, False), "version": 3}


class Blocks:
    """Blocks come back from finalizers, on any thread and at any moment, so there is no lock to wait for.

    Whoever pops a block owns it.
    """

    def __init__(self, limit: int) -> None:
        self.used = self.peak = 0
        self._limit = limit
        self._large: dict[int, Bytes] = {}  # by address, oldest first
        self._small = [deque[Block](maxlen=_KEPT_SMALL) for _ in range(LARGE.bit_length())]  # of 2**n bytes

    def allocator(self, nbytes: int) -> Callable[[], HostMemory]:
        """All that can be is worked out here, since a small call spends much of its time allocating."""
        take: Callable[[], Block]
        keep: Callable[[Block], None]
        if nbytes < LARGE:
            power = max(nbytes - 1, 0).bit_length()
            size, take, keep = 1 << power, self._small[power].pop, self._small[power].append
        else:
            grain = 1 << nbytes.bit_length() - 4 if nbytes <= self._limit else 1  # nearby sizes share blocks
            size = -(-nbytes // grain) * grain
            take, keep = partial(self._take_large, size), self._keep_large

        def allocate() -> HostMemory:
            try:
                block = take()
            except IndexError:
                block = self._fresh(size)
            memory = HostMemory()
            memory.block, memory.address, memory.keep = block, block[1], keep
            memory.pool, memory.nbytes = self, nbytes
            self.used += nbytes
            if self.used > self.peak:
                self.peak = self.used
            return memory

        return allocate

    def allocate(self, nbytes: int) -> HostMemory:
        return self.allocator(nbytes)()

    def usage(self) -> Usage:
        pooled = sum(map(len, self._large.copy().values()))
        pooled += sum(len(blocks) << power for power, blocks in enumerate(self._small))
        return Usage(self.used, pooled, self.peak, self.used + pooled)

    def release(self) -> None:
        self._large.clear()
        for blocks in self._small:
            blocks.clear()

    def _take_large(self, size: int) -> Block:
        for address, block in reversed(self._large.copy().items()):
            if len(block) == size and self._large.pop(address, None) is block:
                return block, address
        raise IndexError

    def _keep_large(self, released: Block) -> None:
        block, address = released
        if len(block) > self._limit:
            return
        self._large[address] = block
        total = 0
        for age, (address, block) in enumerate(reversed(self._large.copy().items())):
            total += len(block)
            if total > self._limit or age >= _KEPT_LARGE:
                self._large.pop(address, None)

    def _fresh(self, size: int) -> Block:
        try:
            return _aligned(size)
        except RasterMemoryError:
            self.release()
            return _aligned(size)


def _aligned(nbytes: int) -> Block:
    try:
        raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError, OverflowError):
        raise RasterMemoryError(f"cannot allocate {nbytes:,} bytes on cpu") from None
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # quicker than raw.ctypes.data
    skipped = -address % _ALIGNMENT
    return raw[skipped : skipped + nbytes], address + skipped


pool = Blocks(min(_KEPT_BYTES, total_memory() // 16))
allocate, allocator = pool.allocate, pool.allocator
