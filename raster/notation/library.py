"""How an operator is defined: once, in the notation. Outside a trace it runs through a jit of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from raster.notation.arguments import FixedFloat
from raster.notation.compute import as_array
from raster.notation.jit import Tracer
from raster.notation.trace import thread
from raster.notation.traced import Traced
from raster.runtime.calls import Calls
from raster.runtime.kinds import is_array
from raster.runtime.transfer import to_numpy

# An operator's annotations say what its parameters are. Any other annotation marks a setting, such as an axis
# or a scale, which is part of the trace even if it is a float or a NumPy value.
Array: TypeAlias = Traced  # any kind of array, a list or a number; the operator gets it as a traced array
Operand: TypeAlias = Any  # run-time values, as they were given, so that Python numbers stay weak


def operator(function: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    """Make a function of traced values into one that also takes any kind of array directly.

    `name` is what messages and plans call it, if that is not `rs.` and its own name.
    """
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    kinds = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
    arrays = {name for name in kinds if kinds[name] == "Array"}
    settings = {name for name in kinds if kinds[name] != "Array" and "Operand" not in kinds[name]}
    traced = _taking_arrays(function, _converter(as_array, positional, arrays)) if arrays else function
    calls = Calls(Tracer(traced, name or f"rs.{function.__name__}", {}).recipe)
    fixed = _converter(_fixed, positional, settings)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return calls.enter(args, kwargs) if thread.trace is None else traced(*args, **kwargs)

    def wrapper_with_settings(*args: Any, **kwargs: Any) -> Any:
        return calls.enter(*fixed(args, kwargs)) if thread.trace is None else traced(*args, **kwargs)

    public: Any = functools.wraps(function)(wrapper_with_settings if settings else wrapper)
    public.executor = lambda *args, **kwargs: calls.executor(*fixed(args, kwargs))
    return public  # type: ignore[no-any-return]


def _taking_arrays(function: Callable[..., Any], convert: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def record(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = convert(args, kwargs)
        return function(*args, **kwargs)

    return record


def _converter(change: Callable[[Any], Any], positional: tuple[str, ...], names: set[str]) -> Any:
    """A function that applies `change` to the arguments of these names, however they were passed."""
    places = {k for k, name in enumerate(positional) if name in names}

    def convert(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple([change(value) if k in places else value for k, value in enumerate(args)])
        return args, {name: change(value) if name in names else value for name, value in kwargs.items()}

    return convert


def _fixed(setting: Any) -> Any:
    """The setting in a form that a call's key holds by value."""
    if type(setting) in (int, str, bool, type(None)):
        return setting
    if isinstance(setting, tuple | list):
        return tuple(map(_fixed, setting))
    if isinstance(setting, np.generic):
        return _fixed(setting.item())
    if isinstance(setting, float):
        return FixedFloat(setting.hex())
    return _fixed(to_numpy(setting).tolist()) if is_array(setting) else setting
