"""An estimate of a tile's time, as a multiple of a plain copy's. Its numbers are fitted to an H100."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod

from raster.plan.arithmetic import ceil_div, round_up
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, SECTOR, Run, packed_axes
from raster.plan.maps.stages import divisions, scatters, staged_run
from raster.plan.maps.tiles import Axes, Stage, Tile, moves_across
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


@dataclass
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


def tile_cost(node: Node, loads: Sequence[Load], tile: Tile, target: Target, threads: int) -> float:
    return _time(*_counted(node, loads, tile, target, threads), _PRICES[target.kind])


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


def _counted(
    node: Node, loads: Sequence[Load], tile: Tile, target: Target, threads: int
) -> tuple[_Counts, float]:
    useful: float = node.store.storage.dtype.itemsize
    for axis, (side, count) in enumerate(zip(tile.sides, tile.counts(node), strict=True)):
        # A new batch size should not change the choice, and so compile another kernel.
        useful *= side if axis == 0 and count >= LONG else node.sizes[axis] / count
    items = round_up(prod(tile.item_counts), 32)
    counts = _Counts(threads=threads, items=items, digits=items * _odd(tile.item_counts[1:]))
    _count_stores(counts, node, tile, useful)
    for load in loads:
        _count_stage(counts, node, load, tile, target, threads)
    return counts, useful


def _count_stores(counts: _Counts, node: Node, tile: Tile, useful: float) -> None:
    axes: Axes = ()
    length = node.store.storage.dtype.itemsize
    for axis in packed_axes(node.store, node.sizes):
        axes, length = (axis, *axes), length * tile.sides[axis]
        if tile.sides[axis] < node.sizes[axis]:
            break
    counts.stored_rows = (
        useful / length * (_WHOLE_LINES if _aligned(node, node.store, axes, length) == _LINE else 1)
    )
    if any(tile.halo):  # then only whole rows have ends
        length = length // tile.sides[axes[0]] * node.sizes[axes[0]]
    if (known := _aligned(node, node.store, axes, length)) < SECTOR:
        counts.partial_stores = _PARTIAL_STORES[known] * useful / length


def _count_stage(counts: _Counts, node: Node, load: Load, tile: Tile, target: Target, threads: int) -> None:
    run, width, extent = staged_run(node, load, tile), load.dtype.itemsize, tile.staged_extent
    length = prod([extent[axis] for axis in run.axes]) * width
    across = [side for axis, side in enumerate(extent) if axis not in run.axes and load.access.strides[axis]]
    rows, first = prod(across), run.axes[0]
    chunks = rows * ceil_div(length, CHUNK)
    known = _aligned(node, load.access, run.axes, length if tile.sides[first] < node.sizes[first] else 0)
    if tile.halo[first]:
        known = width
    turns = round_up(chunks, threads)
    counts.fetched_rows += rows * (1 if known >= 2 * SECTOR else _SPLIT_FETCHES)
    counts.items += turns
    counts.digits += turns * (len(tile.joined) + _odd([*across, ceil_div(length, CHUNK)]))
    counts.windows += turns * (known < CHUNK)
    counts.lines += rows * (round_up(length, known) + _LINE - known - length)
    items, lanes = prod(tile.item_counts), tile.lanes
    if not isinstance(lanes, Run):
        counts.shared += CHUNK * chunks
        counts.lanes += items * lanes.count_of_lanes / 2
    elif scatters(node, load, run, tile, target):
        counts.shared += rows * length
        counts.lanes += chunks * run.width
        counts.lane_divisions += chunks * divisions(node, run, lanes.axes)
    else:
        counts.shared += CHUNK * chunks
        counts.lanes += items * lanes.width
        counts.lane_divisions += items * (
            divisions(node, lanes, run.axes) / 2 + lanes.width * bool(lanes.slack)
        )


def _aligned(node: Node, access: Access, axes: Axes, length: int) -> int:
    """The bytes, up to a line, that divide where each row starts, if they are cut `length` bytes long."""
    width = access.storage.dtype.itemsize
    moves = gcd(access.step, *moves_across(node, access.strides, axes)) * width
    return gcd(_LINE, access.storage.misalignment + access.offset * width, length, moves)


def _odd(sizes: Sequence[int]) -> int:
    return sum([size.bit_count() > 1 for size in sizes])
