"""The workgroups that carry a loop, and which points of a node fall to each."""

from enum import Enum
from math import prod
from typing import NamedTuple

from raster.plan.arithmetic import ceil_div, round_up
from raster.plan.nodes import Node

WARP = 32
_VECTOR = 4


class Kind(Enum):
    """How the workgroups that share a slice pass values to one another."""

    ALONE = "workgroups"  # none shares
    CLUSTER = "clusters"  # through one another's shared memory
    GRID = "grids"  # through global memory, all being resident at once
    RELAUNCHED = "teams"  # only from one launch to the next


class Team(NamedTuple):
    """`blocks` workgroups carry `slices` slices. Several deal out each node's next axis, unit by unit."""

    axes: tuple[int, ...]  # the sizes of every node's leading axes, of which each point is a slice
    slices: int = 1
    blocks: int = 1
    kind: Kind = Kind.ALONE
    threads: int = WARP  # in each workgroup

    @property
    def depth(self) -> int:
        return len(self.axes)

    @property
    def groups(self) -> int:
        return ceil_div(prod(self.axes), self.slices) * self.blocks

    def units(self, node: Node) -> int:
        """How much of the dealt axis one workgroup takes. The last ones may take less, or nothing."""
        return units(node.sizes[self.depth], self.blocks)

    def extents(self, node: Node) -> dict[int, int]:
        """One workgroup's part of each parallel axis within a slice, outermost first."""
        extents = dict(list(enumerate(node.outer))[self.depth :])
        if self.blocks == 1:
            return extents
        extents[self.depth] = self.units(node)
        strides = node.store.strides
        return dict(sorted(extents.items(), key=lambda x: (strides[x[0]] != 0, -abs(strides[x[0]]))))


def units(size: int, blocks: int) -> int:
    """Each workgroup's part of an axis: whole vectors, where that wastes little."""
    least = ceil_div(size, blocks)
    return round_up(least, _VECTOR) if least > 3 * _VECTOR else least


class Share(NamedTuple):
    """A thread's item: `lanes` neighbours along `axis`, in each of `rows` slices, and a part of their folds.

    The parts take turns at runs of terms. Whoever reads a result combines them, having waited at a barrier
    for the fold anyway, so this needs no further one, and no subgroup operation.
    """

    parts: int = 1
    run: int = 1
    lanes: int = 1
    axis: int = -1
    rows: int = 1
    parts_inside: bool = False  # neighbouring threads take neighbouring runs, rather than the same terms

    @property
    def outputs(self) -> int:
        return self.lanes * self.rows

    def counts(self, extents: dict[int, int]) -> list[int]:
        return [ceil_div(size, self.lanes) if axis == self.axis else size for axis, size in extents.items()]

    def full_steps(self, terms: int) -> int:
        """The steps in which every part has a term."""
        rounds, rest = divmod(terms, self.parts * self.run)
        return rounds * self.run + max(rest - (self.parts - 1) * self.run, 0)

    def steps(self, terms: int) -> int:
        """The steps in which any part has a term."""
        rounds, rest = divmod(terms, self.parts * self.run)
        return rounds * self.run + min(rest, self.run)


class Deal(NamedTuple):
    """A workgroup's items. Threads take them in turn, keeping to one place in the slices if they can."""

    places: int  # items in each set of `rows` slices
    items: int
    threads: int  # that take any

    @staticmethod
    def of(extents: dict[int, int], share: Share, team: Team) -> "Deal":
        places = share.parts * prod(share.counts(extents))
        items = places * (team.slices // share.rows)
        return Deal(places, items, min(team.threads // places * places or team.threads, items))

    @property
    def turns(self) -> int:
        return ceil_div(self.items, self.threads)

    @property
    def keeps_places(self) -> bool:
        return self.places <= self.threads
