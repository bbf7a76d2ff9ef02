"""New arrays. Outside rs.jit they are Tensors on `device`; inside, they live wherever the function runs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from raster.errors import RasterValueError
from raster.ir.command_base import ScalarOverflowError
from raster.ir.commands import Region
from raster.ir.dtypes import FLOAT32, FLOAT64, INT64, NAMES, as_dtype, is_float, is_integer, promote
from raster.ir.views import Iota
from raster.notation.compute import as_value, promotes_as
from raster.notation.library import Array, operator
from raster.notation.numbers import Number
from raster.notation.shapes import as_int, as_shape
from raster.notation.tensor import as_numpy
from raster.notation.trace import current, thread
from raster.notation.traced import Traced
from raster.runtime import arrays
from raster.runtime.kinds import describe, is_array


def empty(shape: Any, dtype: Any = "float32", device: str = "cpu") -> Any:
    """An array whose values are undefined until they are written.

    ```python
    import raster as rs

    x = rs.empty((2, 3), "float16")
    x[...] = 1
    assert x.shape == (2, 3) and x.device == "cpu"
    ```
    """
    shape, dtype = as_shape(shape), FLOAT32 if dtype is None else as_dtype(dtype)
    return arrays.empty(shape, dtype, device) if thread.trace is None else Traced.empty(shape, dtype)


def full(shape: Any, fill_value: Any, dtype: Any = None, device: str = "cpu") -> Any:
    """An array of one value. A Python value gives bool, int64 or float32 unless there is a `dtype`.

    ```python
    import raster as rs

    assert rs.full(3, 7).numpy().tolist() == [7, 7, 7]
    ```
    """
    result = empty(shape, _dtype_of(fill_value) if dtype is None else dtype, device=device)
    result[...] = fill_value
    return result


def _dtype_of(value: Any) -> Any:
    if thread.trace is not None:
        return promote(promotes_as(as_value(value)))
    if isinstance(value, bool | int | float) and not isinstance(value, np.generic):
        return promote(value)
    return describe(value if is_array(value) else as_numpy(value), "fill_value").dtype


def zeros(shape: Any, dtype: Any = "float32", device: str = "cpu") -> Any:
    """An array of zeros.

    ```python
    import raster as rs

    assert rs.zeros(2, "int8").numpy().tolist() == [0, 0]
    ```
    """
    return full(shape, 0, FLOAT32 if dtype is None else dtype, device=device)


def ones(shape: Any, dtype: Any = "float32", device: str = "cpu") -> Any:
    """An array of ones.

    ```python
    import raster as rs

    assert rs.ones((1, 2)).numpy().tolist() == [[1, 1]]
    ```
    """
    return full(shape, 1, FLOAT32 if dtype is None else dtype, device=device)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, device: str = "cpu") -> Any:
    """`start, start + step, ...` up to but without `stop`: int64, or float32 if any of the three is a float.

    ```python
    import raster as rs

    assert rs.arange(4).numpy().tolist() == [0, 1, 2, 3]
    assert rs.arange(1, 0, -0.25).numpy().tolist() == [1, 0.75, 0.5, 0.25]
    ```
    """
    start, stop = (0, start) if stop is None else (start, stop)
    if isinstance(start, Number) and start.line is not None:  # arange(i, i + 4)
        values = start + arange(0, stop - start, step)
        return values if dtype is None else values.astype(dtype)
    bounds = [
        float(x) if isinstance(x, float | np.floating) else as_int(x, "a bound") for x in (start, stop, step)
    ]
    start, stop, step = bounds
    if step == 0 or not all(map(math.isfinite, bounds)):
        raise RasterValueError(f"arange needs finite bounds and a step that is not zero, but has {bounds}")
    count = -((start - stop) // step) if promote(*bounds) == INT64 else math.ceil((stop - start) / step)
    result = empty(max(count, 0), promote(*bounds) if dtype is None else dtype, device=device)
    _count_into(result, start, step)
    return result


@operator
def _count_into(result: Array, start: float, step: float) -> None:
    dtype, count = result.dtype, len(result)
    if isinstance(start, float) or isinstance(step, float):
        if is_float(dtype):
            steps = arange(count, dtype=FLOAT64 if dtype == FLOAT64 else FLOAT32)
            result[...] = steps * step + start
            return
        start, step = int(start), int(start + step) - int(start)  # as NumPy: the first two values decide
    for end in (start, start + (count - 1) * step) if count and is_integer(dtype) else ():
        if not np.iinfo(dtype).min <= end <= np.iinfo(dtype).max:
            raise ScalarOverflowError(f"arange reaches {end}, which does not fit {NAMES[dtype]}")
    current().emit(Region, result.target, Iota((count,), (step,), start))
