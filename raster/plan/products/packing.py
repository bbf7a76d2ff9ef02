"""Copying the unaligned sides of a large 16-bit product into padded scratch first.

Every tile that uses a side would otherwise realign it again, which costs more than the multiplying.
"""

from math import prod

from raster.plan.axes import picking
from raster.plan.facts import Target
from raster.plan.lanes import by_stride
from raster.plan.nodes import Access, Expr, Load, Mode, Node
from raster.plan.products.recognise import Axes, Product, Side
from raster.plan.products.tensor_cores import PER_CHUNK, candidates
from raster.plan.scratch import temporary
from raster.plan.simplify import simplified

_WORTH_A_LAUNCH = 1 << 28  # multiplications
_MANY_USES = 384  # of each element, which is three tiles
_LINE = 64  # elements in a cache line


def packed_sides(product: Product, target: Target) -> list[Node] | None:
    """The copies and then the product that reads them, or None if it is better to copy nothing."""
    best = next(candidates(product, target), None) if product.multiplications >= _WORTH_A_LAUNCH else None
    if best is None:
        return None
    copies: list[Node] = []
    packed: dict[Expr, Expr] = {}
    for side, operand, own, other in (
        (product.a, best.a, product.m, product.n),
        (product.b, best.b, product.n, product.m),
    ):
        run = product.k if operand.along_k else own
        if not operand.aligned and other.size >= _MANY_USES and _may_pack(side, run, product.node):
            copy, packed[side.value] = _packed(side, run.numbers[0], product.node)
            copies.append(copy)
    node = product.node.rewritten(lambda expr: packed.get(expr, expr))
    return [*map(simplified, copies), simplified(node)] if copies else None


def _may_pack(side: Side, run: Axes, node: Node) -> bool:
    """Gathered matrices and overlapping windows are read where they lie: their copies could be huge."""
    access = side.access
    if access is None or access.lookups or len(run.numbers) > 1 or not access.strides[run.numbers[0]]:
        return False
    return prod(node.sizes[axis] for axis in by_stride(access)) <= access.storage.high - access.storage.low


def _packed(side: Side, fastest: int, node: Node) -> tuple[Node, Load]:
    assert side.access
    axes = [*(axis for axis in reversed(by_stride(side.access)) if axis != fastest), fastest]
    sizes = [node.sizes[axis] for axis in axes]
    unit = _LINE if sizes[-1] > 4 * _LINE else PER_CHUNK
    store = temporary("aligned copy", side.dtype, [*sizes[:-1], -(-sizes[-1] // unit) * unit])
    copy = Node(tuple(sizes), store, picking(axes).expr(side.value), 0, Mode.DISTINCT, origins=node.origins)
    strides = dict(zip(axes, store.strides, strict=True))
    return copy, Load(Access(store.storage, 0, tuple(strides.get(k, 0) for k in range(len(node.sizes)))))
