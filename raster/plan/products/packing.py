"""Copying a side of a product into the layout that its kernel wants.

A constant side is copied once, so any gain is worth having. Of the others, only the unaligned sides of a
large 16-bit product are: every tile that uses one would realign it again, which costs more than multiplying.
The same holds for sides that every tile would round.
"""

from collections.abc import Iterator
from math import prod

from raster.plan.constants.derived import is_constant
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, by_stride
from raster.plan.nests.products import is_for_blas
from raster.plan.nodes import Expr, Load, Node
from raster.plan.products import cublas, direct, tensor_cores, tiles
from raster.plan.products.operands import is_aligned
from raster.plan.products.precision import unrounded
from raster.plan.products.recognise import Axes, Product, Side
from raster.plan.scratch import copied
from raster.plan.simplify import simplified

_WORTH_A_LAUNCH, _WORTH_COMPILING = 1 << 28, 1 << 18  # multiplications
_MANY_USES = 384  # of each element, which is three tiles
_ROWS_ON_CPU = 16  # fewer are better taken as dot products
_LINE = 128  # bytes in a cache line


def packed_sides(product: Product, target: Target) -> list[Node] | None:
    """The copies and then the product that reads them, or None if it is better to copy nothing."""
    copies: list[Node] = []
    packed: dict[Expr, Expr] = {}
    for side, run in _misfits(product, target) if product.multiplications >= _WORTH_COMPILING else ():
        if _may_pack(side, run, product.node):
            copy, packed[side.value] = _packed(side, run.numbers[0], product.node)
            copies.append(copy)
    if not copies:
        return None
    return [*map(simplified, copies), simplified(product.node.rewritten(lambda expr: packed.get(expr, expr)))]


def _misfits(product: Product, target: Target) -> Iterator[tuple[Side, Axes]]:
    """The sides that are worth copying, and the axes along which each should then run."""
    a, b, m, n, k = product.a, product.b, product.m, product.n, product.k
    if not (is_constant(a.value) or is_constant(b.value) or _pays_to_align(product)):
        return  # without ranking any kernels
    if target.kind == "cpu":  # whose nests would gather b an element at a time
        is_turned = b.access and n.numbers and b.access.strides[n.numbers[-1]] != 1
        if is_turned and is_constant(b.value) and m.size >= _ROWS_ON_CPU and not is_for_blas(product, target):
            yield b, n
    elif best := next(tensor_cores.candidates(product, target), None):
        for side, operand, own, other in (a, best.a, m, n), (b, best.b, n, m):
            if not operand.aligned and (is_constant(side.value) or _is_used_often(product, other)):
                yield side, k if operand.along_k else own
    elif direct.suits(product) or cublas.ahead(product, target):
        return
    elif tiled := tiles.candidates(product, target):
        for side, panel, own in (a, tiled[0].a, m), (b, tiled[0].b, n):
            if panel.along_k and is_constant(side.value):  # it would be turned on its way to shared memory
                yield side, own


def _pays_to_align(product: Product) -> bool:
    sides = (product.a, product.m, product.n), (product.b, product.n, product.m)
    return any(
        own.numbers and _is_used_often(product, other) and not is_aligned(side, own, product)
        for side, own, other in sides
    )


def _is_used_often(product: Product, other: Axes) -> bool:
    """Whether a side's copy pays in every call. `other` is the axes along which its elements are reused."""
    return product.multiplications >= _WORTH_A_LAUNCH and other.size >= _MANY_USES


def _may_pack(side: Side, run: Axes, node: Node) -> bool:
    """Gathered matrices and overlapping windows are read where they lie: their copies could be huge."""
    access = unrounded(side).access
    if access is None or access.lookups or len(run.numbers) > 1 or not access.strides[run.numbers[0]]:
        return False
    return prod(node.sizes[axis] for axis in by_stride(access)) <= access.storage.high - access.storage.low


def _packed(side: Side, fastest: int, node: Node) -> tuple[Node, Load]:
    access = unrounded(side).access
    assert access
    axes = [*(axis for axis in reversed(by_stride(access)) if axis != fastest), fastest]
    line = _LINE // side.dtype.itemsize
    unit = line if node.sizes[fastest] > 4 * line else CHUNK // side.dtype.itemsize
    return copied(node, side.value, axes, "aligned copy", unit)
