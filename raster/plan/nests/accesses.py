"""How a node's accesses move along its axes, which both the CPU's schedules and its printer ask."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from raster.plan.nodes import Access, Expr, Fold, Index, Load, Mode, Node, walk
from raster.plan.overlap import memory
from raster.plan.scans.node import Scan, State

SHORT = 8  # an axis of at most this many points is unrolled, and a stride this small is shuffled
_MOST_STAGED = 4

Axes = frozenset[int]


def axes_by_expr(node: Node) -> dict[Expr, Axes]:
    """The axes along which each expression's value can change."""
    varying: dict[Expr, Axes] = {}
    sees_own_stores = node.mode is Mode.ORDERED and not isinstance(node, Scan)
    for expr in node.exprs:
        if isinstance(expr, State):
            varying[expr] = frozenset(range(len(node.sizes)))
        elif isinstance(expr, Load):
            changing = sees_own_stores and _may_be_destination(expr.access, node)
            varying[expr] = (
                frozenset(range(len(node.sizes))) if changing else moving_axes(expr.access, varying)
            )
        elif isinstance(expr, Index):
            varying[expr] = frozenset(axis for axis, stride in enumerate(expr.strides) if stride)
        elif isinstance(expr, Fold):
            varying[expr] = frozenset(range(len(node.outer)))
        else:
            varying[expr] = frozenset().union(*(varying[child] for child in expr.children))
    return varying


def moving_axes(access: Access, varying: Mapping[Expr, Axes]) -> Axes:
    stepped = frozenset(axis for axis, stride in enumerate(access.strides) if stride)
    return stepped.union(*(varying[child] for child in access.children))


def reads_destination(node: Node) -> bool:
    return any(_may_be_destination(access, node) for access in node.sources)


def staged_loads(node: Node, inner: int | None, across: int) -> list[Load]:
    """The loads that are dense along `across`, and far apart along `inner`."""
    varying = axes_by_expr(node)
    loads = [
        expr
        for expr in node.exprs
        if isinstance(expr, Load)
        and inner is not None
        and abs(expr.access.strides[across]) == 1
        and abs(expr.access.strides[inner]) > SHORT
        and not any(scattered(expr.access, axis, varying) for axis in (inner, across))
    ]
    return loads[:_MOST_STAGED]


def looked_up_rows(node: Node, inner: int, along: int) -> list[Access]:
    """The accesses that are dense along `inner`, in rows that plain indices pick along another axis."""
    varying = axes_by_expr(node)
    return [
        access
        for access in dict.fromkeys((node.store, *node.reads))
        if access.strides[inner] == 1
        and access.layout is None
        and scattered(access, along, varying)
        and not scattered(access, inner, varying)
        and all(isinstance(x.index, Load) and not x.index.access.lookups for x in access.lookups)
    ]


def is_plain_map(node: Node) -> bool:
    """Whether it only computes on strided sources, into dense rows that may be stored twice."""
    return (
        node.is_map
        and node.guard is None
        and node.store.strides[-1] == 1
        and not reads_destination(node)
        and not any(access.lookups or access.layout for access in node.accesses)
        and not any(isinstance(expr, Index) for expr in node.exprs)
    )


def widest(node: Node) -> int:
    """The bytes of its widest value."""
    return max(expr.dtype.itemsize for expr in node.exprs)


def is_row_scatter(node: Node) -> bool:
    """Whether each step of one ordered axis has one index, and meets only the steps with the same."""
    store = node.store
    if node.mode is not Mode.ORDERED or node.folded != 1 or node.guard or store.strides[-1] or store.layout:
        return False
    if len(store.lookups) != 1 or not store.lookups[0].stride:
        return False
    by_step = axes_by_expr(node)[store.lookups[0].index] == {len(node.outer)}
    return by_step and all(read == store for read in node.reads if _may_be_destination(read, node))


def one_run(expr: Expr, sizes: Sequence[int], axes: Sequence[int]) -> int | None:
    """The innermost of the axes, if going on past its end walks through all of them in C order."""
    long = [axis for axis in axes if sizes[axis] > 1]
    leaves = (e.access if isinstance(e, Load) else e for e in walk([expr]) if isinstance(e, Load | Index))
    merge = (x.strides[a] == x.strides[b] * sizes[b] for x in leaves for a, b in pairwise(long))
    return long[-1] if long and all(merge) else None


def _may_be_destination(access: Access, node: Node) -> bool:
    return memory(access.storage) == memory(node.store.storage)


def scattered(access: Access, axis: int, varying: Mapping[Expr, Axes]) -> bool:
    """Whether its addresses along the axis follow no one stride."""
    laid_out = access.layout is not None and access.strides[axis] != 0
    return laid_out or any(axis in varying[child] for child in access.children)
