"""Elementwise ops and casts."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

import raster as rs
from raster.errors import UnsupportedError
from raster.ir.dtypes import FLOAT64, DType, is_float, is_integer
from raster.onnx.ops.common import alike, as_float, chosen, positions, widened
from raster.onnx.registry import Array, Like, op
from raster.onnx.tensors import dtype_of

_NAMED_ALIKE = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Reciprocal Relu "
    "Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh"
)
_UNARY = {
    **{name: getattr(rs, name.lower()) for name in _NAMED_ALIKE.split()},
    "BitwiseNot": rs.bitwise_invert,
    "Neg": rs.negative,
    "Not": rs.logical_not,
}
_BINARY = {
    "Add": rs.add,
    "And": rs.logical_and,
    "BitwiseAnd": rs.bitwise_and,
    "BitwiseOr": rs.bitwise_or,
    "BitwiseXor": rs.bitwise_xor,
    "Div": lambda a, b: a / b if is_float(a.dtype) else rs.trunc_divide(a, b),
    "Equal": rs.equal,
    "Greater": rs.greater,
    "GreaterOrEqual": rs.greater_equal,
    "Less": rs.less,
    "LessOrEqual": rs.less_equal,
    "Mul": rs.multiply,
    "Or": rs.logical_or,
    "Sub": rs.subtract,
    "Xor": rs.logical_xor,
}
_VARIADIC = {"Max": rs.maximum, "Min": rs.minimum, "Sum": rs.add}


def _unary(function: Callable[..., Array]) -> Callable[..., Array]:
    def apply(x: Array) -> Array:
        y = function(x)
        return y.astype(x.dtype, copy=False) if is_float(y.dtype) else y  # Erf once took integers

    return apply


def _binary(function: Callable[..., Array]) -> Callable[..., Array]:
    def apply(a: Array, b: Array) -> Array:
        return function(*alike(a, b))

    return apply


def _variadic(function: Callable[..., Array]) -> Callable[..., Array]:
    def apply(first: Array, *others: Array) -> Array:
        return reduce(function, alike(first, *others))

    return apply


for _wrap, _table in (_unary, _UNARY), (_binary, _BINARY), (_variadic, _VARIADIC):
    for _name, _function in _table.items():
        op(_name)(_wrap(_function))


@op("Mean")
def mean(first: Array, *others: Array) -> Array:
    total = reduce(rs.add, map(widened, alike(first, *others)))
    return (total / (1 + len(others))).astype(first.dtype, copy=False)


@op("Mod")
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return (rs.fmod if fmod else rs.remainder)(*alike(a, b))


@op("BitShift")
def bit_shift(a: Array, b: Array, *, direction: str) -> Array:
    shifts = {"LEFT": rs.bitwise_left_shift, "RIGHT": rs.bitwise_right_shift}
    return chosen("direction", direction, shifts)(*alike(a, b))


@op("Pow")
def power(x: Array, exponent: Any) -> Array:
    # Exporters write squares and cubes this way, and a product is much cheaper than a power.
    is_one_number = isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= x.ndim
    if is_one_number and exponent.item() in (2, 3):
        return reduce(rs.multiply, [widened(x)] * int(exponent.item())).astype(x.dtype, copy=False)
    base = x.astype(FLOAT64) if is_integer(x.dtype) and is_float(exponent.dtype) else widened(x)
    if _holds(base.dtype, exponent):
        result = rs.pow(base, rs.astype(exponent, base.dtype))
    elif is_float(base.dtype) and is_integer(exponent.dtype):
        # Rounding it would lose the sign. `rest` is even, and exact unless the power is 0, 1 or infinite.
        low = rs.fmod(exponent, 2048)
        rest = rs.subtract(exponent, low)
        result = rs.pow(base, low.astype(base.dtype)) * rs.pow(base, rest.astype(base.dtype))
    else:
        result = rs.pow(base.astype(exponent.dtype), exponent)
    return result.astype(x.dtype, copy=False)


def _holds(dtype: DType, values: Any) -> bool:
    """Whether converting them to this dtype, of 32 or 64 bits, surely changes none."""
    if values.dtype == dtype or values.dtype.itemsize < dtype.itemsize:
        return True
    if not isinstance(values, np.ndarray):
        return False
    with np.errstate(over="ignore"):
        return bool(values.astype(dtype).tolist() == values.tolist())


@op("IsInf")
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return rs.isinf(x) & rs.where(x < 0, bool(detect_negative), bool(detect_positive))


@op("Clip")
def clip(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    return rs.clip(x, min, max).reshape(x.shape)  # exporters give bounds the shape (1,) too


@op("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    """ONNX's body turns a scalar into a vector."""
    return rs.where(x > 0, x, alpha * rs.expm1(widened(x) / alpha)).astype(x.dtype, copy=False)


@op("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    """ONNX's body rounds both attributes to an integer input's dtype."""
    wide = as_float(x, FLOAT64)
    y = rs.where(wide < -lambd, wide + bias, rs.where(wide > lambd, wide - bias, 0))
    return y.astype(x.dtype, copy=False)


@op("Where")
def where(condition: Array, a: Array, b: Array) -> Array:
    return rs.where(condition, *alike(a, b))


@op("Cast", since=6)
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    """The other attributes matter only to 8-bit floats."""
    return x.astype(dtype_of(to), copy=False)


@op("CastLike")
def cast_like(x: Array, like: Like, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return x.astype(like.dtype, copy=False)


@op("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    diagonal, k = positions(x.shape, -1) - positions(x.shape, -2), 0 if k is None else k.reshape(())
    return rs.where(diagonal >= k if upper else diagonal <= k, x, rs.zeros((), x.dtype))


@op("Dropout", since=7, limits="not while training, unless the ratio is 0")
def dropout(
    x: Array, ratio: float | None = None, training_mode: bool | None = None, *, seed: int = 0, opset: int
) -> tuple[Array, Array]:
    if training_mode and ratio != 0:
        raise UnsupportedError("dropping elements at random is not supported")
    return x, rs.ones(x.shape, bool if opset >= 10 else x.dtype)
