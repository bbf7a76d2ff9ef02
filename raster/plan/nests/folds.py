"""The nests of a fold, and of a chain of folds along a row."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raster.ir.dtypes import is_integer
from raster.ir.ops import OPS
from raster.plan.arithmetic import power_below
from raster.plan.exprs import cast, identity
from raster.plan.nests.accesses import (
    SHORT,
    axes_by_expr,
    one_run,
    scattered,
)
from raster.plan.nests.machine import (
    STREAMS,
    VECTOR_BYTES,
)
from raster.plan.nests.schedules import Nest, RowsNest
from raster.plan.nests.vectors import Nests
from raster.plan.nodes import Access, Apply, Expr, Fold, Mode, Node, walk

_CLOSE, _CLOSE_BYTES = 4, 16  # up to either stride, shuffling beats a vector along the short axis
_NEAREST_CACHE_BYTES = 32 << 10
# Terms of a chain: that stay in the cache, if they are neighbours or a line each; and that fit on the stack.
_CACHED_ROW, _CACHED_COLUMN, _KEPT_ROW = 1 << 18, 256, 1 << 14
_MOST_TERMS = 16_384  # to one lane, which keeps a float32 sum's rounding error small


def narrowed(node: Node) -> Node:
    """The node with each minimum or maximum of small integers taken before they are widened, not after."""

    def change(expr: Expr) -> Expr:
        match expr:
            case Fold("minimum" | "maximum" as op, _, Apply("cast", (term,), wide)) if (
                is_integer(term.dtype) and is_integer(wide) and np.can_cast(term.dtype, wide)
            ):
                return cast(Fold(op, identity(op, term.dtype), term), wide)
        return expr

    return node.rewritten(change) if node.mode is Mode.DISTINCT and node.folds else node


def _reused(chain: Node) -> tuple[Expr, ...]:
    """The last costly op of a fold's terms that the stored value uses too."""
    stored = {chain.value}
    for expr in reversed(chain.exprs):
        if expr in stored and not isinstance(expr, Fold):
            stored.update(expr.children)
    varying = axes_by_expr(chain)
    both = (expr for expr in walk(chain.folds) if expr in stored and len(chain.outer) in varying[expr])
    return tuple(e for e in both if isinstance(e, Apply) and e.op in OPS and OPS[e.op].cost > 4)[-1:]


class FoldNests(Nests):
    def ranked(self) -> list[Nest]:
        return [self._several_rows(self.in_whole_rows(nest)) for nest in (*self._general(), self.scalar())]

    def rows(self) -> Iterator[RowsNest]:
        """None unless the best way to fold would find its terms in the cache again."""
        node, terms = self.node, self.node.fold_steps
        for nest in (self.in_whole_rows(nest) for nest in self._general() if not nest.row_of_totals):
            along = nest.inner not in self.axes
            if terms > (min(_CACHED_ROW, _MOST_TERMS * nest.lanes) if along else _CACHED_COLUMN):
                return
            kept = _reused(node) if along and node.folded == 1 and terms <= _KEPT_ROW else ()
            ahead = along and bool(self.axes) and len(node.folds) > 1 and not nest.fixed
            shape = (nest.grid, nest.work, nest.inner, nest.lanes, nest.blocks)
            yield RowsNest(*shape, tile=(1, _KEPT_ROW), fixed=nest.fixed, kept=kept, fetches_ahead=ahead)

    def _general(self) -> Iterator[Nest]:
        node = self.node
        fold_axes = range(len(self.axes), len(node.sizes))
        choices = [*self.axes[-1:], *reversed(fold_axes), *reversed(self.axes[:-1])]
        widest = max([*self.itemsizes[1:], *(fold.dtype.itemsize for fold in node.folds)])
        for axis in sorted(choices, key=self._step_cost)[:2]:
            lanes = self._fitted(4 * VECTOR_BYTES // widest, axis)  # four sums in flight
            if axis in fold_axes:
                yield Nest(self.axes, self.work, axis, lanes)
                continue
            nest = self._along(axis)
            nest = replace(nest, lanes=lanes if nest.lanes > 1 else 1)
            in_row = replace(nest, row_of_totals=True, tile=(STREAMS // 2, self.block))
            yield from (nest, in_row) if self._passes_are_cheap(nest) else (in_row, nest)

    def _several_rows(self, nest: Nest) -> Nest:
        """Where a fold's few columns lie end to end, row after row, a longer vector takes several rows."""
        node, inner, last = self.node, nest.inner, len(self.node.sizes) - 1
        if not (nest.fixed and inner in self.axes) or nest.row_of_totals or node.lookups:
            return nest
        columns, (fold,) = node.sizes[inner], node.folds
        wide = min(
            2 * self.register_bytes // fold.dtype.itemsize, power_below(node.sizes[last] * columns // 4)
        )
        lies_so = one_run(fold.body, node.sizes, (last, inner)) == inner
        return replace(nest, wide=wide) if lies_so and nest.lanes == columns <= wide // 2 else nest

    def _passes_are_cheap(self, nest: Nest) -> bool:
        """Whether totals in registers, which go over the terms once for each vector, find them at hand."""
        node, inner = self.node, nest.inner
        assert inner is not None
        if node.fold_steps <= STREAMS:
            return True
        if inner == 0 and not self._has_few_columns(inner):
            return False
        size = node.sizes[inner]
        is_one_pass = size == nest.lanes or size <= self._register_lanes(inner)
        return is_one_pass or size * node.fold_steps * max(self.itemsizes) <= _NEAREST_CACHE_BYTES

    def _step_cost(self, axis: int) -> float:
        """Roughly the time for one point of a fold whose vectors run along this axis."""
        lanes = min(self.node.sizes[axis], 8)
        loads = sum(self._load_cost(read, axis, lanes) for read in self.node.reads)
        if axis not in self.axes:
            finish = 8 / self.node.fold_steps
        else:  # a store that is not dense goes a lane at a time
            finish = 0 if axis == self.axes[-1] else 4 / self.node.fold_steps
        return (1 + loads) / lanes + finish

    def _load_cost(self, read: Access, axis: int, lanes: int) -> int:
        """A short stride, as in pooling, takes whole vectors and a shuffle."""
        if scattered(read, axis, self.varying):
            return 2 * lanes
        step = abs(read.strides[axis])
        is_close = step <= _CLOSE or (step <= SHORT and step * read.storage.dtype.itemsize <= _CLOSE_BYTES)
        return 1 if step <= 1 else 2 * (min(step, lanes, _CLOSE) if is_close else lanes)
