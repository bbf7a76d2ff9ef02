"""Buffers, and the views that say which of their elements a command touches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any, Self

from raster.errors import RasterTypeError, RasterValueError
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
from raster.ir.record import Record

BOUNDS = ("raise", "skip")


@dataclass(frozen=True, repr=False)
class Buffer(Record):
    """`count` elements of flat memory. The engine owns a scratch buffer, which starts undefined."""

    name: str
    count: int
    dtype: DType
    scratch: bool = False

    if TYPE_CHECKING:

        def __init__(self, name: str, count: int, dtype: Any, scratch: bool = False) -> None: ...

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise RasterTypeError(f"a buffer's name must be a string, not {brief(self.name)}")
        if not self.name:
            raise RasterValueError("a buffer's name must not be empty")
        try:
            dtype = as_dtype(self.dtype)
        except RasterTypeError as error:
            raise RasterTypeError(f"buffer {self.name!r}: {error}") from None
        self._settle(
            name=str(self.name),
            count=integer(self.count, f"the count of buffer {self.name!r}", 0),
            dtype=dtype,
            scratch=flag(self.scratch, f"scratch of buffer {self.name!r}"),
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


@dataclass(frozen=True, repr=False)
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

    if TYPE_CHECKING:

        def __init__(
            self,
            buffer: Buffer,
            size: Sequence[int],
            strides: Sequence[int],
            offset: int = 0,
            step: int = 0,
            lookups: Sequence[Lookup] = (),
        ) -> None: ...

    def __post_init__(self) -> None:
        if not isinstance(self.buffer, Buffer):
            raise RasterTypeError(f"a View's first argument must be a Buffer, not {brief(self.buffer)}")
        self._check_geometry()
        if type(self.lookups) is not tuple or self.lookups:
            self._check_lookups()

    def _check_lookups(self) -> None:
        lookups = sequence(self.lookups, f"{self.label}: lookups", MAX_RANK)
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
        self._settle(lookups=lookups, nesting=nesting)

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


@dataclass(frozen=True, repr=False)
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

    def __post_init__(self) -> None:
        if not isinstance(self.indices, View):
            raise RasterTypeError(f"a Lookup's indices must be a View, not {brief(self.indices)}")
        label = f"lookup in {self.indices.buffer.name!r}"
        if not is_integer(self.indices.dtype):
            raise RasterTypeError(f"{label}: indices must be integers, not {NAMES[self.indices.dtype]}")
        if not isinstance(self.bounds, str) or self.bounds not in BOUNDS:
            raise RasterValueError(f"{label}: bounds must be 'raise' or 'skip', not {brief(self.bounds)}")
        self._settle(
            stride=integer(self.stride, f"{label}: stride"),
            extent=integer(self.extent, f"{label}: extent", 0),
            unique=flag(self.unique, f"{label}: unique"),
        )


@dataclass(frozen=True, repr=False)
class Iota(Box):
    """A source whose int64 value is its own address: `offset + i * step + sum(c[k] * strides[k])`."""

    size: Shape
    strides: Shape
    offset: int = 0
    step: int = 0

    if TYPE_CHECKING:

        def __init__(
            self, size: Sequence[int], strides: Sequence[int], offset: int = 0, step: int = 0
        ) -> None: ...

    def __post_init__(self) -> None:
        self._check_geometry()

    @property
    def dtype(self) -> DType:
        return INT64

    @property
    def label(self) -> str:
        return "Iota"

    def _rearranged(self, change: Rearrangement) -> Self:
        size, strides, shift = change(self.size, self.strides)
        return type(self)(size, strides, self.offset + shift, self.step)
