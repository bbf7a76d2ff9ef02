"""What the runtime asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from raster.codegen.kernel import ITERATION, PART, Kernel
from raster.plan.facts import Target

Bytes = NDArray[np.uint8]  # flat and contiguous

# Queues one dispatch, given the call's slots and a stream (CUDA's handle; other devices ignore it).
Launcher = Callable[[list[int], int], None]


def run_iterations(
    body: Sequence[tuple[Launcher, int]], iterations: range, slots: list[int], stream: int
) -> None:
    for slots[ITERATION] in iterations:
        for run, slots[PART] in body:
            run(slots, stream)


class Memory(Protocol):
    """A block on a device, at least 64-byte aligned (256 on a GPU).

    Dropping the last reference returns it, which is safe while queued work still uses it.
    """

    @property
    def address(self) -> int: ...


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
    def allocate(self, nbytes: int, stream: int = 0) -> Memory:
        """Uninitialised memory; 0 bytes are allowed. Raises RasterMemoryError."""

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
        """Compile the kernel, or find it by its source."""

    def load_loop(self, kernels: Sequence[Kernel], count: int) -> Launcher:
        """What queues the kernels in order, `count` times over."""
        return partial(run_iterations, self.load_body(kernels), range(count))

    def load_body(self, kernels: Sequence[Kernel]) -> list[tuple[Launcher, int]]:
        """Each dispatch of the kernels, with its part."""
        loaded = [(self.load(kernel), kernel.parts) for kernel in kernels]
        return [(run, part) for run, parts in loaded for part in range(parts)]

    @abstractmethod
    def flush(self) -> None:
        """A call has queued all its launches: see that they run without further help."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""
