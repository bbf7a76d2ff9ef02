"""A call's arguments as a jit function sees them: run-time values are traced, and the rest is fixed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np

from raster.errors import RasterTypeError
from raster.ir.checks import brief
from raster.ir.dtypes import as_dtype
from raster.notation.layouts import ArgumentLayout
from raster.notation.numbers import Number
from raster.notation.trace import current, escaped
from raster.notation.traced import Traced, Unknown
from raster.notation.trees import items_of, mapped, nodes
from raster.runtime.binding import Args, Kwargs
from raster.runtime.exact import exact_key
from raster.runtime.keys import Path
from raster.runtime.kinds import describe, is_array


class FixedFloat(str):
    """A float that is part of the trace, because it decides a shape. It is held as its `hex()`."""


def is_plain(value: Any) -> bool:
    """Whether a value may be part of a trace: it cannot change, or it is code."""
    if isinstance(value, slice):
        return all(part is None or type(part) is int for part in (value.start, value.stop, value.step))
    if value is None or value is ... or isinstance(value, Enum | ModuleType | type):
        return True
    if callable(value) and not inspect.isfunction(
        type(value).__call__
    ):  # an object such as a layer has state
        return True
    if type(value).__module__ == "torch":  # its dtypes and devices
        return True
    try:
        hash(value)
    except TypeError:
        return False
    return type(value).__hash__ is not object.__hash__


def _is_numpy_scalar(value: Any) -> bool:
    return isinstance(value, np.generic) and not isinstance(value, str | bytes)


class Arguments:
    def __init__(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        self.given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        self.count = len(args)
        self.names = _positional_names(function)

    def name_of(self, path: Path) -> str:
        head = path[0]
        if isinstance(head, int):
            head = self.names[head] if head < len(self.names) else f"args[{head - len(self.names)}]"
        return str(head) + "".join(f"[{part!r}]" for part in path[1:])

    def key(self) -> Hashable:
        """Equal for calls that trace alike, whatever kinds of array they bring and wherever those are."""
        return tuple((exact_key(path), self._key_of(value, path)) for path, value in nodes(self.given))

    def _key_of(self, value: Any, path: Path) -> Any:
        if items_of(value) is not None or isinstance(value, float) or _is_numpy_scalar(value):
            return type(value)
        if isinstance(value, Unknown):
            raise escaped()
        if is_array(value):
            found = describe(value, f"argument {self.name_of(path)!r}")
            return found.dtype, found.shape, found.axes
        if not is_plain(value) and not (self.name_of(path) == "self" and isinstance(value, Hashable)):
            raise RasterTypeError(
                f"argument {self.name_of(path)!r} is {brief(value)}, whose changes a trace would miss; pass "
                "arrays, numbers, strings and None, in lists, tuples and dicts, or capture it to freeze it"
            )
        return repr(value) if isinstance(value, slice) else exact_key(value)

    def traced(self) -> dict[Any, Any]:
        """The arguments by position or name, with stand-ins for the run-time values."""
        traced: dict[Any, Any] = mapped(self._stand_in, self.given)
        return traced

    def _stand_in(self, value: Any, path: Path) -> Any:
        trace, name = current(), self.name_of(path)
        if isinstance(value, FixedFloat):
            return float.fromhex(value)
        if _is_numpy_scalar(value):
            buffer = trace.buffer(name, 1, as_dtype(value.dtype))
            trace.inputs[buffer.name] = path
            return Traced(buffer.view(()), is_scalar=True)
        if isinstance(value, float):
            return Number((float(value), float(value)), path=path, name=name)
        if not is_array(value):
            return value
        found = describe(value)
        buffer = trace.buffer(name, found.size, found.dtype)
        trace.inputs[buffer.name], trace.layouts[buffer.name] = path, ArgumentLayout.of(found)
        return Traced(buffer.view(found.shape))

    def call(self, function: Callable[..., Any], traced: dict[Any, Any]) -> Any:
        """Run the function, which must leave the containers that it was given as they are."""
        before = dict(nodes(traced))
        args = [traced[k] for k in range(self.count)]
        result = function(*args, **{name: value for name, value in traced.items() if isinstance(name, str)})
        after = dict(nodes(traced))
        for path in {**before, **after}:
            if path not in before or path not in after or before[path] is not after[path]:
                raise current().refuse(
                    f"the function adds, removes or rebinds {self.name_of(path)}, which its caller would not "
                    f"see; write the array in place, {self.name_of(path)}[...] = value, or return the new one"
                )
        return result


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
