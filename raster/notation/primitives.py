"""The operators that Python's syntax stands for. Traced values, Tensors and the library all call these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from raster.ir.dtypes import as_dtype
from raster.ir.ops import LATER, OPS
from raster.notation import indexing
from raster.notation.arithmetic import elementwise, product
from raster.notation.compute import as_value, assign, cast, shape_of
from raster.notation.library import Array, Operand, operator
from raster.notation.operators import PRIMITIVES
from raster.notation.outputs import deliver, destination


def primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    PRIMITIVES[function.__name__] = operator(function)
    return PRIMITIVES[function.__name__]


def _elementwise(op: str) -> Callable[..., Any]:
    def unary(x: Operand, *, out: Operand = None) -> Array:
        return elementwise(op, x, out=out)

    def binary(a: Operand, b: Operand, *, out: Operand = None) -> Array:
        return elementwise(op, a, b, out=out)

    function = unary if OPS[op].arity == 1 else binary
    function.__name__ = function.__qualname__ = op.removeprefix(LATER)
    function.__module__ = "raster"  # where pickle finds it
    return function


for _op in OPS:
    PRIMITIVES[_op] = operator(_elementwise(_op))


def load(x: Array, key: Operand) -> Array:
    return indexing.load(x, key)


def store(x: Array, key: Operand, value: Operand, op: Operand) -> None:
    indexing.store(x, key, value, op)


PRIMITIVES["load"], PRIMITIVES["store"] = operator(load, "x[...]"), operator(store, "x[...] = value")


@primitive
def copy(x: Array, *, out: Operand = None) -> Array:
    """A dense copy, in C order.

    ```python
    import numpy as np, raster as rs

    y = rs.copy(np.int32([[1, 2], [3, 4]]).T)
    assert y.tolist() == [[1, 3], [2, 4]] and y.flags.c_contiguous
    ```
    """
    return cast(x, x.dtype) if out is None else deliver(x, out)


@primitive
def astype(x: Operand, dtype: Any, *, copy: bool = True, out: Operand = None) -> Array:
    """A dense copy in another dtype; with `copy=False`, `x` itself if it has that dtype.

    Floats round to nearest. From a float to an integer it truncates and saturates, and NaN gives 0.

    ```python
    import numpy as np, raster as rs

    assert rs.astype(np.float32([-1.5, 2.7, 300]), "uint8").tolist() == [0, 2, 255]
    ```
    """
    value, dtype = as_value(x), as_dtype(dtype)
    if not copy and isinstance(value, Array) and value.dtype == dtype:
        return deliver(value, out)
    result = destination(out, shape_of(value), dtype)
    assign(result.target, value)
    return deliver(result, out)


@primitive
def matmul(a: Array, b: Array, dtype: Any = None, *, out: Operand = None) -> Array:
    """`a @ b`, with NumPy's batch axes and vectors. It sums in at least 32 bits; `dtype` is the result's.

    ```python
    import numpy as np, raster as rs

    a, b = np.int8([[100, 100]]), np.int8([[100], [100]])
    assert rs.matmul(a, b, dtype="int32").tolist() == [[20000]]
    ```
    """
    return product(a, b, None if dtype is None else as_dtype(dtype), out)
