"""Choosing the CPU's nests: which loop goes innermost, how wide its vectors are, and how units are cut."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from raster.ir.dtypes import is_integer
from raster.ir.ops import OPS
from raster.plan.arithmetic import ceil_div, power_below
from raster.plan.exprs import cast, identity
from raster.plan.facts import Target
from raster.plan.launches import Schedule
from raster.plan.nests_accesses import (
    SHORT,
    axes_by_expr,
    is_row_scatter,
    looked_up_rows,
    one_run,
    reads_destination,
    scattered,
    staged_loads,
)
from raster.plan.nests_boxes import box_nest
from raster.plan.nests_cells import cell_nest
from raster.plan.nests_schedules import Nest, OwnedNest, RowsNest, RunningNest, ScanNest
from raster.plan.nodes import Access, Apply, Expr, Fold, Mode, Node, walk
from raster.plan.scans.node import Scan

WIDE_VECTORS = "avx512"  # a feature of a Target with 32 registers of 64 bytes
_VECTOR_BYTES = 32  # LLVM splits a vector that the processor's registers cannot hold
_LINE_BYTES, _PAGE_BYTES = 64, 4096  # a core also fetches the lines beside its own, within a page
_BLOCK = 4096  # points of the inner axis in one unit
_FIXED, _FIXED_COLUMNS = 32, 64  # an inner axis this short is compiled in, as are so few columns of a fold
_SCANNED = 2048  # lines whose states one unit holds
_TILE_SIDE = 256
_TILE_BYTES = 128 << 10  # for all of a nest's tiles, on the stack: long runs matter more than staying in L1
_LONG_RUN_BYTES = 1024  # from here on, the order of the runs does not matter
_STREAMS = 8  # that a processor's prefetcher follows at once
_NEAREST_CACHE_BYTES = 32 << 10
_PREFETCHED_BYTES = 8192  # on their way at once
_UNCACHED_BYTES = 8 << 20  # a result this large will have left the cache before anything reads it
_CACHE_A_THREAD = 2 << 20  # unless it is shared among so many threads that their own caches hold it
_CHEAP = 8  # instructions for each point, up to which memory is the limit
_MOST_UNROLLED = 64  # expressions
# Terms of a chain: that stay in the cache, if they are neighbours or a line each; and that fit on the stack.
_CACHED_ROW, _CACHED_COLUMN, _KEPT_ROW = 1 << 18, 256, 1 << 14
_MOST_TERMS = 16_384  # to one lane, which keeps a float32 sum's rounding error small
_WORK_A_THREAD = 1 << 17  # calling in a thread takes about as long as moving this many bytes


def candidates(node: Node, target: Target) -> list[Schedule]:
    """Best first. The thread count changes only how units are cut, and so never a result's bits."""
    nests = _Nests(narrowed(node), target)
    if node.mode is Mode.ROWS:
        return list(nests.rows())
    found = [*(nests.folds() if node.folds else nests.maps()), nests.scalar()]
    found = [nests.prefetching(nests.several_rows(nests.in_whole_rows(nest))) for nest in found]
    return list(dict.fromkeys([*nests.better_than(found[0]), *found]))


def scan_candidates(node: Node, target: Target) -> list[Nest]:
    return list(dict.fromkeys(_Nests(node, target).scans()))


def running_nest(scan: Scan, target: Target) -> RunningNest:
    return _Nests(scan, target).running()


def register_bytes(target: Target) -> int:
    return 64 if WIDE_VECTORS in target.features else 32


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


def _cost(node: Node) -> int:
    return sum(OPS[e.op].cost for e in node.exprs if isinstance(e, Apply) and e.op in OPS)


def _reused(chain: Node) -> tuple[Expr, ...]:
    """The last costly op of a fold's terms that the stored value uses too."""
    stored = {chain.value}
    for expr in reversed(chain.exprs):
        if expr in stored and not isinstance(expr, Fold):
            stored.update(expr.children)
    varying = axes_by_expr(chain)
    both = (expr for expr in walk(chain.folds) if expr in stored and len(chain.outer) in varying[expr])
    return tuple(e for e in both if isinstance(e, Apply) and e.op in OPS and OPS[e.op].cost > 4)[-1:]


def work_of(node: Node) -> int:
    moved = sum(access.storage.dtype.itemsize for access in (*node.stores, *node.sources))
    return prod(node.sizes) * (moved + _cost(node) // 2)


def threads_for(work: int, target: Target) -> int:
    return max(1, min(target.processors, work // _WORK_A_THREAD))


class _Nests:
    def __init__(self, node: Node, target: Target) -> None:
        self.node, self.varying = node, axes_by_expr(node)
        self.axes = tuple(range(len(node.outer)))
        self.itemsizes = [access.storage.dtype.itemsize for access in (node.store, *node.reads)]
        self.cost, self.work = _cost(node), work_of(node)
        self.threads, self.register_bytes = threads_for(self.work, target), register_bytes(target)

    def in_whole_rows(self, nest: Nest) -> Nest:
        """The nest without cuts in an inner axis that is short, where they would cost as much as the work."""
        node, inner = self.node, nest.inner
        if inner is None:
            return nest
        size, in_columns = node.sizes[inner], bool(node.folds) and inner in self.axes
        # Axis 0 is as a rule the outermost, whose size must not choose the kernel.
        if size > dict(nest.blocks).get(inner, size) or (inner == 0 and not self._has_few_columns(inner)):
            return nest
        fixed = nest.lanes > 1 and size <= (_FIXED_COLUMNS if in_columns else _FIXED)
        return replace(
            nest,
            grid=tuple(axis for axis in nest.grid if axis != inner),
            blocks=tuple(block for block in nest.blocks if block[0] != inner),
            lanes=size if fixed and size <= self._register_lanes(inner) else nest.lanes,
            fixed=fixed,
        )

    def better_than(self, nest: Nest) -> Iterator[Nest]:
        """The nests for what the general ones do slowly."""
        node = self.node
        weaves_well = nest.uncached or (nest.interleaved and not nest.fixed and node.sizes[-1] != 3)
        cells = None if weaves_well else cell_nest(node, self.work, self.register_bytes)
        return filter(None, (box_nest(node, self.work), cells, self._owned(nest)))

    def _owned(self, nest: Nest) -> OwnedNest | None:
        """The nest with its looked-up rows dealt out, if it has too few units to share otherwise."""
        node, store, owners = self.node, self.node.store, self.threads // nest.units(self.node)
        if owners < 2 or nest.inner is None or nest.unrolled is not None or not is_row_scatter(node):
            return None
        itemsize = store.storage.dtype.itemsize
        if prod(node.outer) * itemsize < _LINE_BYTES:  # reading the indices would be most of the work
            return None
        (lookup,) = store.lookups
        shift = (
            min(_PAGE_BYTES // abs(lookup.stride * itemsize), lookup.extent // (8 * owners)) >> 1
        ).bit_length()
        shape = (nest.grid, nest.work, nest.inner, nest.lanes, nest.blocks)
        return OwnedNest(*shape, ahead=nest.ahead, fixed=nest.fixed, owners=owners, shift=shift)

    def several_rows(self, nest: Nest) -> Nest:
        """Where a fold's few columns lie end to end, row after row, a longer vector takes several rows."""
        node, inner, last = self.node, nest.inner, len(self.node.sizes) - 1
        if not (node.folds and nest.fixed and inner in self.axes) or nest.row_of_totals or node.lookups:
            return nest
        columns, (fold,) = node.sizes[inner], node.folds
        wide = min(
            2 * self.register_bytes // fold.dtype.itemsize, power_below(node.sizes[last] * columns // 4)
        )
        lies_so = one_run(fold.body, node.sizes, (last, inner)) == inner
        return replace(nest, wide=wide) if lies_so and nest.lanes == columns <= wide // 2 else nest

    def prefetching(self, nest: Nest) -> Nest:
        """The processor cannot guess where the next of a table's rows lies, and would wait for each."""
        node, inner = self.node, nest.inner
        loops = [*nest.grid, *range(len(self.axes), len(node.sizes))]
        is_plain = not node.folds and nest.across is None and nest.unrolled is None
        if inner is None or not is_plain or not loops or loops[-1] == inner:
            return nest
        rows = looked_up_rows(node, inner, loops[-1])
        if not rows:
            return nest
        length = min(node.sizes[inner], dict(nest.blocks).get(inner, _BLOCK))
        nbytes = min(length * max(x.storage.dtype.itemsize for x in rows), _LONG_RUN_BYTES)
        return replace(nest, ahead=(loops[-1], _PREFETCHED_BYTES // max(nbytes, 2 * _LINE_BYTES), nbytes))

    def _register_lanes(self, axis: int) -> int:
        """Beyond one register, LLVM handles well only the vectors whose length is a power of two."""
        exprs = [expr for expr in self.node.exprs if axis in self.varying[expr]]
        widths = [
            max(e.dtype.itemsize, 4 * (isinstance(e, Apply) and e.dtype.kind not in "biu")) for e in exprs
        ]
        return self.register_bytes // max([self.itemsizes[0], *widths])

    def _has_few_columns(self, axis: int) -> bool:
        """Whether this is a short inner axis of an array whose long outer one is folded."""
        node = self.node
        return bool(node.folds) and node.sizes[axis] <= _FIXED_COLUMNS < node.fold_steps and axis in self.axes

    def scalar(self) -> Nest:
        return replace(self._along(self.axes[-1]), lanes=1) if self.axes else Nest((), self.work)

    def maps(self) -> Iterator[Nest]:
        if not self.axes:
            return
        sizes, last = self.node.sizes, self.axes[-1]
        if self.node.mode is Mode.ORDERED and self.node.store.strides[last] != 1:
            yield Nest(self.axes, self.work)  # each row is best finished before the next is begun
        short = last > 0 and sizes[last] <= SHORT and len(self.node.exprs) <= _MOST_UNROLLED
        nests = [self._along(last)]
        if short and (last == 1 or sizes[last - 1] >= sizes[last]):
            nests.insert(self._has_rows_apart(), self._along(last - 1, unrolled=last))
        for nest in nests:
            yield from self._blocked(nest)

    def _has_rows_apart(self) -> bool:
        """Whether each short row is one vector in memory, while a vector across rows must be gathered."""
        *_, across, last = self.axes
        reads = self.node.reads
        apart = any(scattered(x, across, self.varying) or abs(x.strides[across]) > SHORT for x in reads)
        dense = self._vectors_pay(last, False) and all(abs(x.strides[last]) <= 1 for x in reads)
        return apart and dense and self.cost <= _CHEAP

    def folds(self) -> Iterator[Nest]:
        node = self.node
        fold_axes = range(len(self.axes), len(node.sizes))
        choices = [*self.axes[-1:], *reversed(fold_axes), *reversed(self.axes[:-1])]
        widest = max([*self.itemsizes[1:], *(fold.dtype.itemsize for fold in node.folds)])
        for axis in sorted(choices, key=self._step_cost)[:2]:
            lanes = self._fitted(4 * _VECTOR_BYTES // widest, axis)  # four sums in flight
            if axis in fold_axes:
                yield Nest(self.axes, self.work, axis, lanes)
                continue
            nest = self._along(axis)
            nest = replace(nest, lanes=lanes if nest.lanes > 1 else 1)
            in_row = replace(nest, row_of_totals=True, tile=(_STREAMS // 2, _BLOCK))
            yield from (nest, in_row) if self._passes_are_cheap(nest) else (in_row, nest)

    def _passes_are_cheap(self, nest: Nest) -> bool:
        """Whether totals in registers, which go over the terms once for each vector, find them at hand."""
        node, inner = self.node, nest.inner
        assert inner is not None
        if node.fold_steps <= _STREAMS:
            return True
        if inner == 0 and not self._has_few_columns(inner):
            return False
        size = node.sizes[inner]
        is_one_pass = size == nest.lanes or size <= self._register_lanes(inner)
        return is_one_pass or size * node.fold_steps * max(self.itemsizes) <= _NEAREST_CACHE_BYTES

    def rows(self) -> Iterator[RowsNest]:
        """None unless the best way to fold would find its terms in the cache again."""
        node, terms = self.node, self.node.fold_steps
        for nest in (self.in_whole_rows(nest) for nest in self.folds() if not nest.row_of_totals):
            along = nest.inner not in self.axes
            if terms > (min(_CACHED_ROW, _MOST_TERMS * nest.lanes) if along else _CACHED_COLUMN):
                return
            kept = _reused(node) if along and node.folded == 1 and terms <= _KEPT_ROW else ()
            ahead = along and bool(self.axes) and len(node.folds) > 1 and not nest.fixed
            shape = (nest.grid, nest.work, nest.inner, nest.lanes, nest.blocks)
            yield RowsNest(*shape, tile=(1, _KEPT_ROW), fixed=nest.fixed, kept=kept, fetches_ahead=ahead)

    def scans(self) -> Iterator[Nest]:
        """Time is the last axis. Vectors run across lines of it, unless memory runs along them."""
        line_by_line = ScanNest(self.axes, self.work)
        if self.axes:
            last, strides = self.axes[-1], self.node.store.strides
            if 0 < abs(strides[-1]) < abs(strides[last]) and self.cost <= _CHEAP:
                yield line_by_line
            nest = self._along(last)
            length = min(nest.blocks[0][1], _SCANNED if strides[last] == 1 else 2 * _STREAMS)
            shape = (self.axes, self.work, last, nest.lanes, ((last, length),))
            yield ScanNest(*shape, tile=(1, _SCANNED), uncached=nest.uncached)
        yield line_by_line

    def running(self) -> RunningNest:
        time = len(self.axes)
        lanes = min(self._register_lanes(time), power_below(self.node.sizes[time]) if time else _FIXED)
        return RunningNest(self.axes, self.work, time, lanes, uncached=self._fills_lines(time, None))

    def _step_cost(self, axis: int) -> float:
        """Roughly the time for one point of a fold whose vectors run along this axis."""
        lanes = min(self.node.sizes[axis], 8)
        steps = (lanes if scattered(x, axis, self.varying) else abs(x.strides[axis]) for x in self.node.reads)
        # A short stride, as in pooling, takes whole vectors and a shuffle.
        loads = sum(1 if step <= 1 else 2 * (min(step, lanes) if step <= SHORT else lanes) for step in steps)
        if axis not in self.axes:
            finish = 8 / self.node.fold_steps
        else:  # a store that is not dense goes a lane at a time
            finish = 0 if axis == self.axes[-1] else 4 / self.node.fold_steps
        return (1 + loads) / lanes + finish

    def _along(self, inner: int, unrolled: int | None = None) -> Nest:
        grid = tuple(axis for axis in self.axes if axis != unrolled)
        interleaved = unrolled is not None and self._interleaves(inner, unrolled)
        computes = self.cost > _CHEAP or self.node.folds  # a copy gains nothing from the widest vectors
        nbytes = self.register_bytes if computes else _VECTOR_BYTES
        lanes = nbytes // max(min(self.itemsizes), max(self.itemsizes) // 4)
        if computes:
            lanes = min(lanes, nbytes // 2)
        lanes = self._fitted(lanes, inner) if self._vectors_pay(inner, interleaved) else 1
        # A node with few units, such as one row of a long fold, is cut finer so that every thread has one.
        others = prod(self.node.sizes[axis] for axis in grid if axis != inner)
        cuts = ceil_div(self.threads, others)
        block = min(_BLOCK, ceil_div(self.node.sizes[inner], cuts * _LINE_BYTES) * _LINE_BYTES)
        if self.node.store.lookups:  # a core also fetches the lines beside its own, from their owner
            block = min(_BLOCK, max(block, _LONG_RUN_BYTES // self.itemsizes[0]))
        nest = Nest(grid, self.work, inner, lanes, ((inner, block),))
        uncached = lanes > 1 and self._fills_lines(inner, unrolled if interleaved else None)
        return replace(nest, unrolled=unrolled, interleaved=interleaved, uncached=uncached)

    def _fills_lines(self, inner: int, unrolled: int | None) -> bool:
        """Whether the node writes a large result in whole cache lines, and never reads them."""
        node, itemsize = self.node, self.node.store.storage.dtype.itemsize
        width = 1 if unrolled is None else node.sizes[unrolled]
        steps = [step for axis, step in enumerate(node.store.strides) if axis not in (inner, unrolled)]
        edges = [*steps, node.sizes[inner] * width] if steps else []
        return (
            prod(node.sizes) * itemsize >= max(_UNCACHED_BYTES, self.threads * _CACHE_A_THREAD)
            and (node.is_map or (isinstance(node, Scan) and all(steps)))
            and node.store.strides[inner] == width != 3
            and all(edge * itemsize % _LINE_BYTES == 0 for edge in edges)
            and not (node.store.lookups or reads_destination(node))
        )

    def _fitted(self, lanes: int, axis: int) -> int:
        """No wider than the axis, unless it is the outermost, whose size must not choose the kernel."""
        return lanes if axis == 0 else min(lanes, power_below(self.node.sizes[axis]))

    def _vectors_pay(self, axis: int, interleaved: bool) -> bool:
        node = self.node
        if self.cost > _CHEAP and node.store.strides[axis]:
            return True
        dense = interleaved or node.store.strides[axis] == 1 or (bool(node.folds) and node.fold_steps > SHORT)
        return dense and not any(scattered(a, axis, self.varying) for a in (node.store, *node.reads))

    def _interleaves(self, inner: int, unrolled: int) -> bool:
        store, guard = self.node.store, self.node.guard
        return (
            (store.strides[inner], store.strides[unrolled]) == (self.node.sizes[unrolled], 1)
            and not any(scattered(store, axis, self.varying) for axis in (inner, unrolled))
            and (guard is None or self.varying[guard].isdisjoint((inner, unrolled)))
        )

    def _blocked(self, nest: Nest) -> Iterator[Nest]:
        """The nest in cache blocks, if an operand runs through memory in another order, then as it is."""
        node, inner = self.node, nest.inner
        assert inner is not None
        rows = [axis for axis in nest.grid if axis != inner]
        for access in node.reads if node.is_map and rows else ():
            steps = [abs(stride) for stride in access.strides]
            nearest = min((axis for axis in rows if steps[axis]), key=steps.__getitem__, default=rows[-1])
            if 0 < steps[nearest] < steps[inner]:
                yield self._tiled(nest, inner, nearest, access)
                break
            run = node.sizes[inner] * access.storage.dtype.itemsize
            if steps[inner] and steps[nearest] < steps[rows[-1]] and run < _LONG_RUN_BYTES:
                yield self._in_blocks(
                    nest, {rows[-1]: max(_STREAMS, 2 * _LINE_BYTES // run), inner: _BLOCK}, access
                )
                break
        yield nest

    def _tiled(self, nest: Nest, inner: int, across: int, source: Access) -> Nest:
        sizes = self.node.sizes
        loads = staged_loads(self.node, inner, across) if nest.unrolled is None and nest.lanes > 1 else []
        itemsize = max((load.dtype.itemsize for load in loads), default=source.storage.dtype.itemsize)
        # Only a tile that holds whole blocks of vectors is worth turning.
        if loads and sizes[inner] * itemsize >= 32 and (across == 0 or sizes[across] * itemsize >= 16):
            rows = min(_TILE_SIDE, _TILE_BYTES // (_TILE_SIDE * itemsize * len(loads)) // 16 * 16)
            pitch = _TILE_SIDE + _LINE_BYTES // itemsize  # a power of two would crowd a few cache sets
            nest = replace(nest, staged=True, tile=(rows, pitch))
            return self._in_blocks(nest, {across: rows, inner: _TILE_SIDE}, source)
        columns = _BLOCK if abs(source.strides[inner]) * itemsize < _LINE_BYTES else _LINE_BYTES
        return self._in_blocks(nest, {across: _LINE_BYTES, inner: columns}, source)

    def _in_blocks(self, nest: Nest, lengths: dict[int, int], source: Access) -> Nest:
        """`lengths` are for the second axis and the inner one."""

        def distance(axis: int) -> int:
            """How far a step of the grid goes, in the operand where it goes least far."""
            strides = (abs(access.strides[axis]) for access in (self.node.store, source))
            return min(filter(None, strides), default=0) * min(lengths.get(axis, 1), self.node.sizes[axis])

        across, inner = lengths
        outer = sorted((axis for axis in nest.grid if axis != inner), key=distance, reverse=True)
        return replace(nest, grid=(*outer, inner), blocks=tuple(lengths.items()), across=across)
