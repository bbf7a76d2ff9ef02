"""Arithmetic on sizes and strides: what NumPy does to make a view of an array."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from raster.errors import RasterIndexError, RasterTypeError, RasterValueError
from raster.ir.checks import Shape, brief, per_axis


def dense_strides(size: Sequence[int]) -> Shape:
    """The strides of C order."""
    strides, stride = [], 1
    for n in reversed(size):
        strides.append(stride)
        stride *= n
    return tuple(reversed(strides))


def unpack_axes(arguments: tuple[Any, ...], what: str) -> Shape:
    """The integers of a call written either as `f(2, 3)` or as `f((2, 3))`."""
    packed = len(arguments) == 1 and not isinstance(arguments[0], int | np.integer)
    return per_axis(arguments[0] if packed else arguments, what)


def fill_in(shape: Shape, count: int) -> Shape:
    """The shape with its -1, if it has one, replaced by whatever makes `count` elements."""
    if -1 not in shape:
        return shape
    known = prod(n for n in shape if n != -1)
    if shape.count(-1) > 1 or known <= 0 or count % known:
        raise RasterValueError(f"cannot arrange {count} elements as {shape}")
    return tuple(count // known if n == -1 else n for n in shape)


def broadcast_strides(size: Shape, strides: Shape, target: Shape) -> Shape:
    extra = len(target) - len(size)
    kept = zip(size, strides, target[extra:], strict=True)
    return (0,) * extra + tuple(stride if n == wanted else 0 for n, stride, wanted in kept)


def reshaped_strides(size: Shape, strides: Shape, target: Shape) -> Shape | None:
    """Strides that visit the same addresses in the same order over `target`, or None if there are none."""
    if 0 in size:
        return dense_strides(target)
    axes = [(n, stride) for n, stride in zip(size, strides, strict=True) if n != 1]
    result = []
    left, stride = 1, 1  # the evenly spaced run that is being split, innermost first
    for n in reversed(target):
        if left == 1 and axes:
            left, stride = axes.pop()
        while left % n:
            if not axes or axes[-1][1] != left * stride:
                return None
            left *= axes.pop()[0]
        result.append(stride)
        left, stride = left // n, stride * n
    return tuple(reversed(result))


def sliced(size: Shape, strides: Shape, key: Any) -> tuple[Shape, Shape, int]:
    """NumPy's basic indexing: the new size and strides, and how far the offset moves."""
    axes: list[tuple[int, int]] = []
    shift = axis = 0
    for item in _one_item_per_axis(key, size):
        if item is None:
            axes.append((1, 0))
            continue
        n, stride = size[axis], strides[axis]
        if isinstance(item, slice):
            kept, moved = sliced_axis(_slice_range(item, n), stride)
            axes.append(kept)
            shift += moved
        elif -n <= item < n:
            shift += stride * (int(item) % n)
        else:
            raise RasterIndexError(f"index {item} is outside axis {axis} of a view of size {size}")
        axis += 1
    return tuple(n for n, _ in axes), tuple(stride for _, stride in axes), shift


def sliced_axis(chosen: range, stride: int) -> tuple[tuple[int, int], int]:
    """The size and stride of an axis that keeps only these positions, and how far the offset moves."""
    kept = len(chosen), stride * chosen.step if len(chosen) > 1 else stride
    return kept, stride * chosen.start if chosen else 0


def unindexed_axes(items: Sequence[Any], size: Shape, what: str) -> int:
    """How many axes the items of an index leave to its `...`, or to its end. `what` comes before the size."""
    if sum(item is Ellipsis for item in items) > 1:
        raise RasterIndexError("an index may hold only one ...")
    used = sum(item is not None and item is not Ellipsis for item in items)
    if used > len(size):
        raise RasterIndexError(f"{used} indices are too many for {what} {size}")
    return len(size) - used


def _one_item_per_axis(key: Any, size: Shape) -> list[Any]:
    items = list(key) if isinstance(key, tuple) else [key]
    for item in items:
        basic = item is None or item is Ellipsis or isinstance(item, slice | int | np.integer)
        if not basic or isinstance(item, bool):
            raise RasterTypeError(
                f"a view takes integers, slices, None and ... as indices, not {brief(item)}; "
                "to index by the values in a buffer, use a Lookup"
            )
    missing = unindexed_axes(items, size, "a view of size")
    at = items.index(Ellipsis) if Ellipsis in items else len(items)
    items[at : at + 1] = [slice(None)] * missing
    return items


def _slice_range(item: slice, n: int) -> range:
    try:
        return range(n)[item]
    except TypeError:
        raise RasterTypeError(f"the bounds of a slice must be integers or None: {item}") from None
    except ValueError:
        raise RasterValueError(f"the step of a slice must not be zero: {item}") from None
