"""The values that a trace computes with: making them from Python's, and assigning them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.checks import Shape, brief, broadcasts
from raster.ir.command_base import Source
from raster.ir.commands import Region
from raster.ir.dtypes import BOOL, FLOAT64, DType, Scalar, as_dtype, promote
from raster.ir.ops import signature
from raster.ir.views import View
from raster.notation.numbers import Number
from raster.notation.shapes import check_same_kind
from raster.notation.tensor import as_numpy
from raster.notation.trace import contents_of, current
from raster.notation.traced import Traced, Unknown
from raster.runtime.kinds import is_array

Value = Traced | Number | Scalar


def as_value(value: Any) -> Value:
    """Anything that NumPy would compute with. Python's numbers stay weak, and other arrays are frozen."""
    if isinstance(value, Unknown):
        value.check()
        return value  # type: ignore[return-value]
    if type(value) in (bool, int, float):
        return value  # type: ignore[no-any-return]
    if isinstance(value, np.generic) or (type(value) is np.ndarray and not value.ndim):
        scalar = Traced.empty((), as_dtype(value.dtype), is_scalar=True)
        current().emit(Region, scalar.view, value.item())
        scalar.captured = (value, contents_of(value)) if is_array(value) else None
        return scalar
    if isinstance(value, Scalar):
        return next(kind(value) for kind in (bool, int, float) if isinstance(value, kind))
    if is_array(value):
        return Traced(current().freeze(value), captured=(value, contents_of(value)))
    if isinstance(value, list | tuple | range):
        return _stacked(value) if _holds_arrays(value) else as_value(as_numpy(value))
    raise RasterTypeError(f"expected an array or a number, not {brief(value)}")


def as_array(value: Any) -> Traced:
    """As `as_value`, but a Python number takes its default dtype: bool, int64 or float32."""
    value = as_value(value)
    return value if isinstance(value, Traced) else cast(value, promote(promotes_as(value)))


def apart(array: Traced, others: Sequence[Traced]) -> Traced:
    """The array, copied unless it is dense, writable and shares no memory with an argument or `others`."""
    view, buffer = array.view, array.view.buffer
    is_whole = buffer.scratch and array.size == buffer.count and view == buffer.view(array.shape)
    is_free = not array.read_only and all(x.view.buffer != buffer for x in others)
    return array if is_whole and is_free else cast(array, array.dtype)


def _holds_arrays(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return any(map(_holds_arrays, values))
    return isinstance(values, Unknown) or (is_array(values) and not isinstance(values, np.ndarray))


def _stacked(values: Any) -> Traced:
    """`np.array(values)`, in which a Python float is a float64."""
    parts = [as_value(value) for value in values]
    kinds = [promotes_as(part) for part in parts]
    shapes = {shape_of(part) for part in parts}
    if len(shapes) > 1:
        raise RasterValueError(f"a list whose items have shapes {sorted(shapes)} is not an array")
    dtype = promote(*(FLOAT64 if isinstance(kind, float) else promote(kind) for kind in kinds))
    result = Traced.empty((len(parts), *shapes.pop()), dtype)
    for k, part in enumerate(parts):
        assign(result.target[k], part)
    return result


def promotes_as(value: Value) -> DType | Scalar:
    """What a value brings to promotion."""
    return value.dtype if isinstance(value, Traced) else value.kind if isinstance(value, Number) else value


def shape_of(value: Value) -> Shape:
    return value.shape if isinstance(value, Traced) else ()


def source_of(value: Value, dtype: DType) -> Source:
    """What a command reads. `dtype` is the one that a run-time number takes."""
    return (
        value.view
        if isinstance(value, Traced)
        else value.source(dtype)
        if isinstance(value, Number)
        else value
    )


def sources_in(values: list[Value], dtype: DType) -> list[Source]:
    """The sources of a command that must compute in `dtype`."""
    if Number in map(type, values):
        # The number arrives with a dtype, and int32 beside a float32 would promote to float64.
        values = [
            cast(x, dtype) if isinstance(x, Traced) and promote(x.dtype, dtype) != dtype else x
            for x in values
        ]
    return [source_of(value, dtype) for value in values]


def cast(value: Value, dtype: DType) -> Traced:
    """A dense copy."""
    result = Traced.empty(shape_of(value), dtype)
    assign(result.target, value)
    return result


def assign(target: View, value: Value) -> None:
    """`target[...] = value`: it broadcasts, and casts whatever the dtypes."""
    source = source_of(value, target.dtype)
    if isinstance(source, View):
        extra = max(len(source.size) - len(target.size), 0)
        if any(size != 1 for size in source.size[:extra]) or not broadcasts(source.size[extra:], target.size):
            raise RasterValueError(f"cannot assign a value of shape {source.size} to shape {target.size}")
        source = source[(0,) * extra] if extra else source
    if source != target:  # they are equal in the second half of `x.a += v` and the like
        current().emit(Region, target, source)


def accumulate(target: View, op: str, value: Value, checked: bool = True) -> None:
    """Fold `value` into `target`, whose elements may repeat. `checked` applies the casting rule of `+=`."""
    dtype, _ = signature(op, (target.dtype, promotes_as(value)), BOOL)
    if checked:
        check_same_kind(dtype, target.dtype)
    if not broadcasts(shape_of(value), target.size):
        raise RasterValueError(f"cannot {op} a value of shape {shape_of(value)} into shape {target.size}")
    current().emit(Region, target, source_of(value, dtype), accumulate=op)
