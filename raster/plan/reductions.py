"""Folds on a GPU: a team of threads shares the terms of each output, and loads them 16 bytes at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import TypeVar

from raster.plan.exprs import cost, varying_axes
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, Block, block_for, by_stride, single
from raster.plan.linear import item_counts
from raster.plan.nodes import Access, Load, Mode, Node, walk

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
    """A block of lanes spans both kinds of axis: an item along the parallel ones, a turn along the folded."""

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
        return -(-slots * self.total_bytes // CHUNK) * CHUNK

    def items(self, node: Node) -> int:
        return prod(item_counts(node.sizes, self.lanes)[: len(node.outer)])

    def turns(self, node: Node) -> int:
        return prod(item_counts(node.sizes, self.lanes)[len(node.outer) :])

    def groups(self, node: Node) -> int:
        return -(-self.items(node) // (self.threads // self.team))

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
    shape = _Shape(node, target)
    lanes = shape.lanes.count_of_lanes
    in_flight = _BYTES_IN_FLIGHT // (lanes * sum(a.storage.dtype.itemsize for a in shape.streams) or 1)
    unroll = min(in_flight, _MAX_UNROLL, _MAX_WORK // (4 * lanes * cost(node.exprs) or 1))
    best = shape.team(_FEWEST_TURNS * 2)
    for team in dict.fromkeys([best, shape.largest_team, max(best // 8, 1)]):
        each = -(-shape.turns // team)
        if each * shape.terms <= most_terms:
            yield shape.schedule(Reduction, team, max(min(unroll, each), 1))


def resident(node: Node, target: Target) -> Iterator[Rows]:
    """The schedules for a row chain, best first; none if its rows do not fit on the chip."""
    shape = _Shape(node, target)
    lanes = shape.lanes.count_of_lanes
    held = min(_MAX_HELD, _MAX_WORK // (cost(node.exprs) or 1)) // lanes
    if held:
        best = max(shape.team(_FEWEST_TURNS, always=True), _power_from(-(-shape.turns // held)))
        for team in dict.fromkeys([best, shape.largest_team]) if best <= shape.largest_team else ():
            yield shape.schedule(Rows, team, -(-shape.turns // team))
        if best > shape.largest_team and shape.inner:
            yield from _long_rows(shape, held)


def _long_rows(shape: "_Shape", held: int) -> Iterator[Rows]:
    """For rows past one workgroup's registers. Smaller workgroups hide their barriers from one another."""
    target, largest = shape.target, shape.largest_team
    most_blocks = _MAX_BLOCKS if target.capability >= 90 else 1
    for team in (team for team in (largest // 4, largest // 2, largest) if team >= _THREADS):
        blocks = -(-shape.turns // (team * held))
        if blocks <= most_blocks:
            yield replace(shape.schedule(Rows, team, -(-shape.turns // (team * blocks))), blocks=blocks)

    stash = tuple(load for load in map(Load, shape.streams) if _is_rows_own(load, shape.node))
    room = max(target.shared_bytes, target.most_shared_bytes)
    for blocks in dict.fromkeys([1, most_blocks]):
        stashed = -(-shape.turns // (largest * blocks)) - held
        rows = replace(shape.schedule(Rows, largest, held), blocks=blocks, stashed=stashed, stash=stash)
        if stashed > 0 and stash and rows.shared_bytes <= room and max(map(rows.stash_bytes, stash)) <= CHUNK:
            yield rows
            return


def _is_rows_own(load: Load, node: Node) -> bool:
    """Whether it runs along a row. What all rows have in common stays in the cache anyway."""
    axes, rank = varying_axes([load]), len(node.outer)
    return any(axis >= rank for axis in axes) and (not rank or min(axes) < rank)


def parts_wanted(node: Node, target: Target, most_terms: int) -> int:
    """Into how many runs to cut a fold, to keep within `most_terms` to a thread and to fill the device."""
    shape = _Shape(node, target)
    each = -(-shape.turns // shape.largest_team)
    needed = -(-each * shape.terms // most_terms)
    if (
        each * shape.lanes.count_of_lanes <= _WORTH_A_LAUNCH
        or 2 * shape.items * shape.largest_team >= _BUSY_THREADS
    ):
        return needed
    team = max(min(_THREADS // shape.across, shape.largest_team), 1)
    return max(needed, min(2 * _BUSY_THREADS // (shape.items * team), shape.turns // (team * _FEWEST_TURNS)))


def _power_from(number: int) -> int:
    """The first power of two that is no less."""
    return 1 << max(number - 1, 0).bit_length()


class _Shape:
    """How a node's points fall into items and turns, following the operand that moves the most bytes."""

    def __init__(self, node: Node, target: Target) -> None:
        self.node, self.target = node, target
        rank = len(node.outer)
        self.streams = [expr.access for expr in walk(node.folds) if isinstance(expr, Load)]
        main = max([*self.streams, node.store], key=self._bytes)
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
        self.most_threads = min(1 << target.max_threads.bit_length() - 1, 1024)
        # Columns want longer stretches, unless a team must be large enough to hold them whole.
        stretch = _LINE if self.inner or node.mode is Mode.ROWS else 2 * _LINE
        self.line = min(  # in threads
            _power_from(stretch // (self.lanes.count_of_lanes * main.storage.dtype.itemsize)),
            _power_from(self.turns if self.inner else counts[fastest]),
            stretch // 2,
            self.most_threads,
        )
        self.across = 1 if self.inner else self.line  # teams that must lie side by side
        self.largest_team = min(self.most_threads // self.across, _power_from(self.turns))

    def _bytes(self, access: Access) -> int:
        axes = varying_axes(access.children).union(by_stride(access))
        return prod(self.node.sizes[axis] for axis in axes) * access.storage.dtype.itemsize

    def team(self, turns_each: int, always: bool = False) -> int:
        """Enough threads to read whole cache lines and to fill the device, but few enough to be busy."""
        team = min(_power_from(-(-self.turns // turns_each)), _THREADS) if self.inner or always else 1
        filling = min(_power_from(_BUSY_THREADS // self.items), _power_from(-(-self.turns // _FEWEST_TURNS)))
        return min(max(team, filling, self.line if self.inner else 1), self.largest_team)

    def schedule(self, kind: type[Kind], team: int, unroll: int) -> Kind:
        threads = max(min(_ROW_THREADS if kind is Rows else _THREADS, self.most_threads), team * self.across)
        apart = 1 if self.inner else threads // team
        near = min(max(self.target.subgroup // apart, 1), team)
        total_bytes = max(fold.dtype.itemsize for fold in self.node.folds)
        return kind(self.lanes, self.order, threads, team, apart, near, unroll, total_bytes)
