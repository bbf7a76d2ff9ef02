"""Where an argument's elements really lie. Its buffer hides that: it holds them in C order."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from raster.ir.checks import Shape
from raster.ir.geometry import dense_strides
from raster.ir.views import Buffer, View
from raster.runtime.operands import Operand


class ArgumentLayout(NamedTuple):
    array: Operand  # only its geometry, at an address that counts from the argument's element 0

    @classmethod
    def of(cls, found: Operand) -> ArgumentLayout:
        return cls(Operand("cpu", 0, found.shape, found.strides, found.dtype))

    def place(self, view: View) -> tuple[Shape, int]:
        """The strides and the offset, in bytes of the array's memory, of a view of its buffer."""
        if 0 in view.size or not view.buffer.count:
            return (0,) * len(view.size), 0
        axes = zip(view.size, view.strides, strict=True)
        strides = tuple(self._distance(view, stride) if size > 1 else 0 for size, stride in axes)
        return strides, self._address(view.offset)

    def moved(self, view: View, span: Buffer) -> View:
        """The same elements, in a buffer that is all of the array's memory. The array must be aligned."""
        itemsize, (strides, offset) = view.dtype.itemsize, self.place(view)
        return View(
            span,
            view.size,
            tuple(stride // itemsize for stride in strides),
            (offset - self.array.span[0]) // itemsize,
            self._distance(view, view.step) // itemsize,
            tuple(replace(x, stride=self._distance(view, x.stride) // itemsize) for x in view.lookups),
        )

    def _distance(self, view: View, stride: int) -> int:
        return self._address(view.offset + stride) - self._address(view.offset)

    def _address(self, position: int) -> int:
        shape = self.array.shape
        axes = zip(dense_strides(shape), shape, self.array.strides, strict=True)
        return self.array.address + sum(position // dense % size * stride for dense, size, stride in axes)
