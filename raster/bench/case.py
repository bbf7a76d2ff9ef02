"""What a row of the benchmark is made of."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raster.bench.inputs import Input, Shape
from raster.ir.dtypes import DType

SAMPLES = 1 << 16
Positions = NDArray[np.int64]  # of elements, in C order


@dataclass(frozen=True, kw_only=True)
class Case:
    """A workload at one size. Every version returns a dense array of the first input's dtype."""

    work: str
    inputs: tuple[Input, ...]
    shape: Shape  # of the result
    ours: Callable[..., Any]  # (*inputs)
    numpy: Callable[..., Any]  # (xp, *inputs), where xp is numpy, cupy or jax.numpy
    torch: Callable[..., Any]  # (torch, *inputs)
    # The definition: (*inputs, *coordinates) gives those elements of the result.
    expected: Callable[..., NDArray[Any]]
    tolerance: float = 0.0  # both absolute and relative
    bytes_read: int | None = None  # where that is not every input once
    bytes_updated: int = 0  # where the result is the first input, changed in place
    operations: int = 0  # where arithmetic, not memory, is the limit
    results_kept: int = 0  # our latest results that stay alive, so that each call gets another address

    @property
    def dtype(self) -> DType:
        return self.inputs[0].dtype

    @property
    def least_bytes(self) -> int:
        read = sum(x.nbytes for x in self.inputs) if self.bytes_read is None else self.bytes_read
        return read + (self.bytes_updated or math.prod(self.shape) * self.dtype.itemsize)

    @cached_property
    def samples(self) -> tuple[Positions, NDArray[Any]]:
        """Where results are checked, and what belongs there. For a large product that takes seconds."""
        positions = sample_positions(self.shape)
        return positions, self.expected(*self.inputs, *np.unravel_index(positions, self.shape))


@dataclass(frozen=True)
class Workload:
    name: str
    # Builds the case with its work halved so many times. Each call plans afresh.
    case: Callable[[int], Case]
    goal: float = 0.97  # on CUDA, as a multiple of the best peer's speed
    _: KW_ONLY
    cuda_seconds: float | None = None  # a goal in place of that
    vulkan_share: float = 0.9  # of that goal
    vulkan_seconds: float | None = None  # a goal in place of the share
    measures_call: bool = False  # the time is the host's, so it says nothing of bandwidth
    most_launches: int = 1
    recurrent: bool = False  # torch.compile would unroll its steps for many minutes, so it sits out
    # The same work for Vulkan to time beside it, with the first input and the result held as images.
    on_images: Callable[[int], Case] | None = None


def cut(shape: Shape, halvings: int, *groups: tuple[int, ...]) -> Shape:
    """Shrink a shape, each time halving the longest axis of the first group that has one left to halve.

    Odd lengths stay odd and even ones even, because that is often the point of a workload.
    """
    size = list(shape)
    for _ in range(halvings):
        longest = (max(group, key=size.__getitem__) for group in groups)
        axis = next((axis for axis in longest if size[axis] > 3), None)
        if axis is not None:
            size[axis] = size[axis] // 4 * 2 + size[axis] % 2
    return tuple(size)


def sample_positions(shape: Shape) -> Positions:
    """Every element of a small result. Of a large one, a random sample and more at the edges."""
    size = math.prod(shape)
    if size <= SAMPLES:
        return np.arange(size)
    rng = np.random.default_rng(3)
    coordinates = []
    for length in shape:
        near_an_end = rng.integers(-8, 8, SAMPLES) % length
        coordinates.append(
            np.where(rng.random(SAMPLES) < 0.2, near_an_end, rng.integers(length, size=SAMPLES))
        )
    positions = np.ravel_multi_index(coordinates, shape)
    positions[:2] = 0, size - 1
    return positions
