"""rs.loop: a `for` statement that becomes one Loop."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from types import FrameType
from typing import Any, NoReturn

from raster.errors import RasterTypeError
from raster.ir.checks import brief, flag
from raster.ir.dtypes import is_integer
from raster.ir.program import Loop
from raster.notation.bytecode import starts_for_statement
from raster.notation.compute import as_array
from raster.notation.numbers import loop_variable
from raster.notation.shapes import as_int
from raster.notation.state import LOOP_VALUE, Fixed, fingerprint
from raster.notation.trace import Pass, Trace, current, is_library, line_of, thread
from raster.notation.traced import Traced, Unknown
from raster.runtime.kinds import describe, is_array
from raster.runtime.transfer import to_numpy

State = dict[str, list[Any]]


def loop(n: int, parallel: bool = False, limit: Any = None) -> Iterable[Any]:
    """`range(n)` for a `for` statement in a jit function: the body becomes one Loop, and is not unrolled.

    `parallel=True` promises that no iteration writes what another reads or writes. `limit`, a run-time
    integer, stops the loop after that many iterations. Outside rs.jit this is a plain `range`.

    ```python
    import numpy as np, raster as rs

    @rs.jit
    def running_total(x):
        y, total = rs.empty(x.shape, x.dtype), rs.zeros((), x.dtype)
        for i in rs.loop(len(x)):
            total += x[i]
            y[i] = total
        return y

    assert running_total(np.int32([1, 2, 3])).tolist() == [1, 3, 6]
    ```
    """
    if isinstance(n, Unknown):
        n.check()
        raise current().refuse(
            "rs.loop takes a Python int; for a run-time count, write rs.loop(most, limit=count)"
        )
    count, parallel = max(as_int(n, "the count of an rs.loop"), 0), flag(parallel, "parallel")
    if limit is not None and not isinstance(limit, Unknown):
        known = to_numpy(limit).item() if is_array(limit) and describe(limit).size == 1 else limit
        count, limit = min(count, max(as_int(known, "the limit of an rs.loop"), 0)), None
    if limit is not None:
        limit = as_array(limit)
        if limit.size != 1 or not is_integer(limit.dtype):
            raise RasterTypeError(f"the limit of an rs.loop must be one integer, not {brief(limit)}")
    return range(count) if thread.trace is None else _Iterations(count, parallel, limit)


@dataclass(eq=False, repr=False)
class _Iterations:
    count: int
    parallel: bool
    limit: Traced | None

    def __iter__(self) -> Iterator[Any]:
        trace, frame = current(), sys._getframe(1)
        if not starts_for_statement(frame):
            self._refuse_wrapping()
        if trace.current_pass is not None:
            raise trace.refuse(
                f"rs.loop cannot nest inside the one at {trace.current_pass.origin}; use range() for the "
                "shorter of the two, which unrolls, or let slices cover that axis"
            )
        return self._trace_twice(trace, frame) if self.count else iter(())

    def _refuse_wrapping(self, *_: Any) -> NoReturn:
        raise current().refuse(
            "rs.loop works only as `for i in rs.loop(n):`, not under enumerate, zip, reversed or list, "
            "nor in a comprehension or a generator; count with i or n - 1 - i, read x[i], and assign "
            "y[i] = value"
        )

    __reversed__ = __getitem__ = _refuse_wrapping

    def _trace_twice(self, trace: Trace, frame: FrameType) -> Iterator[Any]:
        limit = None if self.limit is None else self.limit.view
        origin, first_scratch = trace.origin(), trace.scratch_count
        first = Pass(self.count, limit is not None, origin)
        second = Pass(self.count, limit is not None, origin, previous=first)
        states = [_state(trace, frame) if limit is not None else {}]
        for run in (first, second):
            # Both runs number their temporaries alike, so that their commands can be compared.
            trace.current_pass, trace.scratch_count, trace.assembly = run, first_scratch, None
            try:
                yield loop_variable(run)
            except GeneratorExit:
                trace.refuse(
                    f"`break`, `return` or a caught exception leaves the rs.loop at {origin}, but its body "
                    "must run to its end; stop it early with rs.loop(n, limit=count), or mask with rs.where",
                    line_of(frame),
                )
                raise
            finally:
                trace.current_pass = trace.assembly = None
            states.append(_state(trace, frame))
        _compare_states(trace, *states)
        _compare_commands(trace, first, second)
        if first.commands:
            trace.add_step(Loop(self.count, first.commands, self.parallel, limit))


def _state(trace: Trace, frame: FrameType) -> State:
    return {} if is_library(frame) else fingerprint(frame, trace.shared.setdefault(Fixed, Fixed()))


def _compare_states(trace: Trace, before: State, first: State, second: State) -> None:
    changed = [name for name in {**first, **second} if first.get(name) != second.get(name)]
    # Under a limit the body may not run at all, so even a change that it makes only once is unknown.
    changed += [
        name for name in before if before[name] != first.get(name) and LOOP_VALUE not in first.get(name, ())
    ]
    if changed:
        # The plainest one is the likeliest culprit; the others are functions and objects that lead to it.
        name = min(changed, key=lambda name: len(second.get(name, ())))
        raise trace.refuse(
            f"the body of this rs.loop changes `{name}`, or Python state that it leads to, but that happens "
            "only while tracing; compute a counter from the loop variable, and keep anything else in an "
            "array that is allocated before the loop and written in place: y[i] = value, h[...] = f(h)"
        )


def _compare_commands(trace: Trace, first: Pass, second: Pass) -> None:
    for a, b in zip_longest(first.commands, second.commands):
        if a != b:
            raise trace.refuse(
                f"this does something else in the second iteration of the rs.loop at {first.origin} than in "
                "the first, because a name was rebound or a Python value changed; write a carried array in "
                "place (h[...] = value), and move what only the first iteration does before the loop",
                (b or a).origin,
            )
