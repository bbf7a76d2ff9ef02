"""The tiled map: a workgroup takes a box that is long along every operand's fast axis."""

from dataclasses import dataclass, replace
from math import prod
from operator import add
from typing import NamedTuple

from raster.plan.arithmetic import ceil_div
from raster.plan.lanes import CHUNK, SECTOR, Block, Lanes, Run, alignment
from raster.plan.maps.linear import describe_lanes, item_counts
from raster.plan.nodes import Load, Node

MAX_POINTS = 40_000  # that a tile may stage: twice the square of it must fit 32 bits

Axes = tuple[int, ...]
Sides = tuple[int, ...]


class Tile(NamedTuple):
    """The box that one workgroup stores, and how its threads share that out."""

    sides: Sides
    lanes: Lanes
    # Lanes that keep to whole sectors start before their tile does, so this margin is staged in front of it.
    halo: Sides
    # Axes that follow one another in the store and count as one, so that a cut may fall between any sectors.
    # Whatever takes a tile and a node wants the node `with_joined` axes.
    joined: Axes = ()

    @property
    def staged_extent(self) -> Sides:
        return tuple(map(add, self.sides, self.halo))

    @property
    def item_counts(self) -> list[int]:
        return item_counts(self.sides, self.lanes, slack=not any(self.halo))

    def is_ragged(self, node: Node) -> bool:
        """Whether two tiles may each store a part of one chunk."""
        if isinstance(self.lanes, Block) or not self.lanes.slack or any(self.halo):
            return False
        return self.sides[self.lanes.axes[0]] < node.sizes[self.lanes.axes[0]]

    def counts(self, node: Node) -> list[int]:
        """How many tiles cover each axis."""
        axes = zip(node.sizes, self.halo, self.sides, strict=True)
        return [ceil_div(size + margin, side) for size, margin, side in axes]


class Stage(NamedTuple):
    """One operand's part of a tile in shared memory. It is fetched in chunks along `run`.

    The element at tile coordinates `c` starts at byte
    `start + sum(c * strides) + skew * (sum(c * skew_strides) // skew_every)`.
    """

    load: Load
    run: Run
    # Either rows follow the operand, and chunks go in whole and are picked apart by the threads that store;
    # or rows follow the store, and chunks are scattered over them.
    scattered: bool
    start: int
    end: int
    strides: tuple[int, ...]
    # The skew puts the places of neighbouring threads in different banks.
    skew_strides: tuple[int, ...]
    skew_every: int
    skew: int
    passes: float = 0  # that bank conflicts make a warp take over shared memory, for a chunk each


@dataclass(frozen=True)
class Tiled:
    tile: Tile
    threads: int
    stages: tuple[Stage, ...]  # with none, each thread transposes its own block in registers
    walk: Axes  # in the order that workgroups go along them, slowest first
    kernel = "map"
    parts = 1

    @property
    def lanes(self) -> Lanes:
        return self.tile.lanes

    @property
    def shared_bytes(self) -> int:
        return self.stages[-1].end if self.stages else 0

    @property
    def items(self) -> int:
        return prod(self.tile.item_counts)

    @property
    def points_to_a_thread(self) -> int:
        return ceil_div(self.items, self.threads) * self.lanes.count_of_lanes

    def groups(self, node: Node) -> int:
        return prod(self.tile.counts(with_joined(node, self.tile.joined)))

    def describe(self, node: Node) -> str:
        shape, joined = "x".join(map(str, self.tile.sides)), self.tile.joined
        if joined:
            shape += f" (axes {joined[0]} to {joined[-1]} as one)"
        place = f"{self.shared_bytes} bytes of shared memory" if self.stages else "registers"
        return f"tile {shape} in {place}, {describe_lanes(node, self.lanes)}"


def with_joined(node: Node, joined: Axes) -> Node:
    """The last of these axes runs on through the others. Staged loads must split its coordinate again."""
    if not joined:
        return node
    before, after = node.sizes[: joined[0]], node.sizes[joined[-1] + 1 :]
    length = prod([node.sizes[axis] for axis in joined])
    return replace(node, sizes=(*before, *[1] * (len(joined) - 1), length, *after))


def tiles_of(node: Node, lanes: Lanes, sides: Sides, joined: Axes) -> list[Tile]:
    """The ways to store a box. If it cuts unaligned rows it may take a halo, or leave their ends ragged."""
    bare = (0,) * len(sides)
    if isinstance(lanes, Block):
        return [Tile(sides, lanes, bare, joined)]
    axes, itemsize = _held_axes(node, lanes, sides), node.store.storage.dtype.itemsize
    first, length = axes[0], prod([sides[axis] for axis in axes])
    cut = sides[first] < node.sizes[first]
    moves = moves_across(node, node.store.strides, axes)
    known = alignment(node.store, [*moves, length] if cut else moves)
    found = [
        Tile(sides, Run(axes, lanes.width, lanes.width, max(CHUNK - known, 0) // itemsize), bare, joined)
    ]
    if cut and known < CHUNK and length * itemsize % SECTOR == 0:
        slack, halo = (SECTOR - known) // itemsize, list(bare)
        halo[first] = ceil_div(slack * sides[first], length)
        found.append(Tile(sides, Run(axes, lanes.width, SECTOR // itemsize, slack), tuple(halo), joined))
    return found


def moves_across(node: Node, strides: tuple[int, ...], axes: Axes) -> list[int]:
    """The strides that lead from one row along these axes to another."""
    return [stride for axis, stride in enumerate(strides) if axis not in axes and node.sizes[axis] > 1]


def _held_axes(node: Node, run: Run, sides: Sides) -> Axes:
    """Those of a run's axes along which a box is one stretch of memory."""
    first = len(run.axes) - 1
    while first and sides[run.axes[first]] == node.sizes[run.axes[first]] and sides[run.axes[first - 1]] > 1:
        first -= 1
    return run.axes[first:]
