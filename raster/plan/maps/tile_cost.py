"""An estimate of a tile's time, as a multiple of a plain copy's. Its numbers are fitted to an H100."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import gcd, prod

from raster.plan.arithmetic import ceil_div, round_up
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, SECTOR, Run, by_stride, packed_axes, run_axes
from raster.plan.maps.stages import divisions, scatters, staged_run
from raster.plan.maps.tiles import Axes, Sides, Stage, Tile, moves_across
from raster.plan.nodes import Access, Load, Node

LONG = 8  # tiles along an axis, from which on its exact length is not looked at
_LINE = 128  # bytes
_USUAL_SHARED = 16 << 10  # bytes
_AT_BEST = 1.04
_EXPOSED = 0.05  # the share of its instructions that even a tile bound by memory does not hide
_PASS = 0.013  # over shared memory, for each chunk
_WHOLE_LINES, _SPLIT_FETCHES = 0.6, 1.4  # rows that one counts as, if it is well or badly aligned
# Stores to part of a sector where two tiles' rows meet, by the rows' alignment. Each is dear.
_PARTIAL_STORES = {1: 6.3, 2: 4.4, 4: 3.2, 8: 2.0, 16: 1.0}


@dataclass(slots=True)
class _Counts:
    """What one tile takes."""

    stored_rows: float = 0
    partial_stores: float = 0
    fetched_rows: float = 0
    lines: float = 0  # bytes of cache lines that the fetches take up in vain
    threads: float = 0
    items: float = 0  # chunks too
    digits: float = 0  # divisions by other than powers of two, to find the items
    windows: float = 0
    lanes: float = 0  # that go through shared memory one by one
    lane_divisions: float = 0
    shared: float = 0  # bytes


# What each count costs, in the bytes that a copy moves in as much time.
_PRICES = {
    "cuda": _Counts(
        stored_rows=4.5,
        partial_stores=17,
        fetched_rows=3,
        lines=0.03,
        threads=0.3,
        items=0.2,
        digits=0.65,
        windows=3,
        lanes=0.035,
        lane_divisions=0.28,
        shared=0.11,
    ),
    "vulkan": _Counts(
        stored_rows=4.2,
        partial_stores=20,
        fetched_rows=3.5,
        lines=0.025,
        threads=1,
        items=0.4,
        digits=0.35,
        windows=1.6,
        lanes=0.2,
        lane_divisions=0.2,
        shared=0.43,
    ),
}


_Row = tuple[int, int, int]  # in bytes: its length in a box, its length uncut, and how uncut ones are aligned


class _Rows:
    """What boxes hold of an access that is one stretch of memory along `axes`, fastest first."""

    def __init__(self, node: Node, access: Access, axes: Sequence[int]) -> None:
        self._sizes, self._axes, self._width = node.sizes, axes, access.storage.dtype.itemsize
        self._aligned = [_aligned(node, access, tuple(axes[:count])) for count in range(len(axes) + 1)]

    def of(self, sides: Sides) -> _Row:
        length = self._width
        for count, axis in enumerate(self._axes, 1):
            if sides[axis] < self._sizes[axis]:
                return length * sides[axis], length * self._sizes[axis], self._aligned[count]
            length *= sides[axis]
        return length, length, self._aligned[-1]


class TileCosts:
    """For the tiles of a node that has the `joined` axes as one."""

    def __init__(self, node: Node, loads: Sequence[Load], joined: Axes, target: Target, threads: int) -> None:
        self.node, self._joined, self._target, self._threads = node, joined, target, threads
        self._stored = _Rows(node, node.store, packed_axes(node.store, node.sizes))
        self._fetched = {}
        for load in loads:
            run = takewhile(lambda axis: axis not in joined, run_axes(load.access, node.sizes))
            self._fetched[load] = by_stride(load.access), _Rows(node, load.access, list(run))

    def of(self, tile: Tile) -> float:
        useful: float = self.node.store.storage.dtype.itemsize
        for axis, (side, count) in enumerate(zip(tile.sides, tile.counts(self.node), strict=True)):
            # A new batch size should not change the choice, and so compile another kernel.
            useful *= side if axis == 0 and count >= LONG else self.node.sizes[axis] / count
        shape = tile.item_counts
        items = round_up(prod(shape), 32)
        counts = _Counts(threads=self._threads, items=items, digits=items * _odd(shape[1:]))
        _count_stores(counts, self._stored.of(tile.sides), useful, [any(tile.halo)])
        for load in self._fetched:
            self._count_stage(counts, load, tile, prod(shape))
        return _time(counts, useful, _PRICES[self._target.kind])

    def at_least(self, sides: Sides) -> float:
        """A quick bound for all the tiles of a box. It leaves out a halo's fetches, and most arithmetic."""
        useful: float = self.node.store.storage.dtype.itemsize * sides[0]
        for size, side in zip(self.node.sizes[1:], sides[1:], strict=True):
            useful *= size / ceil_div(size, side)
        counts = _Counts(threads=self._threads)
        _count_stores(counts, self._stored.of(sides), useful, [False, True])
        for load, (moving, fetched) in self._fetched.items():
            length, whole, aligned = fetched.of(sides)
            known = gcd(aligned, length) if length < whole else aligned
            nbytes = prod([sides[axis] for axis in moving]) * load.dtype.itemsize
            _count_fetches(counts, nbytes // length, length, known)
            counts.items += nbytes / CHUNK
            counts.digits += nbytes / CHUNK * len(self._joined)
            counts.windows += nbytes / CHUNK * (known < CHUNK)
            counts.lanes += nbytes / load.dtype.itemsize / 2
            counts.shared += nbytes
        return _time(counts, useful, _PRICES[self._target.kind])

    def _count_stage(self, counts: _Counts, load: Load, tile: Tile, items: int) -> None:
        node, lanes, extent = self.node, tile.lanes, tile.staged_extent
        run, width, (moving, fetched) = staged_run(node, load, tile), load.dtype.itemsize, self._fetched[load]
        length, whole, aligned = fetched.of(tile.sides)
        known = gcd(aligned, length) if length < whole else aligned
        if tile.halo[run.axes[0]]:
            length, known = prod([extent[axis] for axis in run.axes]) * width, width
        across = [extent[axis] for axis in moving if axis not in run.axes]
        rows = prod(across)
        chunks = rows * ceil_div(length, CHUNK)
        turns = round_up(chunks, self._threads)
        _count_fetches(counts, rows, length, known)
        counts.items += turns
        counts.digits += turns * (len(tile.joined) + _odd([*across, ceil_div(length, CHUNK)]))
        counts.windows += turns * (known < CHUNK)
        if not isinstance(lanes, Run):
            counts.shared += CHUNK * chunks
            counts.lanes += items * lanes.count_of_lanes / 2
        elif scatters(node, load, run, tile, self._target):
            counts.shared += rows * length
            counts.lanes += chunks * run.width
            counts.lane_divisions += chunks * divisions(node, run, lanes.axes)
        else:
            counts.shared += CHUNK * chunks
            counts.lanes += items * lanes.width
            counts.lane_divisions += items * (
                divisions(node, lanes, run.axes) / 2 + lanes.width * bool(lanes.slack)
            )


def with_conflicts(cost: float, stages: Sequence[Stage]) -> float:
    return _overlapped(cost, _PASS * sum(stage.passes for stage in stages))


def _overlapped(first: float, second: float) -> float:
    """The slower decides, but the other shows as it comes near."""
    return float((first**4 + second**4) ** 0.25)


def _time(counts: _Counts, useful: float, price: _Counts) -> float:
    # Shared memory limits the workgroups on a multiprocessor, and takes from the cache that fetches wait in.
    size = counts.shared / _USUAL_SHARED
    memory = (
        counts.stored_rows * price.stored_rows
        + counts.partial_stores * price.partial_stores
        + counts.fetched_rows * price.fetched_rows
        + counts.lines * size**2 * price.lines
    )
    work = (
        counts.threads * price.threads
        + counts.items * price.items
        + counts.digits * price.digits
        + counts.windows * price.windows
        + counts.lanes * price.lanes
        + counts.lane_divisions * price.lane_divisions
        + counts.shared * size * price.shared
    )
    return _overlapped(_AT_BEST + memory / useful, work / useful) + _EXPOSED * work / useful


def _count_stores(counts: _Counts, row: _Row, useful: float, halos: Sequence[bool]) -> None:
    """With a halo, only whole rows have ends. The better of `halos` counts."""
    length, whole, aligned = row
    counts.stored_rows = useful / length * (_WHOLE_LINES if gcd(aligned, length) == _LINE else 1)
    ends = [whole if halo else length for halo in halos]
    counts.partial_stores = min([_PARTIAL_STORES.get(gcd(aligned, n), 0) * useful / n for n in ends])


def _count_fetches(counts: _Counts, rows: int, length: int, known: int) -> None:
    counts.fetched_rows += rows * (1 if known >= 2 * SECTOR else _SPLIT_FETCHES)
    counts.lines += rows * (round_up(length, known) + _LINE - known - length)


def _aligned(node: Node, access: Access, axes: Axes) -> int:
    """The bytes, up to a line, that divide where each whole row along these axes starts."""
    width = access.storage.dtype.itemsize
    moves = gcd(access.step, *moves_across(node, access.strides, axes)) * width
    return gcd(_LINE, access.storage.misalignment + access.offset * width, moves)


def _odd(sizes: Sequence[int]) -> int:
    return sum([size.bit_count() > 1 for size in sizes])
