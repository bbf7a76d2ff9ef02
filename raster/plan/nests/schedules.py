"""The CPU's schedules: all that the printer is told about a loop nest."""

from dataclasses import dataclass
from math import prod

from raster.plan.arithmetic import ceil_div
from raster.plan.nodes import Expr, Node


@dataclass(frozen=True)
class Nest:
    """Threads share the points of `grid`, each a unit of work; the other loops run inside a unit."""

    grid: tuple[int, ...]  # parallel axes, outermost first; a unit takes all of any other
    work: int  # roughly the bytes that could be moved in the same time
    inner: int | None = None  # the axis that vectors run along; it may be a fold axis
    lanes: int = 1
    blocks: tuple[tuple[int, int], ...] = ()  # (axis, length): the grid steps these a block at a time
    across: int | None = None  # a second blocked axis, along which another operand is fast
    staged: bool = False  # such operands are first turned into tiles
    tile: tuple[int, int] = (1, 1)  # the room for a tile or a row of totals; no block is longer
    unrolled: int | None = None  # a short axis inside the inner one
    interleaved: bool = False  # the two together are one run of the destination
    uncached: bool = False  # stores go around the cache, which saves reading each line first
    row_of_totals: bool = False  # the fold axes go outside the inner axis
    ahead: tuple[int, int, int] | None = (
        None  # to prefetch looked-up rows: the axis, how far, and their bytes
    )
    fixed: bool = False  # the inner axis's size is compiled in, so its last vector may have any length
    wide: int = 0  # lanes that take several of a fold's short rows at once
    parts = 1

    @property
    def kernel(self) -> str:
        return "nest" if self.across is None else "tiled nest"

    def describe(self, node: Node) -> str:
        words = [f"{self.lanes} lanes along axis {self.inner}" if self.lanes > 1 else "scalar"]
        if self.blocks:
            words.append("blocks of " + " x ".join(str(min(n, node.sizes[axis])) for axis, n in self.blocks))
        if self.unrolled is not None:
            words.append(f"axis {self.unrolled} unrolled")
        if self.wide:
            words.append(f"{self.wide // self.lanes} rows at a time")
        if self.ahead:
            words.append("prefetched rows")
        if self.uncached:
            words.append("uncached stores")
        return ", ".join(words)

    def counts(self, node: Node) -> list[int]:
        blocks = dict(self.blocks)
        return [ceil_div(node.sizes[axis], blocks.get(axis, 1)) for axis in self.grid]

    def units(self, node: Node) -> int:
        return prod(self.counts(node))


@dataclass(frozen=True)
class OwnedNest(Nest):
    """For a scatter in order. Each unit reads all the indices, and stores only the rows that it owns."""

    owners: int = 1
    shift: int = 0  # indices that differ only in so many low bits have one owner

    @property
    def kernel(self) -> str:
        return "scatter nest"

    def describe(self, node: Node) -> str:
        return f"{super().describe(node)}, rows dealt among {self.owners}"

    def counts(self, node: Node) -> list[int]:
        return [self.owners, *super().counts(node)]


class ScanNest(Nest):
    @property
    def kernel(self) -> str:
        return "scan"

    def describe(self, node: Node) -> str:
        return f"{node.sizes[-1]} steps, {super().describe(node)}"


class RunningNest(ScanNest):
    """For a scan in the form of a Running, whose vectors may therefore run along time."""


@dataclass(frozen=True)
class RowsNest(Nest):
    """For Mode.ROWS: a unit finishes its rows while they are in the cache."""

    kept: tuple[Expr, ...] = ()  # costly values that a fold leaves on the stack for later passes
    fetches_ahead: bool = False  # the last fold prefetches for the passes that follow it

    @property
    def kernel(self) -> str:
        return "rows"

    def describe(self, node: Node) -> str:
        return f"{len(node.folds)} fold{'s' * (len(node.folds) > 1)}, {super().describe(node)}"
