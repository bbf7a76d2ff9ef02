"""`table[i]`, where `table` is a NumPy array that the function captures and `i` is traced.

NumPy gives an index no say in the result. So a copy of the function is traced, which sees its arrays as a
subclass that does. The user's own functions, globals and closures are never changed.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from raster.notation.operators import PRIMITIVES
from raster.notation.trace import current
from raster.notation.traced import Unknown

# Code that could tell the difference is traced as it is: these bypass `_Globals`, or compare identities.
_UNSAFE = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "IS_OP"})


class Captured(np.ndarray):
    """A view of a captured array, which also takes traced indices."""

    def __getitem__(self, key: Any) -> Any:
        return PRIMITIVES["load"](self, key) if _is_traced(key) else super().__getitem__(key)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(Captured)


def _is_traced(key: Any) -> bool:
    if isinstance(key, slice):
        key = key.start, key.stop, key.step
    return any(map(_is_traced, key)) if isinstance(key, tuple | list) else isinstance(key, Unknown)


@contextmanager
def with_captures(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The function to trace in place of this one. It is the same one unless it captures NumPy arrays."""
    if isinstance(function, MethodType):
        with with_captures(function.__func__) as unbound:
            yield MethodType(unbound, function.__self__)
        return
    if not isinstance(function, FunctionType):
        yield function
        return
    code, cells, defaults = function.__code__, function.__closure__ or (), function.__defaults__ or ()
    steps = list(_instructions(code))
    named = [function.__globals__.get(x.argval) for x in steps if x.opname == "LOAD_GLOBAL"]
    arrays = {k: _contents(cell) for k, cell in enumerate(cells) if _is_numpy(_contents(cell))}
    if not any(map(_is_numpy, (*arrays.values(), *named, *defaults))) or any(
        x.opname in _UNSAFE for x in steps
    ):
        yield function
        return
    closure = tuple(CellType(_stand_in(arrays[k])) if k in arrays else cell for k, cell in enumerate(cells))
    copy = FunctionType(code, _Globals(function.__globals__), None, tuple(map(_stand_in, defaults)), closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    ours = [_contents(cell) for cell in closure]
    yield copy
    for k, array in arrays.items():
        if _contents(cells[k]) is not array or _contents(closure[k]) is not ours[k]:
            raise current().refuse(
                f"the function rebinds the captured `{code.co_freevars[k]}`; pass it as an argument"
            )


def _is_numpy(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and value.ndim > 0 and not value.dtype.hasobject


def _stand_in(value: Any) -> Any:
    return value.view(Captured) if _is_numpy(value) else value


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is still empty
        return None


class _Globals(dict[str, Any]):
    """A module's globals as they are at each moment, but with stand-ins for the arrays."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in list(real.items()) if name.startswith("__")})
        self.real = real

    def __missing__(self, name: str) -> Any:
        return _stand_in(self.real[name])

    def __contains__(self, name: object) -> bool:
        return name in self.real


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
