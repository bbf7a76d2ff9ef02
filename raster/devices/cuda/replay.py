"""Small launches that keep recurring are replayed from graphs, which costs the host half as much.

Allocators hand out the same addresses on every trip round a caller's loop, so the same arguments do recur.
Only the default stream replays. It cannot be captured, whereas a graph launched into a capture is an error,
and one graph launched on two streams would make them take turns.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import partial

from raster.codegen.kernel import ITERATION, PART
from raster.devices.base import Launcher, run_iterations
from raster.devices.cuda import driver
from raster.errors import RasterError

REPEATS = 64  # before recording, which costs what some tens of replays save
_GRAPHS, _COUNTED = 128, 512  # for each launcher
_LOOP_REPEATS, _LOOP_GRAPHS = 2, 4  # a loop's graphs save far more, and are far larger
_LAUNCHES_IN_A_GRAPH, _STRETCHES = 4096, 32
_NON_BLOCKING, _RELAXED = 1, 2  # CU_STREAM_NON_BLOCKING, CU_STREAM_CAPTURE_MODE_RELAXED

_dropped: list[int | None] = []


class _Graph(c_void_p):
    def __del__(self, drop: Callable[[int | None], None] = _dropped.append) -> None:
        # The garbage collector may strike during the caller's capture, which destroying it would spoil.
        drop(self.value)


def replaying(run: Launcher, context: c_void_p, repeats: int = REPEATS, kept: int = _GRAPHS) -> Launcher:
    """`context` must be the only GPU's: unlike a kernel, a graph is not refused on another's stream."""
    graphs: dict[tuple[int, ...], _Graph] = {}
    counts: dict[tuple[int, ...], int] = {}
    replay = driver.library().cuGraphLaunch

    def note(slots: tuple[int, ...]) -> None:
        if len(counts) >= _COUNTED:
            counts.clear()
        counts[slots] = count = counts.get(slots, 0) + 1
        if count == repeats:
            if len(graphs) >= kept:
                graphs.clear()
            with suppress(RasterError):  # plain launches do the same work, and report a broken device
                graphs[slots] = _record(run, list(slots), context)

    def launch(slots: list[int], stream: int) -> None:
        if stream:
            return run(slots, stream)
        graph = graphs.pop(key := tuple(slots), None)  # borrowed, because graphs are not thread-safe
        if graph is None:
            run(slots, 0)
            return note(key)
        if replay(graph, None):  # refused, as in a thread that has no context yet
            run(slots, 0)
        graphs[key] = graph

    return launch


def replaying_loop(body: Sequence[tuple[Launcher, int]], count: int, context: c_void_p) -> Launcher:
    """Each stretch of the iterations is one graph, unless there are too many to keep."""
    length = max(_LAUNCHES_IN_A_GRAPH // len(body), 1)
    if count > length * _STRETCHES:
        return partial(run_iterations, body, range(count))

    def stretch(first: int) -> Launcher:
        run = partial(run_iterations, body, range(first, min(first + length, count)))
        return replaying(run, context, _LOOP_REPEATS, _LOOP_GRAPHS)

    stretches = [stretch(first) for first in range(0, count, length)]

    def launch(slots: list[int], stream: int) -> None:
        for run in stretches:
            slots[ITERATION] = slots[PART] = 0  # the slots name the graph
            run(slots, stream)

    return launch


def _record(run: Launcher, slots: list[int], context: c_void_p) -> _Graph:
    with driver.current(context), relaxed():
        with suppress(IndexError):
            while True:
                driver.call("cuGraphExecDestroy", c_void_p(_dropped.pop()))
        recorded = _capture(run, slots)
        try:
            return _Graph(driver.query("cuGraphInstantiateWithFlags", c_void_p, recorded, c_uint64(0)))
        finally:
            driver.call("cuGraphDestroy", recorded)


def _capture(run: Launcher, slots: list[int]) -> c_void_p:
    handle = driver.query("cuStreamCreate", c_void_p, _NON_BLOCKING)
    stream, recorded = c_void_p(handle), c_void_p()
    try:
        driver.call("cuStreamBeginCapture_v2", stream, _RELAXED)
        try:
            run(slots, handle)
        finally:
            driver.call("cuStreamEndCapture", stream, byref(recorded))
    finally:
        driver.call("cuStreamDestroy_v2", stream)
    return recorded


@contextmanager
def relaxed() -> Iterator[None]:
    """Keep this thread's calls from spoiling a capture that another has under way."""
    mode = c_int(_RELAXED)
    driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
