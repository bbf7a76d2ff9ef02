"""The CPU device: kernels compiled by Numba, run on the calling thread and a pool of helpers."""

import ctypes
import os
import platform
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from raster.codegen.kernel import Kernel
from raster.devices.base import Bytes, Device, FaultRecord, Launcher, Usage
from raster.devices.cpu import blas, memory, objects
from raster.devices.cpu.threads import share
from raster.errors import RasterValueError
from raster.plan.facts import Target
from raster.plan.nests_products import BLAS
from raster.plan.windows.patches import WIDE_VECTORS

_KEPT_KERNELS = 1024


class CpuDevice(Device):
    name = "cpu"

    def __init__(self, threads: int) -> None:
        from raster.devices.cpu.objects import has_wide_vectors  # LLVM is slow to import

        features = Target.features | ({WIDE_VECTORS} if has_wide_vectors() else set())
        if threads >= _cores():  # the library takes them all
            features |= {BLAS}
        self.target = Target("cpu", processors=threads, max_words=1 << 16, features=features)

    def describe(self) -> dict[str, str]:
        from importlib.metadata import version  # slower to import than all of raster

        return {
            "model": _model(),
            "driver": f"Numba {version('numba')}",
            "threads": str(self.target.processors),
        }

    def total_memory(self) -> int:
        return memory.total_memory()

    def allocate(self, nbytes: int) -> memory.HostMemory:
        return memory.allocate(nbytes)

    def usage(self) -> Usage:
        return memory.pool.usage()

    def release_memory(self) -> None:
        memory.pool.release()

    def upload(self, address: int, source: Bytes, stream: int = 0) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, destination: Bytes, address: int, stream: int = 0) -> None:
        ctypes.memmove(destination.ctypes.data, address, destination.nbytes)

    def fault_record(self) -> FaultRecord:
        block = memory.allocate(16)
        words = np.asarray(block).view(np.int64)
        words[:] = 0
        return FaultRecord(block.address, words)

    def load(self, kernel: Kernel) -> Launcher:
        if kernel.library_call:
            return blas.launcher(kernel, kernel.library_call)
        with _compiling:
            entry = _compiled(kernel.source)
        groups, threads = kernel.groups, kernel.threads
        table = array("Q", [field % (1 << 64) for word in kernel.words for field in word]).tobytes()

        def inline(slots: list[int], stream: int) -> None:
            entry(table, array("Q", slots).tobytes(), 0, groups)

        def shared(slots: list[int], stream: int) -> None:
            share(partial(entry, table, array("Q", slots).tobytes()), groups, threads)

        return inline if threads == 1 else shared

    def precompile(self, source: str) -> None:
        with _compiling:
            objects.object_code(source)

    def flush(self) -> None:
        """A launch has finished when it returns."""

    def synchronize(self) -> None:
        """A launch has finished when it returns."""


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    setting = os.environ.get("RASTER_NUM_THREADS", "").strip()
    if not setting:
        return _cores()
    if not (setting.isdecimal() and len(setting) <= 4 and int(setting) > 0):
        raise RasterValueError(f"RASTER_NUM_THREADS must be a whole number from 1 to 9999, not {setting!r}")
    return int(setting)


def _model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


# Held across a fork too: a child that inherited a compilation in progress could never compile again.
_compiling = threading.RLock()


@lru_cache(maxsize=_KEPT_KERNELS)
def _compiled(source: str) -> Callable[[bytes, bytes, int, int], None]:
    return objects.load(source)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )
