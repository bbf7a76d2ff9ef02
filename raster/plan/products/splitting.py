"""Splitting any k in two launches, for a gathered product, which has none to spare for a remainder."""

from math import gcd

from raster.plan.axes import Remap, picking
from raster.plan.exprs import apply, constant, where
from raster.plan.nodes import Expr, Fold, Index, Load, Mode, Node
from raster.plan.products.operands import PER_CHUNK
from raster.plan.rewriting import with_replaced
from raster.plan.scratch import temporary
from raster.plan.simplify import simplified


def in_two_launches(node: Node, split: list[Node], parts: int) -> list[Node]:
    """`split` is the node in about so many parts. A gathered node gets two launches if that is fewer."""
    fits = len(split) <= 2 or not node.lookups or node.folded > 1
    return split if fits else _in_equal_parts(node, parts)


def _in_equal_parts(node: Node, parts: int) -> list[Node]:
    """Folds of so many equal parts of the one fold axis, and their total, which takes what is left over."""
    rank, (fold,), terms = len(node.outer), node.folds, node.sizes[-1]
    granule = gcd(terms, PER_CHUNK) if terms >= parts * PER_CHUNK else 1  # to keep the parts aligned
    length = terms // (parts * granule) * granule
    sums = temporary("partial folds", fold.dtype, [parts, *node.outer])
    sums = sums._replace(strides=(*sums.strides[1:], sums.strides[0]))

    cut = Remap((*picking(range(rank)).moves, ((rank, length),), ((rank, 1),)))
    store = sums._replace(strides=(*sums.strides, 0))
    writer = Node((*node.outer, parts, length), store, cut.expr(fold), 1, Mode.DISTINCT, origins=node.origins)

    body: Expr = Load(sums)
    for end in range(terms, parts * length, -parts):
        body = apply(fold.op, body, _left_over(fold, rank, end - parts, parts * length))
    total = Fold(fold.op, fold.start, body)
    reader = with_replaced(node, fold, total, sizes=(*node.outer, parts))
    return [simplified(writer), simplified(reader)]


def _left_over(fold: Fold, axis: int, first: int, taken: int) -> Expr:
    """The terms from `first` on, with the fold's identity in place of those before number `taken`."""
    term = picking(range(axis + 1), ((axis, first),)).expr(fold.body)
    number = Index(first, (*[0] * axis, 1), 0)
    return where(apply("less", number, constant(taken, number.dtype, literal=False)), fold.start, term)
