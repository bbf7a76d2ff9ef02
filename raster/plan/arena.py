"""Where each scratch storage lies in a call's one allocation."""

from collections.abc import Container, Iterator, Sequence
from heapq import heappop, heappush

from raster.plan import launches
from raster.plan.arithmetic import round_up
from raster.plan.nodes import Storage

ARENA_ALIGNMENT = 256


def lay_out_arena(
    stages: Sequence[launches.Sequence], kept: Container[Storage] = ()
) -> tuple[dict[Storage, int], int]:
    """Each scratch storage's byte offset, and the total. Storages with separate lifetimes share space."""
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for time, storage in _scratch_uses(stages):
        if storage not in kept:
            first.setdefault(storage, time)
            last[storage] = time

    offsets: dict[Storage, int] = {}
    live: list[tuple[int, int, int]] = []  # a heap of (last use, offset, size)
    arena = _Arena()
    for storage, born in first.items():
        while live and live[0][0] < born:
            arena.free(*heappop(live)[1:])
        size = round_up(storage.high * storage.dtype.itemsize, ARENA_ALIGNMENT)
        offsets[storage] = arena.take(size)
        heappush(live, (last[storage], offsets[storage], size))
    return offsets, arena.size


class _Arena:
    """Holes are split and joined, so that it grows with what is alive at once, whatever the sizes."""

    def __init__(self) -> None:
        self.size = 0
        self._ends: dict[int, int] = {}  # of the holes, by their starts
        self._starts: dict[int, int] = {}  # and the reverse

    def take(self, size: int) -> int:
        """From the smallest hole that fits, or else from the top."""
        fits = [(end - start, start) for start, end in self._ends.items() if end - start >= size]
        start = min(fits)[1] if fits else self._starts.get(self.size, self.size)
        end = self._ends.pop(start, start)
        self._starts.pop(end, None)
        self.size = max(self.size, start + size)
        self.free(start + size, end - start - size)
        return start

    def free(self, start: int, size: int) -> None:
        if size > 0:
            end = self._ends.pop(start + size, start + size)
            start = self._starts.pop(start, start)
            self._ends[start], self._starts[end] = end, start


def _scratch_uses(stages: Sequence[launches.Sequence]) -> Iterator[tuple[int, Storage]]:
    time = 0
    for stage in stages:
        time += 1
        for launch in stage.launches:
            time += stage.count == 1  # whatever a loop touches lives as long as the loop
            for storage in launch.own_scratch:
                yield time, storage
            for node, _ in launch.pieces:
                for access in node.accesses:
                    if access.storage.argument is None:
                        yield time, access.storage
