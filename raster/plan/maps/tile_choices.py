"""The candidate tiles of a map whose operands disagree on the fast axis, best first."""

from collections.abc import Iterator, Sequence
from math import lcm, prod

from raster.plan.exprs import addressing
from raster.plan.facts import Target
from raster.plan.lanes import MAX_LANES, Block, Lanes, block_for, by_stride
from raster.plan.maps.tiles import Tiled, TileSize, tiled
from raster.plan.nodes import Load, Node
from raster.plan.texels import row_axes

_CACHED = 1024  # distinct elements that stay in the first-level cache in whatever order they are read
_LONG_RUN = 256  # bytes
_LARGE, _MEDIUM = TileSize(256, 12 << 10, 32 << 10), TileSize(128, 8 << 10, 20 << 10)
_LITTLE = TileSize(64, 4 << 10, 8 << 10)  # leaves room for many operands
_TEXELS = TileSize(128, 4 << 10, 20 << 10, rows=32)  # for images that agree on their order; as measured
_MAX_POINTS = 128  # of a tile for each thread, to bound registers


def tiled_candidates(node: Node, ways: Sequence[Lanes], target: Target, threads: int) -> Iterator[Tiled]:
    """`ways` make the stores wide."""
    return (schedule for schedule in _tiled(node, ways, target, threads) if _tile_fits(schedule, target))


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


def _tiled(node: Node, ways: Sequence[Lanes], target: Target, threads: int) -> Iterator[Tiled]:
    loads = _crossing_loads(node)
    if not loads:
        if row_axes(node) and isinstance(lanes := ways[0], Block):
            yield tiled(node, loads, lanes, threads, _TEXELS, staged=False)
        return
    accesses = [load.access for load in loads]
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
