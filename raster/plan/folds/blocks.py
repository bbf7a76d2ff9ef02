"""Wide loads for folds at odd sizes and unaligned starts, by reading past what a thread needs."""

from math import gcd

from raster.plan.exprs import loads_under, touched_bytes, varying_axes
from raster.plan.folds.teams import MAX_LANES, affordable_lanes, dividing_block, main_operand
from raster.plan.lanes import CHUNK, Block, packed_axes
from raster.plan.nodes import Access, Load, Node

_SHORT_ROW = 32  # bytes: a thread takes several such rows whole
_MOST_BYTES = 64
_WIDE_ENOUGH = 4
_TERM_BYTES = 16
_KEPT_BYTES = 16


def overhanging_block(node: Node) -> Block | None:
    """A block of about a chunk, whose sides need not divide the node's, if the node's loads allow one."""
    main, lanes = main_operand(node), dividing_block(node)
    axes, width = packed_axes(main, node.sizes), main.storage.dtype.itemsize
    if axes and lanes.count_of_lanes * width < CHUNK:
        lanes = _widened(node, axes, width) or lanes
    loads = overhanging_loads(node, lanes)
    if not loads or lanes.count_of_lanes > affordable_lanes(node):
        return None
    return lanes if all(_may_overhang(load.access, main, node, lanes) for load in loads) else None


def overhanging_loads(node: Node, lanes: Block) -> list[Load]:
    """Those that differ among a block's lanes."""
    return [
        load for load in loads_under(*node.folds) if any(lanes.sides[k] > 1 for k in varying_axes([load]))
    ]


def _widened(node: Node, axes: list[int], width: int) -> Block | None:
    sides, (first, *others) = [1] * len(node.sizes), axes
    length, kept = node.sizes[first], first < len(node.outer)
    row = length * width
    if others and row <= _SHORT_ROW and not (kept and length > MAX_LANES):
        count = CHUNK // gcd(row, CHUNK)
        while count * row > _MOST_BYTES:
            count //= 2
        sides[first], sides[others[0]] = length, min(count, node.sizes[others[0]])
        if kept and others[0] < len(node.outer):
            sides[others[0]] = min(sides[others[0]], MAX_LANES // length)
    elif width < _WIDE_ENOUGH:
        sides[first] = min((_KEPT_BYTES if kept else _TERM_BYTES) // width, length)
    else:
        return None
    return Block(tuple(sides))


def _may_overhang(access: Access, main: Access, node: Node, lanes: Block) -> bool:
    """Whether a block of it is one stretch of memory, which seldom comes near an end of its buffer."""
    storage = access.storage
    if access.lookups or access.layout or storage.image or 0 in access.strides:
        return False
    alike = all(
        side == 1 or a == b for side, a, b in zip(lanes.sides, access.strides, main.strides, strict=True)
    )
    return (
        alike and touched_bytes(access, node.sizes) <= (storage.high - storage.low) * storage.dtype.itemsize
    )
