"""The schedule of each node of a loop that is one launch."""

from dataclasses import dataclass
from typing import NamedTuple

from raster.plan.arithmetic import round_up
from raster.plan.nodes import Load, Node
from raster.plan.persistent.barriers import Scope
from raster.plan.persistent.images import Image
from raster.plan.persistent.team import Deal, Kind, Share, Team

BARRIER_BYTES = 128  # at the head of a grid's board


class Chip(NamedTuple):
    """What all the nodes have in common, besides their team."""

    images: tuple[Image, ...]
    through_memory: bool = False  # whether threads also meet in global memory
    steps: int = 1  # iterations in one dispatch
    parts: int = 1


@dataclass(frozen=True)
class Carried:
    team: Team
    chip: Chip
    share: Share
    chunk: int  # steps along the fold axes that the code spells out
    barrier: Scope  # after the node
    changing: tuple[Load, ...]  # of what the launch itself writes
    held: tuple[Load, ...] = ()  # in registers, throughout the loop
    fetched: tuple[Load, ...] = ()  # one iteration ahead
    kernel = "loop"

    @property
    def threads(self) -> int:
        return self.team.threads

    @property
    def parts(self) -> int:
        return self.chip.parts

    @property
    def shared_bytes(self) -> int:
        return sum(image.total_bytes for image in self.chip.images)

    @property
    def board_bytes(self) -> int:
        """For each team of a grid: its barrier, and twice the room of each posted image, for the marks."""
        posted = sum(image.total_bytes for image in self.chip.images if image.posted)
        return BARRIER_BYTES + round_up(2 * posted, BARRIER_BYTES)

    def groups(self, node: Node) -> int:
        return self.team.groups

    def deal(self, node: Node) -> Deal:
        return Deal.of(self.team.extents(node), self.share, self.team)

    def describe(self, node: Node) -> str:
        team = self.team
        carrier = team.kind.value + ("" if team.kind is Kind.ALONE else f" of {team.blocks}")
        notes = [f"{self.deal(node).threads} threads in {team.groups // team.blocks} {carrier}"]
        notes += [f"each sum in {self.share.parts} parts"] if self.share.parts > 1 else []
        if any(image.storage is node.store.storage for image in self.chip.images):
            notes.append("kept in shared memory")
        for loads, how in ((self.held, "in registers"), (self.fetched, "fetched ahead")):
            names = dict.fromkeys(repr(load.access.storage.name) for load in loads)
            notes += [f"{' and '.join(names)} {how}"] if names else []
        notes += ["then a barrier"] if self.barrier else []
        return ", ".join(notes + ([f"in {self.parts} parts"] if self.parts > 1 else []))
