"""Transcendental functions. The common float32 ones are branch-free, so they run a vector at a time."""

import math
from collections.abc import Callable, Sequence

from raster.codegen.numba.emit.values import Value, greatest, least, select, together, vector_of
from raster.ir.dtypes import FLOAT32, FLOAT64, INT32


def transcendental(name: str, *operands: Value) -> Value:
    if name == "erfinv":
        return _lane_by_lane(lambda x: _erfinv(x.to(FLOAT64)).to(x.dtype), *operands)
    if operands[0].dtype == FLOAT32 and name in _FLOAT32:
        return _FLOAT32[name](*operands)
    symbol = name + "f" if operands[0].dtype == FLOAT32 else name
    return _lane_by_lane(lambda x, *others: x.call(symbol, *others), *operands)


def _lane_by_lane(function: Callable[..., Value], *operands: Value) -> Value:
    lanes = together(*operands)[0].lanes
    return vector_of([function(*(x.lane(n) for x in operands)) for n in range(lanes)])


def _fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.intrinsic("fmuladd", b, c)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Highest power first."""
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = _fma(total, x, coefficient)
    return total


_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits
_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH


def _reduced(x: Value) -> tuple[Value, Value]:
    """`n` and `m` such that exp(x) = 2**n * (1 + m)."""
    shifted = _fma(x, math.log2(math.e), _ROUNDER)
    n = shifted - _ROUNDER
    r = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(power) for power in range(7, 1, -1)])
    return shifted.view(INT32) - 0x4B400000, _fma(series, r * r, r)


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).view(FLOAT32)


def _exp(x: Value) -> Value:
    n, m = _reduced(least(greatest(x, -105), 89))
    half = n >> 1  # in two steps, to reach the subnormals and infinity
    return (m + 1) * _power_of_two(half) * _power_of_two(n - half)


def _tanh(x: Value) -> Value:
    n, m = _reduced(least(abs(x), 10) * 2)
    scale = _power_of_two(n)
    grown = _fma(m, scale, scale - 1)  # exp(2x) - 1, with no cancellation near 0
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _erfinv(x: Value) -> Value:
    size = abs(x)
    small = size < 0.5
    # Winitzki's estimate, or the series where that cancels; then Halley's method triples the digits.
    log = ((1 - size) * (1 + size)).call("log")
    middle = log * 0.5 + 2 / (math.pi * 0.147)
    estimate = ((middle * middle - log / 0.147).intrinsic("sqrt") - middle).intrinsic("sqrt")
    slope = math.sqrt(math.pi) / 2
    y = select(small, size * slope * (size * size * (math.pi / 12) + 1), estimate)
    for _ in range(3):
        error = select(small, y.call("erf") - size, (1 - size) - y.call("erfc"))
        step = error * slope * (y * y).call("exp")
        y = y - step / (y * step + 1)
    return select(size.equals(1), math.inf, y).intrinsic("copysign", x)


_FLOAT32: dict[str, Callable[..., Value]] = {"exp": _exp, "tanh": _tanh}
