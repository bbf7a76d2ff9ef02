"""A loop's state in shared memory: each slice has an image of the addresses that it touches."""

from collections.abc import Sequence
from typing import NamedTuple

from raster.plan.nodes import Mode, Node, Storage
from raster.plan.overlap import reach
from raster.plan.persistent.slices import Use, crossed, uses


class Image(NamedTuple):
    """Each element takes at least a word, since not every device can store less."""

    storage: Storage
    strides: tuple[int, ...]  # along the leading axes that choose the image, and are no part of it
    low: int  # the address of its first element, in the first slice
    span: int
    transient: bool  # it carries nothing between iterations, so global memory never sees it
    exchanged: bool  # every block of a cluster has all of it, and stores go to them all
    # Where the node at this position in the body writes one copy while the other is still being read.
    alternates: int | None
    start: int = 0  # in shared memory, in bytes

    @property
    def width(self) -> int:
        return max(self.storage.dtype.itemsize, 4)

    @property
    def slice_bytes(self) -> int:
        return -(-self.span * self.width // 16) * 16

    def total_bytes(self, slices: int) -> int:
        return self.slice_bytes * slices * (1 if self.alternates is None else 2)


def stores_everywhere(node: Node) -> bool:
    """Whether it surely stores to all of its addresses, once each."""
    return not node.guard and not node.store.lookups and node.mode is Mode.DISTINCT


def images(body: Sequence[Node], depth: int, blocks: int, slices: int, count: int, room: int) -> list[Image]:
    """The smallest first, for as long as `room` bytes last in a workgroup that takes `slices` slices."""
    possible = (_image(users, depth, blocks, count) for users in uses(body).values())
    # Within a single iteration state is read too seldom to be worth bringing in.
    possible = (image for image in possible if image and (count > 1 or image.transient))
    chosen, start = [], 0
    for image in sorted(filter(None, possible), key=lambda image: image.total_bytes(slices)):
        if start + image.total_bytes(slices) <= room:
            chosen.append(image._replace(start=start))
            start += image.total_bytes(slices)
    return chosen


def _image(users: Sequence[Use], depth: int, blocks: int, count: int) -> Image | None:
    first = users[0].access
    writers = [use for use in users if use.writes]
    if first.storage.group is not None or len(writers) == len(users):
        return None
    for _, _, access, _ in users:
        if access.step or access.layout or not all(lookup.extent for lookup in access.lookups):
            return None
    exchanged = blocks > 1 and crossed(users, depth, count)
    leading = depth + (blocks > 1 and not exchanged)
    if any(use.access.strides[:leading] != first.strides[:leading] for use in users):
        return None
    lows, highs = zip(
        *(reach(u.access, (*[1] * leading, *u.node.sizes[leading:])) for u in users), strict=True
    )
    alone = len(writers) == 1 and stores_everywhere(writers[0].node)
    return Image(
        first.storage,
        first.strides[:leading],
        min(lows),
        max(highs) - min(lows),
        transient=not writers[0].node.is_map and writers[0].node.mode is Mode.DISTINCT,  # a bare fold's sums
        exchanged=exchanged,
        alternates=writers[0].position if exchanged and alone and not users[0].writes else None,
    )
