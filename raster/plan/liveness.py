"""Which scratch carries values into a stretch of nodes."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from math import prod

from raster.plan.compose import Box, access_axes, fits
from raster.plan.nodes import Access, Node, Storage
from raster.plan.overlap import Footprint, footprint, meet

_MAX_PIECES = 64  # of earlier writes searched for what a read sees


def inherited(body: Sequence[Node]) -> set[Storage]:
    """The scratch of which one pass through `body` may read what it has not itself written."""
    found: set[Storage] = set()
    written: dict[Storage, list[tuple[Box, Footprint]]] = defaultdict(list)
    for node in body:
        for read in (*node.reads, *([node.store] if node.accumulate else [])):
            pieces = written[read.storage][-_MAX_PIECES:]
            if read.storage.argument is None and not _covered(read, node.sizes, pieces):
                found.add(read.storage)
        store = node.store
        if store.storage.argument is None and not (node.accumulate or store.lookups or store.step):
            box = Box.of(store, node.sizes)
            if box:
                written[store.storage].append((box, footprint(store, node.sizes)))
    return found


def _covered(read: Access, sizes: Sequence[int], pieces: Sequence[tuple[Box, Footprint]]) -> bool:
    if not read.step and any(fits(read.offset, access_axes(read, sizes), box) for box, _ in reversed(pieces)):
        return True
    volume = sum(prod(size for size, _ in box.axes) for box, _ in pieces)
    return volume == read.storage.high and not any(meet(a, b) for (_, a), (_, b) in combinations(pieces, 2))
