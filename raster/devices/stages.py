"""A program's kernels, cut into stretches that a device records once and replays.

A launcher here takes `slots[ITERATION]` as the number of its first iteration, and leaves it so.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from raster.codegen.kernel import ITERATION, PART, Kernel
from raster.devices.base import Launcher

FEWEST_RECORDED = 8  # dispatches: fewer cost the host less one by one than a replay does


class Stage(NamedTuple):
    """Kernels that run in order, `count` times over."""

    kernels: Sequence[Kernel]
    count: int = 1  # type: ignore[assignment]


class Recorder(Protocol):
    def load(self, kernel: Kernel) -> Launcher: ...

    def share_of_recording(self, kernel: Kernel) -> float: ...

    def record(self, stages: Sequence[Stage]) -> Launcher: ...


def dispatches(stages: Sequence[Stage]) -> list[Kernel]:
    """The kernel of each dispatch, in order."""
    each: list[Kernel] = []
    for kernels, count in stages:
        each += [kernel for kernel in kernels for _ in range(kernel.parts)] * count
    return each


def load_program(device: Recorder, stages: Sequence[Stage]) -> Launcher:
    launchers = list(_stretches(device, stages))
    if len(launchers) == 1:
        return launchers[0]

    def launch(slots: list[int], stream: int) -> None:
        for run in launchers:
            run(slots, stream)

    return launch


def _stretches(device: Recorder, stages: Sequence[Stage]) -> Iterator[Launcher]:
    gathered: list[Stage] = []
    filled = 0.0
    for stage in _smallest(stages):
        share = stage.count * _share(device, stage.kernels)
        if filled + share > 1:
            yield from _load_stretch(device, gathered)
            gathered, filled = [], 0.0
        if share <= 1:
            gathered.append(stage)
            filled += share
        elif stage.count == 1:
            yield _in_parts(device.load(stage.kernels[0]), stage.kernels[0].parts)
        else:
            yield _long_loop(device, stage)
    yield from _load_stretch(device, gathered)


def _smallest(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Single kernels and whole loops."""
    for stage in stages:
        if stage.count == 1:
            yield from (Stage([kernel]) for kernel in stage.kernels)
        elif stage.count and stage.kernels:
            yield stage


def _share(device: Recorder, kernels: Sequence[Kernel]) -> float:
    return sum(kernel.parts * device.share_of_recording(kernel) for kernel in kernels)


def _load_stretch(device: Recorder, stages: Sequence[Stage]) -> Iterator[Launcher]:
    if len(dispatches(stages)) >= FEWEST_RECORDED:
        yield device.record(stages)
        return
    for kernels, count in stages:
        body = [_in_parts(device.load(kernel), kernel.parts) for kernel in kernels]
        yield from body if count == 1 else [_repeated(body, range(count))]


def _long_loop(device: Recorder, stage: Stage) -> Launcher:
    """One stretch of the iterations serves for all, since its first iteration is only a slot."""
    length = max(int(1 / _share(device, stage.kernels)) - 1, 1)  # one less, for the sake of rounding
    length = -(-stage.count // -(-stage.count // length))  # even stretches
    whole = stage.count - stage.count % length
    stretch, rest = ([*_stretches(device, [Stage(stage.kernels, n)])] for n in (length, stage.count - whole))
    most, last = _repeated(stretch, range(0, whole, length)), _repeated(rest, range(whole, whole + 1))

    def launch(slots: list[int], stream: int) -> None:
        most(slots, stream)
        last(slots, stream)

    return launch


def _repeated(body: Sequence[Launcher], iterations: range) -> Launcher:
    def launch(slots: list[int], stream: int) -> None:
        first = slots[ITERATION]
        for iteration in iterations:
            slots[ITERATION] = first + iteration
            for run in body:
                run(slots, stream)
        slots[ITERATION] = first

    return launch


def _in_parts(run: Launcher, parts: int) -> Launcher:
    def launch(slots: list[int], stream: int) -> None:
        for slots[PART] in range(parts):
            run(slots, stream)
        slots[PART] = 0

    return run if parts == 1 else launch
