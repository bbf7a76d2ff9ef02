"""Chains of folds on a GPU: a team of threads holds its rows on the chip from the first fold to the last."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isqrt

from raster.plan.arithmetic import ceil_div, power_above
from raster.plan.exprs import loads_under, varying_axes
from raster.plan.facts import Target
from raster.plan.folds.teams import (
    BUSY_THREADS,
    FEWEST_TURNS,
    Division,
    Teams,
    affordable_lanes,
    dividing_block,
)
from raster.plan.lanes import CHUNK
from raster.plan.nodes import Load, Node

_THREADS = 128  # a chain waits at barriers, which small workgroups hide from one another
_TEAM = 256  # a larger one is only for rows that need it
_LINE = 128  # bytes that neighbouring threads should read together
_MAX_HELD = 32  # points in one thread's registers
_MAX_BLOCKS = 8  # in a cluster, on every device that has them


@dataclass(frozen=True)
class Rows(Teams):
    """For Mode.ROWS: a thread keeps `unroll` turns in registers, and any more in shared memory."""

    blocks: int = 1  # teams, a workgroup each, that share a row as a cluster
    stashed: int = 0  # turns
    stash: tuple[Load, ...] = ()  # what each of those keeps
    kernel = "rows"

    def stash_bytes(self, load: Load) -> int:
        """For one turn of one thread: at least a word, since not every device can store less."""
        return max(self.lanes.count_of_lanes * load.dtype.itemsize, 4)

    @property
    def shared_bytes(self) -> int:
        stash = self.stashed * self.threads * sum(map(self.stash_bytes, self.stash))
        return self.totals_bytes + stash + (CHUNK * self.blocks if self.blocks > 1 else 0)

    def groups(self, node: Node) -> int:
        return super().groups(node) * self.blocks

    def describe(self, node: Node) -> str:
        notes = [f"{len(node.folds)} fold{'s' * (len(node.folds) > 1)} of {super().describe(node)}"]
        notes += [f"in clusters of {self.blocks}"] if self.blocks > 1 else []
        return ", ".join(notes + (["the rest in shared memory"] if self.stashed else []))


def resident(node: Node, target: Target) -> Iterator[Rows]:
    """The schedules for a row chain, best first; none if its rows do not fit on the chip."""
    division = _RowDivision(node, target)
    held = min(_MAX_HELD, affordable_lanes(node)) // division.lanes.count_of_lanes
    if held:
        best = max(division.team(), power_above(ceil_div(division.turns, held)))
        for team in dict.fromkeys([best, division.largest_team]) if best <= division.largest_team else ():
            yield division.schedule(team, ceil_div(division.turns, team))
        if best > division.largest_team and division.inner:
            yield from _long_rows(division, held)


def _long_rows(division: "_RowDivision", held: int) -> Iterator[Rows]:
    """For rows past one workgroup's registers. Smaller workgroups hide their barriers from one another."""
    target, largest = division.target, division.largest_team
    most_blocks = _MAX_BLOCKS if target.capability >= 90 else 1
    for team in (team for team in (largest // 4, largest // 2, largest) if team >= _TEAM):
        blocks = ceil_div(division.turns, team * held)
        if blocks <= most_blocks:
            yield replace(division.schedule(team, ceil_div(division.turns, team * blocks)), blocks=blocks)

    stash = tuple(load for load in loads_under(*division.node.folds) if _is_rows_own(load, division.node))
    room = target.shared_room
    for blocks in dict.fromkeys([1, most_blocks]):
        stashed = ceil_div(division.turns, largest * blocks) - held
        rows = replace(division.schedule(largest, held), blocks=blocks, stashed=stashed, stash=stash)
        if stashed > 0 and stash and rows.shared_bytes <= room and max(map(rows.stash_bytes, stash)) <= CHUNK:
            yield rows
            return


def _is_rows_own(load: Load, node: Node) -> bool:
    """Whether it runs along a row. What all rows have in common stays in the cache anyway."""
    axes, rank = varying_axes([load]), len(node.outer)
    return any(axis >= rank for axis in axes) and (not rank or min(axes) < rank)


class _RowDivision(Division):
    def __init__(self, node: Node, target: Target) -> None:
        super().__init__(node, target, dividing_block(node))
        self.width = self.main.storage.dtype.itemsize
        self.line = min(  # in threads
            power_above(_LINE // self.block_bytes),
            power_above(self.turns if self.inner else self.counts[self.walked[0]]),
            _LINE // 2,
            self.most_threads,
        )
        self.across = 1 if self.inner else self.line  # teams that must lie side by side
        self.largest_team = min(self.most_threads // self.across, power_above(self.turns))

    def team(self) -> int:
        """Enough threads to read whole cache lines and to fill the device, but few enough to be busy."""
        is_narrow = self.width <= 2 and self.block_bytes <= 4
        busy = power_above(ceil_div(self.turns, FEWEST_TURNS * (2 if is_narrow else 1)))
        filling = min(power_above(BUSY_THREADS // self.items), busy)
        usual = min(busy, _TEAM)
        if self.inner and self.block_bytes < CHUNK:
            usual = min(usual, self._balanced())
        elif self.inner:
            usual = max(usual, min(self.line, _LINE // CHUNK * self.width // 4))
        return min(max(usual, filling), self.largest_team)

    def _balanced(self) -> int:
        """For narrow loads. A larger team touches fewer lines with each, but spends longer on its totals."""
        weight = 1 if self.width <= 2 else self.block_bytes**2 // 8  # as measured
        return power_above(isqrt(self.turns * weight - 1) + 1)

    def schedule(self, team: int, unroll: int) -> Rows:
        threads = max(min(_THREADS, self.most_threads), team * self.across)
        return Rows(**vars(self.teams(threads, team, 1 if self.inner else threads // team, unroll)))
