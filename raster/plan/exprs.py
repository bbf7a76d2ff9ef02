"""Building expressions, with composite ops expanded, and asking what they cost and depend on."""

import math
import struct
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from raster.ir.dtypes import BOOL, DType, Scalar, float_limits, is_float, widen
from raster.ir.ops import OPS
from raster.plan.nodes import Access, Apply, Const, Expr, Index, Load, Node, walk

# The GLSL functions that hold a loop, with its most trips on 32 and on 64 bits. Leaving it counts as one.
_LONG_DIVISION = (36, 192)
_FLOAT_TRIPS = {"erfinv": (3, 4), **dict.fromkeys(("fmod", "remainder", "floor_divide"), _LONG_DIVISION)}
_INTEGER_TRIPS = {"pow": (33, 65)}


def constant(value: Scalar, dtype: DType, literal: bool = True) -> Const:
    """`value` converted to `dtype` by rule 5."""
    if dtype == BOOL:
        return Const(int(value != 0), dtype, literal)
    if is_float(dtype):
        return Const(_float_bits(struct.pack("d", float(value)), dtype), dtype, literal)
    if isinstance(value, float):
        limits = np.iinfo(dtype)
        value = 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))
    return Const(value % (1 << 8 * dtype.itemsize), dtype, literal)


@lru_cache(maxsize=256)
def _float_bits(packed: bytes, dtype: DType) -> int:
    """The value comes as bytes, which tell zeros and NaNs apart."""
    with np.errstate(over="ignore"):
        stored = np.array(_rounded(struct.unpack("d", packed)[0], dtype)).astype(dtype)
    return int(stored.view(f"u{dtype.itemsize}"))


def _rounded(value: float, dtype: DType) -> float:
    """Rounded to the dtype's precision in one step: bfloat16's own conversion rounds twice."""
    if dtype.itemsize > 2 or value == 0 or not abs(value) < 1e300:
        return value
    limits = float_limits(dtype)
    unit = max(math.frexp(value)[1] - 1, limits.least_exponent) - limits.fraction_bits
    return math.copysign(math.ldexp(round(math.ldexp(value, -unit)), unit), value)


@cache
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


def loop_trips(exprs: Iterable[Expr]) -> int:
    """A bound on how often evaluating each of these goes round a loop inside an op."""
    return sum(_trips(expr) for expr in exprs if isinstance(expr, Apply))


def _trips(expr: Apply) -> int:
    trips = _FLOAT_TRIPS if is_float(expr.dtype) else _INTEGER_TRIPS
    return trips.get(expr.op, (0, 0))[expr.dtype.itemsize == 8]


def loads_under(*roots: Expr) -> list[Load]:
    """Each once, and after the loads that give its indices."""
    return [expr for expr in walk(roots) if isinstance(expr, Load)]


def addressing(node: Node) -> tuple[Expr, ...]:
    """Every expression on which one of the node's addresses, or its guard, depends."""
    indices = [child for access in node.accesses for child in access.children]
    return walk([*indices, node.guard] if node.guard else indices)


def any_steps(exprs: Iterable[Expr]) -> bool:
    """Whether any of these, not counting their children, moves with the iteration of a loop."""
    return any((e.access if isinstance(e, Load) else e).step for e in exprs if isinstance(e, Load | Index))


def touched_bytes(access: Access, sizes: Sequence[int]) -> int:
    """In one iteration, counting a broadcast element once."""
    axes = {axis for axis, stride in enumerate(access.strides) if stride}
    if access.lookups:
        axes |= varying_axes(access.children)
    return math.prod(sizes[axis] for axis in axes) * access.storage.dtype.itemsize


def varying_axes(roots: Iterable[Expr]) -> set[int]:
    """The axes along which any of these may change."""
    axes = set()
    for expr in walk(roots):
        if isinstance(expr, (Load, Index)):
            strides = expr.access.strides if isinstance(expr, Load) else expr.strides
            axes.update([axis for axis, stride in enumerate(strides) if stride])
    return axes
