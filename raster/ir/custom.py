"""Registered ops. A command carries its op's definition, so a saved program needs no registry to run.

A definition is a Program of built-in elementwise commands on one-element buffers. It reads "a" (and "b"),
which have the dtype that the command's sources promote to, and writes "result".
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from math import prod
from typing import Any, NamedTuple

from raster.errors import RasterValueError
from raster.ir.command_base import kind_of
from raster.ir.commands import Binary, Command, Conv2d, MatMul, Region, Unary
from raster.ir.dtypes import BOOL, NAMES, DType, Scalar, promote
from raster.ir.ops import LATER, OPS
from raster.ir.program import Loop, Program, Step, commands_of
from raster.ir.views import Buffer, Iota, View

SOURCES, RESULT = ("a", "b"), "result"


class Registered(NamedTuple):
    arity: int
    define: Callable[[DType], Program]


REGISTERED: dict[str, Registered] = {}


def is_reserved(name: str) -> bool:
    """Whether it names a built-in op, or may in a later release."""
    return name in OPS or name.startswith(LATER)


def with_views(command: Command, change: Callable[[View], View]) -> Command:
    """The command with `change` applied to its destination and to each source that is a view."""
    fields = {name: getattr(command, name) for name in ("dst", *command.source_fields)}
    changed: dict[str, Any] = {name: change(x) for name, x in fields.items() if isinstance(x, View)}
    return command if all(x is fields[name] for name, x in changed.items()) else replace(command, **changed)


def source_dtype(command: Any) -> DType:
    """What a registered op's sources are converted to."""
    only_scalars = all(isinstance(source, Scalar) for source in command.sources)
    return promote(*map(kind_of, command.sources), command.dst.dtype if only_scalars else BOOL)


def definition_of(command: Any) -> Program:
    """The checked definition of a Unary or Binary whose op is not built in: its own, or the registry's."""
    op, arity, dtype, definition = command.op, len(command.sources), source_dtype(command), command.definition
    if is_reserved(op):
        raise RasterValueError(f"{op!r} is a name for a built-in op, so it takes no definition")
    if definition is None:
        if REGISTERED[op].arity != arity:
            other = "Binary" if arity == 1 else "Unary"
            raise RasterValueError(f"{op!r} takes {REGISTERED[op].arity} source(s); use {other}")
        definition = REGISTERED[op].define(dtype)
    if problem := flaw(definition, arity, dtype):
        raise RasterValueError(f"the definition of {op!r} {problem}")
    return definition  # type: ignore[no-any-return]


def flaw(definition: Any, arity: int, dtype: DType) -> str | None:
    """Why this is not a definition for such sources."""
    if not isinstance(definition, Program):
        return "is not a Program"
    for step in definition.steps:
        if isinstance(step, Loop | MatMul | Conv2d) or getattr(step, "definition", None) is not None:
            return "may hold only built-in elementwise commands"
        boxes = [x for x in (step.dst, *step.sources) if not isinstance(x, Scalar)]
        if any(isinstance(x, Iota) or x.size or x.lookups or x.buffer.count != 1 for x in boxes):
            return "is not elementwise: it may use only scalars, and no arrays or indices"
    for buffer in definition.arguments:
        if buffer.name not in (RESULT, *SOURCES[:arity]):
            return f"uses {buffer.name!r}, which is neither a source nor the result"
        if buffer.name != RESULT and buffer.dtype != dtype:
            return f"is for {NAMES[buffer.dtype]}, but the sources promote to {NAMES[dtype]}"
    return None if RESULT in definition.written else f"does not write {RESULT!r}"


def expanded(program: Program) -> Program:
    """The program with built-in ops only. Its arguments keep their order, and its steps their numbers."""
    if not any(_is_registered(command) for step in program.steps for command in commands_of(step)):
        return program
    taken = {buffer.name for buffer in program.buffers}
    names = (name for name in map("%op{}".format, count()) if name not in taken)

    def expand(step: Step) -> Step:
        if not any(map(_is_registered, commands_of(step))):
            return step
        body = [part for command in commands_of(step) for part in _parts(command, names.__next__)]
        return replace(step, commands=tuple(body)) if isinstance(step, Loop) else Loop(1, body)

    result = Program(map(expand, program.steps))
    result.__dict__["arguments"] = program.arguments  # the sources now come before their destination
    return result


def _is_registered(command: Command) -> bool:
    return isinstance(command, Unary | Binary) and command.definition is not None


def _parts(command: Any, new_name: Callable[[], str]) -> list[Command]:
    """The definition's commands on scratch of the destination's size, which the planner fuses away."""
    if not _is_registered(command):
        return [command]
    size, origin = command.dst.size, f"{command.origin or 'the program'}, in {command.op!r}"
    dtypes = dict.fromkeys(SOURCES, source_dtype(command)) | {
        x.name: x.dtype for x in command.definition.buffers
    }
    wide = {
        name: Buffer(new_name(), prod(size), dtype, scratch=True).view(size) for name, dtype in dtypes.items()
    }
    reads = [Region(wide[name], source) for name, source in zip(SOURCES, command.sources, strict=False)]
    body = [with_views(step, lambda view: wide[view.buffer.name]) for step in command.definition.steps]
    write = Region(command.dst, wide[RESULT], command.accumulate)
    return [replace(part, origin=origin) for part in (*reads, *body, write)]
