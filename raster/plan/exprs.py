"""Building expressions: constants, casts, and ops with their composites expanded."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from raster.ir.dtypes import BOOL, DType, Scalar, float_limits, is_float, widen
from raster.ir.ops import OPS
from raster.plan.nodes import Apply, Const, Expr, Index, Load, walk


def constant(value: Scalar, dtype: DType, literal: bool = True) -> Const:
    """`value` converted to `dtype` by rule 5."""
    if dtype == BOOL:
        return Const(int(value != 0), dtype, literal)
    if is_float(dtype):
        with np.errstate(over="ignore"):
            stored = np.array(_rounded(float(value), dtype)).astype(dtype)
        return Const(int(stored.view(f"u{dtype.itemsize}")), dtype, literal)
    if isinstance(value, float):
        limits = np.iinfo(dtype)
        value = 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))
    return Const(value % (1 << 8 * dtype.itemsize), dtype, literal)


def _rounded(value: float, dtype: DType) -> float:
    """Rounded to the dtype's precision in one step: bfloat16's own conversion rounds twice."""
    if dtype.itemsize > 2 or value == 0 or not abs(value) < 1e300:
        return value
    limits = float_limits(dtype)
    unit = max(math.frexp(value)[1] - 1, limits.least_exponent) - limits.fraction_bits
    return math.copysign(math.ldexp(round(math.ldexp(value, -unit)), unit), value)


def identity(op: str, dtype: DType) -> Const:
    """The value that folding by `op` leaves unchanged. For a float sum that is -0.0."""
    values = {"add": -0.0, "multiply": 1.0, "minimum": math.inf, "maximum": -math.inf}
    return constant(values[op], dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else Apply("cast", (value,), dtype)


def where(condition: Expr, a: Expr, b: Expr) -> Expr:
    return Apply("where", (cast(condition, BOOL), a, b), a.dtype)


def apply(name: str, *args: Expr) -> Expr:
    """An op of the table on arguments of one dtype."""
    op, dtype = OPS[name], args[0].dtype
    result = BOOL if op.predicate else dtype
    if op.define is None:
        return Apply(name, args, result)
    # A composite on 16-bit floats rounds once, at its end.
    inner = widen(dtype) if is_float(dtype) else dtype
    return cast(op.define(_Namespace(inner), *(cast(arg, inner) for arg in args)), result)


class _Namespace:
    """What a composite's definition calls its ops on."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, name: str, *args: Expr | Scalar) -> Expr:
        exprs = [arg if isinstance(arg, Expr) else constant(arg, self._dtype) for arg in args]
        return where(*exprs) if name == "where" else apply(name, *exprs)


def cost(exprs: Iterable[Expr]) -> int:
    """Rough instructions to evaluate each of these, not counting their children."""
    return sum(OPS[e.op].cost if e.op in OPS else 1 for e in exprs if isinstance(e, Apply))


def varying_axes(roots: Iterable[Expr]) -> set[int]:
    """The axes along which any of these may change."""
    geometry = (e.access if isinstance(e, Load) else e for e in walk(roots) if isinstance(e, Load | Index))
    return {axis for item in geometry for axis, stride in enumerate(item.strides) if stride}
