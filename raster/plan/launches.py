"""What the planner hands over: launches, each a few nodes with a schedule."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from raster.plan.nodes import Node, Storage


class Schedule(Protocol):
    """How one node is dealt out to threads."""

    @property
    def kernel(self) -> str:
        """The kernel's name in a printed plan."""

    @property
    def parts(self) -> int:
        """How many dispatches, one after another, keep each within a driver's limits. Nearly always 1."""

    def describe(self, node: Node) -> str:
        """Its tile and vector width, for a printed plan."""


class GpuSchedule(Schedule, Protocol):
    @property
    def threads(self) -> int:
        """In each workgroup."""

    @property
    def shared_bytes(self) -> int: ...

    def groups(self, node: Node) -> int: ...


class Piece(NamedTuple):
    node: Node
    schedule: Schedule


class Weave(NamedTuple):
    """Linear pieces that are neighbouring columns of the same rows, in order. Columns count items."""

    starts: tuple[int, ...]  # each piece's first column, and then the number of columns
    rows: int
    band: int  # rows between those that one thread takes
    unroll: int  # how many it takes


@dataclass(frozen=True)
class Launch:
    """One kernel. Pieces share one only if they are Mode.DISTINCT, fold nothing and are independent."""

    pieces: tuple[Piece, ...]
    # The pieces take turns in this many rounds, each doing that share of its work, so that pieces whose
    # destinations interleave meet in the cache.
    rounds: int = 1
    weave: Weave | None = None  # or they are walked together, as one
    # Above 1 it is a whole loop: the kernel runs its pieces, of any kind, in order and this many times over.
    # An access's `step` then counts these iterations.
    count: int = 1
    in_order: bool = False  # its pieces run in order even if that is only once
    limit: Storage | None = None  # one int64: the loop ends after so many iterations, if that is sooner
    board: Storage | None = None  # zeros, on which workgroups wait for one another: all must run at once

    @property
    def own_scratch(self) -> tuple[Storage, ...]:
        """What the kernel touches apart from its pieces."""
        return tuple(filter(None, (self.limit, self.board)))


@dataclass(frozen=True)
class Sequence:
    """Launches that run `count` times in order; an access's `step` counts these iterations."""

    count: int
    launches: tuple[Launch, ...]
