"""Ops that move elements about."""

from __future__ import annotations

from itertools import accumulate, pairwise
from math import prod

import raster as rs
from raster.notation.shapes import along, as_axes, as_axis, broadcast
from raster.onnx.ops.common import alike, chosen
from raster.onnx.registry import Array, Ints, op


@op("Identity", computes=False)
def identity(x: Array) -> Array:
    return x


@op("Reshape", computes=False)
def reshape(x: Array, shape: Ints, *, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[k] if n == 0 and not allowzero else n for k, n in enumerate(shape)])


@op("Flatten", computes=False)
def flatten(x: Array, *, axis: int = 1) -> Array:
    axis = axis if axis == x.ndim else as_axis(axis, x.ndim)
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


@op("Squeeze", computes=False)
def squeeze(x: Array, axes: Ints | None = None) -> Array:
    gone = [k for k, n in enumerate(x.shape) if n == 1] if axes is None else as_axes(axes, x.ndim)
    if any(x.shape[k] != 1 for k in gone):
        raise ValueError(f"axes {axes} of shape {x.shape} do not all have size 1")
    return x.reshape([n for k, n in enumerate(x.shape) if k not in gone])


@op("Unsqueeze", computes=False)
def unsqueeze(x: Array, axes: Ints) -> Array:
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    new = as_axes(axes, rank)
    return x.reshape([1 if k in new else next(sizes) for k in range(rank)])


@op("Transpose", computes=False)
def transpose(x: Array, *, perm: Ints | None = None) -> Array:
    return x.T if perm is None else x.transpose(perm)


@op("Slice", computes=False)
def slice_(x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Array:
    axes, steps = range(len(starts)) if axes is None else axes, [1] * len(starts) if steps is None else steps
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the first element, ONNX takes that element and NumPy takes none.
        key[as_axis(axis, x.ndim)] = slice(max(start, -x.shape[axis]), end, step)
    return x[(*key, ...)]


@op("Split", since=2, computes=False)
def split(
    x: Array, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> list[Array]:
    axis, count = as_axis(axis, x.ndim), num_outputs or outputs
    if not split:
        split = [-(-x.shape[axis] // count)] * count  # the last part may be shorter
    elif sum(split) != x.shape[axis] or min(split) < 0 or len(split) < outputs:
        raise ValueError(f"parts of {split} do not make {outputs} outputs of an axis of {x.shape[axis]}")
    return [x[along(axis, slice(*edges))] for edges in pairwise([0, *accumulate(split)])]


@op("Expand")
def expand(x: Array, shape: Ints) -> Array:
    return rs.broadcast_to(x, broadcast(x.shape, tuple(shape)))


@op("Concat", since=4)
def concat(first: Array, *others: Array, axis: int) -> Array:
    return rs.concat(alike(first, *others), axis)


@op("Tile", since=6)
def tile(x: Array, repeats: Ints) -> Array:
    if len(repeats) != x.ndim:
        raise ValueError(f"repeats {repeats} do not fit shape {x.shape}")
    return rs.tile(x, repeats)


@op("Pad", since=2)
def pad(
    x: Array, pads: Ints, value: Array | None = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Array:
    axes = range(x.ndim) if axes is None else axes
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[as_axis(axis, x.ndim)] = before, after
    if mode == "constant":  # negative widths may then take away more than there is, and some of the border
        fill = 0 if value is None else rs.reshape(value, ())
        return _cropped(rs.pad(x, _positive(widths), constant_values=fill), widths)
    return rs.pad(_cropped(x, widths), _positive(widths), mode)


@op("CenterCropPad")
def center_crop_pad(x: Array, shape: Ints, *, axes: Ints | None = None) -> Array:
    """ONNX's body fails on a shape of int32."""
    axes = range(x.ndim) if axes is None else axes
    growth = [n - x.shape[as_axis(axis, x.ndim)] for axis, n in zip(axes, shape, strict=True)]
    before = [int(n / 2) for n in growth]
    return pad(x, [*before, *(n - k for n, k in zip(growth, before, strict=True))], None, axes)


def _positive(widths: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(max(before, 0), max(after, 0)) for before, after in widths]


def _cropped(x: Array, widths: list[tuple[int, int]]) -> Array:
    return x[(*(slice(max(-before, 0), after if after < 0 else None) for before, after in widths), ...)]


@op("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    if chosen("mode", mode, {"DCR": True, "CRD": False}):
        return rs.depth_to_space(x, blocksize)
    (n, depth, h, w), b = x.shape, blocksize
    blocks = x.reshape(n, depth // (b * b), b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, depth // (b * b), h * b, w * b)


@op("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    if chosen("mode", mode, {"DCR": True, "CRD": False}):
        return rs.space_to_depth(x, blocksize)
    (n, c, h, w), b = x.shape, blocksize
    blocks = x.reshape(n, c, h // b, b, w // b, b).transpose(0, 1, 3, 5, 2, 4)
    return blocks.reshape(n, c * b * b, h // b, w // b)
