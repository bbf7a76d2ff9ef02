"""Boolean masks whose values can be read now, as the integer indices that they stand for."""

from __future__ import annotations

from typing import Any

import numpy as np

from raster.errors import RasterIndexError
from raster.ir.checks import Shape
from raster.ir.dtypes import BOOL
from raster.runtime.kinds import describe, is_array
from raster.runtime.transfer import to_numpy


def without_masks(key: Any, shape: Shape) -> tuple[Any, ...]:
    """The index for an array of this shape, with `np.nonzero(mask)` in the place of each such mask."""
    items = key if isinstance(key, tuple) else (key,)
    masks = [_as_mask(item) for item in items]
    widths = [
        int(item is not None and item is not ...) if mask is None else mask.ndim
        for item, mask in zip(items, masks, strict=True)
    ]
    axis = 0
    result: list[Any] = []
    for item, mask, width in zip(items, masks, widths, strict=True):
        if mask is not None and mask.shape != shape[axis : axis + width]:
            raise RasterIndexError(
                f"a boolean mask of shape {mask.shape} does not match an array of shape {shape} "
                f"from axis {axis}"
            )
        result += [item] if mask is None else np.nonzero(mask)
        axis += max(len(shape) - sum(widths), 0) if item is ... else width
    return tuple(result)


def _as_mask(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return np.array(item) if _holds_bools(item) else None
    if is_array(item) and (found := describe(item, "an index")).dtype == BOOL and found.shape:
        return to_numpy(item)
    return None


def _holds_bools(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return bool(item) and all(map(_holds_bools, item))
    return isinstance(item, bool) or (isinstance(item, np.generic | np.ndarray) and item.dtype == BOOL)
