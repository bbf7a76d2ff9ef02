"""How a side of a tensor-core product is fetched, and how its tile lies in shared memory."""

from math import gcd
from typing import NamedTuple

from raster.plan.arithmetic import ceil_div, round_up
from raster.plan.exprs import loads_under, varying_axes
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, alignment
from raster.plan.nodes import Access, Node
from raster.plan.overlap import reach
from raster.plan.products.recognise import Axes, Product, Side, remembered

PER_CHUNK = CHUNK // 2  # elements
_FINEST = 2  # elements to a load; single ones cost more than shifting whole chunks


class Operand(NamedTuple):
    """One side's tile in shared memory: lines that run the way that its elements lie in global memory."""

    along_k: bool  # or along m or n
    lines: int
    length: int  # of a line, in elements
    copied: bool  # straight to shared memory and asynchronously, rather than through registers
    grain: int  # elements in each aligned load of a chunk, or 0 where it is shifted out of two
    plain: bool  # whether those loads need not mind the buffer's end

    @property
    def aligned(self) -> bool:
        return self.grain == PER_CHUNK

    @property
    def pitch(self) -> int:
        """In bytes. It is an odd number of chunks, so that eight lines together touch every bank once."""
        return (self.length // PER_CHUNK | 1) * CHUNK

    @property
    def bytes(self) -> int:
        return self.lines * self.pitch

    def turns(self, threads: int) -> int:
        """The chunks that each thread moves in one step."""
        return ceil_div(self.lines, threads // (self.length // PER_CHUNK))


def operand_of(side: Side, outer: Axes, product: Product, extent: tuple[int, int], target: Target) -> Operand:
    along_k, grain, plain = _fetching(side, outer, product)
    lines, length = extent if along_k else extent[::-1]
    return Operand(along_k, lines, length, grain == PER_CHUNK and target.kind == "cuda", grain, plain)


def is_aligned(side: Side, outer: Axes, product: Product) -> bool:
    return _fetching(side, outer, product)[1] == PER_CHUNK


@remembered
def _fetching(side: Side, outer: Axes, product: Product) -> tuple[bool, int, bool]:
    """An Operand's `along_k`, `grain` and `plain`, which are the same for any tile."""

    def spread(axes: Axes) -> int:
        """How far apart neighbours along the axes lie, up to a chunk, summed over the side's loads."""
        axis, total = axes.numbers[-1], 0
        for load in loads_under(side.value):
            scattered = axis in varying_axes(load.children)
            total += PER_CHUNK if scattered else min(abs(load.access.strides[axis]), PER_CHUNK)
        return total

    k = product.k
    along_k = spread(k) <= spread(outer)
    run, access = k if along_k else outer, side.access
    if access is None or not (grain := _grain(access, run)):
        return along_k, 0, False
    return along_k, grain, grain < PER_CHUNK or _ends_inside(access, run.numbers[-1], product.node)


def _grain(access: Access, run: Axes) -> int:
    """Only a whole chunk may overhang its line, and none may run on into the next."""
    fastest = run.numbers[-1]
    if access.layout or access.strides[fastest] != 1 or fastest in varying_axes(access.children):
        return 0
    grain = alignment(access, (stride for axis, stride in enumerate(access.strides) if axis != fastest)) // 2
    if grain < PER_CHUNK or len(run.sizes) > 1:
        grain = gcd(grain, run.sizes[-1])
    return grain if grain >= _FINEST else 0


def _ends_inside(access: Access, axis: int, node: Node) -> bool:
    """Whether the buffer holds all of the last chunk of every line, even where that overhangs the line."""
    sizes = [round_up(size, PER_CHUNK) if k == axis else size for k, size in enumerate(node.sizes)]
    return tuple(sizes) == node.sizes or (not access.step and reach(access, sizes)[1] <= access.storage.high)
