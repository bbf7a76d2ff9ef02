"""Linear quantisation to whole bytes, and the integer products that go with it."""

from __future__ import annotations

import raster as rs
from raster.ir.dtypes import UINT8, is_integer
from raster.notation.shapes import along, as_axis
from raster.onnx.ops.common import on_axis
from raster.onnx.registry import Array, op
from raster.onnx.tensors import dtype_of


def _spread(parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or a zero point for the whole tensor, each slice or each block, shaped to broadcast."""
    if parameter.size == 1:
        return parameter.reshape(())
    if not block_size:
        return on_axis(parameter, axis, x.ndim)
    return rs.repeat(parameter, block_size, axis)[along(as_axis(axis, x.ndim), slice(x.shape[axis]))]


@op("QuantizeLinear")
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = zero.dtype if zero is not None else dtype_of(output_dtype) if output_dtype else UINT8
    divided_as = dtype_of(precision) if precision else "float32" if is_integer(scale.dtype) else scale.dtype
    steps = x.astype(divided_as, copy=False) / _spread(scale, x, axis, block_size).astype(divided_as)
    y = rs.round(steps.astype(divided_as)).astype("float32", copy=False)
    return (y if zero is None else y + _spread(zero, x, axis, block_size)).astype(dtype)  # casts saturate


@op("DequantizeLinear")
def dequantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    steps = _centred(x, None if zero is None else _spread(zero, x, axis, block_size)).astype("float32")
    y = steps * _spread(scale, x, axis, block_size)
    return y.astype(dtype_of(output_dtype) if output_dtype else scale.dtype, copy=False)


def _centred(x: Array, zero: Array | None) -> Array:
    return x.astype("int32") if zero is None else x.astype("int32") - zero


@op("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    if a_zero is not None and a_zero.ndim == 1 and a.ndim > 1:
        a_zero = a_zero[:, None]  # one for each row
    return _centred(a, a_zero) @ _centred(b, b_zero)
