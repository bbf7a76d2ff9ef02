"""The CPU device: kernels compiled by Numba, run on the calling thread and a pool of helpers."""

import ctypes
import math
import os
import platform
import sys
import threading
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from raster.codegen.kernel import Kernel
from raster.devices.base import Bytes, Device, FaultRecord, Launcher, Usage
from raster.devices.cpu import blas, memory, objects
from raster.devices.cpu.crew import Step, crew
from raster.devices.stages import Stage
from raster.errors import RasterValueError
from raster.plan.facts import Target
from raster.plan.nests.machine import WIDE_VECTORS
from raster.plan.nests.products import BLAS

_KEPT_KERNELS = 1024
_MOST_STEPS = 1024  # in one call of the crew
_UNINTERRUPTED_WORK = 1 << 29  # and for each of its threads: about 50 ms, for which a Ctrl-C may wait


class CpuDevice(Device):
    name = "cpu"

    def __init__(self, threads: int) -> None:
        features = Target.features | ({WIDE_VECTORS} if objects.has_wide_vectors() else set())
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
        step, length = _step(kernel), _length(kernel)
        direct = crew.launcher([step])
        if length <= 1:
            return direct

        def launch(slots: list[int], stream: int) -> None:
            is_main = threading.current_thread() is threading.main_thread()  # no other hears signals
            can_wait = is_main and not sys.is_finalizing()  # then a new thread would never start
            if can_wait and length * _share_that_runs(kernel, slots) > 1:
                crew.run_interruptibly(step, slots)
            else:
                direct(slots, stream)

        return launch

    def share_of_recording(self, kernel: Kernel) -> float:
        return math.inf if kernel.library_call else max(_length(kernel), 1 / _MOST_STEPS)

    def record(self, stages: Sequence[Stage]) -> Launcher:
        bodies = [(list(map(_step, kernels)), count) for kernels, count in stages]
        return crew.launcher(
            step._replace(later=later) for body, count in bodies for later in range(count) for step in body
        )

    def precompile(self, source: str) -> None:
        with _compiling:
            objects.object_code(source)

    def flush(self) -> None:
        """A launch has finished when it returns."""

    def synchronize(self) -> None:
        """A launch has finished when it returns."""


def _length(kernel: Kernel) -> float:
    """Its time, as a multiple of the longest that may pass without a look for signals."""
    return kernel.work / (kernel.threads * _UNINTERRUPTED_WORK)


def _share_that_runs(kernel: Kernel, slots: list[int]) -> float:
    if kernel.limit is None:
        return 1
    address, count = kernel.limit
    return ctypes.c_int64.from_address(address.value(slots)).value / count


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


_compiled = lru_cache(maxsize=_KEPT_KERNELS)(objects.load)


def _step(kernel: Kernel) -> Step:
    with _compiling:
        code = _compiled(kernel.source)
    table = array("Q", [field % (1 << 64) for word in kernel.words for field in word])
    return Step(code, table, 0, 0, kernel.groups, kernel.threads)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )
