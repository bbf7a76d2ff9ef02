"""Convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from raster.errors import RasterValueError
from raster.ir.checks import Shape, brief, integer
from raster.ir.commands import Conv2d
from raster.ir.dtypes import promote
from raster.ir.windows import as_padding, as_pair, output_shape
from raster.notation.compute import as_array
from raster.notation.library import Array, Operand, operator
from raster.notation.outputs import deliver, destination
from raster.notation.trace import current
from raster.ops.elementwise import clip


@operator
def conv2d(
    x: Array,
    weight: Array,
    bias: Operand = None,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    clamp: Operand = None,
    *,
    out: Operand = None,
) -> Array:
    """PyTorch's convolution of (N, C, H, W) with (O, C / groups, KH, KW), plus a bias of shape (O,).

    `stride`, `padding` and `dilation` are one integer, or one each for rows and columns. An axis's padding
    may also be `(before, after)`, and the whole `"same"` or `"valid"`. `clamp=(low, high)` clips the result.

    ```python
    import numpy as np, raster as rs

    x, weight = np.ones((1, 1, 2, 3), "float32"), np.ones((1, 1, 3, 3), "float32")
    assert rs.conv2d(x, weight, padding=1, clamp=(0, 5)).tolist() == [[[[4, 5, 4], [4, 5, 4]]]]
    ```
    """
    if clamp is not None and not (isinstance(clamp, tuple | list) and len(clamp) == 2):
        raise RasterValueError(f"clamp must be (low, high), not {brief(clamp)}")
    strides, dilations = as_pair(stride, "stride", 1), as_pair(dilation, "dilation", 1)
    sides = _named(padding, weight.shape, strides, dilations) if isinstance(padding, str) else padding
    settings = (strides, as_padding(sides), dilations, integer(groups, "groups", 1))
    images = x[None] if x.ndim == 3 else x
    shape = output_shape(images.shape, weight.shape, *settings)
    operands = [images, weight] if bias is None else [images, weight, as_array(bias)]
    if bias is not None and operands[2].shape != shape[1:2]:
        raise RasterValueError(f"the bias must have shape {shape[1:2]}, not {operands[2].shape}")

    y = destination(None if clamp else out, shape[-x.ndim :], promote(*(each.dtype for each in operands)))
    views = [y.view[None] if x.ndim == 3 else y.view, *(each.view for each in operands), None]
    current().emit(Conv2d, *views[:4], *settings)
    return deliver(y, out) if clamp is None else clip(y, *clamp, out=out)  # type: ignore[no-any-return]


def _named(padding: str, weight: Shape, strides: Shape, dilations: Shape) -> Any:
    if padding not in ("same", "valid"):
        raise RasterValueError(f"padding must be 'same', 'valid' or integers, not {brief(padding)}")
    if padding == "valid" or len(weight) != 4:
        return 0
    if strides != (1, 1):
        raise RasterValueError(f"padding='same' needs a stride of 1, not {strides}; give the padding instead")
    totals = (max(taps - 1, 0) * dilation for taps, dilation in zip(weight[2:], dilations, strict=True))
    return [(total // 2, total - total // 2) for total in totals]
