"""Loops and programs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.bounds import prove_inside
from raster.ir.checks import MAX_COMMANDS, brief, flag, integer, sequence
from raster.ir.commands import Command
from raster.ir.dtypes import NAMES, is_integer
from raster.ir.record import Record, record
from raster.ir.views import Buffer, View

_SHOWN = 40  # entries in a repr


@record
class Loop(Record):
    """Runs `commands` for `i` in `range(count)`; each view moves by its `step` from one to the next.

    `parallel` promises that no iteration writes what another reads or writes. `limit` is a one-element
    integer view, read once before the loop and clipped to `0..count`: only that many iterations run.
    """

    count: int
    commands: tuple[Command, ...]
    parallel: bool = False
    limit: View | None = None

    def __init__(
        self, count: int, commands: Iterable[Command], parallel: bool = False, limit: View | None = None
    ) -> None:
        vars(self).update(
            count=integer(count, "a Loop's count", 0),
            commands=sequence(commands, "a Loop's list of commands", MAX_COMMANDS),
            parallel=flag(parallel, "a Loop's parallel"),
            limit=limit,
        )
        if self.limit is not None:
            self._check_limit(self.limit)
        for k, command in enumerate(self.commands):
            where = f"command {k} of a Loop of {self.count} iterations"
            if isinstance(command, Loop):
                raise RasterTypeError(f"{where} is a Loop; loops do not nest, so give its views another axis")
            if not isinstance(command, Command):
                raise RasterTypeError(f"{where} must be a command, not {brief(command)}")
            _prove((command.dst, *command.sources), self.count, _with_origin(where, command))
        _buffers_of([self], lambda _: "a Loop")

    @staticmethod
    def _check_limit(limit: Any) -> None:
        if not isinstance(limit, View):
            raise RasterTypeError(f"a Loop's limit must be a View of one integer, not {brief(limit)}")
        where = f"a Loop's limit ({limit.label})"
        if not is_integer(limit.dtype):
            raise RasterTypeError(f"{where} must be an integer, not {NAMES[limit.dtype]}")
        if prod(limit.size) != 1:
            raise RasterValueError(f"{where} must have one element, but has size {limit.size}")
        _prove([limit], 1, "a Loop's limit")

    def __repr__(self) -> str:
        parallel = ", parallel=True" if self.parallel else ""
        limit = "" if self.limit is None else f", limit={self.limit!r}"
        return f"Loop({self.count}, {_listing(self.commands)}{parallel}{limit})"


Step = Command | Loop


@record
class Program(Record):
    """Commands and loops, which run in order. `buffers` holds all that they name, in order of first use."""

    steps: tuple[Step, ...]

    if TYPE_CHECKING:

        @property
        def buffers(self) -> tuple[Buffer, ...]: ...

    def __init__(self, steps: Iterable[Step]) -> None:
        steps = sequence(steps, "a Program's list of commands and loops", MAX_COMMANDS)
        total = sum(len(step.commands) if isinstance(step, Loop) else 1 for step in steps)
        if total > MAX_COMMANDS:
            raise RasterValueError(f"the program has {total:,} commands; the limit is {MAX_COMMANDS:,}")
        for k, step in enumerate(steps):
            if isinstance(step, Command):
                _prove((step.dst, *step.sources), 1, _with_origin(place(k), step))
            elif not isinstance(step, Loop):
                hint = "; join lists of steps with +" if isinstance(step, list) else ""
                raise RasterTypeError(f"{place(k)} must be a command or a Loop, not {brief(step)}{hint}")
        vars(self).update(steps=steps, buffers=_buffers_of(steps, place))

    @cached_property
    def arguments(self) -> tuple[Buffer, ...]:
        """The buffers that a call supplies: all but scratch."""
        return tuple(buffer for buffer in self.buffers if not buffer.scratch)

    @cached_property
    def written(self) -> frozenset[str]:
        """The names of the buffers that are some command's destination."""
        return frozenset(command.dst.buffer.name for step in self.steps for command in commands_of(step))

    def to_json(self) -> str:
        """Text from which `from_json` builds an equal program, in this and every later release."""
        from raster.ir.serialize import to_json  # which builds on this module

        return to_json(self)

    @staticmethod
    def from_json(text: str | bytes) -> Program:
        """Raises ValueError, naming the cause and the place, for anything but a valid program."""
        from raster.ir.serialize import from_json

        return from_json(text)

    @cached_property
    def _hash(self) -> int:
        return hash(self.steps)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.steps,)  # not the hash, which differs between processes

    def __repr__(self) -> str:
        return f"Program({_listing(self.steps)})"


def as_program(source: Program | Step | Iterable[Step]) -> Program:
    """A Program from itself, a Loop, a command or a list of them."""
    if isinstance(source, Program):
        return source
    return Program((source,) if isinstance(source, Step) else source)


def place(step: int, command: int | None = None) -> str:
    """How messages and plans name a step, or a command inside a loop."""
    return f"step {step}" if command is None else f"step {step}, command {command}"


def commands_of(step: Step) -> tuple[Command, ...]:
    return step.commands if isinstance(step, Loop) else (step,)


def views_of(step: Step) -> Iterator[View]:
    """Every view in a step, in field order, each followed by the indices that it looks up."""
    pending: list[object] = [step.limit] if isinstance(step, Loop) else []
    for command in commands_of(step):
        pending += (command.dst, *command.sources)
    pending.reverse()
    seen = set()
    while pending:
        view = pending.pop()
        if isinstance(view, View) and id(view) not in seen:
            seen.add(id(view))
            yield view
            pending += [lookup.indices for lookup in reversed(view.lookups)]


def _buffers_of(steps: Iterable[Step], name_step: Callable[[int], str]) -> tuple[Buffer, ...]:
    found: dict[str, Buffer] = {}
    for k, step in enumerate(steps):
        for view in views_of(step):
            first = found.setdefault(view.buffer.name, view.buffer)
            if first is not view.buffer and first != view.buffer:
                raise RasterValueError(
                    f"{name_step(k)}: two buffers are named {first.name!r}: {first} and {view.buffer}"
                )
    return tuple(found.values())


def _prove(operands: Iterable[object], iterations: int, where: str) -> None:
    try:
        prove_inside(operands, iterations)
    except RasterValueError as error:
        raise RasterValueError(f"{where}: {error}") from None


def _with_origin(where: str, command: Command) -> str:
    return f"{where} ({command.origin})" if command.origin else where


def _listing(entries: tuple[Step, ...]) -> str:
    from textwrap import indent  # only a repr pays for it

    lines = [f"{entry!r},\n" for entry in entries[:_SHOWN]]
    if len(entries) > _SHOWN:
        lines.append(f"... {len(entries) - _SHOWN:,} more\n")
    return f"[\n{indent(''.join(lines), '    ')}]" if lines else "[]"
