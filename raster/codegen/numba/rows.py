"""A row chain as a loop nest: a unit goes over its rows once for each fold, and once to store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from raster.codegen.kernel import Word
from raster.codegen.numba.printer import NestPrinter
from raster.ir.dtypes import NAMES
from raster.plan.exprs import varying_axes
from raster.plan.nests.accesses import reads_destination
from raster.plan.nests.schedules import RowsNest
from raster.plan.nodes import Expr, Fold, Load, walk


class RowsPrinter(NestPrinter):
    nest: RowsNest

    def print(self) -> tuple[str, list[Word]]:
        self._kept: dict[Expr, str] = {}  # values that an earlier pass left on the stack
        spreads = not varying_axes([Load(self.node.store)]).isdisjoint(self.fold_axes)
        with self._units(), self._inner_loop():
            for fold in self.node.folds:
                self.scopes.define("v", self._fold_in_registers(fold), None, fold)
            if spreads:
                with self._loops(self.fold_axes, self._covers and not reads_destination(self.node)):
                    self._store()
            else:
                self._store()
        return self.scopes.text(), self.exprs.words

    @contextmanager
    def _loops(self, axes: Sequence[int], repeats: bool = False) -> Iterator[None]:
        with super()._loops(axes, repeats):
            for expr, row in self._kept.items():
                self.scopes.define("v", f"{row}.load(i{self.nest.inner}, 1, lanes)", None, expr)
            yield

    def _accumulate(self, fold: Fold, totals: str, place: str) -> None:
        super()._accumulate(fold, totals, place)
        if fold is self.node.folds[-1] and self.nest.fetches_ahead:
            self._prefetch_next_passes()
        for expr in self.nest.kept:
            if expr not in self._kept and expr in walk([fold]):
                row = self.scopes.define("t", f"k.buffer({NAMES[expr.dtype]!r}, {self.nest.tile[1]})")
                self.scopes.add(f"{row}.store({self.exprs.value(expr)}, i{self.nest.inner}, 1, lanes)")
                self._kept[expr] = row

    def _prefetch_next_passes(self) -> None:
        """Memory would be idle in this pass, so fetch this row's destination and the next row's terms."""
        row = self.nest.grid[-1]
        self._prefetch_lanes([self.node.store], row, 0)
        self._prefetch_lanes(dict.fromkeys(x for x in self.node.reads if x.strides[row]), row, 1)
