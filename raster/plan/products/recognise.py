"""Recognising a node as matrix products: for each batch, `epilogue(sum over k of a[m, k] * b[k, n])`.

Nothing here looks at commands. A side is any elementwise expression and each role may have several axes,
so a contraction of tensors is a product, and so is a convolution, whose `a` is a masked load.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

from raster.ir.dtypes import DType
from raster.plan.exprs import varying_axes
from raster.plan.nodes import Access, Apply, Expr, Fold, Load, Mode, Node
from raster.plan.once import once

# For functions of a node or a product, about which staging and scheduling ask several times running.
remembered = lru_cache(maxsize=8)


class Axes(NamedTuple):
    """The node's axes that play one role, outermost first. Positions along them count in C order."""

    numbers: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        """1 where there are none."""
        return prod(self.sizes)


class Side(NamedTuple):
    """One factor. The fold multiplies `cast(value, fold.dtype)`."""

    value: Expr

    @property
    def dtype(self) -> DType:
        """Before widening."""
        return self.value.dtype

    @property
    def access(self) -> Access | None:
        """Where the side lies, if it is one load and no arithmetic. It may have lookups or a layout."""
        return self.value.access if isinstance(self.value, Load) else None


@dataclass(frozen=True, eq=False)
class Product:
    """Whatever surrounds `fold` in the node is the epilogue."""

    node: Node
    fold: Fold
    a: Side  # never varies along n
    b: Side  # never varies along m
    batch: Axes  # the parallel axes along which both sides vary, or neither
    m: Axes
    n: Axes  # the sides are named so that, of m and n, the store runs faster along n
    k: Axes  # the node's fold axes

    @once
    def outputs(self) -> int:
        return self.batch.size * self.m.size * self.n.size

    @once
    def multiplications(self) -> int:
        return self.outputs * self.k.size


@remembered
def as_product(node: Node) -> Product | None:
    """The simplified node as a product, unless it is none or no element of either side is used twice."""
    if len(node.folds) != 1 or node.mode is not Mode.DISTINCT or not node.folded:
        return None
    fold, body = node.folds[0], node.folds[0].body
    if fold.op != "add" or not (isinstance(body, Apply) and body.op == "multiply"):
        return None

    a, b = (Side(_before_widening(factor)) for factor in body.args)
    outer = set(range(len(node.outer)))
    along_a, along_b = (varying_axes([side.value]) & outer for side in (a, b))
    m, n = along_a - along_b, along_b - along_a
    if not m and not n:
        return None
    if max(m | n) in m:
        a, b, m, n = b, a, n, m

    def axes(numbers: set[int]) -> Axes:
        return Axes(tuple(sorted(numbers)), tuple(node.sizes[axis] for axis in sorted(numbers)))

    k = set(range(len(outer), len(node.sizes)))
    return Product(node, fold, a, b, axes(outer - m - n), axes(m), axes(n), axes(k))


def product_of(node: Node) -> Product:
    """For a node that was given a product kernel."""
    product = as_product(node)
    assert product is not None
    return product


def _before_widening(factor: Expr) -> Expr:
    if isinstance(factor, Apply) and factor.op == "cast":
        (source,) = factor.args
        if source.dtype.itemsize < factor.dtype.itemsize:
            return source
    return factor
