"""The nests of a map or a scatter: which loop goes innermost, and the cache blocks around it."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from raster.plan.nests.accesses import (
    SHORT,
    is_row_scatter,
    looked_up_rows,
    scattered,
    staged_loads,
)
from raster.plan.nests.boxes import box_nest
from raster.plan.nests.cells import cell_nest
from raster.plan.nests.machine import (
    LINE_BYTES,
    LONG_RUN_BYTES,
    PAGE_BYTES,
    STREAMS,
)
from raster.plan.nests.schedules import Nest, OwnedNest
from raster.plan.nests.vectors import CHEAP, Nests
from raster.plan.nodes import Access, Mode

_TILE_SIDE = 256
_TILE_BYTES = 128 << 10  # for all of a nest's tiles, on the stack: long runs matter more than staying in L1
_PREFETCHED_BYTES = 8192  # on their way at once
_CHEAPLY_WOVEN = 4  # columns
_MOST_UNROLLED = 256  # expressions


class MapNests(Nests):
    def ranked(self) -> list[Nest]:
        found = [self._prefetching(self.in_whole_rows(nest)) for nest in (*self._general(), self.scalar())]
        return [*self._better_than(found[0]), *found]

    def _general(self) -> Iterator[Nest]:
        if not self.axes:
            return
        sizes, last = self.node.sizes, self.axes[-1]
        if self.node.mode is Mode.ORDERED and self.node.store.strides[last] != 1:
            yield Nest(self.axes, self.work)  # each row is best finished before the next is begun
        short = last > 0 and sizes[last] <= SHORT and len(self.node.exprs) * sizes[last] <= _MOST_UNROLLED
        nests = [self._along(last)]
        if short and (last == 1 or sizes[last - 1] >= sizes[last]):
            nests.insert(self._rows_make_vectors(), self._along(last - 1, unrolled=last))
        for nest in nests:
            yield from self._blocked(nest)

    def _better_than(self, nest: Nest) -> Iterator[Nest]:
        """The nests for what the general ones do slowly."""
        node = self.node
        weaves_well = nest.uncached or (nest.interleaved and not nest.fixed and node.sizes[-1] in (2, 4))
        cells = None if weaves_well else cell_nest(node, self.work, self.register_bytes)
        return filter(None, (box_nest(node, self.work), cells, self._owned(nest)))

    def _owned(self, nest: Nest) -> OwnedNest | None:
        """The nest with its looked-up rows dealt out, if it has too few units to share otherwise."""
        node, store, owners = self.node, self.node.store, self.threads // nest.units(self.node)
        if owners < 2 or nest.inner is None or nest.unrolled is not None or not is_row_scatter(node):
            return None
        itemsize = store.storage.dtype.itemsize
        if prod(node.outer) * itemsize < LINE_BYTES:  # reading the indices would be most of the work
            return None
        (lookup,) = store.lookups
        shift = (
            min(PAGE_BYTES // abs(lookup.stride * itemsize), lookup.extent // (8 * owners)) >> 1
        ).bit_length()
        shape = (nest.grid, nest.work, nest.inner, nest.lanes, nest.blocks)
        return OwnedNest(*shape, ahead=nest.ahead, fixed=nest.fixed, owners=owners, shift=shift)

    def _prefetching(self, nest: Nest) -> Nest:
        """The processor cannot guess where the next of a table's rows lies, and would wait for each."""
        node, inner = self.node, nest.inner
        loops = [*nest.grid, *range(len(self.axes), len(node.sizes))]
        is_plain = nest.across is None and nest.unrolled is None
        if inner is None or not is_plain or not loops or loops[-1] == inner:
            return nest
        rows = looked_up_rows(node, inner, loops[-1])
        if not rows:
            return nest
        length = min(node.sizes[inner], dict(nest.blocks).get(inner, self.block))
        nbytes = min(length * max(x.storage.dtype.itemsize for x in rows), LONG_RUN_BYTES)
        return replace(nest, ahead=(loops[-1], _PREFETCHED_BYTES // max(nbytes, 2 * LINE_BYTES), nbytes))

    def _rows_make_vectors(self) -> bool:
        """Whether each short row is one vector in memory, and a vector across rows would cost more."""
        *_, across, last = self.axes
        reads = self.node.reads
        apart = any(scattered(x, across, self.varying) or abs(x.strides[across]) > SHORT for x in reads)
        dense = self._vectors_pay(last, False) and all(abs(x.strides[last]) <= 1 for x in reads)
        return (apart or self.node.sizes[last] > _CHEAPLY_WOVEN) and dense and self.cost <= CHEAP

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
            if steps[inner] and steps[nearest] < steps[rows[-1]] and run < LONG_RUN_BYTES:
                yield self._in_blocks(
                    nest, {rows[-1]: max(STREAMS, 2 * LINE_BYTES // run), inner: self.block}, access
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
            pitch = _TILE_SIDE + LINE_BYTES // itemsize  # a power of two would crowd a few cache sets
            nest = replace(nest, staged=True, tile=(rows, pitch))
            return self._in_blocks(nest, {across: rows, inner: _TILE_SIDE}, source)
        columns = self.block if abs(source.strides[inner]) * itemsize < LINE_BYTES else LINE_BYTES
        return self._in_blocks(nest, {across: LINE_BYTES, inner: columns}, source)

    def _in_blocks(self, nest: Nest, lengths: dict[int, int], source: Access) -> Nest:
        """`lengths` are for the second axis and the inner one."""

        def distance(axis: int) -> int:
            """How far a step of the grid goes, in the operand where it goes least far."""
            strides = (abs(access.strides[axis]) for access in (self.node.store, source))
            return min(filter(None, strides), default=0) * min(lengths.get(axis, 1), self.node.sizes[axis])

        across, inner = lengths
        outer = sorted((axis for axis in nest.grid if axis != inner), key=distance, reverse=True)
        return replace(nest, grid=(*outer, inner), blocks=tuple(lengths.items()), across=across)
