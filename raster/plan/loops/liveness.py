"""Which scratch carries values into a stretch of nodes."""

from collections import defaultdict, deque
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
    written: dict[Storage, _Written] = defaultdict(_Written)
    for node in body:
        for read in node.accesses if node.accumulate else node.reads:
            storage = read.storage
            if (
                storage.argument is None
                and storage not in found
                and not written[storage].holds(read, node.sizes)
            ):
                found.add(storage)
        store = node.store
        if store.storage.argument is None and not (node.accumulate or store.lookups or store.step):
            written[store.storage].add(store, node.sizes)
    return found


class _Written:
    """The latest stores to one storage."""

    def __init__(self) -> None:
        self._pieces: deque[tuple[Box, Footprint]] = deque(maxlen=_MAX_PIECES)
        self._is_whole = False  # proved for these pieces

    def add(self, store: Access, sizes: tuple[int, ...]) -> None:
        if box := Box.of(store, sizes):
            self._pieces.append((box, footprint(store, sizes)))
            self._is_whole = False

    def holds(self, read: Access, sizes: Sequence[int]) -> bool:
        """Whether the read lies within one of the stores, or they tile the whole storage."""
        if self._is_whole:
            return True
        axes = access_axes(read, sizes)
        if not read.step and any(fits(read.offset, axes, box) for box, _ in reversed(self._pieces)):
            return True
        # Counting proves irregular tilings too, such as a border around a middle, which ir.coverage cannot.
        volume = sum(prod(size for size, _ in box.axes) for box, _ in self._pieces)
        pairs = combinations((touched for _, touched in self._pieces), 2)
        self._is_whole = volume == read.storage.high and not any(meet(a, b) for a, b in pairs)
        return self._is_whole
