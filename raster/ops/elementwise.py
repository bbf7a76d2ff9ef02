"""The elementwise operators that are more than one op of the table."""

from __future__ import annotations

from typing import Any

import numpy as np

from raster.errors import RasterTypeError
from raster.ir.dtypes import is_float, is_integer, promote, widen
from raster.notation.arithmetic import elementwise, select
from raster.notation.compute import as_value, cast, promotes_as, shape_of
from raster.notation.library import Array, Operand, operator
from raster.notation.outputs import deliver


def _scaled(op: str, a: Any, b: Any, alpha: Any, out: Any) -> Array:
    if type(alpha) is int and alpha == 1:
        return elementwise(op, a, b, out=out)
    a, b, alpha = map(as_value, (a, b, alpha))
    if shape_of(alpha):
        raise RasterTypeError(
            f"the third argument of {op} is alpha, one number, but it has shape {shape_of(alpha)}; "
            "name a destination with out=, or multiply by an array with *"
        )
    dtype = promote(promotes_as(a), promotes_as(b), promotes_as(alpha))
    wide = widen(dtype) if is_float(dtype) else dtype  # so that 16-bit floats round once
    total = elementwise(op, cast(a, wide), elementwise("multiply", cast(b, wide), alpha))
    return deliver(total.astype(dtype, copy=False), out)


@operator
def add(a: Operand, b: Operand, alpha: Operand = 1, *, out: Operand = None) -> Array:
    """`a + alpha * b`.

    ```python
    import numpy as np, raster as rs

    assert rs.add(np.float32([1, 2]), np.float32([4, 8]), alpha=0.5).tolist() == [3, 6]
    ```
    """
    return _scaled("add", a, b, alpha, out)


@operator
def subtract(a: Operand, b: Operand, alpha: Operand = 1, *, out: Operand = None) -> Array:
    """`a - alpha * b`.

    ```python
    import numpy as np, raster as rs

    assert rs.subtract(np.int32([10, 20]), np.int32([1, 2]), alpha=3).tolist() == [7, 14]
    ```
    """
    return _scaled("subtract", a, b, alpha, out)


@operator
def where(condition: Operand, a: Operand, b: Operand, *, out: Operand = None) -> Array:
    """`a` where `condition` is not zero, and `b` elsewhere. Both are always computed.

    ```python
    import numpy as np, raster as rs

    x = np.float32([-1, 2])
    assert rs.where(x > 0, x, 0).tolist() == [0, 2]
    ```
    """
    return select(condition, a, b, out)


@operator
def clip(x: Array, min: Operand = None, max: Operand = None, *, out: Operand = None) -> Array:
    """`minimum(maximum(x, min), max)`. Either bound may be None, and NaN passes through.

    ```python
    import numpy as np, raster as rs

    assert rs.clip(np.int32([-5, 3, 9]), 0, 6).tolist() == [0, 3, 6]
    ```
    """
    if is_integer(x.dtype):  # as in NumPy, a bound that no element can pass need not fit the dtype
        min = None if type(min) is int and min <= np.iinfo(x.dtype).min else min
        max = None if type(max) is int and max >= np.iinfo(x.dtype).max else max
    if max is None:
        return deliver(x.copy(), out) if min is None else elementwise("maximum", x, min, out=out)
    return elementwise("minimum", x if min is None else elementwise("maximum", x, min), max, out=out)
