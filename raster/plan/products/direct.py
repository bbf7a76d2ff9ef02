"""Tiny and skinny products: threads multiply straight from memory, and the cache serves what they share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from raster.plan.arithmetic import ceil_div, power_below
from raster.plan.facts import Target
from raster.plan.nodes import Node
from raster.plan.products.blocks import affordable, reads_of, run_width, running_along
from raster.plan.products.recognise import Axes, Product, product_of

_THREADS, _FEW_THREADS = 256, 32
_BUSY_THREADS = 1024  # on each processor
_TINY = 16  # rows and columns
_TALL, _LONG_ROW = 64, 128  # rows, and terms
_TOTAL_BYTES = 128  # of a thread's sums
_FACTOR_BYTES = 512  # of the factors that it holds at once
_FEW_SLICES = 8
_FEWEST_TERMS = 16  # that are worth a slice of their own
_ALONG_K, _ALONG_N = 32, 8  # threads that should read along a row together


class Share(NamedTuple):
    """What a thread takes along m, n or k: `runs` runs of `width` neighbours."""

    width: int
    runs: int

    @property
    def size(self) -> int:
        return self.width * self.runs

    def takers(self, axes: Axes) -> int:
        """How many such shares cover the axes."""
        return ceil_div(axes.size, self.size)


@dataclass(frozen=True)
class DirectProduct:
    """An item is a block of outputs. `slices` threads share its terms, and add up through shared memory."""

    rows: Share
    columns: Share
    depth: Share  # in each turn
    slices: int
    slices_adjoin: bool  # neighbouring threads take one item's slices, not one slice of neighbouring items
    threads: int
    total_bytes: int
    kernel = "direct product"
    parts = 1

    @property
    def shared_bytes(self) -> int:
        totals = self.rows.size * self.columns.size
        return self.threads * totals * self.total_bytes if self.slices > 1 else 0

    def items(self, product: Product) -> int:
        return product.batch.size * self.rows.takers(product.m) * self.columns.takers(product.n)

    def turns(self, product: Product) -> int:
        return ceil_div(self.depth.takers(product.k), self.slices)

    def groups(self, node: Node) -> int:
        return ceil_div(self.items(product_of(node)) * self.slices, self.threads)

    def describe(self, node: Node) -> str:
        sliced = f", k in {self.slices} slices" if self.slices > 1 else ""
        return f"{self.rows.size}x{self.columns.size} outputs to a thread{sliced}"


def suits(product: Product) -> bool:
    """Whether so little is reused that staging it in shared memory would not pay."""
    m, n = product.m.size, product.n.size
    return min(m, n) <= _TINY // 2 or max(m, n) <= _TINY


def takes_many_loads(product: Product) -> bool:
    """Whether threads that read along many rows of `a` would each load too much of `b` as well.

    Or, where the rows are just too short to share, whether each load would reach a cache line of its own.
    """
    m, k, n = product.m.size, product.k.size, product.n.size
    is_large = m >= _TALL and (k >= _LONG_ROW or _FEWEST_TERMS < k < 2 * _FEWEST_TERMS) and n > _TINY // 4
    return is_large and product.a.dtype.itemsize == 4 and _runs_along_k(product)


def candidates(product: Product, target: Target) -> Iterator[DirectProduct]:
    rows, columns = _block(product)
    outputs, width = rows.size * columns.size, product.fold.dtype.itemsize
    threads = power_below(min(_THREADS, target.max_threads, target.shared_bytes // (outputs * width)))
    depth = _depth(product, rows.size + columns.size)
    whole = DirectProduct(rows, columns, depth, 1, _runs_along_k(product), threads, width)

    best = _best_slices(product, target, whole)
    for slices in dict.fromkeys([best, 1 if best > 1 else min(4, power_below(depth.takers(product.k)))]):
        schedule = _sliced(product, whole, slices)
        factors = schedule.depth.size * (rows.size + columns.size)
        if affordable(product, target, factors, schedule.turns(product), outputs):
            yield schedule


def _best_slices(product: Product, target: Target, whole: DirectProduct) -> int:
    """Slices fill an idle device, and let neighbours read along k together where the larger side runs so."""
    wanted, most = _BUSY_THREADS * target.processors // whole.items(product), whole.threads
    if whole.slices_adjoin:
        wanted = max(wanted, _ALONG_K)
    else:
        most //= min(power_below(whole.columns.takers(product.n)), _ALONG_N)
    return power_below(min(wanted, most, product.k.size // _FEWEST_TERMS))


def _sliced(product: Product, whole: DirectProduct, slices: int) -> DirectProduct:
    if whole.rows.size * whole.columns.size > 4 and slices <= _FEW_SLICES:
        # Threads that hold many sums fit a processor better in smaller workgroups.
        whole = replace(whole, threads=min(whole.threads, _THREADS // 2))
    if slices == 1 and _reads_many_chunks(product, whole):
        return replace(whole, threads=min(whole.threads, _FEW_THREADS))
    if slices == 1:
        return whole
    width = whole.depth.width
    if not whole.slices_adjoin and whole.columns.takers(product.n) < _ALONG_N:
        width = min(width, 2)  # the rows are short, so neighbouring slices should share their cache lines
    most = max(min(whole.depth.size, product.k.size // slices), width)
    return replace(whole, depth=_share(product.k, width, power_below(most)), slices=slices)


def _reads_many_chunks(product: Product, whole: DirectProduct) -> bool:
    """Whether tiny products are read in so many chunks that the smallest workgroups measure fastest."""
    is_tiny = max(product.m.size, product.n.size) <= _TINY <= product.k.size
    return is_tiny and product.a.dtype.itemsize == 4 == whole.depth.width and whole.rows.size > 2


def _block(product: Product) -> tuple[Share, Share]:
    """A thread takes much of the short side, so that the long one is read few times."""
    m, n = product.m, product.n
    most = _TOTAL_BYTES // product.fold.dtype.itemsize
    down = min(run_width(reads_of(product.a), m), most // 4)
    across = min(run_width([*reads_of(product.b), product.node.store], n), most // max(down, 4))
    if max(m.size, n.size) <= _TINY:
        rows, columns = ceil_div(m.size, 4), 4
    elif m.size <= n.size:
        rows, columns = min(8, most // across), min(m.size, 4)
    else:
        rows, columns = min(n.size, 4), min(8, most // max(down, 4))
    return _share(m, down, rows), _share(n, across, columns)


def _share(axes: Axes, width: int, most: int) -> Share:
    """Up to `most`, or one run; less where that wastes less of the last share."""
    runs = axes.size // width
    takers = ceil_div(runs, max(most // width, 1))
    return Share(width, ceil_div(runs, takers))


def _depth(product: Product, factors_in_a_term: int) -> Share:
    most = power_below(min(_FACTOR_BYTES // product.fold.dtype.itemsize // factors_in_a_term, 16))
    width = min(run_width([*reads_of(product.a), *reads_of(product.b)], product.k), most)
    return _share(product.k, width, most)


def _runs_along_k(product: Product) -> bool:
    larger = product.a if product.m.size > product.n.size else product.b
    return bool(running_along(reads_of(larger), product.k))
