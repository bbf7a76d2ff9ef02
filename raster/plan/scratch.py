"""Scratch that the planner adds for itself."""

from collections.abc import Container, Sequence
from dataclasses import replace
from math import prod

from raster.ir.dtypes import DType
from raster.ir.geometry import dense_strides
from raster.plan import exprs
from raster.plan.arithmetic import round_up
from raster.plan.axes import picking, reordered
from raster.plan.nodes import Access, Expr, Load, Mode, Node, Storage
from raster.plan.rewriting import with_replaced


def temporary(name: str, dtype: DType, sizes: Sequence[int]) -> Access:
    """New scratch, dense over `sizes`."""
    return Access(Storage(name, dtype, 0, prod(sizes)), 0, dense_strides(sizes))


def dense_along(axes: Container[int], sizes: Sequence[int]) -> tuple[int, ...]:
    """Strides that are dense in C order over these axes, and 0 along the others."""
    strides = dense_strides([size if axis in axes else 1 for axis, size in enumerate(sizes)])
    return tuple([stride if axis in axes else 0 for axis, stride in enumerate(strides)])


def clearing(storage: Storage, origins: tuple[str, ...]) -> Node:
    """A node that fills scratch with zeros."""
    zero = exprs.constant(0, storage.dtype)
    return Node((storage.high,), Access(storage, 0, (1,)), zero, mode=Mode.DISTINCT, origins=origins)


def spill(node: Node, expr: Expr, name: str, folds: bool = False) -> tuple[Node, Load]:
    """A node that stores `expr` in new scratch, and the load that takes its place in `node`.

    `folds` says that `expr` holds the node's Fold, whose axes the scratch then lacks.
    """
    rank = len(node.outer) if folds else len(node.sizes)
    kept = sorted(axis for axis in exprs.varying_axes([expr]) if axis < rank)
    storage = Storage(name, expr.dtype, 0, prod(node.sizes[axis] for axis in kept))
    store = Access(storage, 0, dense_along(kept, node.sizes))
    writer = Node(node.sizes, store, expr, node.folded if folds else 0, Mode.DISTINCT, origins=node.origins)
    return reordered(writer, [*kept, *range(rank, len(node.sizes))]), Load(store)


def copied(
    node: Node, expr: Expr, axes: Sequence[int], name: str, unit: int = 1, constant: bool = False
) -> tuple[Node, Load]:
    """As `spill`, into scratch that lies along `axes` in C order. Its rows start at multiples of `unit`."""
    sizes = [node.sizes[axis] for axis in axes]
    store = temporary(name, expr.dtype, [*sizes[:-1], *(round_up(size, unit) for size in sizes[-1:])])
    store = store._replace(storage=replace(store.storage, constant=constant))
    writer = Node(tuple(sizes), store, picking(axes).expr(expr), 0, Mode.DISTINCT, origins=node.origins)
    strides = dict(zip(axes, store.strides, strict=True))
    return writer, Load(store._replace(strides=tuple(strides.get(k, 0) for k in range(len(node.sizes)))))


def without_fold_axes(node: Node, value: Expr) -> Node:
    """The node with a value that no longer holds its Fold."""
    return reordered(replace(node, value=value, folded=0), range(len(node.outer)))


def with_fold_spilt(node: Node, name: str) -> tuple[Node, Node]:
    """A node that stores the bare fold in new scratch, and the map that finishes `node` from there."""
    writer, total = spill(node, node.folds[0], name, folds=True)
    rest = with_replaced(node, node.folds[0], total)
    return writer, without_fold_axes(rest, rest.value)
