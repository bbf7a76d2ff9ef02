"""Recording arithmetic: one command for each operation, into scratch of its own. The planner fuses them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from raster.errors import RasterValueError
from raster.ir.commands import Binary, MatMul, Select, Unary
from raster.ir.dtypes import BOOL, FLOAT64, INT64, SIGNED, UINT64, DType, is_integer, promote
from raster.ir.ops import FOLDS, signature
from raster.notation.compute import (
    Value,
    accumulate,
    as_value,
    assign,
    cast,
    promotes_as,
    shape_of,
    source_of,
    sources_in,
)
from raster.notation.numbers import Number
from raster.notation.outputs import as_output, deliver, result_for
from raster.notation.shapes import broadcast
from raster.notation.trace import current
from raster.notation.traced import Traced

_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def elementwise(op: str, *operands: Any, out: Any = None) -> Traced:
    values = [as_value(operand) for operand in operands]
    if op in _COMPARISONS and (exact := _compared_exactly(op, values, out)) is not None:
        return exact
    dtype, result_dtype = signature(op, tuple(map(promotes_as, values)), BOOL)
    if op == "pow" and type(values[1]) is int:
        if values[1] < 0 and is_integer(dtype):
            raise RasterValueError(
                "an integer cannot be raised to a negative power; cast it to a float first"
            )
        if values[1] == 2 and isinstance(values[0], Traced) and values[0].dtype == dtype:
            op, values = "square", values[:1]
    result = result_for(out, broadcast(*map(shape_of, values)), result_dtype)
    if op in FOLDS and out is not None:
        # As a fold, a running sum in a loop needs no particular order.
        for kept, other in [values] if op == "subtract" else [values, values[::-1]]:
            if isinstance(kept, Traced) and kept.view == result.view:
                accumulate(result.view, op, other)
                return result
    command: Callable[..., Any] = Unary if len(values) == 1 else Binary
    current().emit(command, op, result.view, *sources_in(values, dtype))
    return result


def _compared_exactly(op: str, values: list[Value], out: Any) -> Traced | None:
    """Compare integers that their promotion cannot both hold. None for any other operands."""
    kinds = [promotes_as(value) for value in values]
    if not all(is_integer(promote(kind)) or promote(kind) == BOOL for kind in kinds):
        return None
    dtype, shape = promote(*kinds), broadcast(*map(shape_of, values))
    if dtype == BOOL:
        return None
    if dtype == FLOAT64:  # a signed integer and a uint64
        signed = [promote(kind) in SIGNED for kind in kinds]
        negative = elementwise("less", values[signed.index(True)], 0)
        unsigned = elementwise(op, *(cast(value, UINT64) for value in values))
        answer = _COMPARISONS[op](*(-is_signed for is_signed in signed))
        result = select(negative, answer, unsigned, out)
        result.is_scalar = out is None and not shape
        return result
    limits = np.iinfo(dtype)
    if any(type(x) is int and not limits.min <= x <= limits.max for x in values):
        result = result_for(out, shape, BOOL)  # the same for every element as for 0
        assign(result.target, _COMPARISONS[op](*(x if isinstance(x, int) else 0 for x in values)))
        return result
    for k, x in enumerate(values):
        if isinstance(x, Number) and type(x.kind) is int and dtype != INT64:
            fits = x.line is not None and limits.min <= min(x.ends) and max(x.ends) <= limits.max
            if not fits:
                return elementwise(op, *values[:k], cast(x, INT64), *values[k + 1 :], out=out)
    return None


def select(condition: Any, a: Any, b: Any, out: Any = None) -> Traced:
    test, *branches = map(as_value, (condition, a, b))
    dtype = promote(*map(promotes_as, branches))
    shape = broadcast(*map(shape_of, (test, *branches)))
    result = Traced.empty(shape, dtype) if out is None else as_output(out, shape, dtype, stretches=True)
    current().emit(Select, result.view, source_of(test, BOOL), *sources_in(branches, dtype))
    return result


def product(a: Traced, b: Traced, dtype: DType | None, out: Any) -> Traced:
    """NumPy's matmul."""
    problem = f"cannot multiply matrices of shapes {a.shape} and {b.shape}"
    if not a.ndim or not b.ndim:
        raise RasterValueError(f"{problem}: each needs at least one axis")
    left, right = a.view if a.ndim > 1 else a.view[None], b.view if b.ndim > 1 else b.view[:, None]
    if left.size[-1] != right.size[-2]:
        raise RasterValueError(f"{problem}: the summed lengths {left.size[-1]} and {right.size[-2]} differ")
    shape = broadcast(left.size[:-2], right.size[:-2]) + a.shape[-2:-1] + b.shape[1:][-1:]
    direct = out is None or dtype is None or as_output(out, shape, dtype).dtype == dtype
    dtype = promote(a.dtype, b.dtype) if dtype is None else dtype
    result = as_output(out, shape, dtype) if out is not None and direct else result_for(None, shape, dtype)
    matrices = result.view if b.ndim > 1 else result.view[..., None]
    current().emit(MatMul, matrices if a.ndim > 1 else matrices[..., None, :], left, right)
    return deliver(result, out)
