"""How each dtype is held and computed, and the conversions between them.

Between ops a value is held as it lies in memory: bool as a byte, and the 16-bit floats as their bits.
"""

import numpy as np

from raster.codegen.numba.emit import processor
from raster.codegen.numba.emit.values import Value, greatest, isnan, least, llvm_type, select
from raster.ir.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    UINT8,
    UINT16,
    UINT32,
    DType,
    is_bfloat16,
    is_half,
    is_integer,
)


def held_as(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else UINT16 if is_half(dtype) else dtype


def unpack(x: Value, dtype: DType) -> Value:
    """A held value as it is computed with: a mask for bool, float32 for the 16-bit floats."""
    if dtype == BOOL:
        return ~x.equals(0)
    if is_bfloat16(dtype):
        return (x.to(UINT32) << 16).view(FLOAT32)
    if dtype == FLOAT16:
        return _widened(x) if processor.converts_float16() else _from_float16(x)
    return x


def pack(x: Value, dtype: DType) -> Value:
    """The inverse of `unpack`, rounding to nearest even."""
    if dtype == BOOL:
        return x.to(UINT8)
    if is_bfloat16(dtype):
        bits = x.view(UINT32)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return (select(isnan(x), bits | 0x400000, rounded) >> 16).to(UINT16)
    if dtype == FLOAT16:
        return x.to(FLOAT16).view(UINT16) if processor.converts_float16() else _to_float16(x)
    return x


def convert(held: Value, old: DType, new: DType) -> Value:
    if old == new:
        return held
    x = unpack(held, old)
    if new == BOOL:
        return pack(~x.equals(0), new)
    if is_half(new):
        return pack(_float32_rounded_to_odd(x), new)
    if is_integer(new) and x.dtype.kind == "f":
        return _saturated(x, new)
    return x.to(new)


def _saturated(x: Value, dtype: DType) -> Value:
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    x = select(isnan(x), 0, greatest(x, low))
    if dtype.itemsize < 4:
        return least(x, high).to(INT32).to(dtype)
    return select(x >= high + 1, high, x.to(dtype))


def _float32_rounded_to_odd(x: Value) -> Value:
    """Keeps a trace of the lost bits in the last one, so that a second, coarser rounding is still right."""
    if x.dtype == FLOAT32 or x.dtype.itemsize < 4:
        return x.to(FLOAT32)
    if is_integer(x.dtype) and x.dtype.itemsize == 8:
        sticky = (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF  # the same idea, to fit float64's 53 bits
        x = select(abs(x.to(FLOAT64)) < 2.0**53, x, sticky)
    exact = x.to(FLOAT64)
    nearest = exact.to(FLOAT32)
    size, rounded_size = abs(exact), abs(nearest.to(FLOAT64))
    over, under = rounded_size > size, rounded_size < size
    return ((nearest.view(UINT32) - over.to(UINT32)) | (over | under).to(UINT32)).view(FLOAT32)


def _widened(half: Value) -> Value:
    if half.lanes > 1 or not processor.has("f16c"):
        return half.view(FLOAT16).to(FLOAT32)
    # LLVM would load it into part of a register, and so wait for whatever last wrote the other parts.
    whole = half.to(UINT32).view(FLOAT32).padded(4, 0)
    whole = whole.call("llvm.arithmetic.fence.v4f32")
    halves = half.made(half.builder.bitcast(whole.llvm, llvm_type(FLOAT16, 8)), FLOAT16)
    return halves.part(0, 4).to(FLOAT32).call("llvm.arithmetic.fence.v4f32").lane(0)


def _from_float16(half: Value) -> Value:
    bits = half.to(UINT32)
    size = bits & 0x7FFF
    normal = (size << 13) + select(size >= 0x7C00, 224 << 23, size.like(112 << 23))
    subnormal = (size.view(INT32).to(FLOAT32) * 2.0**-24).view(UINT32)
    return (select(size < 0x400, subnormal, normal) | ((bits & 0x8000) << 16)).view(FLOAT32)


def _to_float16(x: Value) -> Value:
    size = abs(x).view(UINT32)
    normal = least((size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)
    subnormal = (abs(x) + 0.5).view(UINT32) - (126 << 23)  # from 0.5 on, float32 steps by 2**-24 too
    half = select(isnan(x), 0x7E00, select(abs(x) < 2.0**-14, subnormal, normal))
    return (half | ((x.view(UINT32) >> 16) & 0x8000)).to(UINT16)
