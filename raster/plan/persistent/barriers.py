"""Where the threads that carry a slice must wait for one another: only between nodes that depend."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from raster.plan.nodes import Node
from raster.plan.overlap import meet, meet_across
from raster.plan.persistent.images import Image
from raster.plan.persistent.slices import Use, conflicts, cross, uses


class Scope(IntEnum):
    THREAD = 0
    WORKGROUP = 1
    CLUSTER = 2


class Barriers(NamedTuple):
    after: tuple[Scope, ...]  # each node
    through_memory: bool  # whether threads also meet in global memory


def barriers(
    body: Sequence[Node], lanes: Sequence[int], images: Sequence[Image], depth: int, blocks: int, count: int
) -> Barriers:
    """Nodes of one shape and as many lanes give each of their points to the same thread."""

    def scope(a: Use, b: Use) -> Scope:
        if blocks > 1 and cross(a, b, depth, count):
            return Scope.CLUSTER
        alike = a.node.outer == b.node.outer and lanes[a.position] == lanes[b.position]
        own = alike and not any(cross(a, b, axis, count) for axis in range(depth, len(a.node.outer)))
        return Scope.THREAD if own else Scope.WORKGROUP

    on_chip = {image.storage: image for image in images}
    # Each need is a scope, and the nodes after any one of which a barrier would do.
    needs: set[tuple[Scope, tuple[int, ...]]] = set()
    through_memory = False
    for users in uses(body).values():
        for a, b in conflicts(users, count):
            wanted, image = scope(a, b), on_chip.get(a.access.storage)
            if wanted is Scope.THREAD:
                continue
            through_memory |= image is None or (a.writes and b.writes)
            other_copy = image is not None and image.alternates is not None and not a.writes
            if a.position < b.position and meet(a.footprint, b.footprint, count) and not other_copy:
                needs.add((wanted, tuple(range(a.position, b.position))))
            if count > 1 and meet_across(a.footprint, b.footprint, count):
                needs.add((wanted, (*range(a.position), *range(b.position, len(body)))))

    after = [Scope.THREAD] * len(body)
    for wanted, places in sorted(needs, key=lambda need: (-need[0], need[1][-1], need[1])):
        if all(after[place] < wanted for place in places):
            after[places[-1]] = wanted
    return Barriers(tuple(after), through_memory)
