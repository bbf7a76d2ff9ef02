"""A product as a loop nest that keeps a block of sums in registers."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from raster.codegen.kernel import Word
from raster.codegen.numba.printer import NestPrinter
from raster.ir.dtypes import NAMES
from raster.plan.arithmetic import power_below
from raster.plan.exprs import cast
from raster.plan.nests.accesses import reads_destination
from raster.plan.nests.products import DotsNest, ProductNest
from raster.plan.nests.schedules import Nest
from raster.plan.nodes import Expr, Load, Node, Storage, walk
from raster.plan.products.recognise import product_of


class _BlockPrinter(NestPrinter):
    """Sums go from `held` to `results`, since LLVM keeps in registers only what fixed indices reach."""

    nest: ProductNest | DotsNest

    def __init__(self, node: Node, nest: Nest, arena: Mapping[Storage, int]) -> None:
        super().__init__(node, nest, arena)
        product = product_of(node)
        self.m, self.n, self.k = product.m.numbers[-1], product.n.numbers[-1], self.fold_axes[-1]
        self.dtype, self.start = product.fold.dtype, product.fold.start
        self.a, self.b = (cast(side.value, self.dtype) for side in (product.a, product.b))

    def _buffer(self, name: str, count: int) -> None:
        self.scopes.add(f"{name} = k.buffer({NAMES[self.dtype]!r}, {count})")

    def _blocks_of_rows(self) -> AbstractContextManager[None]:
        return self.scopes.nested(f"for top in k.range(lo{self.m}, hi{self.m}, {self.nest.height})")

    def _rows(self) -> AbstractContextManager[None]:
        """Unrolled. Past the end of the unit, its last row is computed again."""
        rows = f"k.least(top + n, hi{self.m} - 1) for n in range({self.nest.height})"
        return self.scopes.nested(f"for row, i{self.m} in enumerate({rows})", [self.m])

    def _store_result(self, place: str) -> None:
        self.scopes.define("v", f"results.load({place}, 1, lanes)", None, self.fold)
        self._store()


class ProductPrinter(_BlockPrinter):
    """From the outside in: units, strips of columns, blocks of rows, k, and the rows of a block."""

    nest: ProductNest

    def print(self) -> tuple[str, list[Word]]:
        nest, n = self.nest, self.n
        depth, width = nest.tile
        self._pitch = width + nest.lanes  # a last vector steps back, perhaps to before its strip
        self._buffer("held", nest.height * width)
        self._buffer("results", nest.height * self._pitch)
        with self._units(), self._early_guard():
            if nest.widened:
                self._buffer("widened", nest.widened)
                self._widen()
            with self.scopes.nested(f"for left in k.range(lo{n}, hi{n}, {width})"):
                if nest.staged:
                    self._buffer("panel", depth * width)
                    with self._loops(self.fold_axes), self._columns():
                        self.scopes.add(f"panel.store({self.exprs.value(self.b)}, {self._in_panel})")
                        self._prefetch_next_batch(self.b)
                with self._blocks_of_rows():
                    self._multiply()
                    if nest.from_registers:
                        self._finish_unrolled()
                    else:
                        self._finish()
        return self.scopes.text(), self.exprs.words

    @property
    def _in_held(self) -> str:
        return f"(row * {self.nest.vectors} + column) * lanes, 1, lanes"

    @property
    def _in_panel(self) -> str:
        return f"(i{self.k} * {self.nest.vectors} + column) * lanes, 1, lanes"

    @property
    def _in_widened(self) -> str:
        return f"(i{self.m} - lo{self.m}) * {self._size(self.k)} + i{self.k}"

    @contextmanager
    def _columns(self) -> Iterator[None]:
        """Unrolled. Past the end of the unit, a vector steps back to end there."""
        lanes = self.nest.lanes
        starts = f"k.least(left + n * {lanes}, hi{self.n} - {lanes}) for n in range({self.nest.vectors})"
        self.scopes.add(f"lanes = {lanes}")
        with self.scopes.nested(f"for column, i{self.n} in enumerate({starts})", [self.n]):
            yield

    def _prefetch_next_batch(self, expr: Expr) -> None:
        if (axis := self.nest.batch) is not None:
            accesses = (x.access for x in walk([expr]) if isinstance(x, Load))
            self._prefetch_lanes((x for x in accesses if x.strides[axis]), axis, 1)

    def _widen(self) -> None:
        m, lanes = self.m, min(16, power_below(self.node.sizes[self.k]))
        with (
            self.scopes.nested(f"for i{m} in k.range(lo{m}, hi{m})", [m]),
            self._along(self.k, lanes),
            self._vectors(self.k, f"0, {self._size(self.k)}", overlap=True),
        ):
            self.scopes.add(f"widened.store({self.exprs.value(self.a)}, {self._in_widened}, 1, lanes)")

    def _multiply(self) -> None:
        nest, held = self.nest, self._in_held
        with self._rows(), self._columns():
            self.scopes.add(f"held.store({self.exprs.value(self.start)}, {held})")
            self._prefetch_next_batch(Load(self.node.store))
        with self._loops(self.fold_axes):
            self.scopes.add("bs = []")
            with self._columns():
                if not nest.staged:
                    self._prefetch_next_batch(self.b)
                b = f"panel.load({self._in_panel})" if nest.staged else self.exprs.value(self.b)
                self.scopes.add(f"bs.append({b})")
            with self._rows():
                a = f"widened.load({self._in_widened})" if nest.widened else self.exprs.value(self.a)
                total = f"k.multiply_add({self.scopes.define('v', a, None)}, b, held.load({held}))"
                self.scopes.add(f"for column, b in enumerate(bs): held.store({total}, {held})")

    def _finish_unrolled(self) -> None:
        with self._rows(), self._columns():
            self.scopes.define("v", f"held.load({self._in_held})", None, self.fold)
            self._store()

    def _finish(self) -> None:
        nest, m, n = self.nest, self.m, self.n
        with self._rows(), self._columns():
            place = f"row * {self._pitch} + i{n} - left + lanes"
            self.scopes.add(f"results.store(held.load({self._in_held}), {place}, 1, lanes)")
        overlap = not reads_destination(self.node)
        first = f"k.least(left, hi{n} - {nest.lanes})" if overlap else "left"
        with (
            self.scopes.nested(f"for i{m} in k.range(top, k.least(top + {nest.height}, hi{m}))", [m]),
            self._vectors(n, f"{first}, k.least(left + {nest.tile[1]}, hi{n})", overlap),
        ):
            self._store_result(f"(i{m} - top) * {self._pitch} + i{n} - left + {nest.lanes}")


class DotsPrinter(_BlockPrinter):
    """From the outside in: units, a few columns, a few rows, and k. The unit's results are stored last."""

    nest: DotsNest

    def print(self) -> tuple[str, list[Word]]:
        nest, m, n = self.nest, self.m, self.n
        rows, pitch = nest.tile
        self._buffer("held", nest.height * nest.width * nest.terms)
        self._buffer("results", rows * pitch)
        with self._units(), self._early_guard():
            with (
                self.scopes.nested(f"for left in k.range(lo{n}, hi{n}, {nest.width})"),
                self._blocks_of_rows(),
            ):
                self._multiply()
            with self.scopes.nested(f"for i{m} in k.range(lo{m}, hi{m})", [m]), self._inner_loop():
                self._store_result(f"(i{m} - lo{m}) * {pitch} + i{n} - lo{n}")
        return self.scopes.text(), self.exprs.words

    def _multiply(self) -> None:
        nest, m, n = self.nest, self.m, self.n
        held, each = f"(row * {nest.width} + column) * {nest.terms}, 1", f"for column in range({nest.width})"
        with self._rows():
            self.scopes.add(f"{each}: held.store({self.exprs.value(self.start)}, {held}, {nest.terms})")
        with self._along(self.k, nest.terms), self._loops(self.fold_axes, repeats=True):
            self.scopes.add("bs = []")
            columns = f"[k.least(left + column, hi{n} - 1) {each}]"
            with self.scopes.nested(f"for i{n} in {columns}", [n]):
                self.scopes.add(f"bs.append({self._if_new(self.b, '0')})")
            with self._rows():
                a = self.scopes.define("v", self._if_new(self.a, "-0.0"), None)
                total = f"k.multiply_add({a}, b, held.load({held}, {nest.terms}))"
                self.scopes.add(f"for column, b in enumerate(bs): held.store({total}, {held}, {nest.terms})")
        with self._rows():
            totals = f"k.totals([held.load({held}, {nest.terms}) {each}])"
            place = f"(top + row - lo{m}) * {nest.tile[1]} + left - lo{n}"
            self.scopes.add(f"results.store({totals}, {place}, 1, {nest.width})")

    def _if_new(self, factor: Expr, zero: str) -> str:
        """Both factors of a repeated term are zeroed, since either may be infinite."""
        value = self.exprs.value(factor)
        return f"{value} if new is None else k.where(new, {value}, {zero})"
