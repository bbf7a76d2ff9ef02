"""The primitives of the op table."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from raster.codegen.numba.emit.casts import pack, unpack
from raster.codegen.numba.emit.control import Loop, Variable
from raster.codegen.numba.emit.functions import transcendental
from raster.codegen.numba.emit.values import Value, greatest, isnan, least, select, together
from raster.ir.dtypes import BOOL, DType
from raster.ir.ops import OPS

Table = dict[str, Callable[..., Value]]


def compute(op: str, dtype: DType, *held: Value) -> Value:
    """`op` of values that are held as `dtype`."""
    if op == "nextafter":
        return _nextafter(dtype, *held)
    operands = [unpack(x, dtype) for x in held]
    table = {"b": _BOOLS, "f": _FLOATS}.get(operands[0].dtype.kind, _INTEGERS)
    function = table.get(op) or _COMMON.get(op) or partial(transcendental, op)
    return pack(function(*operands), BOOL if OPS[op].predicate else dtype)


def _bits(x: Value, kind: str = "i") -> Value:
    return x.view(np.dtype(f"{kind}{x.dtype.itemsize}"))


def _nextafter(dtype: DType, start: Value, goal: Value) -> Value:
    """A step in the bits of `dtype` itself, which for 16-bit floats is not a step in float32."""
    a, b = unpack(start, dtype), unpack(goal, dtype)
    bits = _bits(start)
    tiniest = (_bits(goal) & -(1 << (8 * dtype.itemsize - 1))) | 1
    stepped = select(a.equals(0), tiniest, select((a < b) ^ (a < 0), bits + 1, bits - 1))
    return select(isnan(a), start, select(a.equals(b) | isnan(b), goal, stepped.view(start.dtype)))


def _rounded_up(remainder: Value, divisor: Value) -> Value:
    """Whether the truncated quotient that left this remainder lies above the true one."""
    return ~remainder.equals(0) & ((remainder < 0) ^ (divisor < 0))


def _safe_divisor(b: Value) -> Value:
    """1 in place of the divisors that can trap: 0, and -1 under the most negative integer."""
    return select(b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0), 1, b)


def _integer_quotient(a: Value, b: Value) -> Value:
    divisor = _safe_divisor(b)
    return select(divisor.equals(b), a // divisor, a * b)


def _integer_fmod(a: Value, b: Value) -> Value:
    return a % _safe_divisor(b)


def _integer_floor_divide(a: Value, b: Value) -> Value:
    return _integer_quotient(a, b) - _rounded_up(_integer_fmod(a, b), b).to(a.dtype)


def _integer_remainder(a: Value, b: Value) -> Value:
    rest = _integer_fmod(a, b)
    return select(_rounded_up(rest, b), rest + b, rest)


def _integer_pow(a: Value, b: Value) -> Value:
    a, b, one = together(a, b, a.like(1))
    result, base, exponent = Variable(one), Variable(a), Variable(_bits(select(b < 0, b & 1, b), "u"))
    with Loop(a.builder) as loop:
        loop.only_while((exponent.get() > 0).any())
        result.set(result.get() * select((exponent.get() & 1).equals(1), base.get(), 1))
        base.set(base.get() * base.get())
        exponent.set(exponent.get() >> 1)
    return select((b < 0) & ~abs(a).equals(1), 0, result.get())


def _shift(shift: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    top = 8 * a.dtype.itemsize - 1
    count = _bits(b, "u")
    shifted = shift(a, least(count, top).view(a.dtype))
    return select(count > top, shift(shifted, a.like(1)), shifted)


def _float_remainder(a: Value, b: Value) -> Value:
    rest = a % b
    return select(rest.equals(0), rest.intrinsic("copysign", b), select(_rounded_up(rest, b), rest + b, rest))


def _float_floor_divide(a: Value, b: Value) -> Value:
    """Python's: the quotient that goes with `remainder`, which floor(a / b) is not always."""
    rest, ratio = a % b, a / b
    near = (a - rest) / b - _rounded_up(rest, b).to(a.dtype)
    whole = near.intrinsic("floor")
    whole = select(near - whole > 0.5, whole + 1, whole)
    return select(b.equals(0), ratio, select(near.equals(0), a.like(0).intrinsic("copysign", ratio), whole))


def _sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, select(x.equals(0), 0, x)))


_COMMON: Table = {
    "abs": abs,
    "negative": operator.neg,
    "sign": _sign,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda x: x),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": least,
    "maximum": greatest,
    "bitwise_invert": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "equal": lambda a, b: a.equals(b),
    "not_equal": lambda a, b: ~a.equals(b),
    "less": operator.lt,
    "less_equal": operator.le,
}
_BOOLS: Table = {"add": operator.or_}
_INTEGERS: Table = {
    "trunc_divide": _integer_quotient,
    "floor_divide": _integer_floor_divide,
    "fmod": _integer_fmod,
    "remainder": _integer_remainder,
    "pow": _integer_pow,
    "bitwise_left_shift": partial(_shift, operator.lshift),
    "bitwise_right_shift": partial(_shift, operator.rshift),
}
_FLOATS: Table = {
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "round": lambda x: x.intrinsic("rint"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "sigmoid": lambda x: 1 / (transcendental("exp", -x) + 1),
    "signbit": lambda x: _bits(x) < 0,
    "isnan": isnan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "minimum": lambda a, b: select(isnan(b), b, least(a, b)),
    "maximum": lambda a, b: select(isnan(b), b, greatest(a, b)),
    "copysign": lambda a, b: a.intrinsic("copysign", b),
    "divide": operator.truediv,
    "trunc_divide": lambda a, b: (a / b).intrinsic("trunc"),
    "floor_divide": _float_floor_divide,
    "fmod": operator.mod,
    "remainder": _float_remainder,
}
