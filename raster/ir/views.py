"""Buffers, and the views that say which of their elements a command touches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, Self

from raster.errors import RasterError, RasterTypeError, RasterValueError
from raster.ir import geometry
from raster.ir.box import Box, Rearrangement
from raster.ir.checks import (
    MAX_NESTING,
    MAX_RANK,
    Shape,
    brief,
    broadcasts,
    flag,
    integer,
    sequence,
)
from raster.ir.dtypes import INT64, NAMES, DType, as_dtype, is_integer
from raster.ir.record import Record, record

BOUNDS = ("raise", "skip")


@record
class Buffer(Record):
    """`count` elements of flat memory. The engine owns a scratch buffer, which starts undefined."""

    name: str
    count: int
    dtype: DType
    scratch: bool = False

    def __init__(self, name: str, count: int, dtype: Any, scratch: bool = False) -> None:
        if not isinstance(name, str):
            raise RasterTypeError(f"a buffer's name must be a string, not {brief(name)}")
        if not name:
            raise RasterValueError("a buffer's name must not be empty")
        try:
            dtype = as_dtype(dtype)
        except RasterTypeError as error:
            raise RasterTypeError(f"buffer {name!r}: {error}") from None
        vars(self).update(
            name=str(name),
            count=integer(count, f"the count of buffer {name!r}", 0),
            dtype=dtype,
            scratch=flag(scratch, f"scratch of buffer {name!r}"),
        )

    def view(self, *shape: Any) -> View:
        """The dense C-order view that starts at element 0. One length may be -1; no shape means all, flat."""
        size = geometry.unpack_axes(shape or (-1,), f"the shape of a view of {self.name!r}")
        size = geometry.fill_in(size, self.count)
        if prod(size) > self.count:
            raise RasterValueError(
                f"size {size} needs {prod(size)} elements, but buffer {self.name!r} has {self.count}"
            )
        return View(self, size, geometry.dense_strides(size))

    def __repr__(self) -> str:
        scratch = ", scratch=True" if self.scratch else ""
        return f"Buffer({self.name!r}, {self.count}, {NAMES[self.dtype]!r}{scratch})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.name, self.count, NAMES[self.dtype], self.scratch)


@record
class View(Box):
    """A strided box in a buffer. In iteration `i`, the element at coordinates `c` lives at

    `offset + i * step + sum(c[k] * strides[k]) + sum(x.stride * x.indices[c] for x in lookups)`.

    Outside a Loop, `i` is 0. The Loop or Program that uses the view proves these addresses inside the buffer.
    """

    buffer: Buffer
    size: Shape
    strides: Shape
    offset: int = 0
    step: int = 0
    lookups: tuple[Lookup, ...] = ()

    def __init__(
        self,
        buffer: Buffer,
        size: Sequence[int],
        strides: Sequence[int],
        offset: int = 0,
        step: int = 0,
        lookups: Sequence[Lookup] = (),
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise RasterTypeError(f"a View's first argument must be a Buffer, not {brief(buffer)}")
        vars(self).update(buffer=buffer, lookups=())
        self._set_geometry(size, strides, offset, step)
        if type(lookups) is not tuple or lookups:
            self._set_lookups(sequence(lookups, f"{self.label}: lookups", MAX_RANK))

    def _set_lookups(self, lookups: tuple[Lookup, ...]) -> None:
        for lookup in lookups:
            if not isinstance(lookup, Lookup):
                raise RasterTypeError(f"{self.label}: lookups must hold Lookups, not {brief(lookup)}")
            if not broadcasts(lookup.indices.size, self.size):
                raise RasterValueError(
                    f"{self.label}: the indices in {lookup.indices.buffer.name!r} have size "
                    f"{lookup.indices.size}, which does not broadcast to the view's size {self.size}"
                )
        nesting = max((lookup.indices.nesting + 1 for lookup in lookups), default=0)
        if nesting > MAX_NESTING:
            raise RasterValueError(f"{self.label}: lookups nest {nesting} deep; the limit is {MAX_NESTING}")
        vars(self).update(lookups=lookups, nesting=nesting)

    nesting = 0  # how deep the lookups go; not a field

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def label(self) -> str:
        return f"view of {self.buffer.name!r}"

    def _rearranged(self, change: Rearrangement) -> Self:
        size, strides, shift = change(self.size, self.strides)
        # One index for the whole view fits any shape. Others follow their elements.
        lookups = tuple(
            replace(x, indices=x.indices.broadcast_to(self.size)._rearranged(change)) if x.indices.size else x
            for x in self.lookups
        )
        return type(self)(self.buffer, size, strides, self.offset + shift, self.step, lookups)


def dense_scratch(name: str, shape: Shape, dtype: DType) -> View:
    """All of a new scratch buffer. A trace makes one for each operation, so a shape is checked only once."""
    try:
        like = _dense_scratch(dtype, *shape)
    except RasterError:
        return Buffer(name, prod(shape), dtype, scratch=True).view(shape)  # for a message with its name
    return like._but(buffer=like.buffer._but(name=name))


@lru_cache(maxsize=256, typed=True)
def _dense_scratch(dtype: DType, *shape: int) -> View:
    return Buffer("scratch", prod(shape), dtype, scratch=True).view(shape)


@record
class Lookup(Record):
    """Adds `stride * indices[c]` to a view's address, for indices in `0..extent-1`.

    Any other index reads zero or drops the write. With `bounds="raise"`, negative ones first count from the
    end, and those still outside raise IndexError afterwards. `unique` promises that no destination repeats.
    """

    indices: View
    stride: int
    extent: int
    bounds: str = "raise"
    unique: bool = False

    def __init__(
        self, indices: View, stride: int, extent: int, bounds: str = "raise", unique: bool = False
    ) -> None:
        if not isinstance(indices, View):
            raise RasterTypeError(f"a Lookup's indices must be a View, not {brief(indices)}")
        label = f"lookup in {indices.buffer.name!r}"
        if not is_integer(indices.dtype):
            raise RasterTypeError(f"{label}: indices must be integers, not {NAMES[indices.dtype]}")
        if not isinstance(bounds, str) or bounds not in BOUNDS:
            raise RasterValueError(f"{label}: bounds must be 'raise' or 'skip', not {brief(bounds)}")
        vars(self).update(
            indices=indices,
            stride=integer(stride, f"{label}: stride"),
            extent=integer(extent, f"{label}: extent", 0),
            bounds=bounds,
            unique=flag(unique, f"{label}: unique"),
        )


@record
class Iota(Box):
    """A source whose int64 value is its own address: `offset + i * step + sum(c[k] * strides[k])`."""

    size: Shape
    strides: Shape
    offset: int = 0
    step: int = 0

    def __init__(self, size: Sequence[int], strides: Sequence[int], offset: int = 0, step: int = 0) -> None:
        self._set_geometry(size, strides, offset, step)

    @property
    def dtype(self) -> DType:
        return INT64

    @property
    def label(self) -> str:
        return "Iota"

    def _rearranged(self, change: Rearrangement) -> Self:
        size, strides, shift = change(self.size, self.strides)
        return type(self)(size, strides, self.offset + shift, self.step)
