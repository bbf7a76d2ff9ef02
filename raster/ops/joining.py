"""Operators that lay out copies of their inputs side by side. Each piece goes straight into the result."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, product
from typing import Any

import numpy as np

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.checks import Shape, brief
from raster.ir.dtypes import promote
from raster.notation.compute import as_array
from raster.notation.library import Array, Operand, operator
from raster.notation.outputs import Pieces, assembled, deliver, destination
from raster.notation.shapes import along, as_axis, as_ints, as_shape, replaced
from raster.runtime.kinds import is_array


def _parts(arrays: Any) -> list[Array]:
    if isinstance(arrays, Array) or is_array(arrays):
        arrays = list(as_array(arrays))
    if not isinstance(arrays, list | tuple):
        raise RasterTypeError(f"expected a list or tuple of arrays, not {brief(arrays)}")
    if not arrays:
        raise RasterValueError("there must be at least one array to join")
    return [as_array(x) for x in arrays]


@operator
def concat(arrays: Sequence[Operand], axis: int | None = 0, *, out: Operand = None) -> Array:
    """Join arrays along an existing axis; with `axis=None`, flattened.

    ```python
    import numpy as np, raster as rs

    assert rs.concat([np.arange(2), np.arange(3)]).tolist() == [0, 1, 0, 1, 2]
    ```
    """
    parts = [x.reshape(-1) if axis is None else x for x in _parts(arrays)]
    if not parts[0].ndim:
        raise RasterValueError("0-d arrays have no axis to join along; use rs.stack")
    axis, first = as_axis(axis or 0, parts[0].ndim), parts[0].shape
    for k, x in enumerate(parts):
        if x.ndim != len(first) or replaced(x.shape, axis) != replaced(first, axis):
            raise RasterValueError(
                f"cannot join array {k} of shape {x.shape} to shape {first} along axis {axis}"
            )
    edges = [0, *accumulate(x.shape[axis] for x in parts)]
    pieces = [(along(axis, slice(edges[k], edges[k + 1])), x) for k, x in enumerate(parts)]
    return assembled(pieces, replaced(first, axis, edges[-1]), promote(*(x.dtype for x in parts)), out)


@operator
def stack(arrays: Sequence[Operand], axis: int = 0, *, out: Operand = None) -> Any:
    """Join arrays of one shape along a new axis.

    ```python
    import numpy as np, raster as rs

    assert rs.stack([np.int32([1, 2]), np.int32([3, 4])], axis=1).tolist() == [[1, 3], [2, 4]]
    ```
    """
    parts = _parts(arrays)
    if len(shapes := {x.shape for x in parts}) > 1:
        raise RasterValueError(f"arrays must have one shape to be stacked, but have {sorted(shapes)}")
    axis = as_axis(axis, parts[0].ndim + 1)
    return concat([x[along(axis, None)] for x in parts], axis, out=out)


@operator
def roll(
    x: Array, shift: int | Sequence[int], axis: int | Sequence[int] | None = None, *, out: Operand = None
) -> Array:
    """Shift along axes, wrapping round; with `axis=None`, along the flattened array.

    ```python
    import numpy as np, raster as rs

    assert rs.roll(np.arange(5), 2).tolist() == [3, 4, 0, 1, 2]
    ```
    """
    if axis is None:
        return deliver(roll(x.reshape(-1), shift, 0).reshape(x.shape), out)
    shifts, axes = as_ints(shift, "a shift"), as_ints(axis, "an axis")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise RasterValueError(f"shift {shifts} and axis {axes} must have the same length, or one entry")
    totals = [0] * x.ndim
    for k in range(max(len(shifts), len(axes)) if shifts and axes else 0):
        totals[as_axis(axes[k % len(axes)], x.ndim)] += shifts[k % len(shifts)]
    return assembled(rearranged(x, list(map(_rotation, totals, x.shape))), x.shape, x.dtype, out)


def rearranged(x: Array, moves: list[list[tuple[slice, slice]]]) -> Pieces:
    """A piece for each way to choose one (destination, source) on every axis."""
    return [(tuple(to for to, _ in move), x[tuple(source for _, source in move)]) for move in product(*moves)]


def _rotation(shift: int, size: int) -> list[tuple[slice, slice]]:
    shift %= size or 1
    moved = [(slice(shift, None), slice(size - shift)), (slice(shift), slice(size - shift, None))]
    return moved if shift else moved[:1]


@operator
def tile(x: Array, repetitions: int | Sequence[int], *, out: Operand = None) -> Array:
    """Repeat the whole array along each axis.

    ```python
    import numpy as np, raster as rs

    assert rs.tile(np.int32([1, 2]), (2, 2)).tolist() == [[1, 2, 1, 2], [1, 2, 1, 2]]
    ```
    """
    counts = as_shape(repetitions)
    x = x[(None,) * (len(counts) - x.ndim) + (...,)]
    return repeated(x, (1,) * (x.ndim - len(counts)) + counts, whole=True, out=out)


@operator
def repeat(x: Array, repeats: int | Sequence[int], axis: int | None = None, *, out: Operand = None) -> Array:
    """Repeat each element along an axis; with `axis=None`, flattened.

    `repeats` is one count, or a count for each element; it decides the shape, so it is part of the trace.

    ```python
    import numpy as np, raster as rs

    assert rs.repeat(np.int32([1, 2]), 2).tolist() == [1, 1, 2, 2]
    assert rs.repeat(np.int32([1, 2]), [0, 3]).tolist() == [2, 2, 2]
    ```
    """
    x, counts = x.reshape(-1) if axis is None or not x.ndim else x, as_ints(repeats, "a count of repeats")
    axis = as_axis(axis or 0, x.ndim)
    if min(counts, default=0) < 0 or len(counts) not in (1, x.shape[axis]):
        raise RasterValueError(
            f"repeats must be 1 or {x.shape[axis]} counts, none negative, not {brief(counts)}"
        )
    if len(counts) == 1:
        return repeated(x, replaced((1,) * x.ndim, axis, counts[0]), whole=False, out=out)
    return deliver(x[along(axis, np.repeat(np.arange(len(counts)), np.array(counts, np.int64)))], out)


def repeated(x: Array, counts: Shape, whole: bool, out: Any) -> Array:
    """One broadcast copy that repeats along each axis, either the `whole` of it or each element."""
    y = destination(out, tuple(size * n for size, n in zip(x.shape, counts, strict=True)), x.dtype)
    to, source = [], []
    for size, n in zip(x.shape, counts, strict=True):
        to += [size] if n == 1 else [n, size] if whole else [size, n]
        source += [size] if n == 1 else [1, size] if whole else [size, 1]
    y.reshape(to)[...] = x.reshape(source)
    return deliver(y, out)
