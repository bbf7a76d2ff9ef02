"""Running plans only to time them: on a call's own inputs, but on copies of all that it writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from statistics import median
from time import perf_counter

from raster.codegen.generate import generate
from raster.codegen.kernel import ARENA, FAULTS, FIRST_ARGUMENT, ITERATION, PART, Kernel
from raster.devices.base import Launcher
from raster.devices.cuda import driver
from raster.devices.registry import HOSTS, open_device
from raster.errors import RasterIndexError, RasterMemoryError
from raster.ir.dtypes import is_integer
from raster.ir.program import Loop
from raster.plan.arena import ARENA_ALIGNMENT
from raster.plan.launches import Launch
from raster.runtime.arrays import operand_of
from raster.runtime.faults import faults_of
from raster.runtime.images import image_allocator
from raster.runtime.operands import Operand
from raster.runtime.prepared import Prepared
from raster.runtime.runner import temporary
from raster.runtime.transfer import copy_within

_MOST_PASSES, _MOST_DISPATCHES = 9, 1024  # in one timing, if it has more than one pass
_LOOP_DISPATCHES = 128  # of a longer loop only so many run, and stand for the rest
_HOST_SHARE = 1 / 4  # of its memory, for one copy. The system would grant more, and then end the process.
_LIBRARY_THREADS = 1 << 15  # about what it takes to fill a card
# Under Vulkan an idle card lowers its clocks, and takes this long to raise them.
_VULKAN_WARM_UP_SECONDS, _WARM_UP_SECONDS = 0.4, 0.005

_Body = Sequence[tuple[Launcher, int]]  # launchers, and how many parts each has


def is_captured(stream: int) -> bool:
    """Whether the caller is recording a CUDA graph, which any wait would spoil."""
    return bool(stream) and driver.capturing(stream)


@contextmanager
def rehearsing(prepared: Prepared, operands: Sequence[Operand], slots: Sequence[int]) -> Iterator[Rehearsal]:
    """`operands` are on the device, and `slots` would launch on them. Stray indices are not reported."""
    device, slots, copies, counters = open_device(prepared.device), list(slots), [], []
    has_limit = any(isinstance(step, Loop) and step.limit is not None for step in prepared.program.steps)
    device.synchronize()  # the call's stream may still be producing them
    for members in _written_together(prepared, operands):
        copy, original = _copied(prepared.device, [operands[i] for i in members])
        copies.append(copy)
        if has_limit and any(is_integer(operands[i].dtype) for i in members):
            counters.append((copy, original))
        for i in members:
            slots[FIRST_ARGUMENT + i] += copy.address - original.address
    with suppress(RasterIndexError), faults_of(prepared.device).private() as slots[FAULTS]:
        try:
            yield Rehearsal(prepared.device, slots, counters)
        finally:
            device.synchronize()


def _written_together(prepared: Prepared, operands: Sequence[Operand]) -> list[list[int]]:
    """Each written array with those that overlap it, as positions."""
    groups: dict[object, list[int]] = {}
    placed = zip(prepared.program.arguments, prepared.placements or (), operands, strict=True)
    for i, (buffer, placement, operand) in enumerate(placed):
        if operand.size and (placement.group is not None or buffer.name in prepared.program.written):
            groups.setdefault(buffer if placement.group is None else placement.group, []).append(i)
    return list(groups.values())


def _copied(device: str, operands: Sequence[Operand]) -> tuple[Operand, Operand]:
    """A copy of their memory, aligned alike, and the original."""
    low, high = min(x.reach[0] for x in operands), max(x.reach[1] for x in operands)
    if device in HOSTS and high - low > _HOST_SHARE * open_device(device).total_memory():
        raise RasterMemoryError(
            f"there is no room to time it on a copy of the {high - low:,} bytes it writes in"
        )
    if shape := operands[0].image:
        copy = operand_of(image_allocator(shape, operands[0].dtype, device)())
    else:
        owner, start = temporary(device, None, high - low + ARENA_ALIGNMENT)
        unit = min((x.dtype for x in operands), key=lambda dtype: dtype.itemsize)  # kompute has no bytes
        count, first = (high - low) // unit.itemsize, start + low % ARENA_ALIGNMENT
        copy = Operand(device, first, (count,), (unit.itemsize,), unit, owner)
    copy_within(copy, original := copy._replace(address=low))
    return copy, original


class Rehearsal:
    """`counters` are the copies, each with its original, from which a loop's limit may come."""

    def __init__(self, device: str, slots: list[int], counters: Sequence[tuple[Operand, Operand]]) -> None:
        self.device, self._name, self._slots, self.counters = open_device(device), device, slots, counters

    def reset_counters(self) -> None:
        """So that every pass runs as many iterations as the call will."""
        for copy, original in self.counters:
            copy_within(copy, original)
            self.device.synchronize()

    @contextmanager
    def slots(self, prepared: Prepared) -> Iterator[list[int]]:
        slots = self._slots.copy()
        _arena, slots[ARENA] = temporary(self._name, None, prepared.scratch_bytes)
        yield slots

    def warm_up(self, prepared: Prepared) -> None:
        slow_to_wake = self.device.describe().get("type") == "discrete GPU"
        end = perf_counter() + (_VULKAN_WARM_UP_SECONDS if slow_to_wake else _WARM_UP_SECONDS)
        calls = 1
        while (left := end - perf_counter()) > 0:
            calls = max(1, min(8 * calls, int(left / 2 / self.call_seconds(prepared, calls))))

    def call_seconds(self, prepared: Prepared, calls: int) -> float:
        """The wall time of each of so many calls in a row, the host's cost included."""
        launch = prepared.launch
        with self.slots(prepared) as slots:
            start = perf_counter()
            for _ in range(calls):
                self.reset_counters()
                launch(slots, 0)
                self.device.flush()
            self.device.synchronize()
            return (perf_counter() - start) / calls


class Timed:
    """A plan, compiled so that the device's timer can come between its launches."""

    def __init__(self, prepared: Prepared, rehearsal: Rehearsal) -> None:
        self.prepared, self._rehearsal = prepared, rehearsal
        self._stages: list[tuple[int, _Body]] = []
        self.most_points = 0  # that a GPU thread takes in one launch
        for stage in prepared.plan.stages:
            kernels = [generate(launch, prepared.arena, prepared.target) for launch in stage.launches]
            self._stages.append((stage.count, list(map(self._load, kernels))))
            if prepared.target.kind != "cpu":
                self.most_points = max([self.most_points, *map(_points_to_a_thread, stage.launches, kernels)])
        self._pass_seconds: float | None = None

    def _load(self, kernel: Kernel) -> tuple[Launcher, int]:
        return self._rehearsal.device.load(kernel), kernel.parts

    def seconds(self, budget: float) -> list[float]:
        """What each distinct launch adds to a call: the median of the passes that fit `budget` seconds."""
        with self._rehearsal.slots(self.prepared) as slots:
            steps = [step for count, body in self._stages for step in _steps(body, count, slots)]
            passes = self._passes(budget)
            self._rehearsal.reset_counters()
            times = self._rehearsal.device.time(steps * passes)
        self._pass_seconds = sum(times) / passes
        medians = (median(times[n :: len(steps)]) for n in range(len(steps)))
        return [seconds for count, body in self._stages for seconds in _shares(body, count, medians)]

    def _passes(self, budget: float) -> int:
        if not self._pass_seconds or self._rehearsal.counters:
            return 1
        dispatches = sum(_sampled(body, count) * len(body) for count, body in self._stages)
        return max(1, min(_MOST_PASSES, _MOST_DISPATCHES // dispatches, int(budget / self._pass_seconds)))


def _points_to_a_thread(launch: Launch, kernel: Kernel) -> int:
    points = launch.count * sum(prod(node.sizes) for node, _ in launch.pieces)
    return points // (_LIBRARY_THREADS if kernel.library_call else max(kernel.groups * kernel.threads, 1))


def _sampled(body: _Body, count: int) -> int:
    """How many iterations run."""
    return min(count, 2 + _LOOP_DISPATCHES // max(len(body), 1))


def _steps(body: _Body, count: int, slots: list[int]) -> Iterator[Callable[[int], None]]:
    """A loop's first iteration launch by launch, and then the others as one, which the timer slows less."""
    yield from (partial(_run, [launch], range(1), slots) for launch in body)
    if count > 1:
        yield partial(_run, body, range(1, _sampled(body, count)), slots)


def _shares(body: _Body, count: int, times: Iterator[float]) -> list[float]:
    first = [next(times) for _ in body]
    if count == 1:
        return first
    total = next(times) / (_sampled(body, count) - 1) * count
    return [total * seconds / sum(first) if any(first) else total / len(first) for seconds in first]


def _run(body: _Body, iterations: range, slots: list[int], stream: int) -> None:
    for slots[ITERATION] in iterations:
        for launch, parts in body:
            for slots[PART] in range(parts):
                launch(slots, stream)
