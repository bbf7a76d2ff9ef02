"""A product whose sides lie in memory as plain strided matrices, which copy engines and libraries need."""

from math import prod
from typing import NamedTuple

from raster.plan.exprs import varying_axes
from raster.plan.nodes import Access
from raster.plan.products.recognise import Product, Side


class Matrix(NamedTuple):
    """One side. Its lines are contiguous, and run either along k or along the side's other axis."""

    access: Access
    along_k: bool
    pitch: int  # elements from one line to the next


class Matrices(NamedTuple):
    a: Matrix
    b: Matrix
    m: int  # the node's axes; k is its last
    n: int
    batch: tuple[int, ...]  # all the others, even those along which only one side moves

    def batches(self, sizes: tuple[int, ...]) -> int:
        return prod([sizes[axis] for axis in self.batch])


def as_matrices(product: Product) -> Matrices | None:
    """A side's lookups may choose its matrix, but nothing within it."""
    if not product.m.numbers or not product.n.numbers or len(product.k.numbers) != 1:
        return None
    m, n, k = product.m.numbers[-1], product.n.numbers[-1], product.k.numbers[0]
    a, b = _matrix(product.a, m, k), _matrix(product.b, n, k)
    if a is None or b is None:
        return None
    return Matrices(a, b, m, n, tuple(axis for axis in range(k) if axis not in (m, n)))


def _matrix(side: Side, own: int, k: int) -> Matrix | None:
    access = side.access
    if access is None or access.layout or varying_axes(access.children) & {own, k}:
        return None
    along_k = access.strides[k] == 1
    step, pitch = (access.strides[axis] for axis in ((k, own) if along_k else (own, k)))
    return Matrix(access, along_k, pitch) if step == 1 and pitch > 0 else None
