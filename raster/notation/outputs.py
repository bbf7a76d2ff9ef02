"""Where an operator's result goes: into scratch of its own, or straight into the user's `out=`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.checks import Shape, brief, broadcasts
from raster.ir.dtypes import DType
from raster.notation.compute import Value, assign, cast
from raster.notation.shapes import check_same_kind
from raster.notation.trace import Assembly, current
from raster.notation.traced import Traced
from raster.runtime.kinds import is_array

Pieces = Sequence[tuple[Any, Value]]  # each with its index in the whole


def as_output(out: Any, shape: Shape, dtype: DType, stretches: bool = False) -> Traced:
    """A user's `out=`, checked. If the operation `stretches`, its result may broadcast to `out`."""
    if not isinstance(out, Traced) and not is_array(out):
        raise RasterTypeError(f"out must be an array, not {brief(out)}")
    array = out if isinstance(out, Traced) else Traced(current().freeze(out))
    if not (broadcasts(shape, array.target.size) if stretches else shape == array.target.size):
        raise RasterValueError(f"the result has shape {shape}, but its destination has shape {array.shape}")
    check_same_kind(dtype, array.dtype)
    return array


def destination(out: Any, shape: Shape, dtype: DType, *inputs: Value) -> Traced:
    """Where an operator of several commands builds its result: `out`, if that cannot disturb its inputs."""
    if out is not None:
        array = as_output(out, shape, dtype)
        if array.dtype == dtype and not any(_may_overlap(array, x) for x in inputs if isinstance(x, Traced)):
            return array
    return Traced.empty(shape, dtype)


def apart_from(out: Any, x: Traced) -> Traced:
    """`x`, or a copy if writing `out` might change it. The planner drops a copy that was not needed."""
    return cast(x, x.dtype) if isinstance(out, Traced) and _may_overlap(out, x) else x


def _may_overlap(a: Traced, b: Traced) -> bool:
    names = {a.view.buffer.name, b.view.buffer.name}
    return len(names) == 1 or names <= a.trace.layouts.keys()  # any two arguments may share memory


def deliver(result: Traced, out: Any) -> Traced:
    """An operator's return value: `result`, or `out` once it holds that."""
    if out is None:
        return result
    array = as_output(out, result.shape, result.dtype)
    assign(array.target, result)
    return array


def assembled(pieces: Pieces, shape: Shape, dtype: DType, out: Any = None) -> Traced:
    """An operator's return value that is made by `y[key] = piece` for each piece."""
    sources = [apart_from(out, piece) if isinstance(piece, Traced) else piece for _, piece in pieces]
    y = destination(out, shape, dtype)
    for (key, _), source in zip(pieces, sources, strict=True):
        y[key] = source
    if out is None:
        current().assembly = Assembly(y.view, pieces, set())
    return deliver(y, out)


def reassembled(target: Traced, value: Value) -> bool:
    """Do `target[...] = value` from the pieces of a value that was just assembled, if it is one.

    The pieces go straight to their place, and the planner drops the value unless something else reads it.
    """
    assembly = current().assembly
    if assembly is None or not isinstance(value, Traced) or value.view != assembly.view:
        return False
    if target.shape != value.shape or target.view.buffer == value.view.buffer:
        return False
    pieces = assembly.pieces
    if target.dtype != value.dtype:  # each piece still passes through the value's dtype
        pieces = [(key, cast(piece, value.dtype)) for key, piece in pieces]
    assembled(pieces, target.shape, target.dtype, target)
    return True


def result_for(out: Any, shape: Shape, dtype: DType) -> Traced:
    """The destination of a single command, which reads everything before it writes."""
    return (
        Traced.empty(shape, dtype, is_scalar=not shape) if out is None else as_output(out, shape, dtype, True)
    )
