"""The lanes of a streaming fold. At odd sizes and unaligned starts, its loads reach past what it needs."""

from math import gcd

from raster.plan.exprs import loads_under, touched_bytes, varying_axes
from raster.plan.folds.teams import MAX_LANES, affordable_lanes, dividing_block, main_operand
from raster.plan.lanes import CHUNK, Block, alignment, packed_axes
from raster.plan.nodes import Access, Load, Node

_SHORT_ROW = 32  # bytes: a thread takes several such rows whole
_MOST_BYTES = 64  # in such a block
_WIDE_ENOUGH = 4  # bytes in an element that loads as well alone
_FEW_TERMS, _FEW_LANES = 32, 4  # with so few terms, more lanes spend their time being stored


def plain_block(node: Node) -> Block:
    """A run of terms of a few chunks is taken whole, so that neighbouring threads read neighbouring runs."""
    main = main_operand(node)
    for axis in packed_axes(main, node.sizes)[:1]:
        length, row = node.sizes[axis], node.sizes[axis] * main.storage.dtype.itemsize
        short = row % CHUNK == 0 and row < _MOST_BYTES and length <= min(MAX_LANES, affordable_lanes(node))
        if short and axis >= len(node.outer) and node.folded > 1:
            return Block(tuple(length if k == axis else 1 for k in range(len(node.sizes))))
    return dividing_block(node)


def overhanging_block(node: Node) -> Block | None:
    """A block of about a chunk, whose sides need not divide the node's, if its loads need and allow one."""
    main, plain = main_operand(node), plain_block(node)
    axes, width = packed_axes(main, node.sizes), main.storage.dtype.itemsize
    narrow = axes and plain.count_of_lanes * width < CHUNK
    lanes = (narrow and _widened(node, axes, width)) or plain
    loads = overhanging_loads(node, lanes)
    if not loads or lanes.count_of_lanes > affordable_lanes(node):
        return None
    if lanes == plain and all(_is_aligned(load.access, node, lanes) for load in loads):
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
        sides[first] = min(_FEW_LANES if kept and node.fold_steps <= _FEW_TERMS else CHUNK // width, length)
    else:
        return None
    return Block(tuple(sides))


def _is_aligned(access: Access, node: Node, lanes: Block) -> bool:
    """Whether each block starts on the widest boundary that its size allows."""
    size = lanes.count_of_lanes * access.storage.dtype.itemsize
    axes = list(zip(access.strides, lanes.sides, node.sizes, strict=True))
    moves = [stride * side for stride, side, length in axes if side < length]
    lowest = sum(min(stride, 0) * (side - 1) for stride, side, _ in axes)
    return alignment(access, moves, lowest) >= min(size & -size, CHUNK)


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
