"""The candidate tiles of a map whose operands disagree on the fast axis, best first."""

from bisect import insort
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import islice
from math import lcm, prod
from operator import itemgetter
from typing import NamedTuple

from raster.plan.exprs import addressing, loads_under
from raster.plan.facts import Target
from raster.plan.lanes import MAX_LANES, Block, Lanes, Run, block_for, by_stride, store_run
from raster.plan.maps.stages import WORD, stages
from raster.plan.maps.tile_boxes import boxes, covering, joinings, least_sides
from raster.plan.maps.tile_cost import TileCosts, with_conflicts
from raster.plan.maps.tiles import MAX_POINTS, Axes, Sides, Tile, Tiled, tiles_of, with_joined
from raster.plan.nodes import Access, Load, Node
from raster.plan.overlap import memory
from raster.plan.texels import row_axes

_CACHED = 1024  # distinct elements that stay in the first-level cache in whatever order they are read
_LONG_RUN = 256  # bytes
_LEAST, _MOST = 4 << 10, 33 << 10  # bytes of the widest operand in a tile
_POINTS_TO_A_THREAD = 128  # at most, to bound registers
_NEGLIGIBLE = 0.002  # of a copy's time
_KEPT = 3  # tiles for each way to store
_IMAGE_ROWS, _TEXEL_ROWS = 8, 32  # at least: drivers keep texels in small rectangles, not in rows
_REGISTER_RUNS = 128, 64, 32, 16  # bytes along each operand of a tile that is not staged: the most that fit
_IN_FLIGHT = 256  # tiles that are sure to be at work at nearly the same time


def tiled_candidates(node: Node, ways: Sequence[Lanes], target: Target, threads: int) -> Iterator[Tiled]:
    """`ways` make the stores wide."""
    loads = _crossing_loads(node)
    accesses = [load.access for load in loads]
    if not loads:
        if row_axes(node) and isinstance(ways[0], Block):
            yield from _in_registers(node, [], ways[0], _TEXEL_ROWS, threads)
        return
    for lanes in _staged_ways(node, accesses, ways):
        yield from islice(_staged(node, loads, lanes, target, threads), _KEPT)
    block = block_for(node, [node.store, *accesses])
    if block.count_of_lanes <= MAX_LANES:
        yield from _in_registers(node, accesses, block, _IMAGE_ROWS, threads)


def _crossing_loads(node: Node) -> list[Load]:
    """The loads that would read only short runs of memory if threads followed the order of the store."""
    # An index or a guard is needed before the tile is in shared memory.
    early = addressing(node)
    found = []
    for load in node.exprs:
        if not isinstance(load, Load) or load in early or load.access.layout or _looks_up_store(node, load):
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


def _looks_up_store(node: Node, load: Load) -> bool:
    """A tile fetches past its edges, where another's results would be taken for stray indices."""
    written = memory(node.store.storage)
    return any(memory(index.access.storage) == written for index in loads_under(*load.children))


def _staged_ways(node: Node, accesses: Sequence[Access], ways: Sequence[Lanes]) -> list[Lanes]:
    # A tile takes as many axes of the store's run as it holds.
    found = [(store_run(node) or way) if isinstance(way, Run) else way for way in ways]
    if isinstance(ways[0], Block) and not node.store.storage.image:
        # Read shared memory in whole words, or better. Two texels to a thread measure slower than one.
        wider = Block(tuple(map(lcm, ways[0].sides, block_for(node, accesses, WORD).sides)))
        if wider.count_of_lanes <= MAX_LANES:
            found.insert(0, wider)
    return list(dict.fromkeys(found))


def _staged(node: Node, loads: Sequence[Load], lanes: Lanes, target: Target, threads: int) -> Iterator[Tiled]:
    """Best first. Bank conflicts are slow to work out, so a tile is laid out only when it could come next."""
    accesses, waiting = [load.access for load in loads], list[tuple[float, Tiled]]()
    for cost, tile in _ranked(node, loads, lanes, target, threads):
        while waiting and waiting[0][0] <= cost + _NEGLIGIBLE:
            yield waiting.pop(0)[1]
        view = with_joined(node, tile.joined)
        tiled = Tiled(tile, threads, stages(view, loads, tile, target), _walk(view, accesses, tile))
        if tiled.shared_bytes <= target.shared_bytes:
            insort(waiting, (with_conflicts(cost, tiled.stages), tiled), key=itemgetter(0))
    yield from (tiled for _, tiled in waiting)


def _ranked(
    node: Node, loads: Sequence[Load], lanes: Lanes, target: Target, threads: int
) -> Iterator[tuple[float, Tile]]:
    """Cheapest first. Most boxes lose by a quick bound, and their tiles are never weighed."""
    waiting: list[tuple[float, int, int, Tile]] = []  # a heap; the numbers settle ties
    bounded = sorted(enumerate(_bounded_boxes(node, loads, lanes, target, threads)), key=lambda x: x[1].least)
    for number, (least, costs, sides, joined) in bounded:
        while waiting and waiting[0][0] < least:
            cost, _, _, tile = heappop(waiting)
            yield cost, tile
        for way, tile in enumerate(tiles_of(costs.node, lanes, sides, joined)):
            if _is_small_enough(tile, threads):
                heappush(waiting, (costs.of(tile), number, way, tile))
    yield from ((cost, tile) for cost, _, _, tile in sorted(waiting))


class _Box(NamedTuple):
    least: float  # that any of its tiles costs
    costs: TileCosts
    sides: Sides
    joined: Axes


def _bounded_boxes(
    node: Node, loads: Sequence[Load], lanes: Lanes, target: Target, threads: int
) -> Iterator[_Box]:
    accesses, least = [load.access for load in loads], least_sides(node, lanes, _IMAGE_ROWS)
    width = max(access.storage.dtype.itemsize for access in (node.store, *accesses))
    most = min(_MOST // width, target.shared_bytes // sum(load.dtype.itemsize for load in loads))
    for joined in dict.fromkeys([(), *joinings(node, loads)]):
        if any(least[axis] > 1 for axis in joined[:-1]):
            continue
        view = with_joined(node, joined)
        fitting = boxes(view, accesses, least, joined, most)
        costs = TileCosts(view, loads, joined, target, threads)
        for sides in [sides for sides in fitting if prod(sides) * width >= _LEAST] or fitting:
            yield _Box(costs.at_least(sides), costs, sides, joined)


def _is_small_enough(tile: Tile, threads: int) -> bool:
    return prod(tile.staged_extent) <= min(_POINTS_TO_A_THREAD * threads, MAX_POINTS)


def _in_registers(
    node: Node, accesses: Sequence[Access], block: Block, rows: int, threads: int
) -> Iterator[Tiled]:
    """One schedule, if any fits."""
    least = least_sides(node, block, rows)
    for run in _REGISTER_RUNS:
        sides = covering(node, [node.store, *accesses], least, run)
        if _is_small_enough(tile := Tile(sides, block, (0,) * len(sides)), threads):
            yield Tiled(tile, threads, (), _walk(node, accesses, tile))
            return


def _walk(node: Node, accesses: Sequence[Access], tile: Tile) -> Axes:
    """Tiles that run together should continue one another: in the store, then where runs are shortest."""
    if row_axes(node):  # an image's strides say little about where its texels lie
        return tuple(range(len(node.sizes)))
    counts, fastest = tile.counts(node), list[int]()

    def cuts() -> Iterator[tuple[int, int]]:
        """For each access, the bytes in a run of the tiles so far, and the axis that would lengthen it."""
        for access in (node.store, *accesses):
            length = access.storage.dtype.itemsize
            for axis in by_stride(access):
                if counts[axis] > 1 and axis not in fastest:
                    yield length * tile.sides[axis], axis
                    break
                length *= node.sizes[axis]

    if axes := [axis for _, axis in cuts()]:
        # After too many tiles, the lines that another operand shares with its neighbours are gone.
        fastest.append(axes[0] if counts[axes[0]] <= _IN_FLIGHT else min(axes, key=counts.__getitem__))
    while shortest := min(cuts(), default=None):
        fastest.append(shortest[1])
    return (*(axis for axis in range(len(counts)) if axis not in fastest), *reversed(fastest))
