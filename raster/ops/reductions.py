"""Folds over axes. Each is a fill, then one copy that accumulates into a destination with strides of 0."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raster.errors import RasterValueError
from raster.ir.dtypes import BOOL, INT32, INT64, UINT64, UNSIGNED, DType, as_dtype, is_float, promote, widen
from raster.notation.arithmetic import elementwise, select
from raster.notation.compute import accumulate
from raster.notation.library import Array, Operand, operator
from raster.notation.loops import loop
from raster.notation.outputs import deliver, destination
from raster.notation.shapes import along, as_axes, as_axis, replaced
from raster.notation.trace import current
from raster.ops.creation import arange, full

Axes = int | Sequence[int] | None


def _fold(op: str, x: Array, axis: Axes, keepdims: bool, dtype: DType, out: Any = None) -> Array:
    axes = as_axes(axis, x.ndim)
    if op in ("minimum", "maximum") and any(x.shape[k] == 0 for k in axes):
        raise RasterValueError(f"an array of shape {x.shape} has no {op} along axes {axes}, which are empty")
    kept = tuple(1 if k in axes else size for k, size in enumerate(x.shape))
    y = destination(
        out, kept if keepdims else tuple(n for k, n in enumerate(kept) if k not in axes), dtype, x
    )
    y[...] = _identity(op, dtype)
    accumulate(y.target.reshape(kept).broadcast_to(x.shape), op, x, checked=False)
    y.is_scalar = out is None and not y.shape
    return deliver(y, out)


def _identity(op: str, dtype: DType) -> Any:
    if op in ("add", "multiply"):
        return int(op == "multiply")
    if is_float(dtype):
        return math.inf if op == "minimum" else -math.inf
    if dtype == BOOL:
        return op == "minimum"
    return np.iinfo(dtype).max if op == "minimum" else np.iinfo(dtype).min


def _summed_as(x: Array, dtype: Any, out: Any) -> tuple[Array, DType]:
    """The input and the result's dtype. As in NumPy, integers widen to 64 bits unless there is a `dtype`."""
    if dtype is not None:
        return x.astype(dtype, copy=False), as_dtype(dtype)
    return x, _at_least(x.dtype if is_float(x.dtype) else UINT64 if x.dtype in UNSIGNED else INT64, out)


def _at_least(dtype: DType, out: Any) -> DType:
    """A fold into a wider float keeps that width, so that float16 terms can fill a float32 total."""
    return promote(dtype, out.dtype) if isinstance(out, Array) and is_float(out.dtype) else dtype


@operator
def sum(
    x: Array, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, out: Operand = None
) -> Array:
    """The sum over these axes; by default, all. Integers give 64 bits, and 16-bit floats add in float32.

    ```python
    import numpy as np, raster as rs

    assert rs.sum(np.int8([[100, 100], [1, 2]]), axis=1).tolist() == [200, 3]
    ```
    """
    x, dtype = _summed_as(x, dtype, out)
    return _fold("add", x, axis, keepdims, dtype, out)


@operator
def prod(
    x: Array, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, out: Operand = None
) -> Array:
    """The product over these axes; by default, all. Its dtype is that of `sum`.

    ```python
    import numpy as np, raster as rs

    assert rs.prod(np.int32([2, 3, 4])) == 24
    ```
    """
    x, dtype = _summed_as(x, dtype, out)
    return _fold("multiply", x, axis, keepdims, dtype, out)


@operator
def max(x: Array, axis: Axes = None, *, keepdims: bool = False, out: Operand = None) -> Array:
    """The largest element over these axes; by default, all. NaN passes through.

    ```python
    import numpy as np, raster as rs

    assert rs.max(np.int32([[1, 5], [4, 2]]), axis=0).tolist() == [4, 5]
    ```
    """
    return _fold("maximum", x, axis, keepdims, x.dtype, out)


@operator
def min(x: Array, axis: Axes = None, *, keepdims: bool = False, out: Operand = None) -> Array:
    """The smallest element over these axes; by default, all. NaN passes through.

    ```python
    import numpy as np, raster as rs

    assert rs.min(np.int32([[1, 5], [4, 2]]), axis=0).tolist() == [1, 2]
    ```
    """
    return _fold("minimum", x, axis, keepdims, x.dtype, out)


@operator
def mean(x: Array, axis: Axes = None, *, keepdims: bool = False, out: Operand = None) -> Array:
    """The mean over these axes; by default, all. Integers give float32.

    ```python
    import numpy as np, raster as rs

    assert rs.mean(np.float16([60000, 60000])) == 60000
    ```
    """
    dtype = _at_least(promote(x.dtype, 0.0), out)
    # Narrow integers add exactly in 64 bits. Wide ones could overflow there.
    exact = not is_float(x.dtype) and x.dtype.itemsize < 8
    terms = x if exact or is_float(x.dtype) else x.astype(dtype)
    total = _fold("add", terms, axis, keepdims, INT64 if exact else widen(dtype))
    count = math.prod(x.shape[k] for k in as_axes(axis, x.ndim))
    return deliver((total.astype(widen(dtype), copy=False) / count).astype(dtype, copy=False), out)


def _first_of(op: str, x: Array, axis: int | None, keepdims: bool, out: Any) -> Array:
    """The least position that holds the extreme. A NaN counts as one, as in NumPy."""
    axes = as_axes(None if axis is None else as_axis(axis, x.ndim), x.ndim)
    found = x == _fold(op, x, axes, True, x.dtype)
    if is_float(x.dtype):
        found = found | (x != x)
    shape = tuple(size if k in axes else 1 for k, size in enumerate(x.shape))
    count = math.prod(shape)
    narrow = INT32 if count < 2**31 else INT64  # which a GPU compares several times faster
    positions = select(found, arange(count, dtype=narrow).reshape(shape), count)
    return deliver(_fold("minimum", positions, axes, keepdims, narrow).astype(INT64, copy=False), out)


@operator
def argmax(x: Array, axis: int | None = None, *, keepdims: bool = False, out: Operand = None) -> Array:
    """The position of the first largest element along an axis; by default, in the flattened array.

    ```python
    import numpy as np, raster as rs

    assert rs.argmax(np.float32([[1, 7, 7], [9, 2, 3]]), axis=1).tolist() == [1, 0]
    ```
    """
    return _first_of("maximum", x, axis, keepdims, out)


@operator
def argmin(x: Array, axis: int | None = None, *, keepdims: bool = False, out: Operand = None) -> Array:
    """The position of the first smallest element along an axis; by default, in the flattened array.

    ```python
    import numpy as np, raster as rs

    assert rs.argmin(np.float32([[4, 1], [1, 3]])) == 1
    ```
    """
    return _first_of("minimum", x, axis, keepdims, out)


@operator
def softmax(x: Array, axis: Axes = -1, *, out: Operand = None) -> Array:
    """`exp(x)`, scaled to sum to 1 along an axis, without overflow. 16-bit floats compute in float32.

    ```python
    import numpy as np, raster as rs

    assert rs.softmax(np.float32([1000, 1000])).tolist() == [0.5, 0.5]
    ```
    """
    dtype, axes = promote(x.dtype, 0.0), as_axes(axis, x.ndim)
    wide = x.astype(widen(dtype), copy=False)
    powers = elementwise("exp", wide - max(wide, axes, keepdims=True) if x.size else wide)
    return deliver((powers / sum(powers, axes, keepdims=True)).astype(dtype, copy=False), out)


def _running(op: str, x: Array, axis: int | None, dtype: Any, include_initial: bool, out: Any) -> Array:
    if axis is None and x.ndim > 1:
        raise RasterValueError(f"an array of shape {x.shape} needs an axis to accumulate along")
    x, dtype = _summed_as(x if x.ndim else x[None], dtype, out)
    axis = as_axis(axis or 0, x.ndim)
    count, first = x.shape[axis], int(bool(include_initial))
    y = destination(out, replaced(x.shape, axis, count + first), dtype, x)
    if first:
        y[along(axis, 0)] = _identity(op, dtype)
    results, wide = y[along(axis, slice(first, None))], widen(dtype) if is_float(dtype) else dtype
    if current().current_pass is not None:
        results[...] = _by_doubling(op, x.astype(wide), axis)
        return deliver(y, out)
    total = full(
        replaced(x.shape, axis), -0.0 if op == "add" and is_float(wide) else _identity(op, wide), wide
    )
    for i in loop(count):
        accumulate(total.target, op, x[(*along(axis, i), ...)], checked=False)
        results[along(axis, i)] = total
    return deliver(y, out)


def _by_doubling(op: str, x: Array, axis: int) -> Array:
    """The running fold in place, in a logarithmic number of commands, since loops do not nest."""
    for level in range(builtins.max(x.shape[axis] - 1, 0).bit_length()):
        later, earlier = x[along(axis, slice(1 << level, None))], x[along(axis, slice(-(1 << level)))]
        later[...] = elementwise(op, later, earlier)
    return x


@operator
def cumulative_sum(
    x: Array,
    axis: int | None = None,
    dtype: Any = None,
    *,
    include_initial: bool = False,
    out: Operand = None,
) -> Array:
    """The running sum along an axis, in the dtype of `sum`. `include_initial` starts it with a 0.

    ```python
    import numpy as np, raster as rs

    assert rs.cumulative_sum(np.int32([1, 2, 3]), include_initial=True).tolist() == [0, 1, 3, 6]
    ```
    """
    return _running("add", x, axis, dtype, include_initial, out)


@operator
def cumulative_prod(
    x: Array,
    axis: int | None = None,
    dtype: Any = None,
    *,
    include_initial: bool = False,
    out: Operand = None,
) -> Array:
    """The running product along an axis, in the dtype of `prod`. `include_initial` starts it with a 1.

    ```python
    import numpy as np, raster as rs

    assert rs.cumulative_prod(np.int32([2, 3, 4])).tolist() == [2, 6, 24]
    ```
    """
    return _running("multiply", x, axis, dtype, include_initial, out)
