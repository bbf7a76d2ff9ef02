"""Operators that return views. One that the caller's kind of array cannot hold comes back as a copy."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from raster.errors import RasterValueError
from raster.ir.checks import broadcasts
from raster.ir.geometry import broadcast_strides
from raster.notation.library import Array, operator
from raster.notation.shapes import along, as_axes, as_axis, as_ints, as_shape


@operator
def permute_dims(x: Array, axes: Sequence[int]) -> Array:
    """A view with the axes in another order.

    ```python
    import numpy as np, raster as rs

    assert rs.permute_dims(np.zeros((2, 3, 4)), (2, 0, 1)).shape == (4, 2, 3)
    ```
    """
    return x.transpose(axes)


@operator
def reshape(x: Array, shape: int | Sequence[int], *, copy: bool | None = None) -> Any:
    """The same elements in C order under another shape: a view, or a copy where NumPy would make one.

    `copy=True` always copies, and `copy=False` raises ValueError instead of copying.

    ```python
    import numpy as np, raster as rs

    assert rs.reshape(np.arange(6), (-1, 2)).tolist() == [[0, 1], [2, 3], [4, 5]]
    ```
    """
    result = (x.copy() if copy else x).reshape(shape)
    if copy is False and x._reshaped(result.shape) is None:
        raise RasterValueError(f"reshaping this view of shape {x.shape} to {result.shape} needs a copy")
    return result


@operator
def broadcast_to(x: Array, shape: int | Sequence[int]) -> Array:
    """A read-only view that repeats `x` along new leading axes and those of length 1.

    ```python
    import numpy as np, raster as rs

    assert rs.broadcast_to(np.arange(2), (2, 2)).tolist() == [[0, 1], [0, 1]]
    ```
    """
    target = as_shape(shape)
    if not broadcasts(x.shape, target):
        raise RasterValueError(f"shape {x.shape} does not broadcast to {target}")
    return x._restrided(target, broadcast_strides(x.shape, x.strides, target), read_only=True)


@operator
def flip(x: Array, axis: int | Sequence[int] | None = None) -> Any:
    """A view with these axes reversed; by default, all.

    ```python
    import numpy as np, raster as rs

    assert rs.flip(np.int32([[1, 2], [3, 4]]), axis=1).tolist() == [[2, 1], [4, 3]]
    ```
    """
    axes = as_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if k in axes else 1) for k in range(x.ndim))]


@operator
def split(x: Array, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """A list of views: that many equal parts, or the parts between these positions.

    ```python
    import numpy as np, raster as rs

    assert [part.tolist() for part in rs.split(np.arange(5), [1, 3])] == [[0], [1, 2], [3, 4]]
    ```
    """
    axis, cuts = as_axis(axis, x.ndim), as_ints(indices_or_sections, "a position to split at")
    size = x.shape[axis]
    if not isinstance(indices_or_sections, Sequence) and not getattr(indices_or_sections, "ndim", 0):
        (sections,) = cuts
        if sections <= 0 or size % sections:
            raise RasterValueError(f"an axis of {size} elements does not split into {sections} equal parts")
        cuts = tuple(k * size // sections for k in range(1, sections))
    return [x[along(axis, slice(start, stop))] for start, stop in pairwise((0, *cuts, size))]


@operator
def sliding_window_view(
    x: Array, window_shape: int | Sequence[int], axis: int | Sequence[int] | None = None
) -> Array:
    """A read-only view of every window, as in NumPy: the windows' axes come last.

    ```python
    import numpy as np, raster as rs

    assert rs.sliding_window_view(np.arange(4), 3).tolist() == [[0, 1, 2], [1, 2, 3]]
    ```
    """
    window, shape = as_shape(window_shape), list(x.shape)
    axes = range(x.ndim) if axis is None else [as_axis(k, x.ndim) for k in as_ints(axis, "an axis")]
    if len(window) != len(axes):
        raise RasterValueError(f"window_shape {window} needs one size for each of {len(axes)} axes")
    for k, size in zip(axes, window, strict=True):
        if size > shape[k]:
            raise RasterValueError(
                f"a window of {size} is larger than axis {k}, which has {shape[k]} elements"
            )
        shape[k] -= size - 1
    return x._restrided((*shape, *window), (*x.strides, *(x.strides[k] for k in axes)), read_only=True)
