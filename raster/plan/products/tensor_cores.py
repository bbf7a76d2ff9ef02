"""Products of 16-bit floats on tensor cores: `mma.sync` on CUDA, and cooperative matrices on Vulkan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import NamedTuple

from raster.ir.dtypes import FLOAT32, NAMES
from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import cost
from raster.plan.facts import Fragment, Target
from raster.plan.lanes import CHUNK
from raster.plan.nodes import Expr, Node, walk
from raster.plan.once import once
from raster.plan.products.operands import PER_CHUNK, Operand, operand_of
from raster.plan.products.recognise import Product, remembered
from raster.plan.products.results import store_width, total_of

_FEWEST = 8  # rows, columns and terms; with fewer, most of each fragment would be padding
_LEAST_WORK = 16**3  # multiplications in one product; plain arithmetic does fewer as fast as they are read
_MAX_WORK = 4096  # instructions of prologue that a thread runs in one step, to bound code size
_MAX_HELD = 20  # chunks that a thread keeps in registers while it multiplies
_WIDEST = 4  # outputs to a store: a thread then reads one chunk of sums, and no two meet in a bank
# With so many fragments of sums to a subgroup, a multiprocessor has registers for so many threads.
_MANY_FRAGMENTS, _RESIDENT_THREADS = 8, 256
_ROOMY_FRAGMENTS = 16  # more leave no registers to spare
_FEW_STEPS = 12  # up to here, a tile's start and end take much of its time
_STRETCH_CYCLES = 6  # to store neighbours that begin and end inside sectors
_MOST_TILES = 32  # to a workgroup, which bounds its loops


class Shape(NamedTuple):
    """How a workgroup is laid over the outputs, in subgroups and fragments, so that it suits any device."""

    subgroups: tuple[int, int, int]  # along the batch, m and n
    fragments: tuple[int, int, int]  # that each of them takes in one step, along m, n and k
    stages: int  # steps that shared memory holds
    overlapped: bool = False  # its one stage is filled again while the last step is multiplied from registers


_SHAPES = (
    Shape((1, 2, 2), (4, 4, 2), 3),
    Shape((1, 2, 4), (4, 4, 2), 1, overlapped=True),
    Shape((1, 2, 2), (5, 4, 2), 1),
    Shape((1, 2, 2), (2, 4, 2), 3),
    Shape((1, 2, 2), (2, 2, 2), 3),
    Shape((1, 4, 1), (2, 2, 2), 3),
    Shape((1, 1, 4), (2, 2, 2), 4),
    Shape((1, 1, 4), (1, 2, 2), 4),
    Shape((1, 4, 1), (2, 1, 2), 4),
    Shape((1, 1, 2), (2, 2, 2), 3),
    Shape((1, 1, 2), (1, 2, 2), 3),
    Shape((1, 1, 1), (2, 2, 2), 3),
    Shape((2, 1, 1), (1, 2, 2), 3),
    Shape((4, 1, 1), (1, 1, 2), 2),
)


@dataclass(frozen=True)
class TensorTiles:
    product: Product
    shape: Shape
    fragment: Fragment
    lanes: int  # threads in a subgroup
    a: Operand
    b: Operand
    vector: int  # outputs that a thread stores together
    resident: int = 0  # workgroups that share out all the tiles; 0 for one to a tile
    kernel = "tensor-core product"
    parts = 1

    @once
    def tile(self) -> tuple[int, int, int, int]:
        """Along the batch, m, n and k."""
        return _tile(self.shape, self.fragment)

    @once
    def counts(self) -> tuple[int, ...]:
        """How many tiles there are along each of those."""
        roles = (self.product.batch, self.product.m, self.product.n, self.product.k)
        return tuple([ceil_div(axes.size, side) for axes, side in zip(roles, self.tile, strict=True)])

    @property
    def team(self) -> int:
        """The threads that work on one product."""
        return self.lanes * self.shape.subgroups[1] * self.shape.subgroups[2]

    @property
    def threads(self) -> int:
        return self.team * self.shape.subgroups[0]

    @property
    def strip_pitch(self) -> int:
        """Sums leave through shared memory, a row of a subgroup's fragments at a time. In bytes."""
        return 4 * self.shape.fragments[1] * self.fragment.n + 2 * CHUNK

    @property
    def team_bytes(self) -> int:
        strips = self.team // self.lanes * self.fragment.m * self.strip_pitch
        return max(self.shape.stages * (self.a.bytes + self.b.bytes), strips)

    @property
    def shared_bytes(self) -> int:
        return self.team_bytes * self.shape.subgroups[0]

    @property
    def total(self) -> Expr:
        """What the epilogue starts from. If that is 16 bits wide, two rows of fragments share a strip."""
        total = total_of(self.product)
        pairs = self.shape.fragments[0] > 1 and NAMES[total.dtype] == self.fragment.dtype
        return total if pairs else self.product.fold

    @property
    def loop(self) -> str:
        """Which kernel file holds the loop around the steps."""
        if self.shape.overlapped or self.resident:
            return "overlapped" if self.shape.overlapped else "resident"
        plain = all(side.plain and not side.copied for side in (self.a, self.b))
        return "plain" if plain and self.shape.stages == 1 and self.counts[3] > 1 else "single"

    @property
    def thin_edges(self) -> tuple[bool, bool]:
        """Whether the last tile along m, and along n, is worth a loop of its own for its one fragment."""
        m, n, _ = self.shape.fragments
        if m * n < _MANY_FRAGMENTS or self.counts[3] <= _FEW_STEPS or self.loop != "plain":
            return False, False
        rows, columns = self.product.m.size % self.tile[1], self.product.n.size % self.tile[2]
        return 0 < rows <= self.fragment.m, 0 < columns <= self.fragment.n

    @property
    def tiles(self) -> int:
        return prod(self.counts[:3])

    def groups(self, node: Node) -> int:
        return self.resident or self.tiles

    def describe(self, node: Node) -> str:
        batches, rows, columns, depth = self.tile
        tiles = f"{batches} tiles" if batches > 1 else "tile"
        stages = f", {self.shape.stages} stages" if self.shape.stages > 1 else ""
        resident = ", workgroups stay" if self.resident else ""
        return f"{tiles} {rows}x{columns}, {depth} terms a step{stages}, vector {self.vector}{resident}"


def candidates(product: Product, target: Target) -> Iterator[TensorTiles]:
    return (schedule for schedule in _ranked(product, target) if _fits(schedule, target))


@remembered
def _ranked(product: Product, target: Target) -> Sequence[TensorTiles]:
    fragment = fragment_for(product, target)
    sizes = (product.m.size, product.n.size, product.k.size)
    if fragment is None or min(sizes) < _FEWEST or prod(sizes) < _LEAST_WORK:
        return []
    vector = min(store_width(product.node, product.n.numbers[-1]), _WIDEST)
    schedules = (_schedule(product, target, fragment, shape, vector) for shape in _SHAPES)
    return sorted((s for s in schedules if _suits(s, target)), key=lambda s: _time(s, target))


def fragment_for(product: Product, target: Target) -> Fragment | None:
    name = NAMES[product.a.dtype]
    if product.b.dtype != product.a.dtype or product.fold.dtype != FLOAT32:
        return None
    if target.kind == "cuda":
        return Fragment(name, 16, 16, 16) if target.capability >= 80 and name.endswith("float16") else None
    offered = [x for x in target.fragments if x.dtype == name and not x.emulated]
    suitable = [x for x in offered if {x.m, x.n, x.k} <= {8, 16}]  # the sides that the tiles are designed for
    return max(suitable, key=lambda x: x.m * x.n * x.k, default=None)


def _tile(shape: Shape, fragment: Fragment) -> tuple[int, int, int, int]:
    (batches, down, across), (m, n, k) = shape.subgroups, shape.fragments
    return batches, down * m * fragment.m, across * n * fragment.n, k * fragment.k


def _schedule(product: Product, target: Target, fragment: Fragment, shape: Shape, vector: int) -> TensorTiles:
    m, n, k = shape.fragments
    shape = shape._replace(fragments=(m, n, min(k, ceil_div(product.k.size, fragment.k))))
    _, rows, columns, depth = _tile(shape, fragment)
    a = operand_of(product.a, product.m, product, (rows, depth), target)
    b = operand_of(product.b, product.n, product, (columns, depth), target)
    if product.k.size <= depth:  # a single step overlaps with nothing, and plain loads measure faster
        a, b = a._replace(copied=False), b._replace(copied=False)
    # Registers hold only the next step. Under Vulkan a multiprocessor has no more shared memory than one
    # workgroup may take, and a second workgroup is worth more than a second stage.
    useful = shape.stages if a.copied or b.copied else 2 if target.kind == "cuda" else 1
    stages = min(shape.stages, useful, ceil_div(product.k.size, depth))
    shape = shape._replace(stages=stages)
    schedule = TensorTiles(product, shape, fragment, target.subgroup, a, b, vector)
    resident = _resident(schedule, target)
    return replace(schedule, resident=resident) if resident else schedule


def _resident(schedule: TensorTiles, target: Target) -> int:
    """Where registers leave room for one tile, or for a few that are soon done, workgroups stay for more."""
    m, n, _ = schedule.shape.fragments
    if target.kind == "cuda" or m * n < _MANY_FRAGMENTS or not (schedule.a.plain and schedule.b.plain):
        return 0
    at_once = max(_RESIDENT_THREADS // schedule.threads, 1) * target.processors
    if schedule.tiles <= at_once or (schedule.counts[3] > _FEW_STEPS and not schedule.shape.overlapped):
        return 0
    return at_once * ceil_div(schedule.tiles, at_once * _MOST_TILES)


def _suits(schedule: TensorTiles, target: Target) -> bool:
    """The largest tiles are for long sums on Vulkan, and leave no registers for realigning."""
    shape, steps = schedule.shape, schedule.counts[3]
    if prod(shape.fragments[:2]) <= _ROOMY_FRAGMENTS and not shape.overlapped:
        return True
    if target.kind == "cuda" or not (schedule.a.plain and schedule.b.plain):
        return False
    if shape.overlapped:  # no other tile hides its end, nor its start unless workgroups stay
        is_long = steps > _FEW_STEPS * (1 if schedule.resident else 2)
        is_whole = schedule.product.k.size % schedule.tile[3] == 0
        return is_long and is_whole and schedule.a.aligned and schedule.b.aligned
    return steps > _FEW_STEPS


def _fits(schedule: TensorTiles, target: Target) -> bool:
    sides = ((schedule.a, schedule.product.a), (schedule.b, schedule.product.b))
    if any(operand.length > schedule.team * PER_CHUNK for operand, _ in sides):
        return False
    held = [(operand.turns(schedule.team), side) for operand, side in sides if not operand.copied]
    return (
        schedule.shared_bytes <= target.shared_room
        and schedule.threads <= target.max_threads
        and sum(turns for turns, _ in held) <= _MAX_HELD
        and sum(turns * PER_CHUNK * cost(walk([side.value])) for turns, side in held) <= _MAX_WORK
    )


def _time(schedule: TensorTiles, target: Target) -> float:
    """Rough cycles of the busiest multiprocessor, to stage, multiply and store whole tiles."""
    batches, rows, columns, depth = schedule.tile
    m, n, _ = schedule.shape.fragments
    sides = (schedule.a, schedule.b)
    staging = sum(x.lines * x.length * (1 if x.aligned else 2 if x.grain else 3) for x in sides) / 32
    multiplying = rows * columns * depth / 1024 * (1 + 1 / m + 1 / n) / 1.5
    tile = schedule.counts[3] * (staging + multiplying) + rows * columns / 16
    edges = zip(schedule.thin_edges, schedule.counts[1:3], strict=True)
    tiles = schedule.counts[0] * prod(count - thin / 2 for thin, count in edges)
    return ceil(tiles / target.processors) * batches * tile + _storing(schedule) / target.processors


def _storing(schedule: TensorTiles) -> int:
    """Cycles for the stretches of unaligned rows, whose ends fill only parts of sectors."""
    product = schedule.product
    stretch = min(schedule.shape.fragments[1] * schedule.fragment.n, schedule.lanes)
    stretches = product.batch.size * product.m.size * ceil_div(product.n.size, stretch)
    return _STRETCH_CYCLES * stretches if schedule.vector == 1 else 0
