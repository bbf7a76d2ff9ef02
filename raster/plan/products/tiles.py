"""The register-tiled product: a workgroup stages both sides in shared memory, and each thread keeps a block
of sums in registers. It serves every dtype, and any device."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, hypot, prod
from operator import mul
from typing import NamedTuple

from raster.plan.arithmetic import ceil_div, power_above
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, alignment
from raster.plan.nodes import Node
from raster.plan.products.blocks import affordable, reads_of, run_width, running_along
from raster.plan.products.recognise import Axes, Product, Side, product_of, remembered
from raster.plan.products.results import store_width

_NARROWEST = 5  # rows or columns
_LISTED = 3
_SHALLOW, _LONG_K = 16, 128  # terms
_VULKAN_BYTES = 12 << 10  # there a multiprocessor has no more shared memory than one workgroup may take
_SCRAPS_COST = 1.2
# In the time of one term of one output: starting and ending it, storing a byte, and storing a stretch
# of a row that begins and ends inside a sector.
_IDLE_TERMS, _BYTE_TERMS, _STRETCH_TERMS = 2, 9, 475


class _Shape(NamedTuple):
    """Blocks count chunks of sums, so that 64-bit sums take half the rows and columns."""

    threads: tuple[int, int]  # down and across
    block: tuple[int, int]  # of each thread
    depth: int  # at most
    speed: float  # of a full device, relative to the best
    alone: float = 0  # where a processor holds only two tiles, what an odd one out costs extra, in tiles


_SHAPES = (
    _Shape((16, 8), (2, 4), 8, 1.0, alone=0.5),
    _Shape((8, 16), (2, 2), 8, 0.97),
    _Shape((16, 8), (2, 2), 8, 0.97),
    _Shape((8, 16), (2, 1), 16, 0.88),
    _Shape((8, 16), (1, 2), 16, 0.8),
    _Shape((16, 8), (2, 1), 32, 0.8),
    _Shape((4, 32), (2, 1), 8, 0.78),
    _Shape((8, 8), (1, 1), 16, 0.72),
    _Shape((4, 32), (1, 1), 16, 0.65),
    _Shape((16, 4), (1, 1), 32, 0.65),
)


class Panel(NamedTuple):
    """How one side passes through shared memory, where it lies with m or n fastest."""

    extent: int  # along m or n
    along_k: bool  # neighbouring threads fetch neighbours along k
    width: int  # how many each takes at once

    def pitch(self, total_bytes: int) -> int:
        """In bytes. The padding spreads the stores of neighbours along k over the banks."""
        return self.extent * total_bytes + CHUNK * self.along_k


class Weave(NamedTuple):
    """Which columns make a thread's chunk: `threads` neighbours take `width` each, turn and turn about.

    Where rows cannot be stored by chunks, neighbouring threads so still store neighbours.
    """

    threads: int
    width: int


@dataclass(frozen=True)
class TiledProduct:
    a: Panel
    b: Panel
    depth: int  # terms in each turn
    rows: int  # of each thread's block
    columns: int
    total_bytes: int
    weave: Weave
    kernel = "tiled product"
    parts = 1

    @property
    def threads(self) -> int:
        return self.a.extent // self.rows * (self.b.extent // self.columns)

    @property
    def is_woven(self) -> bool:
        return self.weave.width * self.total_bytes < CHUNK

    @property
    def shared_bytes(self) -> int:
        """One turn's panels: more workgroups at once are worth more than a second set."""
        return self.depth * (self.a.pitch(self.total_bytes) + self.b.pitch(self.total_bytes))

    def tile_counts(self, product: Product) -> tuple[int, int, int]:
        return (
            product.batch.size,
            ceil_div(product.m.size, self.a.extent),
            ceil_div(product.n.size, self.b.extent),
        )

    def turns(self, product: Product) -> int:
        return ceil_div(product.k.size, self.depth)

    def groups(self, node: Node) -> int:
        return prod(self.tile_counts(product_of(node)))

    def describe(self, node: Node) -> str:
        tile = f"{self.a.extent}x{self.b.extent}x{self.depth}"
        return f"tile {tile}, {self.rows}x{self.columns} outputs to a thread"


@remembered
def candidates(product: Product, target: Target) -> Sequence[TiledProduct]:
    if min(product.m.size, product.n.size) < _NARROWEST:
        return []
    times = {}
    for shape in _SHAPES:
        schedule = _schedule(product, shape, target)
        if _fits(product, target, schedule):
            times[schedule] = _time(product, target, shape, schedule)
    return sorted(times, key=times.__getitem__)[:_LISTED]


def serve(product: Product, target: Target) -> bool:
    """Whether there are any candidates, which is quicker to say than which is best."""
    if min(product.m.size, product.n.size) < _NARROWEST:
        return False
    return any(_fits(product, target, _schedule(product, shape, target)) for shape in _SHAPES)


def _time(product: Product, target: Target, shape: _Shape, schedule: TiledProduct) -> float:
    """Roughly, in multiplications by one processor. Storing and multiplying partly hide each other."""
    # Every processor waits for the busiest, and a ragged tile takes as long as a full one.
    turns = ceil_div(prod(schedule.tile_counts(product)), target.processors)
    outputs = (turns + shape.alone * (turns % 2)) * schedule.a.extent * schedule.b.extent
    multiplying = outputs * (product.k.size + _IDLE_TERMS) / shape.speed
    if target.kind != "cuda" and _comes_in_scraps(schedule):
        multiplying *= _SCRAPS_COST
    storing = product.n.size * product.node.store.storage.dtype.itemsize * _BYTE_TERMS
    if schedule.is_woven:
        threads, width = schedule.weave
        storing += ceil_div(product.n.size, threads * width) * width * _STRETCH_TERMS
    return hypot(multiplying, storing * product.batch.size * product.m.size / target.processors)


def _comes_in_scraps(schedule: TiledProduct) -> bool:
    """Whether the larger panel is fetched as single elements, from a short piece of each of its rows."""
    a, b = schedule.a, schedule.b
    return a.extent > b.extent and a.along_k and a.width == 1 and schedule.depth < _SHALLOW


def _schedule(product: Product, shape: _Shape, target: Target) -> TiledProduct:
    total_bytes = product.fold.dtype.itemsize
    rows, columns = (chunks * CHUNK // total_bytes for chunks in shape.block)
    down, across = shape.threads
    shallowest = max(across // rows, down // columns)  # at which every thread has something to fetch
    shape = shape._replace(depth=max(_depth(product, shape, target), shallowest))
    a = _panel(*_widest_run(product.a, product.m, product.k), down * rows, shape)
    b = _panel(*_widest_run(product.b, product.n, product.k), across * columns, shape)
    weave = Weave(across, _stored_together(product))
    return TiledProduct(a, b, shape.depth, rows, columns, total_bytes, weave)


def _depth(product: Product, shape: _Shape, target: Target) -> int:
    """Narrow tiles wait for memory, so they take whole cache lines of a long k if there is room."""
    term_bytes = CHUNK * sum(map(mul, shape.threads, shape.block))
    is_cramped = target.kind != "cuda" and shape.depth * term_bytes > _VULKAN_BYTES
    if product.k.size < _LONG_K or is_cramped:
        return min(shape.depth, _SHALLOW, power_above(product.k.size))
    return shape.depth


def _stored_together(product: Product) -> int:
    node, n = product.node, product.n
    width = gcd(CHUNK // product.fold.dtype.itemsize, n.sizes[-1])
    return gcd(width, store_width(node, n.numbers[-1])) if running_along([node.store], n) else width


def _panel(along_k: bool, widest: int, extent: int, shape: _Shape) -> Panel:
    each = extent * shape.depth // (shape.threads[0] * shape.threads[1])
    return Panel(extent, along_k, min(widest, each, shape.depth if along_k else extent))


@remembered
def _widest_run(side: Side, own: Axes, k: Axes) -> tuple[bool, int]:
    """Whether the side runs along k, and how many neighbours one load can fetch.

    Unaligned rows are fetched in narrower runs, which costs less here than shifting them.
    """
    reads = reads_of(side)
    along_k = len(running_along(reads, k)) > len(running_along(reads, own))
    fast = k if along_k else own
    width = run_width(reads, fast)
    for read in running_along(reads, fast):
        others = [stride for axis, stride in enumerate(read.strides) if axis != fast.numbers[-1]]
        backwards = read.strides[fast.numbers[-1]] < 0
        width = min(width, max(alignment(read, others, backwards) // read.storage.dtype.itemsize, 1))
    return along_k, width


def _fits(product: Product, target: Target, schedule: TiledProduct) -> bool:
    if schedule.threads > target.max_threads or schedule.shared_bytes > target.shared_bytes:
        return False
    fetched = (schedule.a.extent + schedule.b.extent) * schedule.depth // schedule.threads
    return affordable(product, target, fetched, schedule.turns(product), schedule.rows * schedule.columns)
