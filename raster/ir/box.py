"""NumPy's ways to rearrange a strided box without copying it."""

from collections.abc import Callable
from math import prod
from typing import Any, Self

from raster.errors import RasterTypeError, RasterValueError
from raster.ir import geometry
from raster.ir.checks import INT64_MAX, Shape, broadcasts, integer, per_axis
from raster.ir.record import Record

# (size, strides) to (size, strides, how far the offset moves)
Rearrangement = Callable[[Shape, Shape], tuple[Shape, Shape, int]]


class Box(Record):
    """What View and Iota share: an address for every point of a box, and NumPy's ways to rearrange it."""

    size: Shape
    strides: Shape
    offset: int
    step: int

    @property
    def label(self) -> str:
        """What messages call it."""
        raise NotImplementedError

    def _rearranged(self, change: Rearrangement) -> Self:
        raise NotImplementedError

    def _set_geometry(self, size: Any, strides: Any, offset: int, step: int) -> None:
        try:
            size, strides = per_axis(size, "size", 0), per_axis(strides, "strides")
            offset, step = integer(offset, "offset"), integer(step, "step")
        except (RasterTypeError, RasterValueError) as error:
            raise type(error)(f"{self.label}: {error}") from None
        if len(size) != len(strides):
            raise RasterValueError(
                f"{self.label}: size {size} has {len(size)} axes, but strides {strides} has {len(strides)}"
            )
        if prod(size) > INT64_MAX:
            raise RasterValueError(f"{self.label}: size {size} has more elements than 64 bits can count")
        vars(self).update(size=size, strides=strides, offset=offset, step=step)

    @property
    def T(self) -> Self:
        """The axes in reverse order."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Self:
        """The axes in the given order, or reversed."""
        rank = len(self.size)
        if not axes or axes[0] is None:
            axes = (range(rank)[::-1],)
        given = geometry.unpack_axes(axes, "axes")
        order = [axis + rank if axis < 0 else axis for axis in given]
        if sorted(order) != list(range(rank)):
            raise RasterValueError(f"{self.label}: {given} is not an order of the axes of size {self.size}")
        return self._rearranged(
            lambda size, strides: (tuple(size[k] for k in order), tuple(strides[k] for k in order), 0)
        )

    def reshape(self, *shape: Any) -> Self:
        """The same elements in C order under another shape. Raises ValueError where that needs a copy."""
        target = geometry.fill_in(geometry.unpack_axes(shape, "shape"), prod(self.size))
        if prod(target) != prod(self.size) or min(target, default=0) < 0:
            raise RasterValueError(f"{self.label}: cannot reshape size {self.size} to {target}")

        def change(size: Shape, strides: Shape) -> tuple[Shape, Shape, int]:
            found = geometry.reshaped_strides(size, strides, target)
            if found is None:
                raise RasterValueError(
                    f"{self.label}: reshaping size {size} with strides {strides} to {target} needs a copy; "
                    "copy it into a scratch buffer with a Region first"
                )
            return target, found, 0

        return self._rearranged(change)

    def broadcast_to(self, *shape: Any) -> Self:
        """Repeated along new leading axes and those of length 1, which get stride 0."""
        target = geometry.unpack_axes(shape, "shape")
        if target == self.size:
            return self
        if not broadcasts(self.size, target):
            raise RasterValueError(f"{self.label}: size {self.size} does not broadcast to {target}")
        return self._rearranged(
            lambda size, strides: (target, geometry.broadcast_strides(size, strides, target), 0)
        )

    def __getitem__(self, key: Any) -> Self:
        return self._rearranged(lambda size, strides: geometry.sliced(size, strides, key))
