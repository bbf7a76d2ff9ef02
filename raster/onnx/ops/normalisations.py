"""Normalisations. ONNX's bodies take a variance as E[x²] - E[x]², which cancels, so these are written out."""

from __future__ import annotations

from collections.abc import Iterable

import raster as rs
from raster.errors import UnsupportedError
from raster.notation.shapes import as_axes, as_axis
from raster.onnx.ops.common import on_axis, widened
from raster.onnx.ops.reductions import norm
from raster.onnx.registry import Array, Ints, op
from raster.onnx.tensors import dtype_of


def _moments(x: Array, axes: Iterable[int]) -> tuple[Array, Array]:
    axes = tuple(axes)
    mean = rs.mean(x, axes, keepdims=True)
    return mean, rs.mean(rs.square(x - mean), axes, keepdims=True)


def _standardised(x: Array, axes: Iterable[int], epsilon: float) -> tuple[Array, Array, Array]:
    """With the mean, and the inverse of the standard deviation."""
    x = widened(x)
    mean, variance = _moments(x, axes)
    inverse = rs.rsqrt(variance + epsilon)
    return (x - mean) * inverse, mean, inverse


def _by_channel(y: Array, scale: Array, bias: Array) -> Array:
    return y * on_axis(scale, 1, y.ndim) + on_axis(bias, 1, y.ndim)


@op("LayerNormalization")
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Array]:
    y, *statistics = _standardised(x, range(as_axis(axis, x.ndim), x.ndim), epsilon)
    y = y * scale if bias is None else y * scale + bias
    return [y.astype(x.dtype, copy=False), *(s.astype(dtype_of(stash_type), copy=False) for s in statistics)]


@op("InstanceNormalization")
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    y, _, _ = _standardised(x, range(2, x.ndim), epsilon)
    return _by_channel(y, scale, bias).astype(x.dtype, copy=False)


@op("GroupNormalization")
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Array:
    groups = x.reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    y, _, _ = _standardised(groups, range(2, groups.ndim), epsilon)
    y = _by_channel(y.reshape(x.shape) if opset >= 21 else y, scale, bias)  # once one scale to a group
    return y.reshape(x.shape).astype(x.dtype, copy=False)


@op("BatchNormalization", since=7, limits="no training before opset 14")
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: int,
) -> list[Array]:
    if outputs > 1 and not training_mode:
        raise UnsupportedError("training is supported only through training_mode, from opset 14 on")
    wide, running = widened(x[:, None] if x.ndim == 1 else x), []
    if training_mode:
        old = mean, variance
        mean, variance = (m.reshape(-1) for m in _moments(wide, (0, *range(2, wide.ndim))))
        for before, now in zip(old, (mean, variance), strict=True):
            running.append((widened(before) * momentum + now * (1 - momentum)).astype(before.dtype))
    factor = widened(scale) * rs.rsqrt(widened(variance) + epsilon)
    y = _by_channel(wide - on_axis(mean, 1, wide.ndim), factor, bias)
    return [y.reshape(x.shape).astype(x.dtype, copy=False), *running]


@op("MeanVarianceNormalization")
def mean_variance_normalization(x: Array, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    mean, variance = _moments(widened(x), as_axes(axes or None, x.ndim))
    return ((x - mean) / (rs.sqrt(variance) + epsilon)).astype(x.dtype, copy=False)


@op("LpNormalization")
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    length = norm(x, (as_axis(axis, x.ndim),), p)
    return rs.where(length == 0, 0, x / length).astype(x.dtype, copy=False)


@op("LRN")
def local_response(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    nearby = rs.sum(rs.sliding_window_view(rs.pad(rs.square(widened(x)), widths), size, 1), -1)
    return (x / (bias + alpha / size * nearby) ** beta).astype(x.dtype, copy=False)
