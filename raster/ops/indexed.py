"""Gathers and scatters."""

from __future__ import annotations

from typing import Any

from raster.errors import RasterIndexError, RasterValueError
from raster.ir.checks import brief, flag
from raster.ir.ops import FOLDS
from raster.ir.views import BOUNDS
from raster.notation import compute, indexing
from raster.notation.compute import as_value
from raster.notation.library import Array, Operand, operator
from raster.notation.outputs import deliver
from raster.notation.shapes import along, as_axis


def _checked(bounds: str) -> str:
    if bounds not in BOUNDS:
        raise RasterValueError(f"bounds must be 'raise' or 'skip', not {brief(bounds)}")
    return bounds


def _at(x: Array, axis: int, indices: Any) -> tuple[Any, ...]:
    if indices is None or indices is ... or isinstance(indices, slice):
        raise RasterIndexError(f"indices must be integers, not {indices}")
    return along(as_axis(axis, x.ndim), indices)


@operator
def take(
    x: Array, indices: Operand, axis: int | None = 0, bounds: str = "raise", *, out: Operand = None
) -> Array:
    """`x[:, indices]` along any axis; with `axis=None`, from the flattened array.

    With `bounds="raise"`, negative indices count from the end and any other stray one is an IndexError.
    With `bounds="skip"`, an index outside `0..size-1` reads zero.

    ```python
    import numpy as np, raster as rs

    assert rs.take(np.int32([10, 20, 30]), np.int32([2, -1, 5]), bounds="skip").tolist() == [30, 0, 0]
    ```
    """
    x = x.reshape(-1) if axis is None or not x.ndim else x
    view, _, scope = indexing.locate(x, _at(x, axis or 0, indices), _checked(bounds))
    result = Array.empty(view.size, x.dtype, is_scalar=not view.size)
    compute.assign(result.view, Array(view, scope))
    return deliver(result, out)


@operator
def take_along_axis(x: Array, indices: Array, axis: int | None = -1, *, out: Operand = None) -> Array:
    """For each position on the other axes, the elements at `indices` along this one.

    ```python
    import numpy as np, raster as rs

    x = np.int32([[10, 20], [30, 40]])
    assert rs.take_along_axis(x, np.int64([[1], [0]]), axis=1).tolist() == [[20], [30]]
    ```
    """
    x = x.reshape(-1) if axis is None else x
    if indices.ndim != x.ndim:
        raise RasterValueError(f"indices of shape {indices.shape} must have as many axes as x, {x.shape}")
    axis = as_axis(axis or 0, x.ndim)
    shape = []
    for k, (size, given) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if k != axis and size != given and 1 not in (size, given):
            raise RasterIndexError(f"indices of shape {indices.shape} do not broadcast with x, {x.shape}")
        shape.append(given if k == axis or size == 1 else size)
    return deliver(indexing.looked_up(x, {axis: indices}, tuple(shape)), out)


@operator
def scatter(
    dst: Array,
    indices: Operand,
    src: Operand,
    axis: int = 0,
    accumulate: str | None = None,
    bounds: str = "raise",
    unique: bool = False,
) -> Array:
    """`dst[:, indices] = src` along any axis, in place. Returns `dst`.

    Of repeated indices the last wins, unless `accumulate` ("add", "subtract", "multiply", "minimum" or
    "maximum") folds them all in. `bounds="skip"` drops the writes of indices outside `0..size-1`.
    `unique=True` promises that no index repeats, which is faster.

    ```python
    import numpy as np, raster as rs

    totals = np.zeros(3, np.int32)
    rs.scatter(totals, np.int32([1, 1, 2]), np.int32([5, 6, 7]), accumulate="add")
    assert totals.tolist() == [0, 11, 7]
    ```
    """
    if accumulate is not None and accumulate not in FOLDS:
        raise RasterValueError(
            f"accumulate must be None or one of {', '.join(FOLDS)}, not {brief(accumulate)}"
        )
    dst.check_writable()
    view, _, _ = indexing.locate(dst, _at(dst, axis, indices), _checked(bounds), flag(unique, "unique"))
    if accumulate is None:
        compute.assign(view, as_value(src))
    else:
        compute.accumulate(view, accumulate, as_value(src), checked=False)
    return dst
