"""A loop's state in shared memory: each slice has an image of the addresses that it touches."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from raster.plan.arithmetic import round_up
from raster.plan.compose import Box
from raster.plan.nodes import Access, Fold, Mode, Node, Storage
from raster.plan.overlap import reach
from raster.plan.persistent.slices import Use, Written
from raster.plan.persistent.team import Kind, Team


class Image(NamedTuple):
    """Each element takes at least a word, since not every device can store less."""

    storage: Storage
    # Along the leading axes that choose the image, and are no part of it. The dealt axis is the last of them
    # if each workgroup has only its own units.
    strides: tuple[int, ...]
    slices: int
    low: int = 0  # the address of its first element, in the first slice
    span: int = 0
    # A bare fold's op. Its sums carry nothing between iterations, so global memory never sees them.
    fold: str | None = None
    parts: int = 1  # of each sum, in an image each
    squeeze: tuple[int, int] = (1, 1)  # of every so many addresses, it has only the first so many
    exchanged: bool = False  # every workgroup of a team has all of it, and stores go to them all
    posted: bool = False  # and get there through global memory
    # Where the node at this position in the body writes one copy while the other is still being read.
    alternates: int | None = None
    start: int = 0  # in shared memory, in bytes

    @property
    def width(self) -> int:
        return max(self.storage.dtype.itemsize, 4)

    @property
    def part_bytes(self) -> int:
        """An odd number of vectors, so that neighbouring images start in different banks."""
        return round_up(self.span * self.width, 16) | 16

    @property
    def slice_bytes(self) -> int:
        return self.part_bytes * self.parts

    @property
    def copy_bytes(self) -> int:
        return self.slice_bytes * self.slices

    @property
    def total_bytes(self) -> int:
        return self.copy_bytes * (1 if self.alternates is None else 2)

    def squeezed(self, access: Access) -> Access:
        period, kept = self.squeeze
        offset = access.offset // period * kept + access.offset % period
        strides = tuple(stride if stride % period else stride // period * kept for stride in access.strides)
        return access._replace(offset=offset, strides=strides)


def stores_everywhere(node: Node) -> bool:
    """Whether it surely stores to all of its addresses, once each."""
    return not node.guard and not node.store.lookups and node.mode is Mode.DISTINCT


def images(written: Iterable[Written], team: Team, room: int) -> list[Image]:
    """The smallest first, for as long as `room` bytes last."""
    possible = filter(None, (_image(each, team) for each in written))
    chosen = []
    for image in sorted(possible, key=lambda image: image.total_bytes):
        # Within a single iteration state is read too seldom to be worth bringing in.
        if image.total_bytes <= room and (image.fold or team.kind is not Kind.RELAUNCHED):
            chosen.append(image)
            room -= image.total_bytes
    return chosen


def placed(kept: Iterable[Image]) -> tuple[Image, ...]:
    """The posted ones come first, so that a board need mirror no others."""
    result, start = [], 0
    for image in sorted(kept, key=lambda image: not image.posted):
        result.append(image._replace(start=start))
        start += image.total_bytes
    return tuple(result)


def _image(written: Written, team: Team) -> Image | None:
    users, first = written.users, written.users[0].access
    writers = [use for use in users if use.writes]
    if first.storage.group is not None or len(writers) == len(users):
        return None
    for _, _, access, _ in users:
        if access.step or access.layout or not all(lookup.extent for lookup in access.lookups):
            return None
    own_units = team.blocks > 1 and not written.crossed
    leading = team.depth + own_units
    if len({(use.access.strides[:leading], use.node.sizes[:leading]) for use in users}) > 1:
        return None
    writer = writers[0].node
    fold = writer.value.op if isinstance(writer.value, Fold) else None
    image = Image(first.storage, first.strides[:leading], team.slices, fold=fold)
    if own_units and fold:
        image = image._replace(squeeze=_squeeze(users, team))

    def touched(use: Use) -> tuple[int, int]:
        units = [team.units(use.node)] if own_units else []
        return reach(image.squeezed(use.access), (*[1] * team.depth, *units, *use.node.sizes[leading:]))

    lows, highs = zip(*map(touched, users), strict=True)
    image = image._replace(low=min(lows), span=max(highs) - min(lows))
    return _exchanged(image, users, team) if written.crossed else image


def _squeeze(users: Sequence[Use], team: Team) -> tuple[int, int]:
    """Leaves out other workgroups' units, where an axis outside the dealt one would span them."""
    node, pace = users[0].node, users[0].access.strides[team.depth]
    period = pace * node.sizes[team.depth]
    if pace <= 0 or any(use.access.lookups for use in users):
        return 1, 1
    for _, node, access, _ in users:
        within = tuple(s if axis > team.depth and s % period else 0 for axis, s in enumerate(access.strides))
        low, high = reach(access._replace(offset=access.offset % period, strides=within), node.sizes)
        if low < 0 or high > pace:
            return 1, 1
    return period, pace * team.units(node)


def _exchanged(image: Image, users: Sequence[Use], team: Team) -> Image | None:
    writer, *others = (use for use in users if use.writes)
    alone = not others and stores_everywhere(writer.node)
    if team.kind is Kind.CLUSTER:
        alternates = writer.position if alone and not users[0].writes else None
        return image._replace(exchanged=True, alternates=alternates)
    if team.kind is not Kind.GRID or not alone or image.fold:
        return None
    # Every element must arrive, and some from every workgroup: that keeps each within a step of the others.
    box = Box.of(writer.access, (*[1] * team.depth, *writer.node.sizes[team.depth :]))
    all_write = (team.blocks - 1) * team.units(writer.node) < writer.node.sizes[team.depth]
    if box != Box(image.low, ((image.span, 1),)) or not all_write:
        return None
    return image._replace(exchanged=True, posted=True, alternates=writer.position)
