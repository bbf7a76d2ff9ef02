"""Shapes, axes and casts as users give them, refused as NumPy refuses them."""

import operator
from typing import Any

import numpy as np

from raster.errors import RasterError, RasterTypeError, RasterValueError
from raster.ir.checks import MAX_RANK, Shape, brief
from raster.ir.dtypes import BOOL, NAMES, UNSIGNED, DType, is_float
from raster.runtime.kinds import describe, is_array


class AxisError(RasterError, np.exceptions.AxisError):
    """Both a ValueError and an IndexError, like NumPy's."""


def as_int(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except RasterError:
        raise
    except TypeError:
        raise RasterTypeError(f"{what} must be an integer, not {brief(value)}") from None


def as_ints(values: Any, what: str) -> Shape:
    """One integer or several, as a tuple."""
    several = isinstance(values, tuple | list | range) or (is_array(values) and describe(values).shape)
    return tuple(as_int(value, what) for value in (values if several else (values,)))


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise RasterValueError(f"a shape has at most {MAX_RANK} axes, not {rank}")


def as_sizes(shape: Any) -> Shape:
    """A shape that may yet hold a -1."""
    sizes = as_ints(shape, "each size of a shape")
    check_rank(len(sizes))
    return sizes


def as_shape(shape: Any) -> Shape:
    sizes = as_sizes(shape)
    if min(sizes, default=0) < 0:
        raise RasterValueError(f"shape {sizes} has a negative size")
    return sizes


def as_axis(axis: Any, rank: int) -> int:
    axis = as_int(axis, "an axis")
    if not -rank <= axis < rank:
        raise AxisError(axis, rank)
    return int(axis % rank)


def as_axes(axes: Any, rank: int) -> Shape:
    """Distinct axes, in the order given. None means all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(as_axis(axis, rank) for axis in as_ints(axes, "an axis"))
    if len(set(found)) < len(found):
        raise RasterValueError(f"an axis is repeated in {axes}")
    return found


def broadcast(*shapes: Shape) -> Shape:
    distinct = set(shapes) - {()}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ()
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        longer = set(sizes) - {1}
        if len(longer) > 1:
            raise RasterValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(longer.pop() if longer else 1)
    return tuple(result)


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    """The shape with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The index that applies `item` to one axis."""
    return (*[slice(None)] * axis, item)


def check_same_kind(result: DType, destination: DType) -> None:
    """NumPy's rule for `out=` and `+=`: a result may lose width, but not its sign or its fraction."""
    if _generality(result) > _generality(destination):
        raise RasterTypeError(
            f"cannot cast the {NAMES[result]} result to {NAMES[destination]} under NumPy's 'same_kind' rule; "
            "to cast it anyway, assign it: y[...] = result"
        )


def _generality(dtype: DType) -> int:
    return 0 if dtype == BOOL else 1 if dtype in UNSIGNED else 3 if is_float(dtype) else 2
