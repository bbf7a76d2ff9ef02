"""An array of any kind as plain geometry."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raster.devices.registry import HOSTS
from raster.ir import geometry
from raster.ir.dtypes import DType
from raster.plan.facts import DESCRIPTOR_SHIFT, ImagePlace, Layout

if TYPE_CHECKING:
    from raster.runtime.kinds import Kind

Shape = tuple[int, ...]


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape, itemsize: int = 1) -> Shape:
    """As frameworks give them, which count an empty axis as 1."""
    return tuple(itemsize * stride for stride in geometry.dense_strides(tuple(size or 1 for size in shape)))


class _Window:
    """Shows NumPy some memory, and keeps its owner alive."""

    def __init__(self, operand: Operand) -> None:
        self.owner = operand.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (operand.address, False),
            "shape": operand.shape,
            "strides": operand.strides,
            "typestr": f"u{operand.dtype.itemsize}",
        }


class Operand(NamedTuple):
    device: str
    address: int  # of element 0
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    owner: Any = None  # keeps the memory alive
    kind: Kind | None = None
    frozen: str | None = None  # why it cannot be written
    image: Shape | None = None  # the shape of the image that it is a view of

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def on_host(self) -> bool:
        return self.device in HOSTS

    @property
    def axes(self) -> Layout:
        """The fewest (size, byte stride) axes that visit the same elements in the same order."""
        merged: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 0:
                return ()
            if merged and merged[-1][1] == size * stride:
                merged[-1] = (merged[-1][0] * size, stride)
            elif size > 1:
                merged.append((size, stride))
        return tuple(merged)

    @property
    def layout(self) -> Layout | None:
        """The axes in elements, or None if it is dense in C order."""
        layout = tuple((size, stride // self.dtype.itemsize) for size, stride in self.axes)
        return None if not layout or layout == ((self.size, 1),) else layout

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape, self.dtype.itemsize) or self.layout is None

    @property
    def aligned(self) -> bool:
        """Whether every element starts at a multiple of its own size."""
        itemsize = self.dtype.itemsize
        return not self.size or not (self.address % itemsize or any(s % itemsize for _, s in self.axes))

    @property
    def span(self) -> tuple[int, int]:
        """The first byte that it covers, and one past the last."""
        low = high = self.address
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 0:
                return self.address, self.address
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high + self.dtype.itemsize

    @property
    def image_place(self) -> ImagePlace | None:
        if self.image is None or not self.size:
            return None
        return ImagePlace(self.image, self.address % (1 << DESCRIPTOR_SHIFT) // self.dtype.itemsize)

    @property
    def reach(self) -> tuple[int, int]:
        """The span that writing it may disturb. Texels hold channels that lie far apart: so a whole image."""
        if (place := self.image_place) is None:
            return self.span
        low = self.address - place.start * self.dtype.itemsize
        return low, low + prod(place.shape) * self.dtype.itemsize

    def bits(self) -> NDArray[Any]:
        """A NumPy view as unsigned integers. Of GPU memory, only its geometry may be used."""
        if not self.size:
            return np.empty(self.shape, f"u{self.dtype.itemsize}")
        return np.asarray(_Window(self))

    def values(self) -> NDArray[Any]:
        return self.bits().view(self.dtype)


def host_operand(array: NDArray[Any]) -> Operand:
    return Operand("cpu", array.ctypes.data, array.shape, array.strides, array.dtype, array)
