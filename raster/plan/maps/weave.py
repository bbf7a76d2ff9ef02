"""Narrow regions side by side, such as a concatenation along the last axis, walked as one wide region.

Apart, each would write short runs that end in the middle of a sector. Woven, neighbouring threads write
neighbouring addresses whichever regions those belong to.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import gcd, prod

from raster.plan.arithmetic import ceil_div
from raster.plan.compose import Box
from raster.plan.lanes import CHUNK, Block, alignment
from raster.plan.launches import Launch, Piece, Weave
from raster.plan.maps.linear import Linear
from raster.plan.nodes import Node

_NARROW = 512  # bytes in the average region's row
_MAX_UNROLL = 8


def woven(pieces: Sequence[Piece]) -> Launch | None:
    """The launch, if the pieces' destinations are neighbouring columns of the same rows."""
    schedules = [schedule for _, schedule in pieces if isinstance(schedule, Linear)]
    nodes = sorted((node for node, _ in pieces), key=lambda node: node.store.offset)
    if len(schedules) < len(pieces) or not _side_by_side(nodes):
        return None
    widths, size = [_width(node) for node in nodes], nodes[0].store.storage.dtype.itemsize
    rows = prod(nodes[0].sizes) // widths[0]
    if rows == 1 or sum(widths) * size > _NARROW * len(nodes):
        return None

    store = nodes[0].store
    lanes = gcd(*widths, max(alignment(store, store.strides[: -1 if widths[0] > 1 else None]) // size, 1))
    threads, unroll = schedules[0].threads, min(max(CHUNK // (lanes * size), 2), _MAX_UNROLL)
    starts = tuple(accumulate((width // lanes for width in widths), initial=0))
    # A band has enough rows that a warp seldom jumps to the next slab.
    band = min(ceil_div(threads, starts[-1]), ceil_div(rows, unroll))
    blocks = (Block((*[1] * (len(node.sizes) - 1), lanes)) for node in nodes)
    woven = (Piece(node, Linear(block, threads, unroll)) for node, block in zip(nodes, blocks, strict=True))
    return Launch(tuple(woven), weave=Weave(starts, rows, band, unroll))


def _width(node: Node) -> int:
    return node.sizes[-1] if node.sizes and node.store.strides[-1] == 1 else 1


def _rows(node: Node) -> object:
    """Equal for nodes whose rows start at the same addresses, but for their offsets."""
    store, outer = node.store, len(node.sizes) - (_width(node) > 1)
    box = Box.of(store._replace(offset=0, strides=store.strides[:outer]), node.sizes[:outer])
    return store.storage, store.step, prod(node.sizes[:outer]), box


def _side_by_side(nodes: Sequence[Node]) -> bool:
    if any(node.store.lookups or node.store.layout for node in nodes):
        return False
    # The threads of a workgroup must agree on which image they use.
    if any(access.storage.image for node in nodes for access in node.accesses):
        return False
    return all(
        a.store.offset + _width(a) == b.store.offset and _rows(a) == _rows(b) for a, b in pairwise(nodes)
    )
