"""Resize. The shapes decide which pixels an output mixes and in what shares: a table for each axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

import raster as rs
from raster.ir.dtypes import is_float
from raster.notation.shapes import as_axis
from raster.onnx.ops.common import as_float, chosen, on_axis
from raster.onnx.registry import Array, Floats, Ints, op

Table = NDArray[Any]

_ROUNDINGS: dict[str, Callable[[Table], Table]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@op("Resize", since=11)
def resize(
    x: Array,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    axes = [as_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    scales, sizes = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    roi = list(map(_as_meant, roi)) if crops and roi else [0.0] * len(axes) + [1.0] * len(axes)
    radius = chosen("mode", mode, {"nearest": 0, "linear": 1, "cubic": 2})
    y = as_float(x) if radius else x
    for k, (axis, scale, new) in enumerate(zip(axes, scales, sizes, strict=True)):
        old = x.shape[axis]
        places = _places(coordinate_transformation_mode, old, new, scale, roi[k], roi[len(axes) + k])
        if radius and not np.array_equal(places, np.arange(old)):
            stretch = 1 / min(scale, 1) if antialias else 1
            y = _mixed(y, axis, *_shares(places, old, radius, stretch, cubic_coeff_a, bool(exclude_outside)))
        elif not radius:
            y = _picked(y, axis, chosen("nearest_mode", nearest_mode, _ROUNDINGS)(places).clip(0, old - 1))
        if crops:
            outside = on_axis((places < 0) | (places > old - 1), axis, x.ndim)
            y = rs.where(outside, rs.full((), extrapolation_value, y.dtype), y)
    return (y if is_float(x.dtype) or not radius else rs.round(y)).astype(x.dtype, copy=False)


@op("Upsample", since=7, limits="nearest only")
def upsample(x: Array, scales: Floats, *, mode: str = "nearest") -> Array:
    chosen("mode", mode, {"nearest": None})
    return resize(x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _as_meant(stored: float) -> float:
    """The simple fraction that a float32 stands for. A third, as stored, would put output 1 at 2.9999999."""
    simple = float(Fraction(stored).limit_denominator(1000))
    return simple if np.float32(simple) == stored else stored


def _targets(old: Ints, scales: Floats | None, sizes: Ints | None, policy: str) -> tuple[Floats, Ints]:
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(old):
        raise ValueError(f"it needs either {len(old)} scales or {len(old)} sizes")
    if not sizes:
        assert scales
        if not all(0 < scale < math.inf for scale in scales):
            raise ValueError(f"its scales must be positive, but are {scales}")
        # In float32, as ONNX infers the shape: 10 times 0.7 is then 7.
        sizes = [int(np.float32(n) * np.float32(scale)) for n, scale in zip(old, scales, strict=True)]
        return list(map(_as_meant, scales)), sizes
    ratios = [new / n if n else 1.0 for n, new in zip(old, sizes, strict=True)]
    pick = chosen(
        "keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}
    )
    if pick is None:
        return ratios, sizes
    return [pick(ratios)] * len(old), [int(pick(ratios) * n + 0.5) for n in old]


def _places(mode: str, old: int, new: int, scale: float, start: float, end: float) -> Table:
    """Where each output lies in the input."""
    i = np.arange(new, dtype=np.float64)
    if not new:
        return i
    centres, last = (i + 0.5) / scale - 0.5, old - 1
    cropped = i * (end - start) * last / (new - 1) if new > 1 else i + (end - start) * last / 2
    places = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + old / 2 * (1 - new / (scale * old)),
        "pytorch_half_pixel": centres if new > 1 else i,
        "tf_half_pixel_for_nn": i if scale == 1 else (i + 0.5) / scale,  # or channels would shift too
        "align_corners": i * last / max(new - 1, 1),
        "asymmetric": i / scale,
        "tf_crop_and_resize": cropped + start * last,
    }
    # A whole or half place that a division just missed must not round to another pixel.
    return chosen("coordinate_transformation_mode", mode, places).round(9)  # type: ignore[no-any-return]


def _shares(
    places: Table, size: int, radius: int, stretch: float, a: float, only_inside: bool
) -> tuple[Table, Table]:
    """For each output, the pixels around its place and their weights."""
    reach = math.ceil(radius * stretch)
    pixels = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(pixels - places[:, None]) / stretch
    cubic = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    weights = np.where(d < radius, 1 - d if radius == 1 else cubic, 0)
    if only_inside:
        weights *= (pixels >= 0) & (pixels < size)
    total = weights.sum(axis=1, keepdims=True)
    return pixels.clip(0, size - 1), weights / np.where(total == 0, 1, total)


def _picked(x: Array, axis: int, pixels: Table) -> Array:
    times = len(pixels) // max(x.shape[axis], 1)
    if np.array_equal(pixels, np.arange(x.shape[axis]).repeat(times)):
        return x if times == 1 else rs.repeat(x, times, axis)
    return rs.take(x, pixels.astype(np.int32), axis, bounds="skip")


def _mixed(x: Array, axis: int, pixels: Table, weights: Table) -> Array:
    shares = weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
    return rs.sum(rs.take(x, pixels.astype(np.int32), axis, bounds="skip") * shares, axis + 1)
