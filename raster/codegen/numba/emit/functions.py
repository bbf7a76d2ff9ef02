"""Transcendental functions. The common ones are branch-free, so they run a vector at a time.

The rest go to the C library, lane by lane. A lane's result never depends on its neighbours.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from raster.codegen.numba.emit import processor
from raster.codegen.numba.emit.control import Variable, when
from raster.codegen.numba.emit.values import (
    Operand,
    Value,
    greatest,
    joined,
    least,
    select,
    together,
    vector_of,
)
from raster.ir.dtypes import FLOAT32, FLOAT64, INT16, INT32, INT64, DType


class _Format(NamedTuple):
    bits: DType
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    ln2: tuple[float, float]  # a head so short that its multiples are exact, and the rest


_FORMATS = {
    FLOAT32: _Format(INT32, 23, 127, 7, 4, (0.693359375, math.log(2) - 0.693359375)),
    FLOAT64: _Format(INT64, 52, 1023, 13, 10, (0.6931471803691238, 1.9082149292705877e-10)),
}
_HALF_PI = (1.5707963267341256, 6.077100506506192e-11)  # split like ln2
_LONG_DOUBLES = {63: "x86_fp80", 112: "fp128"}  # by their bits of fraction
_ERFC_ENDS = 10.25  # from here on it is 0 in float32


def transcendental(name: str, *operands: Value) -> Value:
    own = _ANY_WIDTH.get(name) or (_FLOAT32 if operands[0].dtype == FLOAT32 else _FLOAT64).get(name)
    return own(*operands) if own else _library(name, *operands)


def _library(name: str, *operands: Value) -> Value:
    symbol = name + "f" if operands[0].dtype == FLOAT32 else name
    first, *others = together(*operands)
    return vector_of([first.lane(n).call(symbol, *(x.lane(n) for x in others)) for n in range(first.lanes)])


def _fma(a: Value, b: Operand, c: Operand) -> Value:
    return a.intrinsic("fmuladd", b, c)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first. In pairs, since the time goes in waiting for one product after another."""
    terms = [x.like(coefficient) for coefficient in coefficients[1:]]
    power = x
    while len(terms) > 1:
        pairs = [_fma(high, power, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, power = pairs + terms[2 * len(pairs) :], power * power
    return _fma(terms[0], x, coefficients[0])  # the largest term joins last, and rounds once


def _nearest_multiple(x: Value, unit: tuple[float, float]) -> tuple[Value, Value]:
    """The integer `n` nearest to `x / unit`, and `x - n * unit`."""
    form = _FORMATS[x.dtype]
    rounder = x.like(1.5 * 2**form.mantissa)  # adding it leaves an integer in the low bits
    shifted = _fma(x, 1 / sum(unit), rounder)
    n = shifted - rounder
    return shifted.view(form.bits) - rounder.view(form.bits), _fma(n, -unit[1], _fma(n, -unit[0], x))


def _split_exp(x: Value, tail: Value | None = None) -> tuple[Value, Value]:
    """`n` and `m` such that exp(x + tail) = 2**n * (1 + m)."""
    form = _FORMATS[x.dtype]
    n, r = _nearest_multiple(x, form.ln2)
    r = r if tail is None else r + tail
    series = _polynomial(r, [1 / math.factorial(power) for power in range(2, form.exp_terms + 1)])
    return n, _fma(series, r * r, r)


def _power_of_two(n: Value, dtype: DType) -> Value:
    return ((n + _FORMATS[dtype].bias) << _FORMATS[dtype].mantissa).view(dtype)


def _scaled(x: Value, n: Value) -> Value:
    """x * 2**n, in two steps so as to reach the subnormals and infinity. AVX-512 gets the same in one."""
    if x.dtype == FLOAT32 and x.lanes in (16, 32) and processor.has("avx512f"):
        return joined([_scalef(x.part(i, i + 16), n.part(i, i + 16)) for i in range(0, x.lanes, 16)])
    return x * _power_of_two(n >> 1, x.dtype) * _power_of_two(n - (n >> 1), x.dtype)


def _scalef(x: Value, n: Value) -> Value:
    every_lane, usual_rounding = Value.constant(x.builder, -1, INT16), Value.constant(x.builder, 4, INT32)
    return x.call("llvm.x86.avx512.mask.scalef.ps.512", n.to(FLOAT32), x, every_lane, usual_rounding)


def _exp(x: Value) -> Value:
    limit = _FORMATS[x.dtype].bias * 0.9  # beyond it the result is 0 or infinite
    n, m = _split_exp(least(greatest(x, -limit), limit))
    return _scaled(m + 1, n)


def _small_expm1(x: Value) -> Value:
    n, m = _split_exp(x)
    scale = _power_of_two(n, x.dtype)
    return _fma(m, scale, scale - 1)


def _expm1(x: Value) -> Value:
    return select(x > 40, _exp(x), select(x.equals(0), x, _small_expm1(greatest(x, -40))))


def _tanh(x: Value) -> Value:
    grown = _small_expm1(least(abs(x), 20) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _split_log(x: Value) -> tuple[Value, Value]:
    """`n` and `rest` such that log(x) = n * log(2) + rest."""
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = select(subnormal, x * 2.0**form.mantissa, x).view(form.bits)
    n = (bits - x.like(math.sqrt(0.5)).view(form.bits)) >> form.mantissa
    f = (bits - (n << form.mantissa)).view(x.dtype) - 1
    s = f / (f + 2)  # log(1 + f) = 2 * atanh(s)
    series = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    extreme = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    rest = select((x > 0) & (x < math.inf), _fma(s, series - f, f), extreme)
    return n.to(INT32).to(x.dtype) - select(subnormal, x.like(form.mantissa), 0), rest


def _log(x: Value) -> Value:
    n, rest = _split_log(x)
    head, tail = _FORMATS[x.dtype].ln2
    return _fma(n, head, _fma(n, tail, rest))


def _log2(x: Value) -> Value:
    n, rest = _split_log(x)
    return _fma(rest, math.log2(math.e), n)


def _log1p(x: Value) -> Value:
    rounded = x + 1
    lost = select((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return select(rounded.equals(1), x, _log(rounded) + lost)


def _sine(name: str, x: Value) -> Value:
    """sin or cos. Only an argument too large for the short reduction takes a branch."""
    quarters, wide = _nearest_multiple(x.to(FLOAT64), _HALF_PI)
    quarters, r = quarters.to(INT32) + (name == "cos"), wide.to(FLOAT32)
    odd, even = ([(-1) ** k / math.factorial(2 * k + first) for k in range(6 - first)] for first in (1, 0))
    size = select((quarters & 1).equals(0), r * _polynomial(r * r, odd), _polynomial(r * r, even))
    result, large = Variable(select((quarters & 2).equals(0), size, -size)), abs(x) > 2.0**17
    with when(large.any(), likely=False):
        result.set(select(large, _library(name, x), result.get()))
    return select(x.equals(0), x, result.get()) if name == "sin" else result.get()


class _LongDouble(ir.Type):
    def _to_string(self) -> str:
        return _LONG_DOUBLES[np.finfo(np.longdouble).nmant]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LongDouble)

    def __hash__(self) -> int:
        return hash(_LongDouble)


def _long_library(name: str, x: Value) -> Value:
    builder, kind, symbol = x.builder, _LongDouble(), name + "l"
    function = builder.module.globals.get(symbol)
    function = function or ir.Function(builder.module, ir.FunctionType(kind, [kind]), symbol)
    calls = (builder.call(function, [builder.fpext(x.lane(n).llvm, kind)]) for n in range(x.lanes))
    return vector_of([x.made(builder.fptrunc(call, ir.DoubleType())) for call in calls])


def _circular(name: str, x: Value) -> Value:
    """glibc's float64 forms lose up to 17 bits at a large argument that is nearly a multiple of pi / 2."""
    first = _library(name, x)
    result, near = Variable(first), (abs(x) > 2.0**26) & ((abs(first) < 2.0**-26) | (abs(first) > 2.0**26))
    with when(near.any(), likely=False):
        result.set(select(near, _long_library(name, x), first))
    return result.get()


@cache
def _erfcx_coefficients() -> list[float]:
    """exp(x * x) * erfc(x) * (x + 2), as a polynomial in (x - 2) / (x + 2)."""

    def target(u: float) -> float:
        x = 2 * (1 + u) / (1 - u)
        return math.exp(x * x) * math.erfc(x) * (x + 2)

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(target), 10, (-1, 1 - 4 / (_ERFC_ENDS + 2)))
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


def _erfc(x: Value) -> Value:
    size = least(abs(x), _ERFC_ENDS)
    head = (size.view(INT32) & ~0xFFF).view(FLOAT32)  # its square is exact
    n, m = _split_exp(-(head * head), (head - size) * (head + size))
    factor = _polynomial((size - 2) / (size + 2), _erfcx_coefficients()) / (size + 2)
    upper = _scaled(_fma(factor, m, factor), n)
    return select(x < 0, 2 - upper, select(x.equals(0), 1, upper))


def _erf(x: Value) -> Value:
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(9)]
    return select(abs(x) < 0.8, x * _polynomial(x * x, series), (1 - _erfc(abs(x))).intrinsic("copysign", x))


def _erfinv(x: Value) -> Value:
    size = abs(x).to(FLOAT64)
    small = size < 0.5
    # Winitzki's estimate, or the series where that cancels; then Halley's method triples the digits.
    log = _log((1 - size) * (1 + size))
    middle = log * 0.5 + 2 / (math.pi * 0.147)
    estimate = ((middle * middle - log / 0.147).intrinsic("sqrt") - middle).intrinsic("sqrt")
    slope = math.sqrt(math.pi) / 2
    y = select(small, size * slope * (size * size * (math.pi / 12) + 1), estimate)
    for _ in range(3 if x.dtype == FLOAT64 else 2):
        error = select(small, _library("erf", y) - size, (1 - size) - _library("erfc", y))
        step = error * slope * _exp(y * y)
        y = y - step / (y * step + 1)
    return select(size.equals(1), math.inf, y).to(x.dtype).intrinsic("copysign", x)


_ANY_WIDTH: dict[str, Callable[[Value], Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "erfinv": _erfinv,
}
_FLOAT32: dict[str, Callable[[Value], Value]] = {
    "sin": partial(_sine, "sin"),
    "cos": partial(_sine, "cos"),
    "erf": _erf,
    "erfc": _erfc,
}
_FLOAT64: dict[str, Callable[[Value], Value]] = {
    name: partial(_circular, name)
    for name in ("sin", "cos", "tan")
    if np.finfo(np.longdouble).nmant in _LONG_DOUBLES
}
