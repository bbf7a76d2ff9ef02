"""Maps of narrow elements from small operands, where working out addresses takes longer than storing.

Their chunks straddle rows, so each lane finds its own coordinates. But some rows on, the chunks fall in the
same places again. A thread that takes one chunk from each of several such layers does that work only once.
"""

from collections.abc import Iterator
from math import gcd, prod
from typing import NamedTuple

from raster.plan.arithmetic import ceil_div, round_up
from raster.plan.axes import part_of, split
from raster.plan.exprs import cost, touched_bytes
from raster.plan.lanes import CHUNK, SECTOR, alignment, chunk_block, packed_axes
from raster.plan.nodes import Mode, Node
from raster.plan.simplify import simplified

_COUNTS = range(3, 9)  # of layers
_LARGE = 8 << 20  # bytes stored; below it the longer kernel would not repay its compiling
_LONG_ROW = 2048  # bytes; in such rows few chunks straddle
_LEAST_LAYER = 1024  # bytes
_MOST_ARITHMETIC = 8  # instructions for one element; more would outweigh the addresses
_LOAD, _REALIGNING = 0.12, 0.2  # what each costs a lane, beside finding its coordinates


class _Cut(NamedTuple):
    axis: int
    layers: int
    rows: int  # steps along the axis in one layer
    aligned: bool  # whether every layer starts at a whole chunk


def in_layers(node: Node) -> list[Node]:
    """A simplified node; or most of it with its layers as an axis, and then what is left over."""
    cut = min(_cuts(node), key=lambda cut: _cost(node, cut), default=None)
    if cut is None or cut.layers == node.sizes[cut.axis]:
        return [node]
    size, block = node.sizes[cut.axis], cut.layers * cut.rows
    whole = size - size % block
    most = part_of(node, cut.axis, 0, whole)
    most = split(most, cut.axis, cut.rows) if cut.rows > 1 else most
    most = split(most, cut.axis, cut.layers) if whole > block else most
    return [most, simplified(part_of(node, cut.axis, whole, size))] if whole < size else [most]


def layer_axis(node: Node) -> int | None:
    """The best axis, if there is any, along which each step is a layer and a thread can take them all."""
    whole = (cut for cut in _cuts(node) if cut.layers == node.sizes[cut.axis])
    cut = min(whole, key=lambda cut: _cost(node, cut), default=None)
    return cut and cut.axis


def _cuts(node: Node) -> Iterator[_Cut]:
    if not _bound_by_addresses(node):
        return
    store = node.store
    for axis in packed_axes(store, node.sizes)[1:]:
        step = store.strides[axis] * store.storage.dtype.itemsize
        aligned = alignment(store, store.strides[:axis]) == CHUNK
        unit = CHUNK if aligned else SECTOR  # to which the others are realigned
        rows = round_up(ceil_div(_LEAST_LAYER, step), unit // gcd(unit, step))
        yield from (_Cut(axis, count, rows, aligned) for count in _COUNTS if count * rows <= node.sizes[axis])


def _bound_by_addresses(node: Node) -> bool:
    width = node.store.storage.dtype.itemsize
    stored = prod(node.sizes) * width
    if width > 2 or stored < _LARGE or not node.is_map or node.mode is not Mode.DISTINCT or node.guard:
        return False
    if any(access.lookups or access.layout or access.storage.image for access in node.accesses):
        return False
    return (
        node.sizes[-1] * width < _LONG_ROW
        and 0 < 2 * sum(touched_bytes(access, node.sizes) for access in node.reads) < stored
        and cost(node.exprs) <= _MOST_ARITHMETIC
        and chunk_block(node) is None
    )


def _cost(node: Node, cut: _Cut) -> float:
    """For each point. An operand that is the same in every layer is loaded once."""
    size, moving = node.sizes[cut.axis], sum(bool(read.strides[cut.axis]) for read in node.reads)
    left_over = size % (cut.layers * cut.rows) / size
    alone = 1 + _LOAD * len(node.reads)
    layered = (alone + _LOAD * moving * (cut.layers - 1)) / cut.layers + _REALIGNING * (not cut.aligned)
    return left_over * alone + (1 - left_over) * layered
