"""The register-tiled product: a workgroup stages both sides in shared memory, and each thread keeps a block
of sums in registers. It serves every dtype, and any device."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from raster.plan.arithmetic import ceil_div
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, alignment
from raster.plan.nodes import Node
from raster.plan.products.blocks import affordable, reads_of, run_width, running_along
from raster.plan.products.recognise import Axes, Product, Side, product_of, remembered

_NARROWEST = 8  # rows or columns
_LISTED = 3


class _Shape(NamedTuple):
    """Blocks count chunks of sums, so that 64-bit sums take half the rows and columns."""

    threads: tuple[int, int]  # down and across
    block: tuple[int, int]  # of each thread
    depth: int
    speed: float  # of a full device, relative to the best
    alone: float = 0  # where a processor holds only two tiles, what an odd one out costs extra, in tiles


_SHAPES = (
    _Shape((16, 8), (2, 4), 8, 1.0, alone=0.5),
    _Shape((8, 16), (2, 2), 8, 0.97),
    _Shape((16, 8), (2, 2), 8, 0.97),
    _Shape((8, 16), (2, 1), 16, 0.88),
    _Shape((8, 16), (1, 2), 16, 0.8),
    _Shape((16, 8), (2, 1), 16, 0.8),
    _Shape((8, 8), (1, 1), 16, 0.72),
    _Shape((4, 32), (1, 1), 16, 0.65),
    _Shape((32, 4), (1, 1), 16, 0.65),
)


class Panel(NamedTuple):
    """How one side passes through shared memory, where it lies with m or n fastest."""

    extent: int  # along m or n
    along_k: bool  # neighbouring threads fetch neighbours along k
    width: int  # how many each takes at once

    def pitch(self, total_bytes: int) -> int:
        """In bytes. The padding spreads the stores of neighbours along k over the banks."""
        return self.extent * total_bytes + CHUNK * self.along_k


@dataclass(frozen=True)
class TiledProduct:
    a: Panel
    b: Panel
    depth: int  # terms in each turn
    rows: int  # of each thread's block
    columns: int
    total_bytes: int
    kernel = "tiled product"
    parts = 1

    @property
    def threads(self) -> int:
        return self.a.extent // self.rows * (self.b.extent // self.columns)

    @property
    def shared_bytes(self) -> int:
        """Two turns' panels: one to multiply, while the other arrives."""
        return 2 * self.depth * (self.a.pitch(self.total_bytes) + self.b.pitch(self.total_bytes))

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
        schedule = _schedule(product, shape)
        if _fits(product, target, schedule):
            # Every processor waits for the busiest, and a ragged tile takes as long as a full one.
            turns = ceil_div(prod(schedule.tile_counts(product)), target.processors)
            alone = shape.alone * (turns % 2)
            times[schedule] = (turns + alone) * schedule.a.extent * schedule.b.extent / shape.speed
    return sorted(times, key=times.__getitem__)[:_LISTED]


def _schedule(product: Product, shape: _Shape) -> TiledProduct:
    total_bytes = product.fold.dtype.itemsize
    rows, columns = (chunks * CHUNK // total_bytes for chunks in shape.block)
    down, across = shape.threads
    a = _panel(*_widest_run(product.a, product.m, product.k), down * rows, shape)
    b = _panel(*_widest_run(product.b, product.n, product.k), across * columns, shape)
    return TiledProduct(a, b, shape.depth, rows, columns, total_bytes)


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
