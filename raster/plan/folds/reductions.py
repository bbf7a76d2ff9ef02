"""Single folds on a GPU: a team of threads streams the terms of each output, in wide loads."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from raster.plan.arithmetic import ceil_div, power_above, round_up
from raster.plan.facts import Target
from raster.plan.folds.blocks import overhanging_block, overhanging_loads
from raster.plan.folds.teams import (
    FEWEST_TURNS,
    Division,
    Teams,
    affordable_lanes,
    dividing_block,
    streams,
)
from raster.plan.lanes import CHUNK, SECTOR, Block, alignment, store_bytes
from raster.plan.nodes import Node

_THREADS = 256
_MOST_THREADS = 1024
_COLUMN_THREADS = 256
_CACHED = 16 << 20
_STRETCH = 512  # bytes that a workgroup should read together
_BYTES_IN_FLIGHT = 64  # for each thread
_MAX_UNROLL = 8
_ROW_SHARE, _COLUMN_SHARE = 64, 512  # bytes that repay a thread's part in a team
_WORTH_A_LAUNCH = 64  # points, for every thread of the largest workgroup
_LARGE = 1 << 20  # points
_FILL = 1 << 18
_ENOUGH = 1 << 17
_PARTS_FILL = 1 << 20
_SPREAD_STORES = 4


@dataclass(frozen=True)
class Reduction(Teams):
    overhangs: bool = False  # loads may reach past a block, and blocks past the node, within their buffer
    regroups: bool = False  # totals go through shared memory, and each is finished by a thread of its own
    kernel = "reduce"

    @property
    def shared_bytes(self) -> int:
        if not self.regroups:
            return self.totals_bytes
        return round_up(self.threads // self.near * (self.outputs | 1) * self.total_bytes, CHUNK)

    def describe(self, node: Node) -> str:
        return super().describe(node) + ", overhanging" * self.overhangs


def streaming(node: Node, target: Target, most_terms: int) -> Iterator[Reduction]:
    """The schedules for a node with one Fold, best first, that give no thread more than `most_terms`."""
    first, *others = _divisions(node, target)
    best = first.team()
    ways = [(first, team) for team in dict.fromkeys([best, first.largest_team, max(best // 4, 1)])]
    for division, team in ways + [(other, other.team()) for other in others]:
        if ceil_div(division.turns, team) * division.terms <= most_terms:
            yield division.schedule(team)


def parts_wanted(node: Node, target: Target, most_terms: int) -> int:
    """Into how many runs to cut a fold, to keep within `most_terms` to a thread and to fill the device."""
    division = _divisions(node, target)[0]
    each = ceil_div(division.turns, division.largest_team)
    needed = ceil_div(each * division.terms, most_terms)
    if (
        each * division.lanes.count_of_lanes <= _WORTH_A_LAUNCH
        or division.items * division.largest_team >= _ENOUGH
    ):
        return needed
    team = division.usual_team
    filling = min(_PARTS_FILL // (division.items * team), division.turns // (team * FEWEST_TURNS))
    return max(needed, filling)


def _divisions(node: Node, target: Target) -> list["_Stream"]:
    """Best first."""
    plain, lanes = _Stream(node, target, dividing_block(node), False), overhanging_block(node)
    if lanes is None or (lanes == plain.lanes and _is_aligned(node, lanes)):
        return [plain]
    wide = _Stream(node, target, lanes, True)
    return [wide, plain] if prod(node.sizes) >= _LARGE else [plain, wide]


def _is_aligned(node: Node, lanes: Block) -> bool:
    """Whether each block of every load starts on the widest boundary that its size allows."""
    for access in (load.access for load in overhanging_loads(node, lanes)):
        size = lanes.count_of_lanes * access.storage.dtype.itemsize
        moves = [
            a * side for a, side, n in zip(access.strides, lanes.sides, node.sizes, strict=True) if side < n
        ]
        lowest = sum(min(a, 0) * (side - 1) for a, side in zip(access.strides, lanes.sides, strict=True))
        if alignment(access, moves, lowest) < min(size & -size, CHUNK):
            return False
    return True


class _Stream(Division):
    def __init__(self, node: Node, target: Target, lanes: Block, overhangs: bool) -> None:
        super().__init__(node, target, lanes)
        self.overhangs, rank = overhangs, len(node.outer)
        self.terms = prod(lanes.sides[rank:])  # of one output in a turn
        if overhangs:  # each word's load holds a loop, and two of those count as a term
            words = sum(lanes.count_of_lanes * x.storage.dtype.itemsize // 4 + 2 for x in streams(node))
            self.terms = max(self.terms, words // 2)
        self.most_threads = min(self.most_threads, _MOST_THREADS)
        self.usual_threads = min(_THREADS if self.inner else _COLUMN_THREADS, self.most_threads)
        self.across = self._across()
        self.largest_team = min(self.most_threads // self.across, power_above(self.turns))
        while self.largest_team > 1 and self.schedule(self.largest_team).shared_bytes > target.shared_bytes:
            self.largest_team //= 2
        self.usual_team = max(min(self.usual_threads // self.across, self.largest_team), 1)

    def _across(self) -> int:
        """How many teams must lie side by side for a workgroup to read long stretches."""
        stretch = self.block_bytes
        for axis in self.walked:
            if axis < len(self.node.outer):
                wanted = min(power_above(_STRETCH // stretch), power_above(self.counts[axis]))
                if self.items * self.turns * self.block_bytes <= _CACHED:
                    spread = power_above(self.items // self.target.processors)
                    wanted = min(wanted, max(spread, power_above(SECTOR // stretch)))
                return min(wanted, 64, self.most_threads)
            stretch *= self.counts[axis]
        return 1

    def team(self) -> int:
        """Enough threads to fill the device, but few enough to be busy."""
        share = _ROW_SHARE if self.inner else _COLUMN_SHARE
        busy = power_above(ceil_div(self.turns * self.block_bytes, share))
        filling = min(power_above(_FILL // self.items), power_above(ceil_div(self.turns, FEWEST_TURNS)))
        return min(max(min(busy, self.usual_team), filling), self.largest_team)

    def schedule(self, team: int) -> Reduction:
        threads = max(min(_THREADS, self.most_threads), team * self.across)
        teams = self.teams(threads, team, self._unroll(ceil_div(self.turns, team)))
        stores = teams.outputs * self.node.store.storage.dtype.itemsize // self._store_bytes()
        regroups = teams.outputs > 1 and (team > teams.near or (team == 1 and stores > _SPREAD_STORES))
        return Reduction(**vars(teams), overhangs=self.overhangs, regroups=regroups)

    def _store_bytes(self) -> int:
        return store_bytes(self.node, self.lanes)

    def _unroll(self, turns: int) -> int:
        lanes = self.lanes.count_of_lanes
        in_flight = _BYTES_IN_FLIGHT // (
            lanes * sum(a.storage.dtype.itemsize for a in streams(self.node)) or 1
        )
        most = max(min(in_flight, _MAX_UNROLL, affordable_lanes(self.node) // (4 * lanes)), 1)
        batches = ceil_div(turns, most)
        return ceil_div(turns, batches) if batches <= 4 else most
