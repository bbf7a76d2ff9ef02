"""A product as a loop nest that keeps a few rows of sums in registers."""

from collections.abc import Iterator
from contextlib import contextmanager

from raster.codegen.kernel import Word
from raster.codegen.numba.printer import NestPrinter
from raster.ir.dtypes import NAMES
from raster.plan.exprs import cast
from raster.plan.nests_products import ProductNest
from raster.plan.products.recognise import Product, product_of


class ProductPrinter(NestPrinter):
    """From the outside in: units, strips of columns, blocks of rows, k, and the rows of a block."""

    nest: ProductNest

    def print(self) -> tuple[str, list[Word]]:
        product, m, height = product_of(self.node), self.nest.across, self.nest.height
        assert m is not None
        with self._units(), self._early_guard(), self._inner_loop():
            panel = self._panel(product) if self.nest.staged else None
            with self.scopes.nested(f"for top in k.range(lo{m}, hi{m}, {height})"):
                sums = self._sums(product, panel)
                with self.scopes.nested(f"for i{m} in k.range(top, k.least(top + {height}, hi{m}))", [m]):
                    place = f"(i{m} - top) * {self.nest.lanes}, 1, lanes"
                    self.scopes.define("v", f"{sums}.load({place})", None, product.fold)
                    self._store()
        return self.scopes.text(), self.exprs.words

    def _buffer(self, product: Product, rows: int) -> str:
        return self.scopes.define("t", f"k.buffer({NAMES[product.fold.dtype]!r}, {rows * self.nest.lanes})")

    @property
    def _in_panel(self) -> str:
        return f"i{self.fold_axes[0]} * {self.nest.lanes}, 1, lanes"

    def _panel(self, product: Product) -> str:
        """The strip of b, widened and dense, for all the unit's rows to share."""
        panel = self._buffer(product, self.nest.tile[0])
        with self._loops(self.fold_axes):
            b = self.exprs.value(cast(product.b.value, product.fold.dtype))
            self.scopes.add(f"{panel}.store({b}, {self._in_panel})")
        return panel

    def _sums(self, product: Product, panel: str | None) -> str:
        """They are copied out at the end, since LLVM keeps in registers only what fixed indices reach."""
        dtype, place = product.fold.dtype, f"row * {self.nest.lanes}, 1, lanes"
        held, results = (self._buffer(product, self.nest.height) for _ in range(2))
        with self._rows():
            self.scopes.add(f"{held}.store({self.exprs.value(product.fold.start)}, {place})")
        with self._loops(self.fold_axes):
            b = f"{panel}.load({self._in_panel})" if panel else self.exprs.value(cast(product.b.value, dtype))
            b = self.scopes.define("v", b, None)
            with self._rows():
                a = self.exprs.value(cast(product.a.value, dtype))
                self.scopes.add(f"{held}.store(k.multiply_add({a}, {b}, {held}.load({place})), {place})")
        with self._rows():
            self.scopes.add(f"{results}.store({held}.load({place}), {place})")
        return results

    @contextmanager
    def _rows(self) -> Iterator[None]:
        """Unrolled. Past the end of the unit, its last row is computed again."""
        m = self.nest.across
        assert m is not None
        rows = f"k.least(top + n, hi{m} - 1) for n in range({self.nest.height})"
        with self.scopes.nested(f"for row, i{m} in enumerate({rows})", [m]):
            yield
