"""Scratch that the planner adds for itself, and where all scratch lies in a call's arena."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from math import prod

from raster.ir.dtypes import DType
from raster.ir.geometry import dense_strides
from raster.plan import launches
from raster.plan.axes import picking, reordered
from raster.plan.exprs import varying_axes
from raster.plan.nodes import Access, Expr, Load, Mode, Node, Storage

ARENA_ALIGNMENT = 256


def temporary(name: str, dtype: DType, sizes: Sequence[int]) -> Access:
    """New scratch, dense over `sizes`."""
    return Access(Storage(name, dtype, 0, prod(sizes)), 0, dense_strides(sizes))


def spill(node: Node, expr: Expr, name: str, folds: bool = False) -> tuple[Node, Load]:
    """A node that stores `expr` in new scratch, and the load that takes its place in `node`.

    `folds` says that `expr` holds the node's Fold, whose axes the scratch then lacks.
    """
    rank = len(node.outer) if folds else len(node.sizes)
    kept = sorted(axis for axis in varying_axes([expr]) if axis < rank)
    store = temporary(name, expr.dtype, [size if k in kept else 1 for k, size in enumerate(node.sizes)])
    store = store._replace(strides=tuple(s if k in kept else 0 for k, s in enumerate(store.strides)))
    writer = Node(node.sizes, store, expr, node.folded if folds else 0, Mode.DISTINCT, origins=node.origins)
    return reordered(writer, [*kept, *range(rank, len(node.sizes))]), Load(store)


def copied(
    node: Node, expr: Expr, axes: Sequence[int], name: str, unit: int = 1, constant: bool = False
) -> tuple[Node, Load]:
    """As `spill`, into scratch that lies along `axes` in C order. Its rows start at multiples of `unit`."""
    sizes = [node.sizes[axis] for axis in axes]
    store = temporary(name, expr.dtype, [*sizes[:-1], *(-(-size // unit) * unit for size in sizes[-1:])])
    store = store._replace(storage=replace(store.storage, constant=constant))
    writer = Node(tuple(sizes), store, picking(axes).expr(expr), 0, Mode.DISTINCT, origins=node.origins)
    strides = dict(zip(axes, store.strides, strict=True))
    return writer, Load(store._replace(strides=tuple(strides.get(k, 0) for k in range(len(node.sizes)))))


def without_fold_axes(node: Node, value: Expr) -> Node:
    """The node with a value that no longer holds its Fold."""
    return reordered(replace(node, value=value, folded=0), range(len(node.outer)))


def lay_out_arena(
    stages: Sequence[launches.Sequence], kept: Container[Storage] = ()
) -> tuple[dict[Storage, int], int]:
    """Each scratch storage's byte offset, and the total. Storages with separate lifetimes share space."""
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for time, storage in _scratch_uses(stages):
        if storage not in kept:
            first.setdefault(storage, time)
            last[storage] = time

    offsets: dict[Storage, int] = {}
    live: list[tuple[int, int, int]] = []  # a heap of (last use, offset, size)
    arena = _Arena()
    for storage, born in first.items():
        while live and live[0][0] < born:
            arena.free(*heappop(live)[1:])
        size = -(-storage.high * storage.dtype.itemsize // ARENA_ALIGNMENT) * ARENA_ALIGNMENT
        offsets[storage] = arena.take(size)
        heappush(live, (last[storage], offsets[storage], size))
    return offsets, arena.size


class _Arena:
    """Holes are split and joined, so that it grows with what is alive at once, whatever the sizes."""

    def __init__(self) -> None:
        self.size = 0
        self._ends: dict[int, int] = {}  # of the holes, by their starts
        self._starts: dict[int, int] = {}  # and the reverse

    def take(self, size: int) -> int:
        """From the smallest hole that fits, or else from the top."""
        fits = [(end - start, start) for start, end in self._ends.items() if end - start >= size]
        start = min(fits)[1] if fits else self._starts.get(self.size, self.size)
        end = self._ends.pop(start, start)
        self._starts.pop(end, None)
        self.size = max(self.size, start + size)
        self.free(start + size, end - start - size)
        return start

    def free(self, start: int, size: int) -> None:
        if size > 0:
            end = self._ends.pop(start + size, start + size)
            start = self._starts.pop(start, start)
            self._ends[start], self._starts[end] = end, start


def _scratch_uses(stages: Sequence[launches.Sequence]) -> Iterator[tuple[int, Storage]]:
    time = 0
    for stage in stages:
        time += 1
        for launch in stage.launches:
            time += stage.count == 1  # whatever a loop touches lives as long as the loop
            yield from ((time, storage) for storage in launch.own_scratch)
            for node, _ in launch.pieces:
                yield from (
                    (time, a.storage) for a in (node.store, *node.reads) if a.storage.argument is None
                )
