"""The candidate schedules of a map on a GPU, best first."""

from collections.abc import Iterator
from itertools import chain
from math import lcm, prod

from raster.ir.dtypes import FLOAT32
from raster.plan.exprs import addressing, cost
from raster.plan.facts import Target
from raster.plan.lanes import (
    CHUNK,
    MAX_LANES,
    Block,
    Lanes,
    Run,
    block_for,
    by_stride,
    single,
    store_bytes,
    store_run,
)
from raster.plan.maps.linear import Linear
from raster.plan.maps.tiles import Tiled, TileSize, tiled
from raster.plan.nodes import Load, Mode, Node
from raster.plan.texels import owns_texels, row_axes, texel_block

_THREADS = 256
_SMALL = 4096  # points; below it a launch costs more than its work, and the plainest kernel is reused most
_CACHED = 1024  # distinct elements that stay in the first-level cache in whatever order they are read
_LONG_RUN = 256  # bytes
_LARGE, _MEDIUM = TileSize(256, 12 << 10, 32 << 10), TileSize(128, 8 << 10, 20 << 10)
_LITTLE = TileSize(64, 4 << 10, 8 << 10)  # leaves room for many operands
_TEXELS = TileSize(128, 4 << 10, 20 << 10, rows=32)  # for images that agree on their order; as measured
_MAX_POINTS = 128  # of a tile for each thread, to bound registers
_LENGTHY = 16  # instructions for one element
_MAX_WORK = 4096  # instructions of arithmetic in one thread, to bound code size


def candidates(node: Node, target: Target) -> Iterator[Linear | Tiled]:
    threads = min(_THREADS, target.max_threads)
    plain = Linear(texel_block(node) if node.store.storage.image else single(node), threads, 1)
    if prod(node.sizes) < _SMALL:
        yield plain
    if not node.sizes:
        return
    ranked: Iterator[Linear | Tiled] = chain(_tiled(node, target, threads), _linear(node, threads))
    if node.mode is Mode.ATOMIC:
        ranked = _atomic(node, target, threads)
    for schedule in ranked:
        fits = not isinstance(schedule, Tiled) or _tile_fits(schedule, target)
        fits = fits and owns_texels(node, schedule.lanes)
        if fits and schedule.points_to_a_thread * cost(node.exprs) <= _MAX_WORK:
            yield schedule
    yield plain


def _tile_fits(schedule: Tiled, target: Target) -> bool:
    points = prod(schedule.staged_extent)
    return schedule.shared_bytes <= target.shared_bytes and points <= _MAX_POINTS * schedule.threads


def _crossing_loads(node: Node) -> list[Load]:
    """The loads that would read only short runs of memory if threads followed the order of the store."""
    # An index or a guard is needed before the tile is in shared memory.
    early = addressing(node)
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


def _store_lanes(node: Node) -> list[Lanes]:
    """Ways to make the stores wide, best first."""
    if node.store.storage.image:
        return [texel_block(node)]
    width = node.store.storage.dtype.itemsize
    block = block_for(node, [node.store])
    reached = store_bytes(node, block)
    if reached == CHUNK == block.count_of_lanes * width:
        return [block]
    narrow, whole, row = block_for(node, [node.store], reached), store_run(node), store_run(node, 1)
    if whole is None or row is None:
        return [narrow]
    if node.sizes[-1] * width >= _LONG_RUN:
        # Within one row the sources come in chunks too; across rows they would come an element at a time.
        return [row, whole, narrow]
    long = prod(node.sizes[axis] for axis in whole.axes) * width >= _LONG_RUN
    return [whole, narrow] if long else [narrow, whole]


def _linear(node: Node, threads: int) -> Iterator[Linear]:
    for lanes in _store_lanes(node):
        stored = lanes.count_of_lanes * node.store.storage.dtype.itemsize
        # Two chunks in flight hide the memory's latency. Where each takes much code, one does as well.
        lengthy = isinstance(lanes, Run) or cost(node.exprs) > _LENGTHY
        yield Linear(lanes, threads, min(max((1 if lengthy else 2) * CHUNK // stored, 1), 8))


def adds_vectors(node: Node, target: Target) -> bool:
    """Whether one instruction can fold several of an atomic node's neighbouring elements."""
    return target.capability >= 90 and node.value.dtype == FLOAT32 and node.accumulate in ("add", "subtract")


def _atomic(node: Node, target: Target, threads: int) -> Iterator[Linear]:
    """Without vector atomics, neighbouring threads must take neighbouring elements to fill a sector."""
    block = block_for(node, [node.store])
    reached = store_bytes(node, block)
    wide = Linear(block_for(node, [node.store], reached), threads, 1)
    if adds_vectors(node, target) and reached > FLOAT32.itemsize:
        yield wide
    yield Linear(single(node), threads, 2)
    yield wide


def _tiled(node: Node, target: Target, threads: int) -> Iterator[Tiled]:
    loads = _crossing_loads(node)
    if not loads:
        if row_axes(node) and isinstance(lanes := _store_lanes(node)[0], Block):
            yield tiled(node, loads, lanes, threads, _TEXELS, staged=False)
        return
    ways, accesses = _store_lanes(node), [load.access for load in loads]
    if isinstance(ways[0], Block) and not node.store.storage.image:
        # Read shared memory in whole words, or better. Two texels to a thread measure slower than one.
        wider = Block(tuple(map(lcm, ways[0].sides, block_for(node, accesses, 4).sides)))
        ways = [wider, *ways] if wider.count_of_lanes <= MAX_LANES else ways
    # Under Vulkan a large tile leaves too few workgroups on a multiprocessor.
    sizes = (_LARGE, _MEDIUM, _LITTLE) if target.kind == "cuda" else (_MEDIUM, _LITTLE)
    yield from (tiled(node, loads, lanes, threads, size, staged=True) for lanes in ways for size in sizes)
    block = block_for(node, [node.store, *accesses])
    if block.count_of_lanes <= MAX_LANES:
        yield tiled(node, loads, block, threads, _MEDIUM, staged=False)
