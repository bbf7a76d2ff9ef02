"""Random inputs that cost almost nothing to make, however large they are."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raster.ir.dtypes import DType, is_float

Shape = tuple[int, ...]

# A prime, so that no stride, tile or 32-bit wrap-around leads a wrong index to the right value.
PERIOD = 262_139


@dataclass(frozen=True, eq=False)
class Input:
    """An array whose elements, in C order, are `block` over and over.

    Only the block travels to a device, and the host can look up any element without holding the array.
    """

    shape: Shape
    block: NDArray[Any]

    @property
    def dtype(self) -> DType:
        return self.block.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, coordinates: Any) -> NDArray[Any]:
        """The elements at one integer array (or integer) for each axis."""
        coordinates = coordinates if isinstance(coordinates, tuple) else (coordinates,)
        return self.block[np.ravel_multi_index(coordinates, self.shape) % len(self.block)]

    def numpy(self) -> NDArray[Any]:
        return np.resize(self.block, self.shape)


def random_inputs(dtype: str, *shapes: Shape) -> tuple[Input, ...]:
    """One input for each shape, no two alike: floats in -2..2, integers in 0..255."""
    values = _random_values(dtype)
    starts = np.random.default_rng(1).choice(PERIOD, len(shapes), replace=False)
    return tuple(
        Input(shape, values[start : start + min(math.prod(shape), PERIOD)])
        for shape, start in zip(shapes, starts, strict=True)
    )


def random_indices(count: int, extent: int) -> Input:
    """Indices never repeat their block, because that would help the caches."""
    return Input((count,), np.random.default_rng(2).integers(extent, size=count, dtype=np.int32))


@cache
def _random_values(dtype: str) -> NDArray[Any]:
    """Two periods, so that a block may start anywhere in the first."""
    rng = np.random.default_rng(0)
    values = rng.uniform(-2, 2, PERIOD) if is_float(np.dtype(dtype)) else rng.integers(256, size=PERIOD)
    return np.tile(values.astype(dtype), 2)
