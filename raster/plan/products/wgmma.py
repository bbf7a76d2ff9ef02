"""Large 16-bit products on Hopper, whose copy engine feeds its tensor cores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from raster.ir.dtypes import FLOAT32, is_half
from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import cost
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, alignment
from raster.plan.nodes import Expr, Node
from raster.plan.overlap import reach, terms
from raster.plan.products.matrices import Matrices, Matrix, as_matrices
from raster.plan.products.recognise import Product, remembered
from raster.plan.products.results import store_width, total_of

BOX = 64  # the side of the squares in which operands are fetched
TILE_M = 2 * BOX
_BARRIER_BYTES = 256
_FEWEST_STAGES, _MOST_STAGES = 3, 8
_SHORTEST_PART = 1024  # steps of k, which take about as long as the launch that adds up the parts
_LIMIT = 2**31 - 2**16  # the copy engine's coordinates are 32-bit, and tiles overhang
# What a tile of each width costs for each of its columns: narrow ones fetch more for the same arithmetic.
_COLUMN_COSTS = {256: 1.0, 192: 1.12, 128: 1.17, 64: 1.9}
# In steps of k: the time to store a tile, and for one finisher to apply one instruction to all of it.
_STORING_STEPS, _INSTRUCTION_STEPS = 320, 180
_ITEM_INSTRUCTIONS = 14  # to find the places of a finisher's lanes


@dataclass(frozen=True)
class Wgmma:
    matrices: Matrices
    total: Expr  # what the epilogue starts from: the fold, or its rounding to 16 bits if nothing else is used
    tile_n: int
    slab_n: int  # columns that are handed to the epilogue at once
    stages: int
    cluster: int  # workgroups that share their tiles of b
    processors: int
    kernel = "wgmma"
    parts = 1

    @property
    def finishers(self) -> int:
        """The warps that compute the epilogue and store: as many as the totals leave registers for."""
        return 3 if self.tile_n > 192 else 7

    @property
    def threads(self) -> int:
        """Eight warps multiply, and one fetches."""
        return 32 * (8 + self.finishers + 1)

    @property
    def slab_pitch(self) -> int:
        return _slab_pitch(self.slab_n, self.total)

    @property
    def shared_bytes(self) -> int:
        return self.stages * _stage_bytes(self.tile_n) + TILE_M * self.slab_pitch + _BARRIER_BYTES

    def lanes(self, node: Node) -> int:
        """How many neighbours in a row a finisher's thread takes together."""
        return store_width(node, self.matrices.n)

    def last_tile_n(self, node: Node) -> int:
        """The last tile of a row fetches and multiplies only the boxes that it needs."""
        return ((node.sizes[self.matrices.n] - 1) % self.tile_n // BOX + 1) * BOX

    def tiles(self, node: Node) -> tuple[int, int, int]:
        """How many a cluster takes as one: batches, down and across."""
        m, n = node.sizes[self.matrices.m], node.sizes[self.matrices.n]
        return self.matrices.batches(node.sizes), ceil_div(m, TILE_M * self.cluster), ceil_div(n, self.tile_n)

    def tile_count(self, node: Node) -> int:
        batches, down, across = self.tiles(node)
        return batches * down * across

    def groups(self, node: Node) -> int:
        return min(self.tile_count(node), self.processors // self.cluster) * self.cluster

    def describe(self, node: Node) -> str:
        pairs = ", workgroups in pairs" if self.cluster > 1 else ""
        return f"{TILE_M} x {self.tile_n} tiles on tensor cores, {self.stages} stages{pairs}"


class Stack(NamedTuple):
    """Every matrix that a side's batch axes and lookups can reach is one of these, evenly spaced."""

    first: int  # in elements from the access's offset
    spacing: int
    height: int


def stack(matrix: Matrix, node: Node, batch: tuple[int, ...]) -> Stack:
    sizes = [size if axis in batch else 1 for axis, size in enumerate(node.sizes)]
    low, high = reach(matrix.access, sizes)
    strides = [stride for axis, (stride, _) in enumerate(terms(matrix.access, sizes)) if axis in batch]
    spacing = gcd(*strides, *(lookup.stride for lookup in matrix.access.lookups)) or matrix.pitch
    return Stack(low - matrix.access.offset, spacing, (high - 1 - low) // spacing + 1)


@remembered
def schedules(product: Product, target: Target) -> Sequence[Wgmma]:
    if target.capability != 90 or product.fold.dtype != FLOAT32:
        return []
    if product.a.dtype != product.b.dtype or not is_half(product.a.dtype):
        return []
    node, matrices = product.node, as_matrices(product)
    if matrices is None or not _fills_tiles(node, matrices) or not _can_fetch(node, matrices):
        return []
    found = [s for s in _tilings(matrices, total_of(product), target) if s.tile_count(node) < _LIMIT]
    instructions = cost(node.exprs) + _ITEM_INSTRUCTIONS / store_width(node, matrices.n)
    return sorted(found, key=lambda schedule: _time(schedule, node, instructions))


def parts_to_fill(schedule: Wgmma, node: Node) -> int:
    """Into how many parts to split k, where the tiles alone would leave most processors idle."""
    parts = min(schedule.processors // schedule.groups(node), node.sizes[-1] // _SHORTEST_PART)
    return parts if parts > 2 else 1


def _fills_tiles(node: Node, matrices: Matrices) -> bool:
    return node.sizes[matrices.m] > BOX and node.sizes[matrices.n] >= BOX and node.sizes[-1] >= BOX // 2


def _can_fetch(node: Node, matrices: Matrices) -> bool:
    for matrix in (matrices.a, matrices.b):
        matrices_apart = stack(matrix, node, matrices.batch)
        if alignment(matrix.access, [matrix.pitch, matrices_apart.spacing]) < CHUNK:
            return False
        if not all(lookup.extent for lookup in matrix.access.lookups):  # the array may have no address
            return False
        if max(matrix.pitch, *map(abs, matrices_apart), *node.sizes) >= _LIMIT:
            return False
    return True


def _tilings(matrices: Matrices, total: Expr, target: Target) -> Iterator[Wgmma]:
    def stages(tile_n: int, slab_n: int) -> int:
        room = target.most_shared_bytes - TILE_M * _slab_pitch(slab_n, total) - _BARRIER_BYTES
        return min(room // _stage_bytes(tile_n), _MOST_STAGES)

    for tile_n in _COLUMN_COSTS:
        slab_n = tile_n if stages(tile_n, tile_n) >= _FEWEST_STAGES else tile_n // 2
        count = stages(tile_n, slab_n)
        for cluster in (2, 1):
            if count >= _FEWEST_STAGES and cluster <= min(tile_n // BOX, target.processors):
                yield Wgmma(matrices, total, tile_n, slab_n, count, cluster, target.processors)


def _time(schedule: Wgmma, node: Node, instructions: float) -> float:
    """Roughly, in the time of one step of k on one column of a tile. `instructions` finish one output."""
    batches, down, across = schedule.tiles(node)
    turns = ceil_div(batches * down * across, schedule.processors // schedule.cluster)
    steps = max(node.sizes[-1], _STORING_STEPS) + (schedule.slab_n < schedule.tile_n) * _STORING_STEPS
    multiplying = steps * _COLUMN_COSTS[schedule.tile_n]
    finishing = instructions * _INSTRUCTION_STEPS / schedule.finishers
    # Pairs fetch less but wait for each other. That pays if memory is the limit, or boxes straddle its lines.
    straddling = schedule.matrices.a.pitch % BOX or schedule.matrices.b.pitch % BOX
    pairs_pay = turns > 1 and (straddling or node.sizes[-1] < _STORING_STEPS)
    pairs = 1 if schedule.cluster == 1 else 0.97 if pairs_pay else 1.03
    # A narrow last tile saves its arithmetic, but not the fetching of a.
    saved = (1 - schedule.last_tile_n(node) / schedule.tile_n) / 2 / across
    return turns * schedule.tile_n * max(multiplying * (1 - saved), finishing) * pairs


def _stage_bytes(tile_n: int) -> int:
    return (TILE_M + tile_n) * BOX * 2


def _slab_pitch(slab_n: int, total: Expr) -> int:
    """Padded, so that the rows which a warp writes together lie in different banks."""
    return (slab_n + 8) * total.dtype.itemsize
