"""What the runtime asks of a device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from ctypes import c_size_t
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from raster.errors import UnsupportedError

if TYPE_CHECKING:
    from raster.codegen.kernel import Kernel
    from raster.devices.stages import Stage
    from raster.plan.facts import Target

# Queues work, given the call's slots and a stream (CUDA's handle; other devices ignore it).
Launcher = Callable[[list[int], int], None]
Bytes = NDArray[np.uint8]  # flat and contiguous
Step = Callable[[int], None]  # queues some launches on the stream that it is given


def address_of(array: Bytes) -> int:
    """NumPy's C interface fixes it as an array's first field. `.ctypes.data` takes five times as long."""
    return c_size_t.from_address(id(array) + object.__basicsize__).value


class Memory(Protocol):
    """A block on a device, at least 64-byte aligned (256 on a GPU).

    Dropping the last reference returns it, which is safe while queued work still uses it.
    """

    @property
    def address(self) -> int: ...


@dataclass(frozen=True)
class Usage:
    """Bytes of a device's memory that raster holds."""

    used: int  # by live arrays and running calls
    pooled: int  # in blocks that nothing uses, kept for reuse until `release_memory`
    peak: int  # the most that has been used
    reserved: int  # in all: used, pooled, and the free parts of blocks that are in use


class FaultRecord(NamedTuple):
    """Two zeroed words that kernels write at `address`, and the host reads and clears without waiting."""

    address: int
    words: NDArray[np.int64]  # keeps the memory alive


class Device(ABC):
    """Safe to share between threads. Work runs in the order in which it was queued (on each stream)."""

    name: str  # "vulkan" for the first of its kind, "vulkan:1" for the second
    target: Target

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The hardware ("model" first), the driver and the limits, for people."""

    @abstractmethod
    def total_memory(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """Uninitialised memory; 0 bytes are allowed. Raises RasterMemoryError."""

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def release_memory(self) -> None:
        """Give pooled memory back to the driver."""

    @property
    def card(self) -> bytes | None:
        """The hardware's UUID, if the device can share memory with another on the same card."""
        return None

    @abstractmethod
    def upload(self, address: int, source: Bytes, stream: int = 0) -> None:
        """Queue a copy from the host. `source` may change as soon as this returns."""

    @abstractmethod
    def download(self, destination: Bytes, address: int, stream: int = 0) -> None:
        """Copy to the host after the queued work, and wait."""

    @abstractmethod
    def fault_record(self) -> FaultRecord: ...

    @abstractmethod
    def load(self, kernel: Kernel) -> Launcher:
        """What queues one dispatch. Compiles the kernel, or finds it by its source."""

    def load_program(self, stages: Sequence[Stage]) -> Launcher:
        """What queues all the stages, replaying those that the device can record."""
        from raster.devices.stages import load_program  # which builds on this module

        return load_program(self, stages)

    def share_of_recording(self, kernel: Kernel) -> float:
        """How much of one recording a dispatch of the kernel fills. Above 1, it is launched directly."""
        return math.inf

    def record(self, stages: Sequence[Stage]) -> Launcher:
        """What replays stages that fit one recording, with whatever slots each call brings."""
        raise NotImplementedError

    def precompile(self, source: str) -> None:
        """Put a kernel in the disk cache, even if this process has loaded it already."""
        raise UnsupportedError(f"{self.name!r} cannot compile ahead of time")

    def time(self, steps: Sequence[Step]) -> list[float]:
        """Run the steps one after another, and give the seconds of each. A GPU uses its own timer."""
        seconds = []
        for step in steps:
            start = perf_counter()
            step(0)
            self.synchronize()
            seconds.append(perf_counter() - start)
        return seconds

    @abstractmethod
    def flush(self) -> None:
        """A call has queued all its launches: see that they run without further help."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""
