"""Single folds on a GPU: a team of threads streams the terms of each output, in wide loads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, prod

from raster.plan.arithmetic import ceil_div, power_above, power_below, round_up
from raster.plan.facts import Target
from raster.plan.folds.blocks import overhanging_block, plain_block
from raster.plan.folds.teams import (
    BUSY_THREADS,
    FEWEST_TURNS,
    Division,
    Teams,
    affordable_lanes,
    streams,
)
from raster.plan.lanes import CHUNK, SECTOR, Block, store_bytes
from raster.plan.nodes import Node

_THREADS = 256
_FILL, _PARTS_FILL = 3 << 18, 1 << 20  # threads: so many waves of them that a thin last one matters little
_EVEN = 0.9  # of the processors, which fewer waves must keep busy
_LARGE = 1 << 20  # points, below which overhanging loads do not repay their longer code
_CACHED = 16 << 20  # bytes
_LINE, _STRETCH = 128, 512  # bytes that a subgroup and a workgroup should read together
_LINE_SHARE, _ROW_SHARE, _COLUMN_SHARE = 48, 128, 512  # bytes that repay a thread's part in a team
_SHORT_WALK, _LONG_WALK = 16, 32  # turns of one thread
_BYTES_IN_FLIGHT = 64  # for each thread
_MAX_UNROLL = 8
_WORTH_A_LAUNCH = 64  # points, for every thread of the largest workgroup
_SHARED_EACH = 20  # bytes for each thread
_FEW_STORES = 4  # that a thread may make side by side
_FEW_OUTPUTS = 8  # of a thread, that leave it registers enough for a larger workgroup


@dataclass(frozen=True)
class Reduction(Teams):
    overhangs: bool = False  # loads may reach past a block, and blocks past the node, within their buffer
    regroups: bool = False  # totals go through shared memory, and each is finished by a thread of its own
    kernel = "reduce"

    @property
    def shared_bytes(self) -> int:
        if not self.regroups:
            return self.totals_bytes
        return round_up(self.slots * self._slot_bytes, CHUNK)

    @property
    def slots(self) -> int:
        """How many of a team's subgroups put their totals in shared memory at once."""
        return min(power_below(_SHARED_EACH * self.threads // self._slot_bytes), self.team // self.near)

    @property
    def _slot_bytes(self) -> int:
        return self.threads // self.team * (self.outputs | 1) * self.total_bytes

    def describe(self, node: Node) -> str:
        return super().describe(node) + ", overhanging" * self.overhangs


def streaming(node: Node, target: Target, most_terms: int) -> Iterator[Reduction]:
    """The schedules for a node with one Fold, best first, that give no thread more than `most_terms`."""
    first, *others = _divisions(node, target, most_terms)
    best = first.team()
    ways = [(first, team) for team in dict.fromkeys([best, first.largest_team, max(best // 4, 1)])]
    for division, team in ways + [(other, other.team()) for other in others]:
        if ceil_div(division.turns, team) * division.terms <= most_terms:
            yield division.schedule(team)


def parts_wanted(node: Node, target: Target, most_terms: int) -> int:
    """Into how many runs to cut a fold, to keep within `most_terms` to a thread and to fill the device."""
    division = _divisions(node, target, most_terms)[0]
    needed = ceil_div(ceil_div(division.turns, division.largest_team) * division.terms, most_terms)
    if not division.leaves_idle():
        return needed
    team = division.usual_team
    filling = min(_PARTS_FILL // (division.items * team), division.turns // (team * FEWEST_TURNS))
    return max(needed, filling)


def _divisions(node: Node, target: Target, most_terms: int) -> list["_Stream"]:
    """Best first. The order of the terms, and so a result's bits, must not depend on an array's address."""
    most_loops = most_terms // (2 * _LONG_WALK)
    plain, lanes = _Stream(node, target, plain_block(node), False, most_loops), overhanging_block(node)
    if lanes is None or _loops(node, lanes) > most_loops:
        return [plain]
    wide = _Stream(node, target, lanes, True, most_loops)
    return [wide, plain] if prod(node.sizes) >= _LARGE else [plain, wide]


def _loops(node: Node, lanes: Block) -> int:
    """What a turn's loads count for, in terms, if they overhang: each word's load then holds a loop."""
    return sum(lanes.count_of_lanes * x.storage.dtype.itemsize // 4 + 2 for x in streams(node)) // 2


class _Stream(Division):
    def __init__(self, node: Node, target: Target, lanes: Block, overhangs: bool, most_loops: int) -> None:
        super().__init__(node, target, lanes)
        self.overhangs, self.outputs = overhangs, prod(lanes.sides[: len(node.outer)])
        self.terms = max(lanes.count_of_lanes // self.outputs, min(_loops(node, lanes), most_loops))  # a turn
        self.cached = self.items * self.turns * self.block_bytes <= _CACHED
        self.across = self._across()
        self.largest_team = min(self.most_threads // self.across, power_above(self.turns))
        threads = _THREADS if self.inner or self.outputs > _FEW_OUTPUTS else 2 * _THREADS
        self.usual_team = max(min(threads // self.across, self.largest_team), 1)

    def _across(self) -> int:
        """How many teams must lie side by side for a workgroup to read long stretches."""
        stretch = self.block_bytes
        for axis in self.walked:
            if axis < len(self.node.outer):
                wanted = min(power_above(min(_STRETCH // stretch, self.counts[axis])), 64, self.most_threads)
                if self.cached:  # then it matters more to reach every processor
                    spread = max(self.items // self.target.processors, SECTOR // stretch)
                    return min(wanted, power_above(spread))
                few = self.items < wanted * self.target.processors and wanted * stretch >= _STRETCH
                return wanted // 2 if few and wanted > 1 and self._fills_evenly(wanted // 2) else wanted
            stretch *= self.counts[axis]
        return 1

    def _fills_evenly(self, across: int) -> bool:
        """Whether each processor gets about as many of the largest workgroups, and enough loads in flight."""
        each = ceil_div(self.items, across) / self.target.processors
        enough = each > 1 or (self.block_bytes == CHUNK and self.lanes == plain_block(self.node))
        return enough and each >= _EVEN * ceil(each)

    def leaves_idle(self) -> bool:
        """Whether even the largest teams leave the device idle for longer than another launch takes."""
        threads, each = self.items * self.largest_team, ceil_div(self.turns, self.largest_team)
        if threads >= _FILL or self._fills_evenly(self.across):
            return False
        if not self.cached and each * max(self.block_bytes, CHUNK) > _LONG_WALK * CHUNK:
            return True
        return 2 * threads < BUSY_THREADS and each * self.lanes.count_of_lanes > _WORTH_A_LAUNCH

    def team(self) -> int:
        """Each reason for a larger team holds up to some size, and while its threads have so many bytes."""
        beside = 1 if self.inner else self.across
        reasons = [
            (_LINE // (beside * self.block_bytes), _LINE_SHARE),  # to read whole cache lines
            (self.target.subgroup // beside, _ROW_SHARE),  # shuffles are cheap
            (self.usual_team, _ROW_SHARE if self.inner and self.outputs == 1 else _COLUMN_SHARE),
            (BUSY_THREADS // self.items, FEWEST_TURNS * self.block_bytes),  # to fill the device
            (_FILL // self.items, _SHORT_WALK * self.block_bytes),  # and to end together
        ]
        wanted = max(min(most, ceil_div(self.turns * self.block_bytes, share)) for most, share in reasons)
        return min(power_above(wanted), self.largest_team)

    def schedule(self, team: int) -> Reduction:
        threads = max(min(_THREADS, self.most_threads), team * self.across)
        apart = 1 if self.inner else self.across if self.across < self.target.subgroup else threads // team
        teams = self.teams(threads, team, apart, self._unroll(ceil_div(self.turns, team)))
        stores = self.outputs * self.node.store.storage.dtype.itemsize // store_bytes(self.node, self.lanes)
        regroups = self.outputs > 1 and (team > teams.near or (team == 1 and stores > _FEW_STORES))
        found = Reduction(**vars(teams), overhangs=self.overhangs, regroups=regroups)
        return found if found.shared_bytes <= self.target.shared_bytes else replace(found, regroups=False)

    def _unroll(self, turns: int) -> int:
        """If there are few batches, they are made even."""
        lanes = self.lanes.count_of_lanes
        turn_bytes = lanes * sum(access.storage.dtype.itemsize for access in streams(self.node)) or 1
        affordable = affordable_lanes(self.node) // (4 * lanes)
        most = max(min(_BYTES_IN_FLIGHT // turn_bytes, _MAX_UNROLL, affordable), 1)
        batches = ceil_div(turns, most)
        return ceil_div(turns, batches) if batches <= 4 else most
