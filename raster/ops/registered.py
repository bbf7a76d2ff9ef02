"""rs.register_op."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from raster.errors import RasterError, RasterTypeError, RasterValueError
from raster.ir import custom
from raster.ir.checks import Shape, brief
from raster.ir.commands import Binary, Region, Select, Unary
from raster.ir.dtypes import FLOAT32, INT32, DType, Scalar, is_float, promote, widen
from raster.ir.ops import LATER
from raster.ir.program import Program, commands_of
from raster.ir.views import View
from raster.notation.compute import as_array, as_value, cast, promotes_as, shape_of, sources_in
from raster.notation.jit import Tracer
from raster.notation.library import Array, Operand, operator
from raster.notation.outputs import result_for
from raster.notation.shapes import broadcast
from raster.notation.trace import current

_PROBES = (2, 3), (4, 5, 7)


def register_op(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Make an elementwise function of one or two values a named `Unary` or `Binary` op on every device.

    The function is written with existing operators. It gets its sources in their common dtype, 16-bit floats
    as float32. A command holds its op's definition, so its JSON or pickle runs in any process.
    Returns the op as an operator, for arrays and for use in rs.jit.

    ```python
    import numpy as np, raster as rs

    leaky_relu = rs.register_op("leaky_relu", lambda x: rs.where(x > 0, x, 0.125 * x))
    assert leaky_relu(np.float32([-8, 2])).tolist() == [-1, 2]

    x = rs.Buffer("x", 2, "float32")
    program = rs.Program([rs.Unary("leaky_relu", x.view(), x.view())])
    assert rs.Program.from_json(program.to_json()) == program
    ```
    """
    if not isinstance(name, str) or not callable(function):
        raise RasterTypeError(
            f"register_op takes a name and a function, not {brief(name)} and {brief(function)}"
        )
    if not name or custom.is_reserved(name):
        why = f"built-in ops keep their names, and all that start with {LATER!r}" if name else "it is empty"
        raise RasterValueError(f"{name!r} cannot name an op: {why}")
    arity = _arity(function)
    new = custom.Registered(arity, cache(partial(_definition, name, function, arity)))
    sample = _sample(new)
    if _sample(custom.REGISTERED.setdefault(name, new)) != sample:
        raise RasterValueError(f"another op is already registered as {name!r}; choose a new name")
    return _operator(name, new)


def _arity(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    arity = sum(
        x.default is x.empty and x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD) for x in parameters
    )
    if arity not in (1, 2):
        raise RasterTypeError(f"an op is a function of one or two values, but this one needs {arity}")
    return arity


def _sample(op: custom.Registered) -> tuple[int, Program]:
    """Trace it now, so that a mistake shows where it was made."""
    try:
        return op.arity, op.define(FLOAT32)
    except RasterError as error:
        try:
            return op.arity, op.define(INT32)  # a bitwise op takes no floats
        except RasterError:
            raise error from None


def _definition(name: str, function: Callable[..., Any], arity: int, dtype: DType) -> Program:
    wide = widen(dtype) if is_float(dtype) else dtype

    def body(a: Array, b: Array) -> Array:
        result = as_array(function(*(cast(x, wide) for x in (a, b)[:arity])))
        return cast(result, dtype if result.dtype == wide else result.dtype)

    def program(*shape: int) -> Program:
        return Tracer(body, name, {}).recipe((np.zeros(shape, dtype),) * 2, {}).executor.program

    traced = program()
    steps = zip(traced.steps, custom.expanded(traced).steps, strict=True)  # it may use other registered ops
    definition = Program(
        part
        for old, new in steps
        for part in (commands_of(new) if isinstance(old, Unary | Binary) else [old])
    )
    if problem := custom.flaw(definition, arity, dtype):
        raise RasterValueError(f"the definition of {name!r} {problem}")
    # On one value a mean or a flip changes nothing, so only arrays show them.
    first, second = (_work_per_element(program(*shape), shape) for shape in _PROBES)
    if first is None or first != second:
        raise RasterValueError(
            f"the definition of {name!r} is not elementwise: it reduces or moves elements, or depends on "
            "the shape; use rs.jit for such a function"
        )
    return definition


def _work_per_element(program: Program, shape: Shape) -> list[Any] | None:
    """The ops and their constants; None unless every command keeps each element in its own place."""
    work: list[Any] = []
    for step in program.steps:
        if not isinstance(step, Region | Unary | Binary | Select):
            return None
        for part in (step.dst, *step.sources):
            if isinstance(part, Scalar):
                work.append(repr(part))
            elif not isinstance(part, View) or part.lookups or not _is_whole(part, shape):
                return None
        work.append((getattr(step, "op", None), step.accumulate))
    return work


def _is_whole(view: View, shape: Shape) -> bool:
    """Whether it is one number, or all of an array of this shape in order."""
    if not view.size:
        return view.buffer.count == 1
    return view.buffer.count == prod(shape) and view == view.buffer.view(shape)


def _operator(name: str, op: custom.Registered) -> Callable[..., Any]:
    def apply(operands: tuple[Any, ...], out: Any) -> Array:
        values = [as_value(operand) for operand in operands]
        dtype = promote(*map(promotes_as, values))
        definition = op.define(dtype)
        gives = next(buffer.dtype for buffer in definition.arguments if buffer.name == custom.RESULT)
        result = result_for(out, broadcast(*map(shape_of, values)), gives)
        if not any(isinstance(value, Array) for value in values):
            values = [cast(value, dtype) for value in values]  # or they would promote with the destination
        kind: Any = Unary if op.arity == 1 else Binary
        current().emit(kind, name, result.view, *sources_in(values, dtype), definition=definition)
        return result

    def unary(x: Operand, *, out: Operand = None) -> Array:
        return apply((x,), out)

    def binary(a: Operand, b: Operand, *, out: Operand = None) -> Array:
        return apply((a, b), out)

    function = unary if op.arity == 1 else binary
    function.__name__ = function.__qualname__ = name
    return operator(function)
