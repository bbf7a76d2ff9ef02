"""NumPy's indexing, as strides, steps and lookups."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np

from raster.errors import RasterIndexError, RasterValueError
from raster.ir.checks import Shape, brief
from raster.ir.commands import Region
from raster.ir.dtypes import BOOL, INT64, NAMES, is_integer, promote
from raster.ir.geometry import sliced_axis, unindexed_axes
from raster.ir.ops import FOLDS
from raster.ir.views import Lookup, View
from raster.notation.arithmetic import elementwise, product
from raster.notation.compute import accumulate, as_array, as_value, assign, cast, promotes_as, shape_of
from raster.notation.masks import without_masks
from raster.notation.numbers import Number
from raster.notation.outputs import reassembled
from raster.notation.shapes import as_int, broadcast
from raster.notation.tensor import as_numpy
from raster.notation.trace import Pass, current
from raster.notation.traced import Traced, Unknown
from raster.runtime.kinds import is_array


class Outcome(Enum):
    """What NumPy gives for an index."""

    VIEW = "view"
    SCALAR = "scalar"
    COPY = "copy"


@dataclass(eq=False, repr=False)
class Selection:
    """The elements that an index picks, built up one part of the index at a time."""

    scope: Pass | None
    bounds: str = "raise"
    unique: bool = False
    axes: list[tuple[int, int]] = field(default_factory=list)  # (size, stride) of those that slices keep
    offset: int = 0
    step: int = 0
    lookups: list[Lookup] = field(default_factory=list)

    def add_slice(self, item: slice, size: int, stride: int) -> None:
        bounds = [_slice_bound(bound) for bound in (item.start, item.stop)]
        if isinstance(item.step, Unknown):
            raise current().refuse("a slice's step must be a Python int; index with step * rs.arange(n)")
        step = 1 if item.step is None else as_int(item.step, "a slice's step")
        if step == 0:
            raise RasterValueError("a slice's step must not be zero")
        if moving := [bound.scope for bound in bounds if isinstance(bound, Number) and bound.scope]:
            self.scope = moving[0]
            first, slope = _moving_slice(bounds, step, size, moving[0].iterations)
        else:
            first, slope = range(size)[bounds[0] : bounds[1] : step], 0
        kept, moved = sliced_axis(first, stride)
        self.axes.append(kept)
        self.offset += moved
        self.step += stride * slope if first else 0

    def add_index(self, item: int | Number | Traced, axis: int, size: int, stride: int) -> None:
        if isinstance(item, Unknown):
            self.scope = item.scope or self.scope
        line = (0, item) if isinstance(item, int) else item.line if isinstance(item, Number) else None
        if line is not None:
            low, high = sorted(item.ends) if isinstance(item, Number) else (line[1], line[1])
            if (low >= 0 and high < size) or (self.bounds == "raise" and -size <= low and high < 0):
                self.offset += stride * (line[1] % size)
                self.step += stride * line[0]
                return
            self.check_range(low, high, axis, size)
        # Also an index that changes sign as the loop goes, and so wraps in only some iterations.
        indices = item if isinstance(item, Traced) else cast(item, INT64)
        self.scope = indices.scope or self.scope
        self.lookups.append(Lookup(indices.view, stride, size, self.bounds, self.unique))

    def check_range(self, low: int, high: int, axis: int, size: int) -> None:
        running = current().current_pass
        if self.bounds == "raise" and (low < -size or high >= size) and not (running and running.limited):
            raise RasterIndexError(
                f"{current().origin()}: index {low if low < -size else high} is out of bounds "
                f"for axis {axis} of size {size}"
            )

    def view_of(self, whole: View, place: int) -> View:
        """The index arrays' axes go before axis `place` of those that slices keep."""
        offset, step = whole.offset + self.offset, whole.step + self.step
        try:
            shape = broadcast(*(lookup.indices.size for lookup in self.lookups))
        except RasterValueError as error:
            raise RasterIndexError(f"index arrays of {error}") from None
        axes = [*self.axes[:place], *((size, 0) for size in shape), *self.axes[place:]]
        after = (..., *[None] * (len(self.axes) - place))
        lookups = [replace(x, indices=x.indices[after]) if x.indices.size else x for x in self.lookups]
        size, strides = zip(*axes, strict=True) if axes else ((), ())
        return View(whole.buffer, size, strides, offset, step, (*whole.lookups, *lookups))


def locate(
    x: Traced, key: Any, bounds: str = "raise", unique: bool = False
) -> tuple[View, Outcome, Pass | None]:
    """The elements of `x[key]`, what NumPy makes of them, and the loop that they move with."""
    given = key if isinstance(key, tuple) else (key,)
    if len(given) == 1 and given[0] is ...:  # as in every `x += y`
        return x.view, Outcome.VIEW, x.scope
    items = [_index_item(item) for item in given]
    selection = Selection(x.scope, bounds, unique)
    axis, places, skipped = 0, [], unindexed_axes(items, x.shape, "an array of shape")
    for original, item in zip(given, items, strict=True):
        if item is None:
            selection.axes.append((1, 0))
        elif item is ...:
            selection.axes += zip(x.shape[axis : axis + skipped], x.strides[axis:], strict=False)
            axis += skipped
        elif isinstance(item, slice):
            selection.add_slice(item, x.shape[axis], x.strides[axis])
            axis += 1
        else:
            if type(original) is not int and _known(original) and (known := np.asarray(original)).size:
                selection.check_range(int(known.min()), int(known.max()), axis, x.shape[axis])
            selection.add_index(item, axis, x.shape[axis], x.strides[axis])
            places.append(len(selection.axes))
            axis += 1
    selection.axes += zip(x.shape[axis:], x.strides[axis:], strict=True)
    # Indices that stand together keep their place; a slice, None or ... between them sends them to the front.
    picking = [k for k, item in enumerate(items) if isinstance(item, int | Unknown)]
    together = bool(picking) and picking[-1] - picking[0] == len(picking) - 1
    view = selection.view_of(x.view, places[0] if together else 0)
    if not view.size and len(picking) == len(items):
        return view, Outcome.SCALAR, selection.scope
    copies = any(
        is_array(item) or (isinstance(item, Traced) and not item.is_scalar) for item in (*given, *items)
    )
    return view, Outcome.COPY if copies else Outcome.VIEW, selection.scope


def load(x: Traced, key: Any) -> Traced:
    """`x[key]`."""
    if x.is_scalar:
        x = cast(x, x.dtype)
    view, outcome, scope = locate(x, without_masks(key, x.shape))
    if outcome is Outcome.VIEW:
        return Traced(view, scope, read_only=x.read_only, captured=x.captured)
    result = Traced.empty(view.size, x.dtype, is_scalar=outcome is Outcome.SCALAR)
    current().emit(Region, result.view, view)
    return result


def looked_up(x: Traced, indices: dict[int, Traced], shape: Shape, bounds: str = "raise") -> Traced:
    """A copy of this shape in which some axes of `x` go by index arrays, and the others keep their place."""
    lookups = [Lookup(_index_item(at).view, x.strides[k], x.shape[k], bounds) for k, at in indices.items()]
    strides = tuple(0 if k in indices or x.shape[k] == 1 else x.strides[k] for k in range(x.ndim))
    result = Traced.empty(shape, x.dtype)
    source = replace(x.view, size=shape, strides=strides, lookups=(*x.view.lookups, *lookups))
    current().emit(Region, result.view, source)
    return result


def resampled(x: Traced, indices: dict[int, Traced]) -> Traced:
    """`take` along several axes at once, by 1-d indices that are known to be in range."""
    shape = tuple(len(indices[k]) if k in indices else size for k, size in enumerate(x.shape))
    spread = {k: at[(..., *[None] * (x.ndim - 1 - k))] for k, at in indices.items()}
    return looked_up(x, spread, shape, "skip") if indices else x


def store(x: Traced, key: Any, operand: Any, op: str | None) -> None:
    """`x[key] = operand`; with an op such as "add", `x[key] += operand`."""
    x.check_writable()
    view, outcome, scope = locate(x, without_masks(key, x.shape))
    if op is None and isinstance(operand, list | tuple | range) and _known(operand):
        operand = as_numpy(operand, view.dtype)
    value = as_value(operand)
    if op is None:
        if outcome is not Outcome.VIEW or not reassembled(Traced(view, scope), value):
            assign(view, value)
    elif op in FOLDS:
        accumulate(view, op, value, checked=outcome is not Outcome.SCALAR)
    else:
        # One command, which reads every element before it writes any.
        old = Traced(view, scope)
        out = None if outcome is Outcome.SCALAR else old
        new = (
            product(old, as_array(value), None, out)
            if op == "matmul"
            else elementwise(op, old, value, out=out)
        )
        assign(view, new)


def _known(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return all(map(_known, values))
    return isinstance(values, int | float | range | np.generic | np.ndarray)


def _index_item(item: Any) -> Any:
    """None, ..., a slice, an int, a run-time int or a traced array of integers."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, list | tuple | range) and _known(item) and not np.size(item):
        item = np.array(item, INT64)
    if not isinstance(item, Unknown | np.generic | bool | list | tuple | range) and not is_array(item):
        raise RasterIndexError(
            f"an index is an integer, a slice, None, ... or an integer array, not {brief(item)}"
        )
    value = as_value(item)
    dtype = promote(promotes_as(value))
    if dtype == BOOL:
        raise current().refuse(
            "a run-time or 0-d boolean mask picks a number of elements that depends on its values; write "
            "rs.where(mask, a, b) or x[...] = rs.where(mask, new, x), or pass np.nonzero(mask) as the index"
        )
    if not is_integer(dtype):
        raise RasterIndexError(f"indices must be integers, not {NAMES[dtype]} of shape {shape_of(value)}")
    return value


def _slice_bound(bound: Any) -> Any:
    if isinstance(bound, Number) and bound.line is not None:
        bound.check()
        return bound
    if isinstance(bound, Unknown):
        bound.check()
        raise current().refuse(
            "a slice's bounds must be Python ints or of the form a * i + b in the loop variable; "
            "for n elements from a run-time start, write x[start + rs.arange(n)]"
        )
    return None if bound is None else as_int(bound, "a slice's bound")


def _moving_slice(bounds: list[Any], step: int, size: int, iterations: int) -> tuple[range, int]:
    """What a slice picks in the first iteration, and how far that moves in each."""
    lines = [bound.line if isinstance(bound, Number) else None for bound in bounds]

    def picked(i: int) -> range:
        start, stop = (
            b if line is None else line[0] * i + line[1] for b, line in zip(bounds, lines, strict=True)
        )
        return range(size)[start:stop:step]

    # A bound is linear until it changes sign or is clipped, so only the iterations around there need a look.
    edges = [(edge - line[1]) // line[0] for line in lines if line for edge in (-size, 0, size)]
    suspects = {
        min(max(i + near, 0), iterations - 1) for i in (0, iterations, *edges) for near in range(-2, 3)
    }
    first = picked(0)
    slope = picked(1).start - first.start if iterations > 1 else 0
    for i in sorted(suspects):
        if len(picked(i)) != len(first):
            raise current().refuse(
                f"this slice has {len(first)} elements in iteration 0 but {len(picked(i))} in iteration {i} "
                f"(its axis has {size}), and a loop's shapes cannot change; keep it inside the axis, rs.pad "
                "the array, or take the whole axis and mask it: rs.where(rs.arange(n) < i, x, 0)"
            )
        if first and picked(i).start != first.start + slope * i:
            raise current().refuse(
                f"this slice wraps or is clipped in iteration {i} (its axis has {size} elements); "
                "write x[start + rs.arange(n)]"
            )
    return first, slope
