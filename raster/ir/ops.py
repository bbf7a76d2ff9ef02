"""The op table. A primitive is spelt by each code generator; a composite is defined here from other ops."""

from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from raster.errors import RasterTypeError
from raster.ir.dtypes import BOOL, FLOAT32, INT8, NAMES, DType, Scalar, is_float, promote


class Domain(Enum):
    """What an op makes of the promotion of its sources."""

    ANY = "any dtype"
    NUMBER = "integers or floats"  # bool is refused
    COUNT = "integers or floats, bool as int8"
    FLOAT = "floats"  # bool and integers become float32
    BITS = "integers or bool"
    SHIFT = "integers, bool as int8"
    TRUTH = "truth values"  # each source becomes bool


class Op(NamedTuple):
    arity: int
    domain: Domain
    predicate: bool = False  # the result is bool
    cost: int = 1  # rough instructions an element
    # A composite: called with a namespace of every op plus `where`, then its sources, already widened.
    # Python numbers in it take the sources' dtype.
    define: Callable[..., Any] | None = None


ANY, NUMBER, COUNT, FLOAT, BITS, SHIFT, TRUTH = Domain


def _gelu_tanh(f: Any, x: Any) -> Any:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
    inner = f.multiply(x, f.add(1, f.multiply(0.044715, f.square(x))))
    return f.multiply(x, f.sigmoid(f.multiply(1.5957691216057308, inner)))


def _logaddexp(f: Any, a: Any, b: Any) -> Any:
    gap = f.where(f.equal(a, b), 0, f.abs(f.subtract(a, b)))  # equal infinities have no difference
    return f.add(f.maximum(a, b), f.log1p(f.exp(f.negative(gap))))


def _round_half_away(f: Any, x: Any) -> Any:
    whole = f.trunc(x)
    return f.where(f.less(f.abs(f.subtract(x, whole)), 0.5), whole, f.add(whole, f.copysign(1, x)))


_TRANSCENDENTAL = (
    "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "erf erfc erfinv sigmoid"
)

# Starts the name of every op that joins this table, since a program may have registered any other name.
LATER = "rs_"

OPS: dict[str, Op] = {
    # Unary primitives.
    "abs": Op(1, ANY),
    "negative": Op(1, NUMBER),
    "sign": Op(1, NUMBER),
    "floor": Op(1, ANY),
    "ceil": Op(1, ANY),
    "trunc": Op(1, ANY),
    "round": Op(1, ANY),
    "bitwise_invert": Op(1, BITS),
    "signbit": Op(1, FLOAT, predicate=True),
    "isnan": Op(1, FLOAT, predicate=True),
    "isinf": Op(1, FLOAT, predicate=True),
    "sqrt": Op(1, FLOAT, cost=8),
    "rsqrt": Op(1, FLOAT, cost=8),
    **{name: Op(1, FLOAT, cost=24) for name in _TRANSCENDENTAL.split()},
    # Binary primitives.
    "add": Op(2, ANY),
    "subtract": Op(2, NUMBER),
    "multiply": Op(2, ANY),
    "divide": Op(2, FLOAT, cost=8),
    "minimum": Op(2, ANY),
    "maximum": Op(2, ANY),
    "floor_divide": Op(2, COUNT, cost=64),
    "trunc_divide": Op(2, COUNT, cost=24),
    "remainder": Op(2, COUNT, cost=64),
    "fmod": Op(2, COUNT, cost=64),
    "pow": Op(2, COUNT, cost=64),
    "atan2": Op(2, FLOAT, cost=24),
    "hypot": Op(2, FLOAT, cost=24),
    "copysign": Op(2, FLOAT),
    "nextafter": Op(2, FLOAT, cost=8),
    "bitwise_and": Op(2, BITS),
    "bitwise_or": Op(2, BITS),
    "bitwise_xor": Op(2, BITS),
    "bitwise_left_shift": Op(2, SHIFT),
    "bitwise_right_shift": Op(2, SHIFT),
    "equal": Op(2, ANY, predicate=True),
    "not_equal": Op(2, ANY, predicate=True),
    "less": Op(2, ANY, predicate=True),
    "less_equal": Op(2, ANY, predicate=True),
    # Composites.
    "positive": Op(1, NUMBER, define=lambda f, x: x),
    "square": Op(1, COUNT, define=lambda f, x: f.multiply(x, x)),
    "reciprocal": Op(1, FLOAT, define=lambda f, x: f.divide(1, x)),
    "isfinite": Op(1, FLOAT, predicate=True, define=lambda f, x: f.less(f.abs(x), float("inf"))),
    "round_half_away": Op(
        1, ANY, define=lambda f, x: _round_half_away(f, x) if is_float(x.dtype) else f.round(x)
    ),
    "relu": Op(1, ANY, define=lambda f, x: f.maximum(x, 0)),
    "silu": Op(1, FLOAT, define=lambda f, x: f.multiply(x, f.sigmoid(x))),
    "softplus": Op(1, FLOAT, define=lambda f, x: f.logaddexp(x, 0)),
    "hardswish": Op(
        1, FLOAT, define=lambda f, x: f.multiply(x, f.multiply(f.minimum(f.relu(f.add(x, 3)), 6), 1 / 6))
    ),
    "gelu": Op(
        1, FLOAT, define=lambda f, x: f.multiply(f.multiply(x, 0.5), f.erfc(f.multiply(x, -(0.5**0.5))))
    ),
    "gelu_tanh": Op(1, FLOAT, define=_gelu_tanh),
    "logical_not": Op(1, TRUTH, predicate=True, define=lambda f, x: f.bitwise_invert(x)),
    "logical_and": Op(2, TRUTH, predicate=True, define=lambda f, a, b: f.bitwise_and(a, b)),
    "logical_or": Op(2, TRUTH, predicate=True, define=lambda f, a, b: f.bitwise_or(a, b)),
    "logical_xor": Op(2, TRUTH, predicate=True, define=lambda f, a, b: f.bitwise_xor(a, b)),
    "greater": Op(2, ANY, predicate=True, define=lambda f, a, b: f.less(b, a)),
    "greater_equal": Op(2, ANY, predicate=True, define=lambda f, a, b: f.less_equal(b, a)),
    "squared_difference": Op(2, NUMBER, define=lambda f, a, b: f.square(f.subtract(a, b))),
    "logaddexp": Op(2, FLOAT, define=_logaddexp),
}

FOLDS = ("add", "subtract", "multiply", "minimum", "maximum")
_EXAMPLES: dict[type, Scalar] = {bool: False, int: 0, float: 0.0}  # a scalar's value plays no part


def signature(name: str, sources: tuple[DType | Scalar, ...], dst: DType) -> tuple[DType, DType]:
    """The dtype that the op's sources are converted to, and the dtype of its result.

    `dst` matters only where every source is a Python scalar: they then promote with it.
    """
    return _signature(name, dst, *[_EXAMPLES.get(type(source), source) for source in sources])


@lru_cache(maxsize=None, typed=True)
def _signature(name: str, dst: DType, *sources: DType | Scalar) -> tuple[DType, DType]:
    op = OPS[name]
    only_scalars = all(isinstance(source, Scalar) for source in sources)
    dtype = promote(*sources, dst) if only_scalars else promote(*sources)
    if op.domain is TRUTH:
        dtype = BOOL
    elif op.domain is FLOAT and not is_float(dtype):
        dtype = FLOAT32
    elif op.domain in (COUNT, SHIFT) and dtype == BOOL:
        dtype = INT8
    elif (op.domain is NUMBER and dtype == BOOL) or (op.domain in (BITS, SHIFT) and is_float(dtype)):
        raise RasterTypeError(f"{name} takes {op.domain.value}, but its sources promote to {NAMES[dtype]}")
    return dtype, BOOL if op.predicate else dtype
