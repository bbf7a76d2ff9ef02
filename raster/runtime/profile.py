"""Where a call's time goes: for each launch, and for each op."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from raster.errors import UnsupportedError
from raster.plan.launches import Launch
from raster.plan.report import kernel_name, traffic
from raster.plan.scans.node import Scan
from raster.runtime.binding import Args, Binding, Kwargs
from raster.runtime.operands import Operand
from raster.runtime.prepared import Prepared
from raster.runtime.rehearsal import Rehearsal, Timed, is_captured, rehearsing

_BUDGET_SECONDS = 0.1
_SHOWN = 4  # of a launch's commands, and of its ops
_IN_REGISTERED_OP = re.compile(r""", in (['"])(.*)\1\)$""")  # how the origins of its parts end


@dataclass(frozen=True)
class Measured:
    """One launch. In a loop, its time and bytes are those of all its `count` iterations."""

    kernel: str
    count: int
    seconds: float
    nbytes: int  # read and written, counting a broadcast element once
    ops: str  # those fused in it, as "MatMul + tanh"
    origins: tuple[str, ...]  # its commands, with their source lines


@dataclass(frozen=True, repr=False)
class Profile:
    """Print it to read it."""

    device: str
    launches: tuple[Measured, ...]

    @property
    def seconds(self) -> float:
        return sum(launch.seconds for launch in self.launches)

    def __repr__(self) -> str:
        return f"<Profile: {self._heading()}>"

    def __str__(self) -> str:
        by_op: dict[str, list[Measured]] = {}
        for launch in sorted(self.launches, key=lambda launch: -launch.seconds):
            by_op.setdefault(launch.ops, []).append(launch)
        each = [
            (f"{n}. {x.kernel}{f' x {x.count}' * (x.count > 1)}", *self._figures([x]), _some(x.origins, ", "))
            for n, x in enumerate(self.launches, 1)
        ]
        ops = [
            (name, *self._figures(launches), str(sum(x.count for x in launches)))
            for name, launches in sorted(by_op.items(), key=lambda op: -sum(x.seconds for x in op[1]))
        ]
        figures = ("time, us", "GB/s", "share")
        tables = _table([("launch", *figures, "from"), *each]), _table([("op", *figures, "launches"), *ops])
        return "\n\n".join([self._heading(), *(tables if self.launches else ())])

    def chrome_trace(self) -> str:
        """JSON for Perfetto, with the launches laid end to end."""
        track = {"pid": 1, "tid": 1}
        events = [
            {"ph": "M", "name": "process_name", **track, "args": {"name": "raster"}},
            {"ph": "M", "name": "thread_name", **track, "args": {"name": self.device}},
        ]
        start = 0  # in whole nanoseconds, or rounding would make neighbours overlap
        for x in self.launches:
            length = round(x.seconds * 1e9)
            details = {"kernel": x.kernel, "launches": x.count, "bytes": x.nbytes, "from": x.origins}
            times = {"ts": start / 1e3, "dur": length / 1e3}
            events.append({"ph": "X", "name": x.ops, "cat": "launch", **track, **times, "args": details})
            start += length + 1
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}, indent=1) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the Chrome trace."""
        Path(path).write_text(self.chrome_trace(), encoding="ascii")

    def _heading(self) -> str:
        count = sum(launch.count for launch in self.launches)
        return f"{count} launch{'' if count == 1 else 'es'} on {self.device}, {self.seconds * 1e6:.1f} us"

    def _figures(self, launches: Sequence[Measured]) -> tuple[str, str, str]:
        seconds, nbytes = sum(x.seconds for x in launches), sum(x.nbytes for x in launches)
        if not seconds:  # shorter than a tick of the timer
            return "0.0", "-", "0.0%"
        return f"{seconds * 1e6:.1f}", f"{nbytes / seconds / 1e9:.1f}", f"{seconds / self.seconds:.1%}"


def profiled(binding: Binding, args: Args, kwargs: Kwargs) -> Profile:
    """Time the call on copies of what it writes, run it once, and print the times."""
    if binding.device == "reference":
        raise UnsupportedError("the 'reference' device has no launches to time; profile on another")
    found: list[Profile] = []

    def observe(prepared: Prepared, operands: Sequence[Operand], slots: list[int], stream: int) -> None:
        if is_captured(stream):
            raise UnsupportedError("a call cannot be profiled while its stream is captured in a graph")
        with rehearsing(prepared, operands, slots) as rehearsal:
            found.append(_measure(prepared, rehearsal))

    binding.run(args, kwargs, observe)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # which may lack a file's or an op's name
    print(str(found[0]).encode(encoding, "backslashreplace").decode(encoding))
    return found[0]


def _measure(prepared: Prepared, rehearsal: Rehearsal) -> Profile:
    timed = Timed(prepared, rehearsal)
    rehearsal.warm_up(prepared)
    timed.seconds(0)  # which tells how many passes fit the budget
    launches = [(x, stage.count) for stage in prepared.plan.stages for x in stage.launches]
    times = zip(launches, timed.seconds(_BUDGET_SECONDS), strict=True)
    return Profile(prepared.device, tuple(_measured(x, count, seconds) for (x, count), seconds in times))


def _measured(launch: Launch, count: int, seconds: float) -> Measured:
    origins = tuple(dict.fromkeys(origin for node, _ in launch.pieces for origin in node.origins))
    dispatches, nbytes = count * launch.pieces[0].schedule.parts, count * sum(traffic(launch))
    return Measured(kernel_name(launch), dispatches, seconds, nbytes, _ops(launch, origins), origins)


def _ops(launch: Launch, origins: Sequence[str]) -> str:
    """Copies fuse into everything, so they count only alone. A reduction is a copy that folds."""
    names = list(map(_op, origins))
    if {"MatMul", "Conv2d"}.isdisjoint(names):
        for node, _ in launch.pieces:
            names += ["scan"] * isinstance(node, Scan)
            names += [f"{op} fold" for op in (*(fold.op for fold in node.folds), node.accumulate) if op]
    return _some([name for name in dict.fromkeys(names) if name != "Region"] or ["Region"], " + ")


def _op(origin: str) -> str:
    registered = _IN_REGISTERED_OP.search(origin)
    return registered[2] if registered else origin.partition(" (")[0]


def _some(names: Sequence[str], separator: str) -> str:
    return separator.join([*names[:_SHOWN], *([f"{len(names) - _SHOWN} more"] if names[_SHOWN:] else [])])


def _table(rows: Iterable[Sequence[str]]) -> str:
    """The first and last columns are text, and the others numbers."""
    rows = list(rows)
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, figures, widths), last])
        for name, *figures, last in rows
    )
