"""A map as a loop nest over cells, each of which is several short rows in one vector."""

from collections.abc import Mapping
from itertools import product
from math import prod

from raster.codegen.kernel import Word
from raster.codegen.numba.expressions import ExpressionPrinter
from raster.codegen.numba.printer import NestPrinter
from raster.plan.nests.cells import CellNest
from raster.plan.nodes import Access, Load


class CellPrinter(NestPrinter):
    """The last cell along its axis steps back to end there."""

    nest: CellNest

    def print(self) -> tuple[str, list[Word]]:
        cell, lanes = self.nest.cell(self.node), self.nest.lanes
        (axis, rows), *_ = cell.items()
        whole, points = list(cell)[1:], prod(cell.values())
        with (
            self._units(),
            self.scopes.nested(f"for {' '.join(f'i{x},' for x in whole)} in [{[0] * len(whole)}]", whole),
            self.scopes.nested(f"for top in k.range(lo{axis}, hi{axis}, {rows})", [axis]),
        ):
            self.scopes.add(f"i{axis} = k.least(top, {self._size(axis)} - {rows})")
            for read in self.node.reads:
                load_cell(self.exprs, read, cell, lanes)
            value = f"{self.exprs.value(self.node.value)}.spread({lanes}).part(0, {points})"
            array, offset, _, _ = self.exprs.place(self.node.store)
            self.scopes.add(f"{array}.store({value}, {offset}, 1, {points})")
        return self.scopes.text(), self.exprs.words


def load_cell(exprs: ExpressionPrinter, access: Access, cell: Mapping[int, int], lanes: int) -> None:
    """Define the load as a vector over a box of these lengths, in C order from the present coordinates."""
    steps = ([i * access.strides[axis] for i in range(length)] for axis, length in cell.items())
    places, load = [sum(point) for point in product(*steps)], Load(access)
    low = min(places)
    if low == max(places):
        return
    order = [place - low for place in places] + [0] * (lanes - len(places))
    array, offset, _, _ = exprs.place(access)
    exprs.scopes.define("v", f"{array}.load_lanes({offset} + {low}, {order})", exprs.varying[load], load)
