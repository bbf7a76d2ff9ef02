"""The boxes that are worth weighing as a map's tile."""

from collections.abc import Iterator, Sequence
from math import gcd, lcm, prod

from raster.plan.arithmetic import ceil_div, round_up
from raster.plan.lanes import CHUNK, SECTOR, Block, Lanes, by_stride
from raster.plan.maps.tile_cost import LONG
from raster.plan.maps.tiles import Axes, Sides
from raster.plan.nodes import Access, Index, Load, Node
from raster.plan.texels import row_axes

_RUNS = 16, 32, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192, 16384  # bytes along an operand
_LONG_ENOUGH = 8192  # bytes in a row, beside which its ragged ends cost nothing
_MOST_KEPT_APART = 3  # of a load's fastest axes, when others are joined


def joinings(node: Node, loads: Sequence[Load]) -> Iterator[Axes]:
    """The store's fastest axes that could count as one, for each number of axes that the loads keep."""
    if node.lookups or any(access.layout or access.storage.image for access in node.accesses):
        return
    direct = [expr.access.strides for expr in node.exprs if isinstance(expr, Load) and expr not in loads]
    direct += [node.store.strides, *(expr.strides for expr in node.exprs if isinstance(expr, Index))]
    still = {axis for load in loads for axis, stride in enumerate(load.access.strides) if not stride}
    for count in range(1, _MOST_KEPT_APART + 1):
        apart = still.union(*(by_stride(load.access)[:count] for load in loads))
        if len(joined := _first_joined(node, apart, direct)) > 1:
            yield joined


def _first_joined(node: Node, apart: set[int], direct: Sequence[Sequence[int]]) -> Axes:
    """Whatever is not staged must run through them at one stride. The batch axis stays an argument."""
    joined: Axes = ()
    for axis in range(len(node.sizes) - 1, 0, -1):
        follows = bool(joined) and all(x[axis] == x[axis + 1] * node.sizes[axis + 1] for x in direct)
        if follows and axis not in apart:
            joined = (axis, *joined)
        elif len(joined) > 1:
            break
        else:
            joined = () if axis in apart else (axis,)
        if prod(node.sizes[axis:]) * node.store.storage.dtype.itemsize > _LONG_ENOUGH:
            break
    return joined


def boxes(node: Node, accesses: Sequence[Access], least: Sides, joined: Axes, most: int) -> list[Sides]:
    """Every length of run in the store with every length in the other accesses, up to `most` points."""
    writing = _coverings(node, [node.store], least, (), most)
    reading = _coverings(node, accesses, least, joined, most)
    found = dict.fromkeys([tuple(map(max, first, second)) for first in writing for second in reading])
    fitting = [sides for sides in found if prod(sides) <= most]
    # Axes are joined only to be cut.
    return [sides for sides in fitting if not joined or 1 < sides[joined[-1]] < node.sizes[joined[-1]]]


def _coverings(node: Node, accesses: Sequence[Access], least: Sides, stops: Axes, most: int) -> list[Sides]:
    found = dict.fromkeys([covering(node, accesses, least, run, stops) for run in _RUNS])
    return [sides for sides in found if prod(sides) <= most]


def least_sides(node: Node, lanes: Lanes, rows: int) -> Sides:
    """What each side of a tile must be a multiple of, unless it is the node's. An image gets `rows`."""
    sides = list(lanes.sides) if isinstance(lanes, Block) else [1] * len(node.sizes)
    for axis in row_axes(node):
        sides[axis] = min(lcm(sides[axis], rows), node.sizes[axis])
    return tuple(sides)


def covering(node: Node, accesses: Sequence[Access], least: Sides, run: int, stops: Axes = ()) -> Sides:
    """The smallest box that holds about `run` bytes along each access, as far as it gets before `stops`."""
    sides = list(least)
    for access in accesses:
        covered = access.storage.dtype.itemsize
        for axis in by_stride(access):
            if axis in stops:
                break
            size, needed = node.sizes[axis], ceil_div(run, covered)
            sides[axis] = max(sides[axis], _side(size, needed, lcm(least[axis], _quantum(covered, needed))))
            covered *= sides[axis]
            if sides[axis] < size or covered >= run:
                break
    return tuple(sides)


def _quantum(step: int, needed: int) -> int:
    """A cut falls between sectors, or else between chunks, if that is near."""
    for unit in (SECTOR, CHUNK):
        if (steps := unit // gcd(unit, step)) <= needed:
            return steps
    return 1


def _side(size: int, needed: int, quantum: int) -> int:
    """A multiple of `quantum` near `needed` that leaves little of the last tile empty."""
    nearest = quantum * max(round(needed / quantum), 1)
    if size >= LONG * nearest:
        return nearest
    return min(size, round_up(ceil_div(size, max(round(size / needed), 1)), quantum))
