"""rs.jit: trace a function once for each kind of call, and run its Program from then on."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Hashable
from typing import Any

from raster.devices.registry import HOSTS, open_device
from raster.errors import RasterTypeError
from raster.ir.checks import brief
from raster.notation.arguments import Arguments
from raster.notation.captures import with_captures
from raster.notation.results import Results
from raster.notation.trace import Trace, thread
from raster.runtime.binding import Args, Binding, Kwargs, Recipe
from raster.runtime.bounded import Bounded
from raster.runtime.calls import Calls
from raster.runtime.executor import Executor
from raster.runtime.forks import Guard

_TRACES = 128  # kept for each function


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    device: str = "auto",
    tune: str = "none",
    deterministic: bool = False,
    precision: str = "full",
) -> Any:
    """Turn a function written like NumPy into a fused program. The options are those of `Executor`.

    Arrays, floats and NumPy scalars are run-time values. Ints, bools, strings and None are part of the trace,
    as is everything that the function captures: a captured array is copied when the function is traced.
    `function.executor(*arguments)` gives the Executor of a call, with its `.plan` and `.program`, and
    `function.profile(*arguments)` runs the call and prints where its time goes.

    ```python
    import numpy as np, raster as rs

    @rs.jit
    def embed(table, ids, scale):
        return table[ids] * scale

    table, ids = np.float32([[1, 2], [3, 4]]), np.int32([1, 1, 0])
    assert embed(table, ids, 0.5).tolist() == [[1.5, 2], [1.5, 2], [0.5, 1]]
    assert len(embed.executor(table, ids, 0.5).plan.launches) == 1
    ```
    """
    options = {"device": device, "tune": tune, "deterministic": deterministic, "precision": precision}
    if function is None:
        return functools.partial(jit, **options)  # type: ignore[arg-type]
    if not callable(function):
        raise RasterTypeError(f"rs.jit takes a function, not {brief(function)}; options go by keyword")
    calls = Calls(Tracer(function, _where_defined(function), options).recipe)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        trace = thread.trace
        if trace is None:
            return calls.enter(args, kwargs)
        trace.deterministic |= deterministic
        with with_captures(function) as traceable:
            return traceable(*args, **kwargs)

    wrapper.executor = lambda *args, **kwargs: calls.executor(args, kwargs)  # type: ignore[attr-defined]
    wrapper.profile = lambda *args, **kwargs: calls.profile(args, kwargs)  # type: ignore[attr-defined]
    wrapper._options = options  # type: ignore[attr-defined]
    return wrapper


class Tracer:
    """One function's traces. `name` stands for the user's line where there is none."""

    def __init__(self, function: Callable[..., Any], name: str, options: dict[str, Any]) -> None:
        self.function, self.name, self.options = function, name, options
        self._known: Bounded[Hashable, tuple[Recipe, bool]] = Bounded(_TRACES)
        # One thread at a time: the function's side effects in another would look like those of a loop's body.
        self._tracing = Guard()

    def recipe(self, args: Args, kwargs: Kwargs) -> Recipe:
        arguments = Arguments(self.function, args, kwargs)
        key = arguments.key()

        def traced(has_float64: bool) -> tuple[Recipe, bool]:
            with self._tracing.lock:
                known = self._known.get((key, has_float64))
                return known or self._known.remember((key, has_float64), self._trace(arguments, has_float64))

        # Only a trace tells the device, since a captured array may decide it.
        recipe, prefers_float64 = traced(True)
        if prefers_float64 and not _has_float64(Binding(recipe, args, kwargs).device):
            recipe, _ = traced(False)
        return recipe

    def _trace(self, arguments: Arguments, has_float64: bool) -> tuple[Recipe, bool]:
        """The recipe, and whether it would be another on a device without float64."""
        device = self.options.get("device", "auto")
        trace, outer = Trace(self.name, sys._getframe(), has_float64, device), thread.trace
        thread.trace = trace
        try:
            traced = arguments.traced()
            with with_captures(self.function) as traceable:
                returned = arguments.call(traceable, traced)
            if trace.failure is not None:
                raise trace.failure
            results = Results(trace, returned, traced)
        finally:
            thread.trace, trace.entry = outer, None
        program = results.program()
        used = {buffer.name for buffer in program.arguments}
        constants = {name: array for name, array in trace.constants.items() if name in used}
        options = {**self.options, "deterministic": True} if trace.deterministic else self.options
        executor = Executor(program, constants=constants, **options)
        return Recipe(executor, trace.inputs, results.allocated, results.finish), trace.prefers_float64


def _has_float64(device: str) -> bool:
    return device in HOSTS or "float64" in open_device(device).target.features


def _where_defined(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    if code is None or hasattr(function, "executor"):
        return str(getattr(function, "__name__", type(function).__name__))
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
