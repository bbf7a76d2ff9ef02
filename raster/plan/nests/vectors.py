"""What maps, folds and scans share: how wide the vectors along an axis are, and how units are cut."""

from dataclasses import replace
from math import prod

from raster.plan.arithmetic import ceil_div, power_below
from raster.plan.facts import Target
from raster.plan.nests.accesses import (
    axes_by_expr,
    reads_destination,
    scattered,
)
from raster.plan.nests.machine import (
    LINE_BYTES,
    LONG_RUN_BYTES,
    VECTOR_BYTES,
    cost_of,
    register_bytes,
    threads_for,
    work_of,
)
from raster.plan.nests.schedules import Nest
from raster.plan.nodes import Apply, Node, walk
from raster.plan.scans.node import Scan

_BLOCK = 4096  # points of the inner axis in one unit
FIXED, _FIXED_COLUMNS = 32, 64  # an inner axis this short is compiled in, as are so few columns of a fold
CHEAP = 8  # instructions for each point, up to which memory is the limit
_FEW_TERMS = 4  # that do not repay storing a vector's lanes one by one
_UNCACHED_BYTES = 8 << 20  # a result this large will have left the cache before anything reads it
_CACHE_A_THREAD = 2 << 20  # unless it is shared among so many threads that their own caches hold it


class Nests:
    """The nests of one node."""

    def __init__(self, node: Node, target: Target) -> None:
        self.node, self.varying = node, axes_by_expr(node)
        self.axes = tuple(range(len(node.outer)))
        self.itemsizes = [access.storage.dtype.itemsize for access in (node.store, *node.reads)]
        self.cost, self.work = cost_of(node), work_of(node)
        self.threads, self.register_bytes = threads_for(self.work, target), register_bytes(target)
        self.block = _BLOCK

    def scalar(self) -> Nest:
        return replace(self._along(self.axes[-1]), lanes=1) if self.axes else Nest((), self.work)

    def in_whole_rows(self, nest: Nest) -> Nest:
        """The nest without cuts in an inner axis that is short, where they would cost as much as the work."""
        node, inner = self.node, nest.inner
        if inner is None:
            return nest
        size, in_columns = node.sizes[inner], bool(node.folds) and inner in self.axes
        # Axis 0 is as a rule the outermost, whose size must not choose the kernel.
        if size > dict(nest.blocks).get(inner, size) or (inner == 0 and not self._has_few_columns(inner)):
            return nest
        fixed = nest.lanes > 1 and size <= (_FIXED_COLUMNS if in_columns else FIXED)
        return replace(
            nest,
            grid=tuple(axis for axis in nest.grid if axis != inner),
            blocks=tuple(block for block in nest.blocks if block[0] != inner),
            lanes=size if fixed and size <= self._register_lanes(inner) else nest.lanes,
            fixed=fixed,
        )

    def _along(self, inner: int, unrolled: int | None = None) -> Nest:
        grid = tuple(axis for axis in self.axes if axis != unrolled)
        interleaved = unrolled is not None and self._interleaves(inner, unrolled)
        computes = self.cost > CHEAP or self.node.folds
        nbytes = self.register_bytes if computes or unrolled is None else VECTOR_BYTES  # weaving widens them
        lanes = nbytes // max(min(self.itemsizes), max(self.itemsizes) // 4)
        if computes:
            lanes = min(lanes, nbytes // 2)
        lanes = self._fitted(lanes, inner) if self._vectors_pay(inner, interleaved) else 1
        # A node with few units, such as one row of a long fold, is cut finer so that every thread has one.
        others = prod(self.node.sizes[axis] for axis in grid if axis != inner)
        cuts = ceil_div(self.threads, others)
        block = min(self.block, ceil_div(self.node.sizes[inner], cuts * LINE_BYTES) * LINE_BYTES)
        if self.node.store.lookups:  # a core also fetches the lines beside its own, from their owner
            block = min(self.block, max(block, LONG_RUN_BYTES // self.itemsizes[0]))
        nest = Nest(grid, self.work, inner, lanes, ((inner, block),))
        uncached = lanes > 1 and self._fills_lines(inner, unrolled if interleaved else None)
        return replace(nest, unrolled=unrolled, interleaved=interleaved, uncached=uncached)

    def _register_lanes(self, axis: int) -> int:
        """Beyond one register, LLVM handles well only the vectors whose length is a power of two."""
        busy = walk(self.node.folds) or self.node.exprs
        exprs = [expr for expr in busy if axis in self.varying[expr]]
        widths = [
            max(e.dtype.itemsize, 4 * (isinstance(e, Apply) and e.dtype.kind not in "biu")) for e in exprs
        ]
        return self.register_bytes // max([self.itemsizes[0], *widths])

    def _has_few_columns(self, axis: int) -> bool:
        """Whether this is a short inner axis of an array whose long outer one is folded."""
        node = self.node
        return bool(node.folds) and node.sizes[axis] <= _FIXED_COLUMNS < node.fold_steps and axis in self.axes

    def _fills_lines(self, inner: int, unrolled: int | None) -> bool:
        """Whether the node writes a large result in whole cache lines, and never reads them."""
        node, itemsize = self.node, self.node.store.storage.dtype.itemsize
        width = 1 if unrolled is None else node.sizes[unrolled]
        steps = [step for axis, step in enumerate(node.store.strides) if axis not in (inner, unrolled)]
        edges = [*steps, node.sizes[inner] * width] if steps else []
        return (
            prod(node.sizes) * itemsize >= max(_UNCACHED_BYTES, self.threads * _CACHE_A_THREAD)
            and (node.is_map or (isinstance(node, Scan) and all(steps)))
            and node.store.strides[inner] == width
            and width.bit_count() == 1
            and all(edge * itemsize % LINE_BYTES == 0 for edge in edges)
            and not (node.store.lookups or reads_destination(node))
        )

    def _fitted(self, lanes: int, axis: int) -> int:
        """No wider than the axis, unless it is the outermost, whose size must not choose the kernel."""
        return lanes if axis == 0 else min(lanes, power_below(self.node.sizes[axis]))

    def _vectors_pay(self, axis: int, interleaved: bool) -> bool:
        node = self.node
        if self.cost > CHEAP and node.store.strides[axis]:
            return True
        dense = (
            interleaved
            or node.store.strides[axis] == 1
            or (bool(node.folds) and node.fold_steps > _FEW_TERMS)
        )
        return dense and not any(scattered(a, axis, self.varying) for a in (node.store, *node.reads))

    def _interleaves(self, inner: int, unrolled: int) -> bool:
        store, guard = self.node.store, self.node.guard
        return (
            (store.strides[inner], store.strides[unrolled]) == (self.node.sizes[unrolled], 1)
            and not any(scattered(store, axis, self.varying) for axis in (inner, unrolled))
            and (guard is None or self.varying[guard].isdisjoint((inner, unrolled)))
        )
