"""The schedule of each node of a loop that is one launch."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from raster.plan.nodes import Load, Node
from raster.plan.persistent.barriers import Scope
from raster.plan.persistent.images import Image


class Team(NamedTuple):
    """What all the nodes have in common."""

    axes: tuple[int, ...]  # the sizes of their leading axes, of which each point is a slice
    slices: int  # that one workgroup carries
    blocks: int  # workgroups in a cluster that carries one slice; above 1 they are the nodes' next axis
    threads: int
    images: tuple[Image, ...]
    through_memory: bool = False
    steps: int = 1  # iterations in one dispatch
    parts: int = 1

    @property
    def depth(self) -> int:
        """How many axes choose the workgroup."""
        return len(self.axes) + (self.blocks > 1)

    @property
    def groups(self) -> int:
        return -(-prod(self.axes) // self.slices) * self.blocks


@dataclass(frozen=True)
class Carried:
    """An item is `lanes` neighbouring points of the last parallel axis. Threads take items in turn."""

    team: Team
    lanes: int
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
        return self.team.parts

    @property
    def shared_bytes(self) -> int:
        return sum(image.total_bytes(self.team.slices) for image in self.team.images)

    def groups(self, node: Node) -> int:
        return self.team.groups

    def items(self, node: Node) -> int:
        """In one workgroup."""
        return self.team.slices * prod(node.outer[self.team.depth :]) // self.lanes

    def turns(self, node: Node) -> int:
        return -(-self.items(node) // self.threads)

    def describe(self, node: Node) -> str:
        team = self.team
        carrier = f"clusters of {team.blocks}" if team.blocks > 1 else "workgroups"
        notes = [f"{min(self.items(node), self.threads)} threads in {team.groups // team.blocks} {carrier}"]
        if any(image.storage is node.store.storage for image in team.images):
            notes.append("kept in shared memory")
        for loads, how in ((self.held, "in registers"), (self.fetched, "fetched ahead")):
            names = dict.fromkeys(repr(load.access.storage.name) for load in loads)
            notes += [f"{' and '.join(names)} {how}"] if names else []
        notes += ["then a barrier"] if self.barrier else []
        return ", ".join(notes + ([f"in {self.parts} parts"] if self.parts > 1 else []))
