"""When to launch from a CUDA graph: for a stretch of many launches, and for a small launch that recurs."""

from collections.abc import Callable
from contextlib import suppress
from ctypes import c_void_p

from raster.codegen.kernel import ITERATION
from raster.devices.base import Launcher
from raster.devices.cuda import driver
from raster.devices.cuda.graphs import Launches, Stretch
from raster.errors import RasterError

LAUNCHES_IN_A_GRAPH, WORDS_IN_A_GRAPH = 1024, 1 << 17
STREAMS, STRETCHES = 16, 64  # that have graphs of their own, for each recording

REPEATS = 64  # of a single launch before recording, which costs what some tens of replays save
_GRAPHS, _COUNTED = 128, 512  # for each single launch


class Recording:
    """Launches a stretch directly the first time on each stream, and from a graph after that.

    One graph on two streams would make them take turns, so each has its own. So has each stretch of a long
    loop, which then needs no new arguments while the arrays stay where they are.
    """

    def __init__(self, stretch: Stretch) -> None:
        self._stretch = stretch
        self._streams: dict[int, dict[int, Launches]] = {}

    def __call__(self, slots: list[int], stream: int) -> None:
        with driver.current(self._stretch.context):
            if driver.capturing(stream):  # the caller's graph takes the launches themselves
                for function in self._stretch.functions:
                    function.captured_on(stream)
                return Launches(self._stretch).launch(slots, stream)
            kept = self._kept(stream)
            first = slots[ITERATION]
            key = first if first in kept or len(kept) < STRETCHES else -1
            launches = kept.pop(key, None)  # borrowed, because graphs are not thread-safe
            if launches is None:
                launches = Launches(self._stretch)
            elif launches.graph is None:
                with suppress(RasterError):  # plain launches do the same work, and report a broken device
                    launches.record()
            (launches.launch if launches.graph is None else launches.replay)(slots, stream)
            kept[key] = launches

    def _kept(self, stream: int) -> dict[int, Launches]:
        if stream not in self._streams and len(self._streams) >= STREAMS:
            self._streams.clear()
        return self._streams.setdefault(stream, {})


def replaying(run: Launcher, stretch: Callable[[], Stretch], context: c_void_p) -> Launcher:
    """A single launch, replayed once the same arguments keep coming, which costs the host half as much.

    Allocators hand out the same addresses on every trip round a caller's loop, so they do. Only the default
    stream replays, since it cannot be captured and there is no time to ask. Nor is there to switch contexts,
    so `context` must be the only GPU's: unlike a kernel, a graph is not refused on another's stream.
    """
    graphs: dict[tuple[int, ...], Launches] = {}
    counts: dict[tuple[int, ...], int] = {}
    replay = driver.library().cuGraphLaunch

    def note(slots: tuple[int, ...]) -> None:
        if len(counts) >= _COUNTED:
            counts.clear()
        counts[slots] = count = counts.get(slots, 0) + 1
        if count == REPEATS:
            if len(graphs) >= _GRAPHS:
                graphs.clear()
            with suppress(RasterError), driver.current(context):
                launches = Launches(stretch())
                launches.set(list(slots))
                launches.record()
                graphs[slots] = launches

    def launch(slots: list[int], stream: int) -> None:
        if stream:
            return run(slots, stream)
        recorded = graphs.pop(key := tuple(slots), None)
        if recorded is None:
            run(slots, 0)
            return note(key)
        if replay(recorded.graph, None):  # refused, as in a thread that has no context yet
            run(slots, 0)
        graphs[key] = recorded

    return launch
