"""The reference's arithmetic: what every conversion and every op gives, in NumPy.

Floats are evaluated in float64 and rounded once. Composite ops are defined afresh here, so that a mistake
in the op table's definitions shows as a disagreement.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raster.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType, Scalar, is_bfloat16, is_float, is_integer, widen

Array = NDArray[Any]


def convert(values: Array, dtype: DType) -> Array:
    """A cast. Floats round to nearest even, integers wrap, and floats saturate into integers."""
    if values.dtype == dtype:
        return values
    values = exact(values)
    if dtype == BOOL:
        return values != 0
    if is_bfloat16(dtype):
        return _to_odd_float32(values).astype(dtype)
    if is_integer(dtype) and is_float(values.dtype):
        limits = np.iinfo(dtype)
        # As a float, a 64-bit maximum rounds up and out of range, so it cannot be clipped to.
        too_large = values >= float(limits.max)
        inside = np.where(too_large | np.isnan(values), 0, np.maximum(values, float(limits.min)))
        return np.where(too_large, dtype.type(limits.max), inside.astype(dtype))
    return values.astype(dtype)


def exact(values: Array) -> Array:
    """The same numbers in the form that the reference computes with: floats as float64, bools as 0 or 1."""
    if values.dtype == BOOL:
        return values.view(np.uint8) != 0
    return values.astype(FLOAT64) if is_float(values.dtype) else values


def scalar(value: Scalar, dtype: DType) -> Array:
    """A Python scalar as a one-element array."""
    too_wide = not isinstance(value, float) and not -(2**63) <= value < 2**64
    return convert(np.array([float(value) if too_wide else value]), dtype)


def _to_odd_float32(values: Array) -> Array:
    # ml_dtypes reaches bfloat16 through float32, and rounding twice can land on the wrong side of a tie.
    # Cutting towards zero and setting the last bit where anything was lost keeps the second rounding right.
    if is_integer(values.dtype) and values.itemsize == 8:
        lost = values & 0x7FF
        shortened = (values - lost) | ((lost != 0).astype(values.dtype) << 11)  # the same trick, to 53 bits
        values = np.where(np.abs(values.astype(FLOAT64)) >= 2.0**53, shortened, values)
    wide = values.astype(FLOAT64)
    near = wide.astype(FLOAT32)
    return ((near.view(np.uint32) - (np.abs(near) > np.abs(wide))) | (near != wide)).view(FLOAT32)


def apply(op: str, sources: list[Array], result: DType) -> Array:
    """An op on sources of one dtype."""
    if op not in _IN_OWN_PRECISION:
        sources = [exact(source) for source in sources]
    return convert(FUNCTIONS[op](*sources), result)


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return np.vectorize(function, otypes=[np.float64])


def _erfinv(x: float) -> float:
    if not abs(x) < 1:
        return math.copysign(math.inf, x) if abs(x) == 1 else math.nan
    y = -NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2)
    if abs(x) < 0.5:  # 1 - x has lost the low digits of a small x; a step of Newton's method restores them
        y -= (math.erf(y) - abs(x)) * math.exp(y * y) * math.sqrt(math.pi) / 2
    return math.copysign(y, x)


def _floats_only(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if is_float(x.dtype) else x


def _circular(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """glibc's float64 forms lose up to 17 bits at a large argument that is nearly a multiple of pi / 2."""

    def accurate(x: Array) -> Array:
        result, large = np.array(function(x)), np.abs(x) > 2.0**26
        result[large] = function(x[large].astype(np.longdouble))
        return result

    return accurate


def _round_half_away(x: Array) -> Array:
    fraction, whole = np.modf(x)
    return np.copysign(np.abs(whole) + (np.abs(fraction) >= 0.5), x)


def _trunc_divide(a: Array, b: Array) -> Array:
    if is_integer(a.dtype):
        return (a - np.fmod(a, b)) // b
    return np.trunc(_widened(a) / _widened(b))  # the quotient is rounded before it is cut: 1 / 0.1 gives 10


def _widened(values: Array) -> Array:
    return values.astype(widen(values.dtype))


def _pow(a: Array, b: Array) -> Array:
    if is_float(a.dtype):
        return np.power(a, b)
    negative = b < 0
    power = np.power(a, np.where(negative, b & 1, b))
    return np.where(negative & (np.abs(a) != 1), 0, power)


def _nextafter(a: Array, b: Array) -> Array:
    return np.where(a == b, b, np.nextafter(a, b))  # NumPy's float16 keeps a's zero


def _gelu_tanh(x: Array) -> Array:
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return x / (1 + np.exp(-2 * inner))  # x * (1 + tanh(inner)) / 2, without the cancellation


_AS_IN_NUMPY = """
    abs negative positive sign square sqrt reciprocal signbit isnan isinf isfinite bitwise_invert logical_not
    exp expm1 log log1p log2 log10 asin acos atan sinh cosh tanh asinh acosh atanh
    add subtract multiply divide minimum maximum floor_divide remainder fmod
    atan2 hypot copysign logaddexp logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    equal not_equal less less_equal greater greater_equal
"""
# These are defined by the roundings of their own dtype, so they are not evaluated in float64.
_IN_OWN_PRECISION = ("nextafter", "trunc_divide", "squared_difference")

FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: _circular(getattr(np, name)) for name in ("sin", "cos", "tan")},
    "floor": _floats_only(np.floor),
    "ceil": _floats_only(np.ceil),
    "trunc": _floats_only(np.trunc),
    "round": _floats_only(np.rint),
    "round_half_away": _floats_only(_round_half_away),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _each(math.erf),
    "erfc": _each(math.erfc),
    "erfinv": _each(_erfinv),
    "relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "hardswish": lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    "gelu": lambda x: x / 2 * FUNCTIONS["erfc"](-x / math.sqrt(2)),
    "gelu_tanh": _gelu_tanh,
    "trunc_divide": _trunc_divide,
    "pow": _pow,
    "nextafter": _nextafter,
    "squared_difference": lambda a, b: np.square(_widened(a) - _widened(b)),
}
