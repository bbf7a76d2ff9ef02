"""Convolutions and pooling."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

import raster as rs
from raster.errors import UnsupportedError
from raster.ir.checks import Shape
from raster.ir.dtypes import widen
from raster.onnx.ops.common import chosen, widened
from raster.onnx.ops.layout import pad
from raster.onnx.ops.reductions import limits, norm
from raster.onnx.registry import Array, Ints, op


@dataclass(frozen=True)
class Axis:
    """How a window slides along one axis."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    rounds_up: bool

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        room = self.before + self.size + self.after - self.span
        if not self.rounds_up:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        return count - ((count - 1) * self.stride >= self.before + self.size)  # none starts in the padding

    @property
    def reach(self) -> int:
        """How far the last window goes past the input."""
        return max((self.count - 1) * self.stride + self.span - self.before - self.size, 0)

    def inside(self, with_padding: bool) -> Any:
        """How many taps of each window count."""
        starts = np.arange(self.count)[:, None] * self.stride - self.before
        places = starts + np.arange(self.taps) * self.dilation
        low, high = (-self.before, self.size + self.after) if with_padding else (0, self.size)
        return ((low <= places) & (places < high)).sum(axis=1)


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _axes(
    sizes: Shape,
    kernel: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[Axis]:
    rank, axes = len(sizes), []
    same = chosen(
        "auto_pad", auto_pad, {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
    )
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    each = sizes, kernel, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
    if any(len(values) != rank for values in each) or min((*each[1], *each[2], *each[3])) < 1:
        raise ValueError(f"its kernel, strides, dilations and pads do not fit {rank} spatial axes")
    for size, taps, stride, dilation, before, after in zip(*each, strict=True):
        if same:
            needed = (-(-size // stride) - 1) * stride + (taps - 1) * dilation + 1 - size
            before, after = _halves(max(needed, 0), auto_pad)
        axes.append(
            Axis(size, taps, stride, dilation, before, after, bool(ceil_mode) and auto_pad == "NOTSET")
        )
    return axes


@op("Conv", limits="1-d and 2-d")
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    if x.ndim not in (3, 4):
        raise UnsupportedError(f"only 1-d and 2-d convolutions are supported, and the input is {x.shape}")
    if kernel_shape is not None and tuple(kernel_shape) != weight.shape[2:]:
        raise ValueError(f"kernel_shape {kernel_shape} is not that of the weights, {weight.shape}")
    axes = _axes(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    is_row = x.ndim == 3
    if is_row:
        x, weight, axes = x[:, :, None], weight[:, :, None], [Axis(1, 1, 1, 1, 0, 0, False), *axes]
    padding = [(a.before, a.after) for a in axes]
    y = rs.conv2d(x, weight, bias, [a.stride for a in axes], padding, [a.dilation for a in axes], group)
    return y[:, :, 0] if is_row else y


@op("ConvTranspose", limits="1-d and 2-d")
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """A convolution with the kernel reversed, of the input spread out by the strides."""
    axes = _axes(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    spread = rs.zeros((*x.shape[:2], *((a.size - 1) * a.stride + 1 for a in axes)), x.dtype)
    spread[(..., *(slice(None, None, a.stride) for a in axes))] = x
    starts, ends = [0, 0], [0, 0]
    for k, a in enumerate(axes):
        extra, (before, after) = output_padding[k] if output_padding else 0, (a.before, a.after)
        whole = (a.size - 1) * a.stride + a.span + extra
        if output_shape or auto_pad.startswith("SAME"):
            surplus = whole - (output_shape[k - len(axes)] if output_shape else a.size * a.stride)
            is_split = surplus > 0 or auto_pad.startswith("SAME")
            before, after = _halves(surplus, auto_pad) if is_split else (0, surplus)
        starts.append(a.span - 1 - before)
        ends.append(a.span - 1 - after + extra)
    channels, filters, *taps = weight.shape
    kernels = rs.flip(weight, range(2, weight.ndim)).reshape(group, channels // group, filters, *taps)
    kernels = kernels.transpose(0, 2, 1, *range(3, kernels.ndim)).reshape(-1, channels // group, *taps)
    padded = pad(spread, starts + ends)
    return conv(padded, kernels, bias, dilations=dilations, group=group, kernel_shape=kernel_shape)


def _windows(x: Array, axes: list[Axis], fill: Any) -> tuple[Array, tuple[int, ...]]:
    """A view of each window, and which of its axes are the taps."""
    if any(a.before or a.reach for a in axes):
        x = rs.pad(x, [(0, 0), (0, 0), *((a.before, a.reach) for a in axes)], constant_values=fill)
    every = rs.sliding_window_view(x, [a.span for a in axes], range(2, x.ndim))
    starts = (slice(None, a.count * a.stride, a.stride) for a in axes)
    return every[(..., *starts, *(slice(None, None, a.dilation) for a in axes))], tuple(
        range(x.ndim, every.ndim)
    )


@op("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    outputs: int,
) -> list[Array]:
    axes = _axes(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    windows, taps = _windows(x, axes, limits(x.dtype)[0])
    y = rs.max(windows, taps)
    if outputs == 1:
        return [y]
    places, _ = _windows(rs.arange(x.size).reshape(x.shape), axes, x.size)
    found = (windows == y[(..., *[None] * len(taps))]) | (windows != windows)
    first = rs.min(rs.where(found, places, x.size), taps)
    if storage_order:  # each image is numbered by columns
        numbers = rs.arange(x.size).reshape(*x.shape[:2], *x.shape[:1:-1])
        first = numbers.transpose(0, 1, *range(x.ndim - 1, 1, -1)).reshape(-1)[first]
    return [y, first]


@op("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    axes = _axes(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = rs.sum(*_windows(widened(x), axes, 0))
    counts = reduce(np.multiply.outer, (a.inside(bool(count_include_pad)) for a in axes))
    # ONNX's tests count what ceil_mode adds past the padding. PyTorch, which always writes pads, does not.
    if count_include_pad and pads is None:
        counts = np.prod(kernel_shape)
    divisor = int(counts.max()) if counts.min() == counts.max() else counts.astype(widen(x.dtype))
    return (total / divisor).astype(x.dtype, copy=False)


@op("LpPool", since=2)
def lp_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    axes = _axes(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = norm(*_windows(x, axes, 0), p)
    return y.reshape(y.shape[: x.ndim]).astype(x.dtype, copy=False)


@op("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return rs.mean(x, range(2, x.ndim), keepdims=True)


@op("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return rs.max(x, range(2, x.ndim), keepdims=True)


@op("GlobalLpPool", since=2)
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return norm(x, tuple(range(2, x.ndim)), p).astype(x.dtype, copy=False)
