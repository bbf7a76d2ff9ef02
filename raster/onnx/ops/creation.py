"""Ops that make a tensor from shapes and attributes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import raster as rs
from raster.ir.dtypes import is_integer
from raster.notation.shapes import along, as_axis
from raster.onnx.ops.common import positions
from raster.onnx.registry import Array, Floats, Ints, Known, Like, op
from raster.onnx.tensors import dtype_of


@op("Constant", computes=False, limits="no strings or sparse tensors")
def constant(
    *,
    value: Any = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
) -> Array:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return np.array(value_ints if value_int is None else value_int, np.int64)
    if value_float is None and value_floats is None:
        raise ValueError("it has no value")
    return np.array(value_floats if value_float is None else value_float, np.float32)


@op("Shape", computes=False)
def shape(x: Like, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@op("Size", computes=False)
def size(x: Like) -> Array:
    return np.array(x.size, np.int64)


@op("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Any = None) -> Array:
    return rs.zeros(shape) if value is None else rs.full(shape, value.reshape(()))


@op("Range")
def range_(start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> Array:
    dtype = start.dtype
    if is_integer(dtype):
        return rs.arange(start.item(), limit.item(), delta.item(), dtype)
    # The count is rounded as in ONNX's function body: 0.04 goes 25 times into 1, and not a little more.
    wide = dtype_of(stash_type) if dtype.itemsize == 2 else dtype
    first, last, step = np.array([x.item() for x in (start, limit, delta)], wide)
    count = max(math.ceil((last - first) / step), 0)
    return (rs.arange(count, dtype=wide) * step + first).astype(dtype, copy=False)


@op("EyeLike")
def eye_like(x: Like, *, dtype: int | None = None, k: int = 0) -> Array:
    diagonal = positions(x.shape, 1) - positions(x.shape, 0) == k
    return diagonal.astype(x.dtype if dtype is None else dtype_of(dtype))


@op("OneHot")
def one_hot(indices: Array, depth: int, values: Array, *, axis: int = -1) -> Array:
    axis = as_axis(axis, indices.ndim + 1)
    hot = indices.astype("int64", copy=False)[along(axis, None)]
    classes = rs.arange(depth).reshape(depth, *[1] * (indices.ndim - axis))
    return rs.where(rs.where(hot < 0, hot + depth, hot) == classes, values[1], values[0])
