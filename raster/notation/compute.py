"""Recording arithmetic: one command for each operation, into scratch of its own. The planner fuses them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.checks import Shape, brief, broadcasts
from raster.ir.commands import Binary, MatMul, Region, Select, Source, Unary
from raster.ir.dtypes import (
    BOOL,
    FLOAT64,
    INT64,
    SIGNED,
    UINT64,
    DType,
    Scalar,
    as_dtype,
    is_integer,
    promote,
)
from raster.ir.ops import FOLDS, signature
from raster.ir.views import View
from raster.notation.numbers import Number
from raster.notation.shapes import broadcast, check_same_kind
from raster.notation.tensor import as_numpy
from raster.notation.trace import Assembly, contents_of, current
from raster.notation.traced import Traced, Unknown
from raster.runtime.kinds import is_array

Value = Traced | Number | Scalar
Pieces = Sequence[tuple[Any, Value]]  # each with its index in the whole

_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def as_value(value: Any) -> Value:
    """Anything that NumPy would compute with. Python's numbers stay weak, and other arrays are frozen."""
    if isinstance(value, Unknown):
        value.check()
        return value  # type: ignore[return-value]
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
    if any(isinstance(value, Number) for value in values):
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
        current().assembly = Assembly(y.view, pieces)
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


def elementwise(op: str, *operands: Any, out: Any = None) -> Traced:
    values = [as_value(operand) for operand in operands]
    if op in _COMPARISONS and (exact := _compared_exactly(op, values, out)) is not None:
        return exact
    dtype, result_dtype = signature(op, tuple(map(promotes_as, values)), BOOL)
    if op == "pow" and type(values[1]) is int:
        if values[1] < 0 and is_integer(dtype):
            raise RasterValueError(
                "an integer cannot be raised to a negative power; cast it to a float first"
            )
        if values[1] == 2 and isinstance(values[0], Traced) and values[0].dtype == dtype:
            op, values = "square", values[:1]
    result = result_for(out, broadcast(*map(shape_of, values)), result_dtype)
    if op in FOLDS and out is not None:
        # As a fold, a running sum in a loop needs no particular order.
        for kept, other in [values] if op == "subtract" else [values, values[::-1]]:
            if isinstance(kept, Traced) and kept.view == result.view:
                accumulate(result.view, op, other)
                return result
    command: Callable[..., Any] = Unary if len(values) == 1 else Binary
    current().emit(command, op, result.view, *sources_in(values, dtype))
    return result


def _compared_exactly(op: str, values: list[Value], out: Any) -> Traced | None:
    """Compare integers that their promotion cannot both hold. None for any other operands."""
    kinds = [promotes_as(value) for value in values]
    if not all(is_integer(promote(kind)) or promote(kind) == BOOL for kind in kinds):
        return None
    dtype, shape = promote(*kinds), broadcast(*map(shape_of, values))
    if dtype == BOOL:
        return None
    if dtype == FLOAT64:  # a signed integer and a uint64
        signed = [promote(kind) in SIGNED for kind in kinds]
        negative = elementwise("less", values[signed.index(True)], 0)
        unsigned = elementwise(op, *(cast(value, UINT64) for value in values))
        answer = _COMPARISONS[op](*(-is_signed for is_signed in signed))
        result = select(negative, answer, unsigned, out)
        result.is_scalar = out is None and not shape
        return result
    limits = np.iinfo(dtype)
    if any(type(x) is int and not limits.min <= x <= limits.max for x in values):
        result = result_for(out, shape, BOOL)  # the same for every element as for 0
        assign(result.target, _COMPARISONS[op](*(x if isinstance(x, int) else 0 for x in values)))
        return result
    for k, x in enumerate(values):
        if isinstance(x, Number) and type(x.kind) is int and dtype != INT64:
            fits = x.line is not None and limits.min <= min(x.ends) and max(x.ends) <= limits.max
            if not fits:
                return elementwise(op, *values[:k], cast(x, INT64), *values[k + 1 :], out=out)
    return None


def select(condition: Any, a: Any, b: Any, out: Any = None) -> Traced:
    test, *branches = map(as_value, (condition, a, b))
    dtype = promote(*map(promotes_as, branches))
    shape = broadcast(*map(shape_of, (test, *branches)))
    result = Traced.empty(shape, dtype) if out is None else as_output(out, shape, dtype, stretches=True)
    current().emit(Select, result.view, source_of(test, BOOL), *sources_in(branches, dtype))
    return result


def product(a: Traced, b: Traced, dtype: DType | None, out: Any) -> Traced:
    """NumPy's matmul."""
    problem = f"cannot multiply matrices of shapes {a.shape} and {b.shape}"
    if not a.ndim or not b.ndim:
        raise RasterValueError(f"{problem}: each needs at least one axis")
    left, right = a.view if a.ndim > 1 else a.view[None], b.view if b.ndim > 1 else b.view[:, None]
    if left.size[-1] != right.size[-2]:
        raise RasterValueError(f"{problem}: the summed lengths {left.size[-1]} and {right.size[-2]} differ")
    shape = broadcast(left.size[:-2], right.size[:-2]) + a.shape[-2:-1] + b.shape[1:][-1:]
    direct = out is None or dtype is None or as_output(out, shape, dtype).dtype == dtype
    dtype = promote(a.dtype, b.dtype) if dtype is None else dtype
    result = as_output(out, shape, dtype) if out is not None and direct else result_for(None, shape, dtype)
    matrices = (..., slice(None) if a.ndim > 1 else None, slice(None) if b.ndim > 1 else None)
    current().emit(MatMul, result.view[matrices], left, right)
    return deliver(result, out)
