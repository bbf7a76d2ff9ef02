"""A fingerprint of the Python state that a loop's body can reach.

The body is traced twice. If the second run leaves that state as the first did, and records the same commands,
then so would every later run, and one Loop stands for them all.
"""

import gc
import io
import itertools
import operator
import sys
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from raster.devices.registry import ANY_MANAGER, is_managed
from raster.errors import RasterError
from raster.notation.numbers import Number
from raster.notation.traced import Traced
from raster.runtime.kinds import describe, kind_of_type
from raster.runtime.transfer import to_numpy

LOOP_VALUE = "a value of the loop"  # any two are alike, since using one later is an error in itself

_OBJECTS = 100_000  # looked at under each name, nearest first
_SHORT, _NESTING = 8, 3  # of the tuples that are described whole
_ELEMENTS = 1 << 22  # a larger array is known by its shape alone
_PLAIN = (int, bool, str, bytes, type(None), range)
_BOOKKEEPING = ("raster", "logging", "threading", "weakref", "_weakrefset")

Names = frozenset[str]  # the globals and attributes that some code mentions


class Fixed:
    """Describes values that can never change, and remembers them for as long as the trace lasts.

    Every loop looks at all that it can reach, so a long list beside many loops is seen many times.
    """

    def __init__(self) -> None:
        self._marks: dict[int, Any] = {}  # by id
        self._alive: list[Any] = []  # so that no id is reused

    def marks(self, values: list[Any]) -> list[Any]:
        """None for each value that can change. Those that are remembered cost no Python."""
        marks = list(map(self._marks.get, map(id, values)))
        for k in itertools.compress(range(len(values)), map(operator.not_, marks)):
            if mark := _fixed(values[k], _NESTING):
                self._alive.append(values[k])
                marks[k] = self._marks[id(values[k])] = mark
        return marks


def fingerprint(frame: FrameType, fixed: Fixed) -> dict[str, list[Any]]:
    """For each variable that the frame's code can see, a description of all that it leads to."""
    names, walker = _names_in(frame.f_code), _Walker(_root(frame.f_globals.get("__name__")), fixed)
    variables = {**_mentioned(frame.f_globals, names), **frame.f_locals}
    return {name: list(walker.walk(value, names)) for name, value in variables.items()}


class _Walker:
    """Enters every object, but only the user's functions and classes: a library's lead everywhere."""

    def __init__(self, package: str, fixed: Fixed) -> None:
        self.package = package  # the one that the loop is in
        self.fixed = fixed

    def walk(self, root: Any, names: Names) -> Iterator[Any]:
        seen: dict[Any, tuple[int, Any]] = {}  # holds each object, so that its id is not reused
        pending, budget = deque([(root, names)]), _OBJECTS
        while pending:
            value, names = pending.popleft()
            key = (id(value), names) if isinstance(value, ModuleType) else id(value)
            if (mark := _leaf(value)) is not None:
                yield mark
            elif key in seen:
                yield "again", seen[key][0]
            else:
                seen[key] = len(seen), value
                names = _names_in(value.__code__) if isinstance(value, FunctionType) else names
                hidden = _hidden_state(value)  # first, because asking may give the object another child
                children = self._children(value, names)
                marks = self.fixed.marks(children[:budget])
                yield type(value).__name__, len(children), hidden, marks
                pending += [(x, names) for x in itertools.compress(children, map(operator.not_, marks))]
                budget = max(budget - len(children), 0)

    def _children(self, value: Any, names: Names) -> list[Any]:
        if isinstance(value, ModuleType):
            return list(_mentioned(vars(value), names).values())
        if isinstance(value, FunctionType):
            if self._is_library(value.__globals__.get("__name__")):
                return [value.__qualname__, getattr(value, "__wrapped__", None)]
            own = (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
            return [id(value.__code__), *own, *_mentioned(value.__globals__, names).values()]
        if isinstance(value, type):
            if self._is_library(value.__module__):
                return [value.__qualname__]
            return [*value.__bases__, *vars(value).values()]
        if isinstance(value, np.ndarray):
            return list(value.flat)
        if isinstance(value, threading.local):
            return [vars(value)]
        if isinstance(value, ContextVar):
            return [value.get(None)]
        if type(value) is dict:
            return list(itertools.chain.from_iterable(list(value.items())))
        # Reading __dict__ first makes an object report its attributes in the same way from then on.
        with suppress(AttributeError, TypeError):
            object.__getattribute__(value, "__dict__")
        return [*(dict.keys(value) if isinstance(value, dict) else ()), *gc.get_referents(value)]

    def _is_library(self, module: Any) -> bool:
        root = _root(module)
        if root == "raster" or root in sys.stdlib_module_names:
            return True
        installed = "-packages" in (getattr(sys.modules.get(root), "__file__", None) or "")
        return installed and root not in (self.package, "__main__")


def _fixed(value: Any, nesting: int) -> Any:
    """The description of a value that can never change and does not belong to a loop, or None."""
    kind = type(value)
    if kind is tuple and nesting and len(value) <= _SHORT:
        marks = [_fixed(item, nesting - 1) for item in value]
        return (kind, *marks) if all(marks) else None
    if kind in (Traced, Number) and value.scope is not None:
        return None
    return (_leaf(value),) if kind in (*_PLAIN, float, complex, Traced, Number) else None


def _leaf(value: Any) -> Any:
    """The whole description of a value that leads nowhere, or None."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind in (float, complex) or isinstance(value, np.generic | np.dtype):
        return kind, repr(value)
    if isinstance(value, Traced | Number):
        if value.scope is not None:
            return LOOP_VALUE
        return value.serial if isinstance(value, Number) else value._view
    if kind_of_type(kind) is not None and getattr(value, "dtype", None) is not np.dtype(object):
        return "array", _contents(value)
    if kind in (io.StringIO, io.BytesIO) and not value.closed:
        return kind, value.tell()
    if kind is itertools.cycle:
        return object()  # it will not say where it is, so it counts as having moved
    if isinstance(value, io.IOBase | CodeType | FrameType) or _root(kind.__module__) in _BOOKKEEPING:
        return kind
    return None


def _hidden_state(value: Any) -> Any:
    """What an object written in C keeps outside the objects that it refers to."""
    kind = type(value)
    if kind in (list, tuple, dict, CellType, FunctionType):
        return None
    if isinstance(value, GeneratorType):
        return value.gi_frame and value.gi_frame.f_lasti
    if kind is itertools.count or _root(kind.__module__) in ("decimal", "datetime"):
        return repr(value)
    if isinstance(value, int | float | str):
        return repr(value)
    if "random" in sys.modules and isinstance(value, sys.modules["random"].Random):
        with suppress(NotImplementedError):
            return hash(value.getstate())
    if "numpy.random" in sys.modules:
        bits = getattr(value, "_bit_generator", None) if kind.__module__.startswith("numpy.random") else None
        if isinstance(bits, np.random.BitGenerator):
            return repr(bits.state)
    with suppress(TypeError, ValueError, BufferError):
        return zlib.crc32(memoryview(value).tobytes())
    if _root(kind.__module__) in sys.stdlib_module_names and hasattr(kind, "__next__"):
        return operator.length_hint(value)
    return None


def _contents(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.shape, array.dtype.str, array.size <= _ELEMENTS and zlib.crc32(array.tobytes())
    try:
        found = describe(array)
    except RasterError:
        return None
    # A kp tensor cannot be read until its first use, which may come between two looks at it.
    is_opaque = found.size > _ELEMENTS or found.device == ANY_MANAGER or is_managed(found.device)
    return found.shape if is_opaque else _contents(to_numpy(array))


def _names_in(code: CodeType) -> Names:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


def _mentioned(namespace: dict[str, Any], names: Names) -> dict[str, Any]:
    return {name: namespace[name] for name in sorted(names) if name in namespace}


def _root(module: Any) -> str:
    return str(module).partition(".")[0]
