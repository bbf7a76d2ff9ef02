"""Products on the CPU: a nest that keeps a block of sums in registers, or NumPy's BLAS."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product as combinations
from math import prod

from raster.ir.dtypes import FLOAT32, FLOAT64
from raster.plan.arithmetic import ceil_div, power_above, power_below
from raster.plan.facts import Target
from raster.plan.launches import Schedule
from raster.plan.nests import general, machine, patches
from raster.plan.nests.accesses import SHORT, axes_by_expr, reads_destination, scattered
from raster.plan.nests.patches import evenly
from raster.plan.nests.schedules import Nest
from raster.plan.nodes import Load, Node, walk
from raster.plan.products.cublas import Cublas, plain_calls
from raster.plan.products.recognise import Axes, Product, Side, as_product

BLAS = "blas"  # a feature of a Target that may use all the cores, as the library will
_REGISTERS = {64: 32, 32: 16}  # by their bytes
_MOST_ROWS, _MOST_VECTORS = 8, 4  # of sums; each row also takes a register for its address
_SUMS_IN_FLIGHT = 8  # fewer take no less time, since each waits for its last term
_FEW_TERMS, _SHORT_SUM = 8, 64
_SHORT_EPILOGUE = 4  # expressions
_DOTS = 4  # columns of sums, where vectors run along k
_PANEL_BYTES, _WIDENED_BYTES = 256 << 10, 64 << 10  # on the stack
_ROWS, _COLUMNS = 120, 256  # in one unit
_DOT_ROWS, _DOT_COLUMNS = 32, 64
_WORTH_TURNING = 8  # rows that share a panel which must be gathered an element at a time
_FEW_ROWS, _PREFETCHED_BYTES = 64, 256 << 10  # up to which a product waits for memory; of one batch
_BLAS_SIDE, _BLAS_WORK = 64, 1 << 22  # multiplications in each matrix


@dataclass(frozen=True)
class ProductNest(Nest):
    """Vectors run along n, and `across` is m. If `staged`, each strip of b is first copied into a panel."""

    height: int = 1  # rows of sums in registers
    vectors: int = 1  # in each row
    widened: int = 0  # room for the unit's rows of a, if they are first converted to the dtype of the sums
    from_registers: bool = False  # the epilogue is repeated for each sum, and some results are stored twice
    batch: int | None = None  # the axis along which to prefetch the next matrices

    @property
    def kernel(self) -> str:
        return "product nest"

    def describe(self, node: Node) -> str:
        return f"{self.height} x {self.vectors * self.lanes} sums in registers" + ", panels" * self.staged


@dataclass(frozen=True)
class DotsNest(Nest):
    """Where both sides are dense along k, or nearly, vectors run that way. The results' run along n."""

    height: int = 1  # rows and columns of sums in registers, each a vector of `terms`
    width: int = 1
    terms: int = 1

    @property
    def kernel(self) -> str:
        return "dots nest"

    def describe(self, node: Node) -> str:
        return f"{self.height} x {self.width} sums in registers, {self.terms} terms at a time"


@dataclass(frozen=True)
class Blas(Cublas):
    """The same description of a call, which `numpy.matmul` makes."""

    kernel = "blas"

    def describe(self, node: Node) -> str:
        return "by NumPy's library"


def candidates(node: Node, target: Target) -> Iterator[Schedule]:
    """For any node, best first. A family is ranked only once it is reached, as most callers take one."""
    product = as_product(node)
    if product is None:
        yield from nest_candidates(node, target)
        return
    blas_leads = is_for_blas(product, target)
    if blas_leads:
        yield from _blas_calls(product, target)
    if patches.suits(product):
        yield from patches.candidates(product, target)
        yield from nest_candidates(node, target)
    else:
        yield from nest_candidates(node, target)
        yield from patches.candidates(product, target)[:1]
    if not blas_leads:
        yield from _blas_calls(product, target)


def is_for_blas(product: Product, target: Target) -> bool:
    sides = [size for axes in (product.m, product.n, product.k) for size in axes.sizes[-1:]]
    is_large = min(sides) >= _BLAS_SIDE and prod(sides) >= _BLAS_WORK
    # On wide vectors our own kernels keep up, and the library's idle threads would spin against ours.
    return is_large and machine.WIDE_VECTORS not in target.features and bool(_blas_calls(product, target))


def _blas_calls(product: Product, target: Target) -> list[Blas]:
    if BLAS not in target.features or product.a.dtype not in (FLOAT32, FLOAT64):
        return []
    return [Blas(x.left, x.right, x.result, x.batches, x.accesses) for x in plain_calls(product)]


def nest_candidates(node: Node, target: Target) -> list[Schedule]:
    others, product = general.candidates(node, target), as_product(node)
    if product is None or not product.m.numbers or not product.n.numbers:
        return others
    nest, dots = _blocked(product, target), _dots(product, target)
    rows, along_n = product.m.sizes[-1], _runs_along(product.b, product.n)
    pays = rows > 1 and nest.lanes > 1 and (along_n or (nest.staged and rows >= _WORTH_TURNING))
    if not pays:
        return [*dots, *others, nest]
    # Adding up a vector's lanes is paid for by the terms, and turning a panel by the rows that share it.
    dots_lead = along_n or product.k.size >= 2 * min(rows, _ROWS)
    return [*dots, nest, *others] if dots_lead else [nest, *dots, *others]


def _runs_along(side: Side, axes: Axes, step: int = 1) -> bool:
    loads = (expr for expr in walk([side.value]) if isinstance(expr, Load))
    return all(abs(load.access.strides[axes.numbers[-1]]) <= step for load in loads)


def _dots(product: Product, target: Target) -> list[DotsNest]:
    node, m, n = product.node, product.m.numbers[-1], product.n.numbers[-1]
    nbytes, k = machine.register_bytes(target), product.k.sizes[-1]
    terms = nbytes // product.fold.dtype.itemsize
    step = min(SHORT, terms // 4)  # columns of b that would leave a vector along n mostly empty
    if k < 2 * terms or not (_runs_along(product.a, product.k) and _runs_along(product.b, product.k, step)):
        return []
    width = min(_DOTS, power_above(node.sizes[n]))
    most = _REGISTERS[nbytes] // 2 // _DOTS
    return [
        DotsNest(
            grid=tuple(range(len(node.outer))),
            work=_work(node),
            inner=n,
            lanes=min(terms, power_below(node.sizes[n])),
            blocks=((m, _DOT_ROWS), (n, _DOT_COLUMNS)),
            across=m,
            tile=(_DOT_ROWS + most, _DOT_COLUMNS),
            height=evenly(node.sizes[m], most),
            width=width,
            terms=terms,
        )
    ]


def _blocked(product: Product, target: Target) -> ProductNest:
    node, m, n = product.node, product.m.numbers[-1], product.n.numbers[-1]
    rows, columns = node.sizes[m], node.sizes[n]
    nbytes, itemsize = machine.register_bytes(target), product.fold.dtype.itemsize
    lanes, along_n = min(nbytes // itemsize, columns), _runs_along(product.b, product.n)
    room = _PANEL_BYTES // (product.k.size * lanes * itemsize) if node.folded == 1 else 0  # for vectors
    most_vectors = _MOST_VECTORS if along_n else min(max(room, 1), _MOST_VECTORS)
    height, vectors = _tile(rows, ceil_div(columns, lanes), most_vectors, _REGISTERS[nbytes])
    width, fixed = vectors * lanes, columns == lanes
    lies_as_a_panel = columns <= width and product.b.dtype == product.fold.dtype
    widened_rows = _widened_rows(product) // height * height
    blocks = {m: min(_ROWS // height * height, widened_rows or _ROWS)}
    if not fixed:
        blocks[n] = _block_of_columns(columns, width, lanes)
    return ProductNest(
        grid=tuple(axis for axis in range(len(node.outer)) if axis != n or not fixed),
        work=_work(node),
        inner=n,
        lanes=lanes,
        blocks=tuple(blocks.items()),
        across=m,
        staged=vectors <= room and (not along_n or (rows > 3 * height and not lies_as_a_panel)),
        tile=(_PANEL_BYTES // (width * itemsize), width),
        fixed=fixed,
        height=height,
        vectors=vectors,
        widened=_WIDENED_BYTES // itemsize if widened_rows else 0,
        from_registers=_finishes_at_once(product),
        batch=_prefetched_batch(product) if columns > width else None,
    )


def _prefetched_batch(product: Product) -> int | None:
    """Strips cross a small matrix's memory in an order that the processor does not foresee."""
    rows, nbytes = product.m.size, product.n.size * product.fold.dtype.itemsize
    is_small = rows <= _FEW_ROWS and (rows + product.k.size) * nbytes <= _PREFETCHED_BYTES
    return product.batch.numbers[-1] if is_small and product.batch.numbers else None


def _finishes_at_once(product: Product) -> bool:
    """Whether the epilogue is so short, and so large a part of the work, that its loops would show."""
    node, n = product.node, product.n.numbers[-1]
    is_short = len(node.exprs) - len(walk([product.fold])) <= _SHORT_EPILOGUE
    varying = axes_by_expr(node)
    is_dense = node.store.strides[n] == 1 and not scattered(node.store, n, varying)
    return is_short and is_dense and product.k.size <= _SHORT_SUM and not reads_destination(node)


def _widened_rows(product: Product) -> int:
    """How many rows of a to convert ahead, where each element would be converted alone for every strip."""
    dtype, terms = product.fold.dtype, product.k.size
    pays = product.a.dtype != dtype and terms >= _FEW_TERMS and _runs_along(product.a, product.k)
    return _WIDENED_BYTES // (terms * dtype.itemsize) if pays and product.node.folded == 1 else 0


def _block_of_columns(columns: int, width: int, lanes: int) -> int:
    """Whole strips. A last block that is narrower than a vector might go an element at a time."""
    lengths = range(_COLUMNS // width * width, 2 * _COLUMNS, width)
    return next((length for length in lengths if not 0 < columns % length < lanes), lengths[0])


def _tile(rows: int, across: int, most_vectors: int, registers: int) -> tuple[int, int]:
    """The rows and vectors of sums that are soonest done with so many rows, each `across` vectors long."""

    def time(tile: tuple[int, int]) -> float:
        height, vectors = tile
        step = max(height * vectors, _SUMS_IN_FLIGHT) + (height + 2 * vectors) / 2  # and the loads
        return ceil_div(rows, height) * ceil_div(across, vectors) * step

    tiles = combinations(range(1, min(rows, _MOST_ROWS) + 1), range(1, min(across, most_vectors) + 1))
    return min(((height, n) for height, n in tiles if (height + 1) * n < registers), key=time)


def _work(node: Node) -> int:
    return machine.work_of(node) // 16
