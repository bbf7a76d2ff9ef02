"""What streaming folds and row chains have in common: a team of threads shares the terms of each output."""

from dataclasses import dataclass
from math import prod

from raster.plan.arithmetic import ceil_div, power_below, round_up
from raster.plan.exprs import cost, loads_under, touched_bytes
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, Block, block_for, by_stride, single
from raster.plan.nodes import Access, Node

BUSY_THREADS = 1 << 18  # about as many as a large GPU runs at once
FEWEST_TURNS = 4  # that are worth a thread of their own
MAX_WORK = 4096  # instructions of arithmetic in one thread, to bound code size
MAX_LANES = 16


@dataclass(frozen=True)
class Teams:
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
    parts = 1

    @property
    def totals_bytes(self) -> int:
        """The shared memory in which a team's subgroups meet."""
        slots = self.threads // self.near if self.team > self.near else 0
        return round_up(slots * self.total_bytes, CHUNK)

    @property
    def outputs(self) -> int:
        """Of one item."""
        return prod(self.lanes.sides[: len(self.order)])

    def items(self, node: Node) -> int:
        return prod(block_counts(node, self.lanes)[: len(node.outer)])

    def turns(self, node: Node) -> int:
        return prod(block_counts(node, self.lanes)[len(node.outer) :])

    def groups(self, node: Node) -> int:
        return ceil_div(self.items(node), self.threads // self.team)

    def describe(self, node: Node) -> str:
        shared = f"{node.fold_steps} terms to {self.team} thread{'s' * (self.team > 1)}"
        return f"{shared}, vector {self.lanes.count_of_lanes}, unrolled {self.unroll}"


def block_counts(node: Node, lanes: Block) -> list[int]:
    """Along each axis. The last block may overhang its end."""
    return [ceil_div(size, side) for size, side in zip(node.sizes, lanes.sides, strict=True)]


def streams(node: Node) -> list[Access]:
    """What the node's folds read."""
    return [load.access for load in loads_under(*node.folds)]


def main_operand(node: Node) -> Access:
    """The one that moves the most bytes."""
    return max([*streams(node), node.store], key=lambda access: touched_bytes(access, node.sizes))


def affordable_lanes(node: Node) -> int:
    return MAX_WORK // (cost(node.exprs) or 1)


def dividing_block(node: Node) -> Block:
    """The widest block of the main operand whose sides divide the node's."""
    main, most_lanes = main_operand(node), min(MAX_LANES, affordable_lanes(node))
    blocks = (block_for(node, [main], chunk) for chunk in (CHUNK, CHUNK // 2, CHUNK // 4))
    return next((block for block in blocks if block.count_of_lanes <= most_lanes), single(node))


class Division:
    """How a node's points fall into items and turns, following its main operand."""

    def __init__(self, node: Node, target: Target, lanes: Block) -> None:
        self.node, self.target, self.lanes = node, target, lanes
        self.main, rank = main_operand(node), len(node.outer)
        self.block_bytes = lanes.count_of_lanes * self.main.storage.dtype.itemsize
        self.counts = block_counts(node, lanes)
        self.items, self.turns = prod(self.counts[:rank]), prod(self.counts[rank:])
        strides = self.main.strides
        self.order = tuple(sorted(range(rank), key=lambda axis: (strides[axis] != 0, -abs(strides[axis]))))
        self.walked = [axis for axis in by_stride(self.main) if self.counts[axis] > 1]  # fastest first
        self.inner = not self.walked or self.walked[0] >= rank  # neighbouring blocks are turns of one item
        self.most_threads = min(power_below(target.max_threads), 1024)

    def teams(self, threads: int, team: int, apart: int, unroll: int) -> Teams:
        near = min(max(self.target.subgroup // apart, 1), team)
        total_bytes = max(fold.dtype.itemsize for fold in self.node.folds)
        return Teams(self.lanes, self.order, threads, team, apart, near, unroll, total_bytes)
