"""The fewest axes, in the order of the destination's memory."""

from functools import lru_cache

from raster.plan.axes import Remap
from raster.plan.nodes import Apply, Expr, Fold, Index, Mode, Node


def simplified(node: Node) -> Node:
    """Drop axes of size 1, make the store run forwards from its widest stride down, and merge neighbours.

    The node's points may be visited in any order, except along the axes of Mode.ORDERED.
    """
    sizes, store = node.sizes, node.store.strides
    if len(sizes) == 1 and sizes[0] > 1 and store[0] >= 0 and not node.folded and not node.folds:
        return node  # the commonest, in programs of many commands
    if node.folds and node.fold_steps == 1:
        node = node.rewritten(_with_one_term)
    operands = [access.strides for access in node.accesses]
    operands += [expr.strides for expr in node.exprs if type(expr) is Index]
    if plainer := _fewest_axes(sizes, node.folded, node.mode is Mode.ORDERED, tuple(operands)):
        remap, sizes, folded = plainer
        return remap.node(node, sizes, folded=folded)
    return node


@lru_cache(maxsize=64)  # most of a long program's nodes are shaped like others
def _fewest_axes(
    sizes: tuple[int, ...], fold_axes: int, ordered: bool, operands: tuple[tuple[int, ...], ...]
) -> tuple[Remap, tuple[int, ...], int] | None:
    """The new axes, their sizes and how many are folded, unless they are the old. The store comes first."""
    store, rank = operands[0], len(sizes) - fold_axes
    outer = [axis for axis in range(rank) if sizes[axis] > 1]
    # Where the store's stride is 0 a lookup moves it, and far.
    outer.sort(key=lambda axis: (store[axis] != 0, -abs(store[axis])))
    folded = [axis for axis in range(rank, len(sizes)) if sizes[axis] > 1]
    if not ordered:
        folded.sort(key=lambda axis: -sum(abs(strides[axis]) for strides in operands))
    sign = {axis: -1 if store[axis] < 0 else 1 for axis in outer} | dict.fromkeys(folded, 1)

    def merged(axes: list[int]) -> list[tuple[int, int]]:
        """(size, innermost old axis) for each run of axes that every operand walks as one."""
        runs: list[tuple[int, int]] = []
        for axis in axes:
            size = sizes[axis]
            if runs:
                last = runs[-1][1]
                if all(s[last] * sign[last] == s[axis] * sign[axis] * size for s in operands):
                    size *= runs.pop()[0]
            runs.append((size, axis))
        return runs

    fold_runs = merged(folded)
    runs = merged(outer) + fold_runs
    remap = Remap(
        tuple(((axis, sign[axis]),) for _, axis in runs),
        tuple((axis, sizes[axis] - 1) for axis in outer if sign[axis] < 0),
    )
    return None if remap.keeps(len(sizes)) else (remap, tuple([size for size, _ in runs]), len(fold_runs))


def _with_one_term(expr: Expr) -> Expr:
    """A Fold must not outlive its axes: fused into another node, it would run over that one's."""
    return Apply(expr.op, (expr.start, expr.body), expr.dtype) if isinstance(expr, Fold) else expr
