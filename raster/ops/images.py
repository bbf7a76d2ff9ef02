"""Layouts of NCHW images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.checks import Shape, brief
from raster.notation.indexing import resampled
from raster.notation.library import Array, Operand, operator
from raster.notation.outputs import apart_from, deliver, destination
from raster.notation.shapes import as_int
from raster.ops.creation import arange
from raster.ops.joining import repeated


def _nchw(x: Array) -> Shape:
    if x.ndim != 4:
        raise RasterValueError(f"expected an image of shape (N, C, H, W), not {x.shape}")
    return x.shape


@operator
def pack_nc4hw4(x: Array, *, out: Operand = None) -> Array:
    """(N, C, H, W) to (N, ceil(C / 4), H, W, 4). The lanes past the last channel are zero.

    ```python
    import numpy as np, raster as rs

    assert rs.pack_nc4hw4(np.int32([[[[1, 2]]]])).ravel().tolist() == [1, 0, 0, 0, 2, 0, 0, 0]
    ```
    """
    n, c, h, w = _nchw(x)
    x, (whole, rest) = apart_from(out, x), divmod(c, 4)
    y = destination(out, (n, -(-c // 4), h, w, 4), x.dtype, x)
    lanes = y.transpose(0, 1, 4, 2, 3)
    lanes[:, :whole] = x[:, : 4 * whole].reshape(n, whole, 4, h, w)
    if rest:
        lanes[:, whole, :rest] = x[:, 4 * whole :]
        lanes[:, whole, rest:] = 0
    return deliver(y, out)


@operator
def unpack_nc4hw4(x: Array, channels: int, *, out: Operand = None) -> Array:
    """(N, ceil(C / 4), H, W, 4) to (N, C, H, W), where C is `channels`.

    ```python
    import numpy as np, raster as rs

    image = np.arange(10).reshape(1, 5, 1, 2)
    assert (rs.unpack_nc4hw4(rs.pack_nc4hw4(image), 5) == image).all()
    ```
    """
    c = as_int(channels, "channels")
    if x.ndim != 5 or x.shape[4] != 4 or c < 0 or x.shape[1] != -(-c // 4):
        raise RasterValueError(f"{c} channels pack as (N, {-(-c // 4)}, H, W, 4), but x has shape {x.shape}")
    (n, _, h, w, _), (whole, rest) = x.shape, divmod(c, 4)
    x = apart_from(out, x)
    y, lanes = destination(out, (n, c, h, w), x.dtype, x), x.transpose(0, 1, 4, 2, 3)
    y[:, : 4 * whole].reshape(n, whole, 4, h, w)[...] = lanes[:, :whole]
    if rest:
        y[:, 4 * whole :] = lanes[:, whole, :rest]
    return deliver(y, out)


@operator
def depth_to_space(x: Array, block: int, *, out: Operand = None) -> Array:
    """(N, C * block², H, W) to (N, C, H * block, W * block), in ONNX's DCR order.

    ```python
    import numpy as np, raster as rs

    assert rs.depth_to_space(np.arange(4).reshape(1, 4, 1, 1), 2).tolist() == [[[[0, 1], [2, 3]]]]
    ```
    """
    (n, depth, h, w), b = _nchw(x), as_int(block, "block")
    if b < 1 or depth % (b * b):
        raise RasterValueError(f"block must be positive and its square must divide {depth} channels, not {b}")
    c = depth // (b * b)
    y = destination(out, (n, c, h * b, w * b), x.dtype)
    y.reshape(n, c, h, b, w, b)[...] = x.reshape(n, b, b, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    return deliver(y, out)


@operator
def space_to_depth(x: Array, block: int, *, out: Operand = None) -> Array:
    """(N, C, H * block, W * block) to (N, C * block², H, W): the inverse of `depth_to_space`.

    ```python
    import numpy as np, raster as rs

    assert rs.space_to_depth(np.arange(4).reshape(1, 1, 2, 2), 2).shape == (1, 4, 1, 1)
    ```
    """
    (n, c, height, width), b = _nchw(x), as_int(block, "block")
    if b < 1 or height % b or width % b:
        raise RasterValueError(f"block must be positive and divide {height} by {width} pixels, not {b}")
    h, w = height // b, width // b
    y = destination(out, (n, b * b * c, h, w), x.dtype)
    y.reshape(n, b, b, c, h, w)[...] = x.reshape(n, c, h, b, w, b).transpose(0, 3, 5, 1, 2, 4)
    return deliver(y, out)


@operator
def upsample_nearest2d(
    x: Array,
    size: int | Sequence[int] | None = None,
    scale: float | Sequence[float] | None = None,
    *,
    out: Operand = None,
) -> Array:
    """Resize (N, C, H, W) to `size`, or to `floor(H * scale)` by `floor(W * scale)`.

    Each is one value or two. Output pixel `i` is input pixel `i * input size // output size`.

    ```python
    import numpy as np, raster as rs

    row = np.int32([[[[1, 2, 3]]]])
    assert rs.upsample_nearest2d(row, size=(1, 5)).ravel().tolist() == [1, 1, 2, 2, 3]
    ```
    """
    counts, indices = [1, 1, 1, 1], {}
    for axis, old, new in zip((2, 3), _nchw(x)[2:], _resized(x.shape[2:], size, scale), strict=True):
        if new % old:
            narrowest = "uint32" if new * old < 2**32 else "int64"  # a GPU divides 32 bits much faster
            indices[axis] = arange(0, new * old, old, narrowest) // new
        else:
            counts[axis] = new // old
    return repeated(resampled(x, indices), tuple(counts), whole=False, out=out)


def _resized(old: Shape, size: Any, scale: Any) -> Shape:
    if (size is None) == (scale is None):
        raise RasterValueError("give exactly one of size and scale")
    given = scale if size is None else size
    pair = list(given) if isinstance(given, tuple | list | np.ndarray) else [given, given]
    if len(pair) != 2:
        raise RasterValueError(f"size and scale are one value or two, not {brief(given)}")
    if size is not None:
        new = tuple(as_int(n, "size") for n in pair)
    elif any(isinstance(factor, str | None) for factor in pair):
        raise RasterTypeError(f"scale must be a number, not {brief(scale)}")
    elif all(map(math.isfinite, pair)):
        new = tuple(math.floor(n * float(factor)) for n, factor in zip(old, pair, strict=True))
    else:
        raise RasterValueError(f"scale must be finite, not {brief(scale)}")
    if min(*old, *new) < 1:
        raise RasterValueError(f"cannot resize {old} pixels to {new}; every size must be at least 1")
    return new
