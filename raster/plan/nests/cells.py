"""Maps with short inner axes on the CPU. A vector holds a cell of several rows, shuffled from each source."""

from dataclasses import dataclass
from math import prod

from raster.plan.arithmetic import power_above
from raster.plan.nests.accesses import is_plain_map, widest
from raster.plan.nests.schedules import Nest
from raster.plan.nodes import Node

_BLOCK = 4096  # points in one unit
_LONG_ROW_BYTES = 32
_SPREAD = 2  # a source's part of a cell may span so many vectors
_FEWEST_POINTS = 1024  # that repay compiling the sizes in


@dataclass(frozen=True)
class CellNest(Nest):
    """A cell is `rows` steps along `across`, and all of each later axis. It is one run of the destination."""

    rows: int = 1

    @property
    def kernel(self) -> str:
        return "cell nest"

    def describe(self, node: Node) -> str:
        return f"cells of {' x '.join(str(length) for length in self.cell(node).values())}"

    def cell(self, node: Node) -> dict[int, int]:
        assert self.across is not None
        return {self.across: self.rows} | dict(list(enumerate(node.sizes))[self.across + 1 :])


def cell_nest(node: Node, work: int, register_bytes: int) -> CellNest | None:
    """With the largest cell that fits a register, if that is two rows or more."""
    sizes = node.sizes
    if len(sizes) < 2 or prod(sizes) < _FEWEST_POINTS or not is_plain_map(node):
        return None
    if sizes[-1] * node.store.storage.dtype.itemsize >= _LONG_ROW_BYTES:
        return None
    lanes = register_bytes // widest(node)
    best, row, spans = None, 1, [1] * len(node.reads)
    for axis in reversed(range(len(sizes))):
        steps = [abs(read.strides[axis]) for read in node.reads]
        fitting = (
            (_SPREAD * lanes - span) // step + 1 for span, step in zip(spans, steps, strict=True) if step
        )
        rows = min(lanes // row, sizes[axis], *fitting) if node.store.strides[axis] == row else 1
        if row * rows > sizes[-1]:
            best = axis, rows, row * rows
        if rows < sizes[axis]:
            break
        row, spans = row * rows, [span + (rows - 1) * step for span, step in zip(spans, steps, strict=True)]
    if best is None:
        return None
    axis, rows, points = best
    blocks = ((axis, _BLOCK // points * rows),)
    return CellNest(
        tuple(range(axis + 1)), work, len(sizes) - 1, power_above(points), blocks, axis, rows=rows
    )
