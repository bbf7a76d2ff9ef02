"""Folds on a GPU: a team of threads shares the terms of each output, and loads them 16 bytes at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import TypeVar

from raster.plan.arithmetic import ceil_div, power_above, power_below, round_up
from raster.plan.exprs import cost, loads_under, touched_bytes, varying_axes
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, Block, block_for, by_stride, single
from raster.plan.maps.linear import item_counts
from raster.plan.nodes import Load, Mode, Node

_THREADS, _ROW_THREADS = 256, 128  # a chain waits at barriers, which small workgroups hide from one another
_BUSY_THREADS = 1 << 18  # about as many as a large GPU runs at once
_LINE = 128  # bytes that neighbouring threads should read together
_BYTES_IN_FLIGHT = 64  # for each thread
_MAX_LANES = 16
_MAX_UNROLL = 8
_FEWEST_TURNS = 4  # that are worth a thread of their own
_WORTH_A_LAUNCH = 64  # points, for every thread of the largest workgroup
_MAX_HELD = 32  # points of a row chain in one thread's registers
_MAX_BLOCKS = 8  # in a cluster, on every device that has them
_MAX_WORK = 4096  # instructions of arithmetic in one thread, to bound code size


@dataclass(frozen=True)
class Reduction:
    """A thread loads one block of lanes at a time.

    The blocks along the parallel axes are numbered as items, and those along the fold axes as turns.
    """

    lanes: Block
    order: tuple[int, ...]  # the parallel axes as items walk them, outermost first
    threads: int
    team: int  # the threads that share an item's turns
    apart: int  # the distance between them
    near: int  # how many of them lie in one subgroup
    unroll: int  # turns that a thread loads before it folds any
    total_bytes: int
    kernel = "reduce"
    parts = 1

    @property
    def shared_bytes(self) -> int:
        slots = self.threads // self.near if self.team > self.near else 0
        return round_up(slots * self.total_bytes, CHUNK)

    def items(self, node: Node) -> int:
        return prod(item_counts(node.sizes, self.lanes)[: len(node.outer)])

    def turns(self, node: Node) -> int:
        return prod(item_counts(node.sizes, self.lanes)[len(node.outer) :])

    def groups(self, node: Node) -> int:
        return ceil_div(self.items(node), self.threads // self.team)

    def describe(self, node: Node) -> str:
        shared = f"{node.fold_steps} terms to {self.team} thread{'s' * (self.team > 1)}"
        return f"{shared}, vector {self.lanes.count_of_lanes}, unrolled {self.unroll}"


@dataclass(frozen=True)
class Rows(Reduction):
    """For Mode.ROWS: a thread keeps `unroll` turns in registers, and any more in shared memory."""

    blocks: int = 1  # teams, a workgroup each, that share a row as a cluster
    stashed: int = 0  # turns
    stash: tuple[Load, ...] = ()  # what each of those keeps
    kernel = "rows"

    @property
    def totals_bytes(self) -> int:
        return super().shared_bytes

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


Kind = TypeVar("Kind", bound=Reduction)


def streaming(node: Node, target: Target, most_terms: int) -> Iterator[Reduction]:
    """The schedules for a node with one Fold, best first, that give no thread more than `most_terms`."""
    division = _divided(node, target)
    lanes = division.lanes.count_of_lanes
    in_flight = _BYTES_IN_FLIGHT // (lanes * sum(a.storage.dtype.itemsize for a in division.streams) or 1)
    unroll = min(in_flight, _MAX_UNROLL, _MAX_WORK // (4 * lanes * cost(node.exprs) or 1))
    best = division.team(_FEWEST_TURNS * 2)
    for team in dict.fromkeys([best, division.largest_team, max(best // 8, 1)]):
        each = ceil_div(division.turns, team)
        if each * division.terms <= most_terms:
            yield division.schedule(Reduction, team, max(min(unroll, each), 1))


def resident(node: Node, target: Target) -> Iterator[Rows]:
    """The schedules for a row chain, best first; none if its rows do not fit on the chip."""
    division = _divided(node, target)
    lanes = division.lanes.count_of_lanes
    held = min(_MAX_HELD, _MAX_WORK // (cost(node.exprs) or 1)) // lanes
    if held:
        best = max(division.team(_FEWEST_TURNS, always=True), power_above(ceil_div(division.turns, held)))
        for team in dict.fromkeys([best, division.largest_team]) if best <= division.largest_team else ():
            yield division.schedule(Rows, team, ceil_div(division.turns, team))
        if best > division.largest_team and division.inner:
            yield from _long_rows(division, held)


def _long_rows(division: "_Division", held: int) -> Iterator[Rows]:
    """For rows past one workgroup's registers. Smaller workgroups hide their barriers from one another."""
    target, largest = division.target, division.largest_team
    most_blocks = _MAX_BLOCKS if target.capability >= 90 else 1
    for team in (team for team in (largest // 4, largest // 2, largest) if team >= _THREADS):
        blocks = ceil_div(division.turns, team * held)
        if blocks <= most_blocks:
            yield replace(
                division.schedule(Rows, team, ceil_div(division.turns, team * blocks)), blocks=blocks
            )

    stash = tuple(load for load in map(Load, division.streams) if _is_rows_own(load, division.node))
    room = target.shared_room
    for blocks in dict.fromkeys([1, most_blocks]):
        stashed = ceil_div(division.turns, largest * blocks) - held
        rows = replace(division.schedule(Rows, largest, held), blocks=blocks, stashed=stashed, stash=stash)
        if stashed > 0 and stash and rows.shared_bytes <= room and max(map(rows.stash_bytes, stash)) <= CHUNK:
            yield rows
            return


def _is_rows_own(load: Load, node: Node) -> bool:
    """Whether it runs along a row. What all rows have in common stays in the cache anyway."""
    axes, rank = varying_axes([load]), len(node.outer)
    return any(axis >= rank for axis in axes) and (not rank or min(axes) < rank)


def parts_wanted(node: Node, target: Target, most_terms: int) -> int:
    """Into how many runs to cut a fold, to keep within `most_terms` to a thread and to fill the device."""
    division = _divided(node, target)
    each = ceil_div(division.turns, division.largest_team)
    needed = ceil_div(each * division.terms, most_terms)
    if (
        each * division.lanes.count_of_lanes <= _WORTH_A_LAUNCH
        or 2 * division.items * division.largest_team >= _BUSY_THREADS
    ):
        return needed
    team = max(min(_THREADS // division.across, division.largest_team), 1)
    return max(
        needed, min(2 * _BUSY_THREADS // (division.items * team), division.turns // (team * _FEWEST_TURNS))
    )


class _Division:
    """How a node's points fall into items and turns, following the operand that moves the most bytes."""

    def __init__(self, node: Node, target: Target) -> None:
        self.node, self.target = node, target
        rank = len(node.outer)
        self.streams = [load.access for load in loads_under(*node.folds)]
        main = max([*self.streams, node.store], key=lambda access: touched_bytes(access, node.sizes))
        blocks = (block_for(node, [main], chunk) for chunk in (CHUNK, CHUNK // 2, CHUNK // 4))
        most_lanes = min(_MAX_LANES, _MAX_WORK // (cost(node.exprs) or 1))
        self.lanes = next((block for block in blocks if block.count_of_lanes <= most_lanes), single(node))
        self.terms = prod(self.lanes.sides[rank:])  # of one output in a turn

        counts = item_counts(node.sizes, self.lanes)
        self.items, self.turns = prod(counts[:rank]), prod(counts[rank:])
        strides = main.strides
        self.order = tuple(sorted(range(rank), key=lambda axis: (strides[axis] != 0, -abs(strides[axis]))))
        fastest = next((axis for axis in by_stride(main) if counts[axis] > 1), rank)
        self.inner = fastest >= rank  # neighbouring bytes are terms of the same output
        self.most_threads = min(power_below(target.max_threads), 1024)
        # Columns want longer stretches, unless a team must be large enough to hold them whole.
        stretch = _LINE if self.inner or node.mode is Mode.ROWS else 2 * _LINE
        self.line = min(  # in threads
            power_above(stretch // (self.lanes.count_of_lanes * main.storage.dtype.itemsize)),
            power_above(self.turns if self.inner else counts[fastest]),
            stretch // 2,
            self.most_threads,
        )
        self.across = 1 if self.inner else self.line  # teams that must lie side by side
        self.largest_team = min(self.most_threads // self.across, power_above(self.turns))

    def team(self, turns_each: int, always: bool = False) -> int:
        """Enough threads to read whole cache lines and to fill the device, but few enough to be busy."""
        team = min(power_above(ceil_div(self.turns, turns_each)), _THREADS) if self.inner or always else 1
        filling = min(
            power_above(_BUSY_THREADS // self.items), power_above(ceil_div(self.turns, _FEWEST_TURNS))
        )
        return min(max(team, filling, self.line if self.inner else 1), self.largest_team)

    def schedule(self, kind: type[Kind], team: int, unroll: int) -> Kind:
        threads = max(min(_ROW_THREADS if kind is Rows else _THREADS, self.most_threads), team * self.across)
        apart = 1 if self.inner else threads // team
        near = min(max(self.target.subgroup // apart, 1), team)
        total_bytes = max(fold.dtype.itemsize for fold in self.node.folds)
        return kind(self.lanes, self.order, threads, team, apart, near, unroll, total_bytes)


_divided = lru_cache(maxsize=4)(_Division)  # staging asks, and then scheduling
