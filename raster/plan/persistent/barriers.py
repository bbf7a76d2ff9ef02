"""Where the threads that carry a slice must wait for one another: only between nodes that depend."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from raster.plan.nodes import Node
from raster.plan.persistent.images import Image
from raster.plan.persistent.slices import Conflict, Written
from raster.plan.persistent.team import Share, Team


class Scope(IntEnum):
    THREAD = 0
    WORKGROUP = 1
    TEAM = 2


class Barriers(NamedTuple):
    after: tuple[Scope, ...]  # each node
    through_memory: bool  # whether threads also meet in global memory


Need = tuple[Scope, tuple[int, ...]]  # and the nodes after any one of which such a barrier would do


def barriers(
    body: Sequence[Node],
    written: Iterable[Written],
    shares: Sequence[Share],
    images: Sequence[Image],
    team: Team,
) -> Barriers:
    """Nodes that are shared out alike give each of their points to the same thread."""
    deals = [([*team.extents(node).items()], x._replace(run=1)) for node, x in zip(body, shares, strict=True)]

    def scope(conflict: Conflict) -> Scope:
        if conflict.crosses:
            return Scope.TEAM
        alike = deals[conflict.a.position] == deals[conflict.b.position]
        whole = conflict.a.position == conflict.b.position or shares[conflict.a.position].parts == 1
        return Scope.THREAD if alike and whole and conflict.pointwise else Scope.WORKGROUP

    on_chip = {image.storage: image for image in images}
    needs: set[Need] = set()
    through_memory = False
    for each in written:
        image = on_chip.get(each.users[0].access.storage)
        if image and image.posted:
            needs.add(_arrival(each, len(body)))
            continue
        for conflict in each.conflicts:
            if wanted := scope(conflict):
                through_memory |= image is None or (conflict.a.writes and conflict.b.writes)
                needs.update((wanted, places) for places in _places(conflict, image, len(body)))

    after = [Scope.THREAD] * len(body)
    for wanted, places in sorted(needs, key=lambda need: (-need[0], need[1][-1], need[1])):
        if all(after[place] < wanted for place in places):
            after[places[-1]] = wanted
    return Barriers(tuple(after), through_memory)


def _places(conflict: Conflict, image: Image | None, nodes: int) -> Iterator[tuple[int, ...]]:
    a, b = conflict.a, conflict.b
    other_copy = image is not None and image.alternates is not None and not a.writes
    if a.position < b.position and conflict.within and not other_copy:
        yield tuple(range(a.position, b.position))
    if conflict.across:
        yield (*range(a.position), *range(b.position, nodes))


def _arrival(posted: Written, nodes: int) -> Need:
    """A workgroup takes in what was posted just before its first barrier after the writer."""
    writer = next(use.position for use in posted.users if use.writes)
    reader = min((use.position for use in posted.users if use.position > writer), default=nodes)
    return Scope.WORKGROUP, tuple(range(writer, reader))
