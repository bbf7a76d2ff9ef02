"""The elements that views touch over a range of iterations, as one strided box that can be packed densely."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raster.ir.bounds import reach
from raster.ir.geometry import dense_strides
from raster.ir.views import Buffer, View


class Box(NamedTuple):
    """Distinct elements of a flat buffer. The strides are positive and fall."""

    start: int
    size: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def count(self) -> int:  # type: ignore[override]
        return prod(self.size)

    def within(self, flat: NDArray[Any], origin: int = 0) -> NDArray[Any]:
        """These elements of a dense array that starts at element `origin` of the buffer."""
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.size, flat.dtype, flat, (self.start - origin) * flat.itemsize, strides)


def exact_box(view: View, iterations: range) -> Box | None:
    """Just what the view may touch, or None if its axes interleave or overlap."""
    axes = sorted((abs(stride), n) for n, stride in _axes(view, len(iterations)) if n > 1 and stride)
    covered = 1
    for stride, n in axes:
        if stride < covered:
            return None
        covered += (n - 1) * stride
    size, strides = tuple(n for _, n in axes[::-1]), tuple(stride for stride, _ in axes[::-1])
    return Box(interval([view], iterations).start, size, strides)


def interval(views: Sequence[View], iterations: range) -> Box:
    """Everything from the lowest element that any of the views touches to the highest."""
    ends = [
        end + iterations.start * view.step for view in views for end in reach(view, len(iterations)) or ()
    ]
    return Box(min(ends), (max(ends) - min(ends) + 1,), (1,))


def box_around(views: Sequence[View], iterations: range) -> Box:
    boxes = {exact_box(view, iterations) for view in views}
    return (boxes.pop() if len(boxes) == 1 else None) or interval(views, iterations)


def in_packed(view: View, iterations: range, box: Box, packed: Buffer) -> View:
    """The view on a dense copy of the box, with the first of the iterations as its iteration 0."""
    offset = view.offset + iterations.start * view.step - box.start
    if box.strides == (1,):
        return replace(view, buffer=packed, offset=offset)
    dense = dict(zip(box.strides, dense_strides(box.size), strict=True))

    def moved(n: int, stride: int) -> int:
        return 0 if n <= 1 or not stride else dense[stride] if stride > 0 else -dense[-stride]

    return View(
        packed,
        view.size,
        tuple(map(moved, view.size, view.strides)),
        sum((1 - n) * moved(n, stride) for n, stride in _axes(view, len(iterations)) if stride < 0),
        moved(len(iterations), view.step),
        tuple(replace(x, stride=moved(x.extent, x.stride)) for x in view.lookups),
    )


def _axes(view: View, iterations: int) -> list[tuple[int, int]]:
    looked_up = [(lookup.extent, lookup.stride) for lookup in view.lookups]
    return [(iterations, view.step), *zip(view.size, view.strides, strict=True), *looked_up]
