"""Products on the CPU: a nest that keeps a block of sums in registers, or NumPy's BLAS."""

from dataclasses import dataclass
from math import prod

from raster.ir.dtypes import FLOAT32, FLOAT64
from raster.plan import nests
from raster.plan.facts import Target
from raster.plan.launches import Schedule
from raster.plan.nests import Nest
from raster.plan.nodes import Load, Node, walk
from raster.plan.products.cublas import Cublas, plain_calls
from raster.plan.products.recognise import Product, as_product
from raster.plan.windows import patches

BLAS = "blas"  # a feature of a Target that may use all the cores, as the library will
_ROW_BYTES = 64  # of sums: two of AVX2's sixteen registers
_HEIGHTS = (6, 5, 4)
_PANEL_BYTES = 128 << 10  # on the stack
_ROWS, _COLUMNS = 120, 64  # in one unit
_WORTH_TURNING = 8  # rows that share a panel which must be gathered an element at a time
_BLAS_SIDE, _BLAS_WORK = 64, 1 << 22  # multiplications in each matrix


@dataclass(frozen=True)
class ProductNest(Nest):
    """Vectors run along n, and `across` is m. If `staged`, each strip of b is first copied into a panel."""

    height: int = 1  # rows of sums in registers

    @property
    def kernel(self) -> str:
        return "product nest"

    def describe(self, node: Node) -> str:
        return f"{self.height} x {self.lanes} sums in registers" + (", panels" if self.staged else "")


@dataclass(frozen=True)
class Blas(Cublas):
    """The same description of a call, which `numpy.matmul` makes."""

    kernel = "blas"

    def describe(self, node: Node) -> str:
        return "by NumPy's library"


def candidates(node: Node, target: Target) -> list[Schedule]:
    """For any node, best first."""
    compiled, product = nest_candidates(node, target), as_product(node)
    if product is None:
        return compiled
    patched = patches.candidates(product, target)
    compiled = [*patched, *compiled] if patches.suits(product) else [*compiled, *patched[:1]]
    calls = _blas_calls(product, target)
    return [*calls, *compiled] if is_for_blas(product, target) else [*compiled, *calls]


def is_for_blas(product: Product, target: Target) -> bool:
    sides = [size for axes in (product.m, product.n, product.k) for size in axes.sizes[-1:]]
    return min(sides) >= _BLAS_SIDE and prod(sides) >= _BLAS_WORK and bool(_blas_calls(product, target))


def _blas_calls(product: Product, target: Target) -> list[Blas]:
    if BLAS not in target.features or product.a.dtype not in (FLOAT32, FLOAT64):
        return []
    return [Blas(x.left, x.right, x.result, x.batches, x.accesses) for x in plain_calls(product)]


def nest_candidates(node: Node, target: Target) -> list[Schedule]:
    others, product = nests.candidates(node, target), as_product(node)
    if product is None or not product.m.numbers or not product.n.numbers:
        return others
    nest = _blocked(product)
    rows = node.sizes[product.m.numbers[-1]]
    pays = rows > 1 and nest.lanes >= 4 and (_along_n(product) or (nest.staged and rows >= _WORTH_TURNING))
    return [nest, *others] if pays else [*others, nest]


def _along_n(product: Product) -> bool:
    n = product.n.numbers[-1]
    return all(abs(x.access.strides[n]) <= 1 for x in walk([product.b.value]) if isinstance(x, Load))


def _blocked(product: Product) -> ProductNest:
    node, m, n = product.node, product.m.numbers[-1], product.n.numbers[-1]
    rows, width = node.sizes[m], product.fold.dtype.itemsize
    lanes = min(_ROW_BYTES // width, 1 << node.sizes[n].bit_length() - 1)
    height = rows if rows <= _HEIGHTS[0] else min(_HEIGHTS, key=lambda each: -(-rows // each) * (each + 2))
    fits = node.folded == 1 and product.k.size * lanes * width <= _PANEL_BYTES
    staged = fits and (rows > 3 * height or not _along_n(product))
    # A last block of columns that is narrower than a vector would go an element at a time.
    lengths = range(_COLUMNS, 2 * _COLUMNS, lanes)
    columns = next((x for x in lengths if not 0 < node.sizes[n] % x < lanes), _COLUMNS)
    return ProductNest(
        grid=tuple(range(len(node.outer))),
        work=nests.work_of(node) // 16,
        inner=n,
        lanes=lanes,
        blocks=((m, _ROWS), (n, columns)),
        across=m,
        staged=staged,
        tile=(1 << (product.k.size - 1).bit_length(), lanes),
        height=height,
    )
