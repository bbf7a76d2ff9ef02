"""Schedules for the CPU: which loop goes innermost, how wide its vectors are, and how units are cut."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

from raster.ir.ops import OPS
from raster.plan.facts import Target
from raster.plan.launches import Schedule
from raster.plan.nodes import Access, Apply, Expr, Fold, Index, Load, Mode, Node

SHORT = 4  # an axis of at most this many points is unrolled, and a stride this small is shuffled
_VECTOR_BYTES = 32  # LLVM splits a vector that the processor's registers cannot hold
_LINE_BYTES = 64
_BLOCK = 4096  # points of the inner axis in one unit
_MOST_STAGED = 4  # tiles live on the stack
_TILES = {1: (128, 256), 2: (64, 256), 4: (64, 128), 8: (32, 128)}  # rows and columns, by item size
_WORK_A_THREAD = 1 << 20  # waking a thread takes about as long as moving this many bytes

Axes = frozenset[int]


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
        return ", ".join(words)

    def counts(self, node: Node) -> list[int]:
        blocks = dict(self.blocks)
        return [-(-node.sizes[axis] // blocks.get(axis, 1)) for axis in self.grid]

    def units(self, node: Node) -> int:
        return prod(self.counts(node))


def candidates(node: Node, target: Target) -> list[Schedule]:
    """Best first. The thread count changes only how units are cut, and so never a result's bits."""
    nests = _Nests(node, target)
    folds = any(isinstance(expr, Fold) for expr in node.exprs)
    return list(dict.fromkeys([*(nests.folds() if folds else nests.maps()), nests.scalar()]))


def threads_for(work: int, target: Target) -> int:
    return max(1, min(target.processors, work // _WORK_A_THREAD))


def varying_axes(node: Node) -> dict[Expr, Axes]:
    """The axes along which each expression's value can change."""
    varying: dict[Expr, Axes] = {}
    for expr in node.exprs:
        if isinstance(expr, Load):
            changing = node.mode is Mode.ORDERED and _may_be_destination(expr.access, node)
            varying[expr] = (
                frozenset(range(len(node.sizes))) if changing else access_axes(expr.access, varying)
            )
        elif isinstance(expr, Index):
            varying[expr] = frozenset(axis for axis, stride in enumerate(expr.strides) if stride)
        elif isinstance(expr, Fold):
            varying[expr] = frozenset(range(len(node.outer)))
        else:
            varying[expr] = frozenset().union(*(varying[child] for child in expr.children))
    return varying


def access_axes(access: Access, varying: Mapping[Expr, Axes]) -> Axes:
    stepped = frozenset(axis for axis, stride in enumerate(access.strides) if stride)
    return stepped.union(*(varying[child] for child in access.children))


def reads_destination(node: Node) -> bool:
    return any(_may_be_destination(access, node) for access in node.reads)


def staged_loads(node: Node, inner: int | None, across: int) -> list[Load]:
    """The loads that are dense along `across`, and far apart along `inner`."""
    varying = varying_axes(node)
    loads = [
        expr
        for expr in node.exprs
        if isinstance(expr, Load)
        and inner is not None
        and abs(expr.access.strides[across]) == 1
        and abs(expr.access.strides[inner]) > SHORT
        and not any(_scattered(expr.access, axis, varying) for axis in (inner, across))
    ]
    return loads[:_MOST_STAGED]


def _may_be_destination(access: Access, node: Node) -> bool:
    a, b = access.storage, node.store.storage
    return a is b or (a.group is not None and a.group == b.group)


def _scattered(access: Access, axis: int, varying: Mapping[Expr, Axes]) -> bool:
    """Whether its addresses along the axis follow no one stride."""
    laid_out = access.layout is not None and access.strides[axis] != 0
    return laid_out or any(axis in varying[child] for child in access.children)


class _Nests:
    def __init__(self, node: Node, target: Target) -> None:
        self.node, self.varying = node, varying_axes(node)
        self.axes = tuple(range(len(node.outer)))
        self.itemsizes = [access.storage.dtype.itemsize for access in (node.store, *node.reads)]
        self.cost = sum(OPS[e.op].cost for e in node.exprs if isinstance(e, Apply) and e.op in OPS)
        self.work = prod(node.sizes) * (sum(self.itemsizes) + self.cost // 2)
        self.threads = threads_for(self.work, target)

    def scalar(self) -> Nest:
        return replace(self._along(self.axes[-1]), lanes=1) if self.axes else Nest((), self.work)

    def maps(self) -> Iterator[Nest]:
        if not self.axes:
            return
        sizes, last = self.node.sizes, self.axes[-1]
        if last > 0 and sizes[last] <= SHORT and sizes[last - 1] >= sizes[last]:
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
            streams = all(access.strides[axis] for access in node.reads) and node.sizes[axis] > 2 * lanes
            yield from (in_row, nest) if streams else (nest, in_row)

    def _step_cost(self, axis: int) -> float:
        """Roughly the time for one point of a fold whose vectors run along this axis."""
        lanes = min(self.node.sizes[axis], 8)
        loads = sum(
            1 if abs(access.strides[axis]) <= 1 and not _scattered(access, axis, self.varying) else 2 * lanes
            for access in self.node.reads
        )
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
        return Nest(
            grid, self.work, inner, lanes, ((inner, block),), unrolled=unrolled, interleaved=interleaved
        )

    def _fitted(self, lanes: int, axis: int) -> int:
        """No wider than the axis, unless it is the outermost, whose size must not choose the kernel."""
        return lanes if axis == 0 else min(lanes, 1 << self.node.sizes[axis].bit_length() - 1)

    def _vectors_pay(self, axis: int, interleaved: bool) -> bool:
        node = self.node
        if self.cost > 8 and node.store.strides[axis]:
            return True
        dense = interleaved or node.store.strides[axis] == 1
        return dense and not any(_scattered(a, axis, self.varying) for a in (node.store, *node.reads))

    def _interleaves(self, inner: int, unrolled: int) -> bool:
        store, guard = self.node.store, self.node.guard
        return (
            (store.strides[inner], store.strides[unrolled]) == (self.node.sizes[unrolled], 1)
            and not any(_scattered(store, axis, self.varying) for axis in (inner, unrolled))
            and (guard is None or self.varying[guard].isdisjoint((inner, unrolled)))
        )

    def _blocked(self, nest: Nest) -> Iterator[Nest]:
        """The nest in cache blocks, if an operand is fast along another axis, and then as it is."""
        node, inner = self.node, nest.inner
        assert inner is not None
        for access in () if node.folded else node.reads:
            moving = [axis for axis in nest.grid if access.strides[axis]]
            across = min(moving, key=lambda axis: abs(access.strides[axis]), default=inner)
            if abs(access.strides[across]) < abs(access.strides[inner]):
                yield self._tiled(nest, inner, across, access)
                break
        yield nest

    def _tiled(self, nest: Nest, inner: int, across: int, source: Access) -> Nest:
        loads = staged_loads(self.node, inner, across) if nest.unrolled is None else []
        itemsize = max((load.dtype.itemsize for load in loads), default=source.storage.dtype.itemsize)
        rows, columns = _TILES[itemsize]
        if abs(source.strides[inner]) <= SHORT:
            columns = _BLOCK
        lengths = {across: rows, inner: columns}

        def distance(axis: int) -> int:
            """How far a step of the grid goes in the operand where it goes least far."""
            strides = (abs(access.strides[axis]) for access in (self.node.store, source))
            return min(filter(None, strides), default=0) * lengths.get(axis, 1)

        # Only a tile that holds whole blocks of vectors is worth turning.
        staged = bool(loads) and self.node.sizes[inner] * itemsize >= 32 and nest.lanes > 1
        staged = staged and (across == 0 or self.node.sizes[across] * itemsize >= 16)
        return replace(
            nest,
            grid=(
                *sorted((a for a in nest.grid if a not in lengths), key=distance, reverse=True),
                across,
                inner,
            ),
            blocks=tuple(lengths.items()),
            across=across,
            staged=staged,
            tile=(rows, columns + _LINE_BYTES // itemsize),  # a power of two would crowd a few cache sets
        )
