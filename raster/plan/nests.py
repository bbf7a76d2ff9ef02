"""Schedules for the CPU: which loop goes innermost, how wide its vectors are, and how units are cut."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from raster.ir.ops import OPS
from raster.plan.facts import Target
from raster.plan.launches import Schedule
from raster.plan.nests_accesses import SHORT, axes_by_expr, reads_destination, scattered, staged_loads
from raster.plan.nodes import Access, Apply, Expr, Fold, Mode, Node, walk

_VECTOR_BYTES = 32  # LLVM splits a vector that the processor's registers cannot hold
_LINE_BYTES = 64
_BLOCK = 4096  # points of the inner axis in one unit
_SCANNED = 2048  # lines whose states one unit holds
_TILE_SIDE = 256
_TILE_BYTES = 128 << 10  # for all of a nest's tiles, on the stack: long runs matter more than staying in L1
_LONG_RUN_BYTES = 1024  # from here on, the order of the runs does not matter
_STREAMS = 8  # that a processor's prefetcher follows at once
_UNCACHED_BYTES = 8 << 20  # a result this large will have left the cache before anything reads it
_MOST_UNROLLED = 64  # expressions
# Terms of a chain: that stay in the cache, if they are neighbours or a line each; and that fit on the stack.
_CACHED_ROW, _CACHED_COLUMN, _KEPT_ROW = 1 << 18, 256, 1 << 14
_MOST_TERMS = 16_384  # to one lane, which keeps a float32 sum's rounding error small
_WORK_A_THREAD = 1 << 17  # calling in a thread takes about as long as moving this many bytes


@dataclass(frozen=True)
class Nest:
    """Threads share the points of `grid`, each a unit of work; the other loops run inside a unit."""

    grid: tuple[int, ...]  # parallel axes, outermost first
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
        if self.uncached:
            words.append("uncached stores")
        return ", ".join(words)

    def counts(self, node: Node) -> list[int]:
        blocks = dict(self.blocks)
        return [-(-node.sizes[axis] // blocks.get(axis, 1)) for axis in self.grid]

    def units(self, node: Node) -> int:
        return prod(self.counts(node))


class ScanNest(Nest):
    @property
    def kernel(self) -> str:
        return "scan"

    def describe(self, node: Node) -> str:
        return f"{node.sizes[-1]} steps, {super().describe(node)}"


@dataclass(frozen=True)
class RowsNest(Nest):
    """For Mode.ROWS: a unit finishes its rows while they are in the cache."""

    kept: tuple[Expr, ...] = ()  # costly values that a fold leaves on the stack for later passes

    @property
    def kernel(self) -> str:
        return "rows"

    def describe(self, node: Node) -> str:
        return f"{len(node.folds)} fold{'s' * (len(node.folds) > 1)}, {super().describe(node)}"


def candidates(node: Node, target: Target) -> list[Schedule]:
    """Best first. The thread count changes only how units are cut, and so never a result's bits."""
    nests = _Nests(node, target)
    if node.mode is Mode.ROWS:
        return list(nests.rows())
    folds = any(isinstance(expr, Fold) for expr in node.exprs)
    return list(dict.fromkeys([*(nests.folds() if folds else nests.maps()), nests.scalar()]))


def scan_candidates(node: Node, target: Target) -> list[Nest]:
    return list(dict.fromkeys(_Nests(node, target).scans()))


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
        self.threads = threads_for(self.work, target)

    def scalar(self) -> Nest:
        return replace(self._along(self.axes[-1]), lanes=1) if self.axes else Nest((), self.work)

    def maps(self) -> Iterator[Nest]:
        if not self.axes:
            return
        sizes, last = self.node.sizes, self.axes[-1]
        if self.node.mode is Mode.ORDERED and self.node.store.strides[last] != 1:
            yield Nest(self.axes, self.work)  # each row is best finished before the next is begun
        short = last > 0 and sizes[last] <= SHORT and len(self.node.exprs) <= _MOST_UNROLLED
        if short and (last == 1 or sizes[last - 1] >= sizes[last]):
            yield from self._blocked(self._along(last - 1, unrolled=last))
        yield from self._blocked(self._along(last))

    def folds(self) -> Iterator[Nest]:
        node = self.node
        fold_axes = range(len(self.axes), len(node.sizes))
        choices = [*self.axes[-1:], *reversed(fold_axes)]
        for axis in sorted(choices, key=self._step_cost)[:2]:
            lanes = self._fitted(4 * _VECTOR_BYTES // max(4, *self.itemsizes), axis)  # four sums in flight
            if axis in fold_axes:
                yield Nest(self.axes, self.work, axis, lanes)
                continue
            nest = replace(self._along(axis), lanes=lanes if self._vectors_pay(axis, False) else 1)
            in_row = replace(self._along(axis), row_of_totals=True, tile=(1, _BLOCK))
            yield from (in_row, nest) if axis == 0 or node.sizes[axis] > 4 * lanes else (nest, in_row)

    def rows(self) -> Iterator[RowsNest]:
        """None unless the best way to fold would find its terms in the cache again."""
        node, terms = self.node, self.node.fold_steps
        for nest in (nest for nest in self.folds() if not nest.row_of_totals):
            along = nest.inner not in self.axes
            if terms > (min(_CACHED_ROW, _MOST_TERMS * nest.lanes) if along else _CACHED_COLUMN):
                return
            kept = _reused(node) if along and node.folded == 1 and terms <= _KEPT_ROW else ()
            yield RowsNest(
                nest.grid, nest.work, nest.inner, nest.lanes, nest.blocks, tile=(1, _KEPT_ROW), kept=kept
            )

    def scans(self) -> Iterator[Nest]:
        """Time is the last axis. Vectors run across lines of it, unless memory runs along them."""
        line_by_line = ScanNest(self.axes, self.work)
        if self.axes:
            last, strides = self.axes[-1], self.node.store.strides
            if 0 < abs(strides[-1]) < abs(strides[last]) and self.cost <= 8:
                yield line_by_line
            nest = self._along(last)
            length = min(nest.blocks[0][1], _SCANNED if strides[last] == 1 else 2 * _STREAMS)
            yield ScanNest(self.axes, self.work, last, nest.lanes, ((last, length),), tile=(1, _SCANNED))
        yield line_by_line

    def _step_cost(self, axis: int) -> float:
        """Roughly the time for one point of a fold whose vectors run along this axis."""
        lanes = min(self.node.sizes[axis], 8)
        steps = (lanes if scattered(x, axis, self.varying) else abs(x.strides[axis]) for x in self.node.reads)
        # A short stride, as in pooling, takes whole vectors and a shuffle.
        loads = sum(1 if step <= 1 else 2 * (min(step, lanes) if step <= SHORT else lanes) for step in steps)
        finish = 0 if axis in self.axes else 8 / self.node.fold_steps
        return (1 + loads) / lanes + finish

    def _along(self, inner: int, unrolled: int | None = None) -> Nest:
        grid = tuple(axis for axis in self.axes if axis != unrolled)
        interleaved = unrolled is not None and self._interleaves(inner, unrolled)
        lanes = _VECTOR_BYTES // max(min(self.itemsizes), max(self.itemsizes) // 4)
        if self.cost > 8:
            lanes = min(lanes, 16)
        lanes = self._fitted(lanes, inner) if self._vectors_pay(inner, interleaved) else 1
        # A node with few units, such as one row of a long fold, is cut finer so that every thread has one.
        others = prod(self.node.sizes[axis] for axis in grid if axis != inner)
        cuts = -(-self.threads // others)
        block = min(_BLOCK, -(-self.node.sizes[inner] // (cuts * _LINE_BYTES)) * _LINE_BYTES)
        nest = Nest(grid, self.work, inner, lanes, ((inner, block),))
        uncached = lanes > 1 and self._fills_lines(inner, unrolled if interleaved else None)
        return replace(nest, unrolled=unrolled, interleaved=interleaved, uncached=uncached)

    def _fills_lines(self, inner: int, unrolled: int | None) -> bool:
        """Whether the node writes a large result in whole cache lines, and never reads them."""
        node, itemsize = self.node, self.node.store.storage.dtype.itemsize
        width = 1 if unrolled is None else node.sizes[unrolled]
        steps = [node.store.strides[axis] for axis in self.axes if axis not in (inner, unrolled)]
        edges = [*steps, node.sizes[inner] * width] if steps else []
        return (
            prod(node.sizes) * itemsize >= _UNCACHED_BYTES
            and node.is_map
            and node.store.strides[inner] == width != 3
            and all(edge * itemsize % _LINE_BYTES == 0 for edge in edges)
            and not (node.store.lookups or reads_destination(node))
        )

    def _fitted(self, lanes: int, axis: int) -> int:
        """No wider than the axis, unless it is the outermost, whose size must not choose the kernel."""
        return lanes if axis == 0 else min(lanes, 1 << self.node.sizes[axis].bit_length() - 1)

    def _vectors_pay(self, axis: int, interleaved: bool) -> bool:
        node = self.node
        if self.cost > 8 and node.store.strides[axis]:
            return True
        dense = interleaved or node.store.strides[axis] == 1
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
                yield self._in_blocks(nest, {rows[-1]: _STREAMS, inner: _BLOCK}, access)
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
