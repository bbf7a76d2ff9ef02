"""The candidate schedules of a map on a GPU, best first."""

from collections.abc import Iterator
from math import prod

from raster.plan.facts import Target
from raster.plan.lanes import (
    CHUNK,
    MAX_LANES,
    Lanes,
    block_for,
    by_stride,
    single,
    store_bytes,
    store_run,
)
from raster.plan.linear import Linear
from raster.plan.nodes import Load, Mode, Node, walk
from raster.plan.tiles import Tiled, tiled

THREADS = 256
_SMALL = 4096  # points; below it a launch costs more than its work, and the plainest kernel is reused most
_CACHED = 1024  # distinct elements that stay in the first-level cache in whatever order they are read
_LONG_RUN = 256  # bytes
_TILE_BYTES = 16 << 10
_MAX_WORK = 2048  # lanes times expressions in one thread, to bound code size


def candidates(node: Node, target: Target) -> Iterator[Linear | Tiled]:
    threads = min(THREADS, target.max_threads)
    plain = Linear(single(node), threads, 1)
    if node.mode is Mode.ATOMIC or not node.sizes:
        yield plain
        return
    if prod(node.sizes) < _SMALL:
        yield plain
    for schedule in (*_tiled(node, threads), *_linear(node, threads)):
        fits = not isinstance(schedule, Tiled) or _tile_fits(schedule, target)
        if fits and schedule.lanes.count_of_lanes * len(node.exprs) <= _MAX_WORK:
            yield schedule
    yield plain


def _tile_fits(schedule: Tiled, target: Target) -> bool:
    points = prod(schedule.staged_extent)
    return schedule.shared_bytes <= target.shared_bytes and points <= 128 * schedule.threads


def crossing_loads(node: Node) -> list[Load]:
    """The loads that leave their own memory's order soon after the store starts along its."""
    # An index or a guard is needed before the tile is in shared memory.
    early = walk(
        (
            *node.store.children,
            *(e for read in node.reads for e in read.children),
            *filter(None, [node.guard]),
        )
    )
    found = []
    for load in node.exprs:
        if not isinstance(load, Load) or load in early or load.access.layout:
            continue
        axes = by_stride(load.access)
        agreed = load.dtype.itemsize
        for own, stores in zip(axes, sorted(axes, reverse=True), strict=True):
            if own != stores:
                if agreed < _LONG_RUN and prod(node.sizes[axis] for axis in axes) > _CACHED:
                    found.append(load)
                break
            agreed *= node.sizes[own]
    return found


def store_lanes(node: Node, align_bytes: int = CHUNK) -> list[Lanes]:
    """Ways to make the stores wide, best first."""
    width = node.store.storage.dtype.itemsize
    block, run = block_for(node, [node.store]), store_run(node, align_bytes)
    reached = store_bytes(node, block)
    if reached == CHUNK == block.count_of_lanes * width:
        return [block]
    narrow = block_for(node, [node.store], reached)
    if run is None:
        return [narrow]
    long = prod(node.sizes[axis] for axis in run.axes) * width >= _LONG_RUN
    return [run, narrow] if long else [narrow, run]


def _linear(node: Node, threads: int) -> Iterator[Linear]:
    for lanes in store_lanes(node):
        stored = lanes.count_of_lanes * node.store.storage.dtype.itemsize
        yield Linear(lanes, threads, max(1, min(2 * CHUNK // stored, 8)))


def _tiled(node: Node, threads: int) -> Iterator[Tiled]:
    loads = crossing_loads(node)
    if not loads:
        return
    for lanes in store_lanes(node, 2 * CHUNK):
        for tile_bytes in (_TILE_BYTES, _TILE_BYTES // 4):
            yield tiled(node, loads, lanes, threads, tile_bytes, staged=True)
    block = block_for(node, [node.store, *(load.access for load in loads)])
    if block.count_of_lanes <= MAX_LANES:
        yield tiled(node, loads, block, threads, _TILE_BYTES, staged=False)
