"""Products of 16-bit floats on tensor cores: `mma.sync` on CUDA, and cooperative matrices on Vulkan."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

from raster.plan.exprs import cost, varying_axes
from raster.plan.facts import Fragment, Target
from raster.plan.lanes import CHUNK, alignment
from raster.plan.nodes import Load, Node, walk
from raster.plan.products.recognise import Axes, Product, Side

PER_CHUNK = CHUNK // 2  # elements
_FEWEST = 8  # rows, columns and terms; with fewer, most of each fragment would be padding
_LEAST_WORK = 16**3  # multiplications in one product; plain arithmetic does fewer as fast as they are read
_MAX_WORK = 4096  # instructions of prologue that a thread runs in one step, to bound code size
_MAX_HELD = 20  # chunks that a thread keeps in registers while it multiplies


class Shape(NamedTuple):
    """How a workgroup is laid over the outputs, in subgroups and fragments, so that it suits any device."""

    subgroups: tuple[int, int, int]  # along the batch, m and n
    fragments: tuple[int, int, int]  # that each of them takes in one step, along m, n and k
    stages: int  # steps that shared memory holds


_SHAPES = (
    Shape((1, 2, 2), (4, 4, 2), 3),
    Shape((1, 2, 2), (2, 4, 2), 3),
    Shape((1, 2, 2), (2, 2, 2), 3),
    Shape((1, 1, 4), (2, 2, 2), 4),
    Shape((1, 1, 4), (1, 2, 2), 4),
    Shape((1, 4, 1), (2, 1, 2), 4),
    Shape((1, 1, 1), (2, 2, 2), 3),
    Shape((4, 1, 1), (1, 1, 2), 2),
)


class Operand(NamedTuple):
    """One side's tile in shared memory: lines that run the way that its elements lie in global memory."""

    along_k: bool  # or along m or n
    lines: int
    length: int  # of a line, in elements
    copied: bool  # straight to shared memory and asynchronously, rather than through registers
    aligned: bool  # whether each chunk is one load

    @property
    def pitch(self) -> int:
        """In bytes. It is an odd number of chunks, so that eight lines together touch every bank once."""
        return (self.length // PER_CHUNK | 1) * CHUNK

    @property
    def bytes(self) -> int:
        return self.lines * self.pitch

    def turns(self, threads: int) -> int:
        """The chunks that each thread moves in one step."""
        return -(-self.lines // (threads // (self.length // PER_CHUNK)))


@dataclass(frozen=True)
class TensorTiles:
    product: Product
    shape: Shape
    fragment: Fragment
    lanes: int  # threads in a subgroup
    a: Operand
    b: Operand
    vector: int  # outputs that a thread stores together
    kernel = "tensor-core product"
    parts = 1

    @property
    def tile(self) -> tuple[int, int, int, int]:
        """Along the batch, m, n and k."""
        return _tile(self.shape, self.fragment)

    @property
    def counts(self) -> tuple[int, ...]:
        """How many tiles there are along each of those."""
        roles = (self.product.batch, self.product.m, self.product.n, self.product.k)
        return tuple(-(-axes.size // side) for axes, side in zip(roles, self.tile, strict=True))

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

    def groups(self, node: Node) -> int:
        batches, rows, columns, _ = self.counts
        return batches * rows * columns

    def describe(self, node: Node) -> str:
        batches, rows, columns, depth = self.tile
        tiles = f"{batches} tiles" if batches > 1 else "tile"
        stages = f", {self.shape.stages} stages" if self.shape.stages > 1 else ""
        return f"{tiles} {rows}x{columns}, {depth} terms a step{stages}, vector {self.vector}"


def candidates(product: Product, target: Target) -> Iterator[TensorTiles]:
    fragment = _fragment(product, target)
    sizes = (product.m.size, product.n.size, product.k.size)
    if fragment is None or min(sizes) < _FEWEST or prod(sizes) < _LEAST_WORK:
        return
    schedules = (tensor_tiles(product, target, fragment, shape) for shape in _SHAPES)
    yield from sorted((s for s in schedules if _fits(s, target)), key=lambda s: _time(s, target))


def _fragment(product: Product, target: Target) -> Fragment | None:
    name = product.a.dtype.name
    if product.b.dtype.name != name or product.fold.dtype.name != "float32":
        return None
    if target.kind == "cuda":
        return Fragment(name, 16, 16, 16) if target.capability >= 80 and name.endswith("float16") else None
    return next((x for x in target.fragments if x.dtype == name and not x.emulated), None)


def _tile(shape: Shape, fragment: Fragment) -> tuple[int, int, int, int]:
    (batches, down, across), (m, n, k) = shape.subgroups, shape.fragments
    return batches, down * m * fragment.m, across * n * fragment.n, k * fragment.k


def tensor_tiles(product: Product, target: Target, fragment: Fragment, shape: Shape) -> TensorTiles:
    m, n, k = shape.fragments
    shape = shape._replace(fragments=(m, n, min(k, -(-product.k.size // fragment.k))))
    _, rows, columns, depth = _tile(shape, fragment)
    a = _operand(product.a, product.m, product.k, (rows, depth), target)
    b = _operand(product.b, product.n, product.k, (columns, depth), target)
    # Registers hold only the next step. Under Vulkan a multiprocessor has no more shared memory than one
    # workgroup may take, and a second workgroup is worth more than a second stage.
    useful = shape.stages if a.copied or b.copied else 2 if target.kind == "cuda" else 1
    stages = min(shape.stages, useful, -(-product.k.size // depth))
    shape = shape._replace(stages=stages)
    return TensorTiles(product, shape, fragment, target.subgroup, a, b, _vector(product))


def _operand(side: Side, outer: Axes, k: Axes, extent: tuple[int, int], target: Target) -> Operand:
    def spread(axes: Axes) -> int:
        """How far apart neighbours along the axes lie, up to a chunk, summed over the side's loads."""
        axis, total = axes.numbers[-1], 0
        for load in (expr for expr in walk([side.value]) if isinstance(expr, Load)):
            scattered = axis in varying_axes(load.children)
            total += PER_CHUNK if scattered else min(abs(load.access.strides[axis]), PER_CHUNK)
        return total

    along_k = spread(k) <= spread(outer)
    run, access = k if along_k else outer, side.access
    aligned = False
    if access and not access.layout and access.strides[run.numbers[-1]] == 1 and _whole_chunks(run):
        others = (stride for axis, stride in enumerate(access.strides) if axis != run.numbers[-1])
        aligned = alignment(access, others) == CHUNK and run.numbers[-1] not in varying_axes(access.children)
    lines, length = extent if along_k else extent[::-1]
    return Operand(along_k, lines, length, aligned and target.kind == "cuda", aligned)


def _whole_chunks(run: Axes) -> bool:
    """Whether no chunk runs on from the end of the innermost axis to its start."""
    return len(run.sizes) == 1 or run.sizes[-1] % PER_CHUNK == 0


def _vector(product: Product) -> int:
    """As wide as every store is aligned for. Neighbouring threads store neighbours, whatever the width."""
    store, axis = product.node.store, product.n.numbers[-1]
    if store.strides[axis] != 1 or store.layout:
        return 1
    others = (stride for other, stride in enumerate(store.strides) if other != axis)
    width = max(alignment(store, others) // store.storage.dtype.itemsize, 1)
    return gcd(width, product.n.sizes[-1], PER_CHUNK)


def _fits(schedule: TensorTiles, target: Target) -> bool:
    sides = ((schedule.a, schedule.product.a), (schedule.b, schedule.product.b))
    if any(operand.length > schedule.team * PER_CHUNK for operand, _ in sides):
        return False
    held = [(operand.turns(schedule.team), side) for operand, side in sides if not operand.copied]
    return (
        schedule.shared_bytes <= max(target.shared_bytes, target.most_shared_bytes)
        and schedule.threads <= target.max_threads
        and sum(turns for turns, _ in held) <= _MAX_HELD
        and sum(turns * PER_CHUNK * cost(walk([side.value])) for turns, side in held) <= _MAX_WORK
    )


def _time(schedule: TensorTiles, target: Target) -> float:
    """Rough cycles of the busiest multiprocessor, to stage, multiply and store whole tiles."""
    batches, rows, columns, depth = schedule.tile
    m, n, _ = schedule.shape.fragments
    staging = sum(x.lines * x.length * (1 if x.aligned else 3) for x in (schedule.a, schedule.b)) / 32
    multiplying = rows * columns * depth / 1024 * (1 + 1 / m + 1 / n) / 1.5
    tile = schedule.counts[3] * (staging + multiplying) + rows * columns / 16
    return -(-schedule.groups(schedule.product.node) // target.processors) * batches * tile
