"""The record of one run of a jit function: its commands, its buffers and where each came from."""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from raster.devices.registry import ANY_MANAGER
from raster.errors import RasterTypeError, RasterValueError
from raster.ir.checks import MAX_COMMANDS, Shape
from raster.ir.command_base import ScalarOverflowError
from raster.ir.commands import Command
from raster.ir.dtypes import DType
from raster.ir.program import Step, commands_of
from raster.ir.views import Buffer, View, dense_scratch
from raster.notation.layouts import ArgumentLayout
from raster.runtime.binding import Input
from raster.runtime.immutable import immutable_whole
from raster.runtime.kinds import describe
from raster.runtime.transfer import to_device

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARY = tuple(os.path.join(_PACKAGE, folder, "") for folder in ("notation", "ops", "ir", "runtime"))


class TraceError(RasterTypeError):
    """The function does something that a Program cannot express."""


@dataclass(eq=False, repr=False)
class Pass:
    """One run of a loop's body. The values made in it mean nothing outside it."""

    iterations: int
    limited: bool  # whether some of them may not run
    origin: str
    previous: Pass | None = None
    commands: list[Command] = field(default_factory=list)


class Assembly(NamedTuple):
    """An array that was built in pieces, such as the result of `concat`."""

    view: View
    pieces: Sequence[tuple[Any, Any]]
    newer: set[Buffer]  # the scratch made since, which no piece can be in


class Trace:
    def __init__(self, name: str, entry: FrameType, has_float64: bool, device: Any) -> None:
        self.name = name
        self.device = device  # as it was given to rs.jit
        self.entry: FrameType | None = entry  # the frame that calls the function
        self.steps: list[Step] = []
        self.current_pass: Pass | None = None
        self.scratch_count = 0
        self.deterministic = False
        self.has_float64 = has_float64  # whether the device is taken to have it
        self.prefers_float64 = False  # whether that made a difference
        self.failure: TraceError | None = None
        self.inputs: dict[str, Input] = {}
        self.constants: dict[str, Any] = {}
        self.writes: Counter[str] = Counter()  # commands into each buffer so far
        self.layouts: dict[str, ArgumentLayout] = {}  # of each array argument
        self.shared: dict[Hashable, Any] = {}  # what is made once, however often the function asks for it
        self.assembly: Assembly | None = None  # the latest, until anything older is written
        self.label: str | None = None  # what `rs.label` puts in place of the user's line
        self._names: set[str] = set()
        self._attempts: dict[str, int] = {}  # the latest number that each name was given
        self._finished = 0  # commands in `steps`, with those of its loops

    def refuse(self, message: str, origin: str | None = None) -> TraceError:
        """The error to raise. It is raised again at the end, in case the function swallows it."""
        error = TraceError(f"{origin or self.origin()}: {message}")
        self.failure = self.failure or error
        return error

    def origin(self) -> str:
        """The user's file and line; for an operator that was called directly, its name."""
        if self.label is not None:
            return self.label
        frame = _users_frame(self.entry)
        return self.name if frame is None else line_of(frame)

    def emit(self, kind: Callable[..., Command], *fields: Any, **named: Any) -> None:
        if self.failure is not None:
            raise self.failure
        try:
            command = kind(*fields, **named, origin=self.origin())
        except ScalarOverflowError as error:  # it names a temporary, which means nothing to the user
            problem = str(error).rpartition(": ")[2]
            raise ScalarOverflowError(f"{self.origin()}: {problem}; widen the array with .astype") from None
        in_pass = [] if self.current_pass is None else self.current_pass.commands
        if self._finished + len(in_pass) >= MAX_COMMANDS:
            raise RasterValueError(
                f"{command.origin}: the trace is past {MAX_COMMANDS:,} commands; a Python loop is unrolled, "
                "so write a long one with rs.loop"
            )
        if self.current_pass is None:
            self.add_step(command)
        else:
            in_pass.append(command)
        if self.assembly is not None and command.dst.buffer not in self.assembly.newer:
            self.assembly = None
        self.writes[command.dst.buffer.name] += 1

    def add_step(self, step: Step) -> None:
        self.steps.append(step)
        self._finished += len(commands_of(step))

    def scratch(self, shape: Shape, dtype: DType) -> View:
        self.scratch_count += 1
        view = dense_scratch(f"%{self.scratch_count}", shape, dtype)
        if self.assembly is not None:
            self.assembly.newer.add(view.buffer)
        return view

    def buffer(self, name: str, count: int, dtype: DType) -> Buffer:
        """A buffer that the call supplies, under this name or one like it."""
        taken, attempt = name, self._attempts.get(name, 1)
        while taken in self._names or taken.startswith("%"):
            attempt += 1
            taken = f"{name.lstrip('%')}_{attempt}"
        self._names.add(taken)
        self._attempts[name] = attempt
        return Buffer(taken, count, dtype)

    def freeze(self, array: Any) -> View:
        """A constant that holds what a captured array holds now."""
        found = describe(array, f"{self.origin()}: a captured array")
        if found.device == ANY_MANAGER:  # a kp tensor learns its manager from its first use
            found = found._replace(device=to_device(array, self.device).device)
        contents = contents_of(array)  # the function may change it between two uses
        key = (found.dtype, contents)
        if key not in self.shared:
            buffer = self.buffer("captured", found.size, found.dtype)
            fixed: Any = immutable_whole(array)
            if fixed is None:
                fixed = (
                    np.frombuffer(contents, found.dtype) if found.on_host else to_device(array, found.device)
                )
            self.constants[buffer.name] = fixed
            self.shared[key] = buffer, array  # kept, so that no other array takes its address
        view: View = self.shared[key][0].view(found.shape)
        return view


def contents_of(array: Any) -> Any:
    """What changes when a captured array does. On the host the bits tell, and PyTorch counts writes."""
    if (whole := immutable_whole(array)) is not None:
        return whole.base
    found = describe(array)
    if found.on_host:
        return found.bits().tobytes()
    return found.device, found.address, found.shape, found.strides, getattr(array, "_version", None)


class _Thread(threading.local):
    trace: Trace | None = None


thread = _Thread()


def current() -> Trace:
    if thread.trace is None:
        raise escaped()
    return thread.trace


def escaped() -> TraceError:
    message = (
        "a traced value is used outside the call of rs.jit that made it, or on another thread; "
        "return it from that function and use the result"
    )
    if thread.trace is not None:
        return thread.trace.refuse(message)
    frame = _users_frame(None)
    return TraceError(f"{line_of(frame)}: {message}" if frame else message)


def line_of(frame: FrameType) -> str:
    return _line(frame.f_code.co_filename, frame.f_lineno)


@lru_cache(maxsize=1024)
def _line(path: str, number: int) -> str:
    return f"{os.path.basename(path)}:{number}"


def is_library(frame: FrameType) -> bool:
    return _in_library(frame.f_code.co_filename)


@lru_cache(maxsize=1024)
def _in_library(path: str) -> bool:
    return path.startswith((*_LIBRARY, "<raster "))  # the second is a fast path


def _users_frame(entry: FrameType | None) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry:
        ours = _in_library(frame.f_code.co_filename)
        if not ours and not frame.f_globals.get("__name__", "").startswith("numpy."):
            return frame
        frame = frame.f_back
    return None
