"""cuBLAS, as one candidate for a plain dense product."""

from dataclasses import dataclass
from typing import NamedTuple

from raster.ir.dtypes import DType, is_float, widen
from raster.plan.exprs import cast
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, alignment
from raster.plan.nodes import Access, Node
from raster.plan.products.matrices import Matrices, Matrix, as_matrices
from raster.plan.products.recognise import Product

FEATURE = "cublas"  # of a Target on which the library is installed
_MAX_BATCHES = 65_535  # some of its kernels count batches along a grid's short side
_LIMIT = 2**31
# For each item size, where the library overtakes our kernels: the shortest side, and the fewest outputs and
# multiplications. It gets no workspace and so cannot split k: its tiles alone must fill the card.
_WINS_FROM = {2: (256, 1 << 20, 1 << 34), 4: (256, 1 << 20, 1 << 29), 8: (64, 1 << 18, 1 << 27)}


class Operand(NamedTuple):
    """Column-major matrices, as the library sees them. Distances are in elements."""

    dtype: DType
    rows: int
    columns: int
    pitch: int  # between columns
    spacing: int  # between matrices
    alignment: int  # in bytes, of every column
    transposed: bool


@dataclass(frozen=True)
class Cublas:
    """`result = left @ right`. The transposes of our row-major matrices are those, so `left` is our b."""

    left: Operand
    right: Operand
    result: Operand
    batches: int
    accesses: tuple[Access, ...]  # of these three
    kernel = "cublas"
    parts = 1

    def describe(self, node: Node) -> str:
        return f"by the library, summing in {widen(self.left.dtype).name}"


def ahead(product: Product, target: Target) -> list[Cublas]:
    """Where the library is faster than our own kernels."""
    if not _is_large(product):
        return []
    return [call for call in _calls(product, target) if _is_faster(call, product)]


def behind(product: Product, target: Target) -> list[Cublas]:
    return [call for call in _calls(product, target) if not _is_faster(call, product)]


def _is_large(product: Product) -> bool:
    if (itemsize := product.a.dtype.itemsize) not in _WINS_FROM:
        return False
    _, outputs, multiplications = _WINS_FROM[itemsize]
    return product.outputs >= outputs and product.multiplications >= multiplications


def _is_faster(call: Cublas, product: Product) -> bool:
    result, (side, _, _) = call.result, _WINS_FROM[call.left.dtype.itemsize]
    if min(result.rows, result.columns, product.k.size) < side or not _is_large(product):
        return False
    if call.left.dtype.itemsize > 2:
        return True
    # Its fast 16-bit kernels want columns that both start and end between chunks.
    return all(x.alignment == CHUNK and 2 * x.rows % CHUNK == 0 for x in (call.left, call.right, result))


def _calls(product: Product, target: Target) -> list[Cublas]:
    return plain_calls(product) if FEATURE in target.features else []


def plain_calls(product: Product) -> list[Cublas]:
    """The one call that a BLAS would take for the product, or none."""
    if not _is_plain(product):
        return []
    node, matrices = product.node, as_matrices(product)
    if matrices is None or len(matrices.batch) > 1 or node.store.strides[matrices.n] != 1:
        return []
    a, b, m, n, _ = matrices
    k, result = len(node.sizes) - 1, Matrix(node.store, False, node.store.strides[m])
    operands = (
        _operand(node, matrices, b, (k, n) if b.along_k else (n, k), transposed=b.along_k),
        _operand(node, matrices, a, (k, m) if a.along_k else (m, k), transposed=not a.along_k),
        _operand(node, matrices, result, (n, m), transposed=False),
    )
    batches = matrices.batches(node.sizes)
    if batches > _MAX_BATCHES or not all(map(_is_accepted, operands)):
        return []
    return [Cublas(*operands, batches, (b.access, a.access, node.store))]


def _is_plain(product: Product) -> bool:
    node, dtype, result = product.node, product.a.dtype, product.node.store.storage.dtype
    if not is_float(dtype) or product.b.dtype != dtype or product.fold.dtype != widen(dtype):
        return False
    fused = node.guard or node.lookups or node.store.layout or node.value is not cast(product.fold, result)
    return not fused and result in (dtype, widen(dtype))


def _operand(
    node: Node, matrices: Matrices, matrix: Matrix, axes: tuple[int, int], transposed: bool
) -> Operand:
    access, (rows, columns) = matrix.access, (node.sizes[axis] for axis in axes)
    spacing = access.strides[matrices.batch[0]] if matrices.batch else 0
    aligned = alignment(access, [matrix.pitch, spacing])
    return Operand(access.storage.dtype, rows, columns, matrix.pitch, spacing, aligned, transposed)


def _is_accepted(operand: Operand) -> bool:
    return operand.rows <= operand.pitch < _LIMIT and operand.columns < _LIMIT and operand.spacing >= 0
