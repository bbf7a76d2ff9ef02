"""Which scratch carries values into a stretch of nodes."""

from collections import defaultdict, deque
from collections.abc import Sequence
from math import prod

from raster.ir.coverage import covers
from raster.plan.compose import Box, access_axes, fits
from raster.plan.nodes import Access, Node, Storage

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
        self._pieces: deque[Box] = deque(maxlen=_MAX_PIECES)
        self._is_whole = False  # proved for these pieces

    def add(self, store: Access, sizes: tuple[int, ...]) -> None:
        if box := Box.of(store, sizes):
            self._pieces.append(box)
            self._is_whole = False

    def holds(self, read: Access, sizes: Sequence[int]) -> bool:
        """Whether the read lies within one of the stores, or they cover the whole storage."""
        if self._is_whole:
            return True
        axes = access_axes(read, sizes)
        if not read.step and any(fits(read.offset, axes, box) for box in reversed(self._pieces)):
            return True
        boxes = [(x.offset, [n for n, _ in x.axes], [stride for _, stride in x.axes]) for x in self._pieces]
        count = read.storage.high
        self._is_whole = sum(prod(size) for _, size, _ in boxes) >= count and covers(boxes, count)
        return self._is_whole
