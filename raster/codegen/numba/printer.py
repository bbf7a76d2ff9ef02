"""One piece as a loop nest."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from raster.codegen.kernel import Word
from raster.codegen.numba.expressions import QUOTED, ExpressionPrinter
from raster.ir.dtypes import NAMES
from raster.plan.axes import picking
from raster.plan.nests.accesses import axes_by_expr, looked_up_rows, reads_destination, staged_loads
from raster.plan.nests.schedules import Nest
from raster.plan.nodes import Access, Fold, Load, Mode, Node, Storage, walk


class NestPrinter:
    """From the outside in: units, tile rows, ordered axes, the inner axis, the unrolled axis, the store."""

    def __init__(self, node: Node, nest: Nest, arena: Mapping[Storage, int]) -> None:
        self.node, self.nest = node, nest
        self.exprs = ExpressionPrinter(node, nest, arena)
        self.scopes = self.exprs.scopes
        self.fold = next((expr for expr in node.exprs if isinstance(expr, Fold)), None)
        self.fold_axes = range(len(node.outer), len(node.sizes))
        self.guard = node.guard  # until it has been dealt with

    def print(self) -> tuple[str, list[Word]]:
        """The body of `nest(k, at, share, shares)`, and the words that it reads from `at` on."""
        nest = self.nest
        with self._units(), self._early_guard(), self._tile_rows():
            totals = self._fold_into_row(self.fold) if self.fold and nest.row_of_totals else None
            with self._loops(self.fold_axes if self.node.mode is Mode.ORDERED else ()):
                if nest.ahead:
                    self._prefetch(*nest.ahead)
                with self._inner_loop():
                    if self.fold:
                        total = totals or self._fold_in_registers(self.fold)
                        self.scopes.define("v", total, None, self.fold)
                    self._store()
        if nest.uncached:
            self.scopes.add("k.fence()")
        return self.scopes.text(), self.exprs.words

    def _size(self, axis: int) -> str:
        return self.exprs.number(self.node.sizes[axis], key=("size", axis))

    @contextmanager
    def _along(self, axis: int, lanes: int) -> Iterator[None]:
        """Meanwhile vectors run along another axis."""
        nest = self.nest
        self.nest = self.exprs.nest = replace(nest, inner=axis, lanes=lanes, fixed=False)
        yield
        self.nest = self.exprs.nest = nest

    @contextmanager
    def _units(self, *extra: str) -> Iterator[None]:
        """A unit is one coordinate of most axes, and a block from `lo` to `hi` of the innermost.

        `extra` names the nest's first counts, where those are not of axes.
        """
        grid, blocks = self.nest.grid, dict(self.nest.blocks)
        counts = ", ".join(self.exprs.number(count) for count in self.nest.counts(self.node))
        names = ", ".join([*extra, *(f"b{axis}" if axis in blocks else f"i{axis}" for axis in grid)])
        header = f"for [{names}] in k.units([{counts}], share, shares)"
        inner = self.nest.inner
        if inner is not None and inner not in grid and inner not in self.fold_axes:
            size = f"k.index({self.node.sizes[inner]})" if self.nest.fixed else self._size(inner)
            self.scopes.add(f"lo{inner}, hi{inner} = k.index(0), {size}")
        with self.scopes.nested(header, (axis for axis in grid if axis not in blocks)):
            for axis, length in blocks.items():
                block = f"k.block(b{axis}, {self.exprs.number(length)}, {self._size(axis)})"
                self.scopes.add(f"lo{axis}, hi{axis} = {block}")
            yield

    @contextmanager
    def _early_guard(self) -> Iterator[None]:
        """Skip a whole unit that stores nothing, unless it could still have a stray index to report."""
        guard = self.guard
        if (
            guard is None
            or not self.exprs.varying[guard] <= self.scopes.axes
            or self.fold in walk([guard])
            or any(lookup.fault is not None and lookup.when is not guard for lookup in self.node.lookups)
        ):
            yield
            return
        self.guard = None
        with self.scopes.nested(f"with k.when({self.exprs.truth(guard)})"):
            yield

    def _prefetch(self, axis: int, distance: int, nbytes: int) -> None:
        """A prefetch touches nothing, so a stray index is left to be found in its turn."""
        inner = self.nest.inner
        assert inner is not None
        later = picking(range(len(self.node.sizes)), ((axis, distance),))
        with self.scopes.nested(f"with k.when(i{axis} + {distance} < {self._size(axis)})"):
            for access in looked_up_rows(self.node, inner, axis):
                quiet = tuple(lookup._replace(fault=None, when=None) for lookup in access.lookups)
                row = later.expr(Load(access._replace(lookups=quiet)))
                assert isinstance(row, Load)
                self.exprs.varying |= axes_by_expr(replace(self.node, value=row))
                array, offset, _, _ = self.exprs.place(row.access, without=inner)
                self.scopes.add(f"{array}.prefetch({offset} + lo{inner}, {self.exprs.number(nbytes)})")

    def _prefetch_lanes(self, accesses: Iterable[Access], axis: int, steps: int) -> None:
        """Fetch what this vector will take so many steps later, from those that are dense along it."""
        inner = self.nest.inner
        for access in accesses:
            if inner is not None and access.strides[inner] == 1 and not (access.lookups or access.layout):
                later = access._replace(offset=access.offset + steps * access.strides[axis])
                array, offset, _, _ = self.exprs.place(later)
                self.scopes.add(f"{array}.prefetch_lanes({offset}, lanes)")

    @contextmanager
    def _tile_rows(self) -> Iterator[None]:
        axis = self.nest.across
        if axis is None:
            yield
            return
        if self.nest.staged:
            for load in staged_loads(self.node, self.nest.inner, axis):
                self._stage(load, axis)
        with self.scopes.nested(f"for i{axis} in k.range(lo{axis}, hi{axis})", [axis]):
            yield

    def _stage(self, load: Load, across: int) -> None:
        """Turn the unit's part of an operand into a tile on the stack, with rows along the inner axis."""
        inner, access = self.nest.inner, load.access
        assert inner is not None
        rows, pitch = self.nest.tile
        tile = self.scopes.define("t", f"k.buffer({NAMES[load.dtype]!r}, {rows * pitch})")
        others = tuple(0 if axis in (inner, across) else s for axis, s in enumerate(access.strides))
        array, offset, _, valid = self.exprs.place(access._replace(strides=others))
        stride = self.exprs.number(access.strides[inner], "s")
        forwards = access.strides[across] == 1
        corner = f"{offset} + lo{inner} * {stride} + " + (f"lo{across}" if forwards else f"1 - hi{across}")
        shape = f"hi{across} - lo{across}, hi{inner} - lo{inner}"
        with self.scopes.nested(f"with k.when({valid})"):
            self.scopes.add(f"{tile}.transpose_from({array}, {corner}, {stride}, {shape}, {pitch})")
        row = f"i{across} - lo{across}" if forwards else f"hi{across} - 1 - i{across}"
        self.exprs.staged[load] = f"{tile}.load(({row}) * {pitch} + i{inner} - lo{inner}, 1, lanes, {valid})"

    @contextmanager
    def _loops(self, axes: Sequence[int], repeats: bool = False) -> Iterator[None]:
        """One statement for all but the inner axis, since Python nests only 20 blocks.

        With `repeats` the last vector steps back, and the mask `new` leaves out the lanes that it repeats.
        """
        inner = self.nest.inner
        plain = [axis for axis in axes if axis != inner]
        with ExitStack() as loops:
            if plain:
                names, sizes = ", ".join(f"i{axis}" for axis in plain), ", ".join(map(self._size, plain))
                box = f"k.box([{sizes}], {self.node.mode is Mode.ORDERED})"  # a long fold is cut into parts
                loops.enter_context(self.scopes.nested(f"for [{names}] in {box}", plain))
            if inner is not None and inner in axes and repeats:
                size = self.node.sizes[inner] if self.nest.fixed else self._size(inner)
                header = f"for i{inner}, lanes, new in k.covering({size}, {self.nest.lanes})"
                loops.enter_context(self.scopes.nested(header, [inner]))
            elif inner is not None and inner in axes:
                ends = "" if self.nest.fixed else f"0, {self._size(inner)}"
                loops.enter_context(self._vectors(inner, ends, overlap=False))
            yield

    @contextmanager
    def _inner_loop(self, accumulating: bool = False) -> Iterator[None]:
        axis = self.nest.inner
        if axis is None or axis in self.fold_axes:
            yield
            return
        overlap = not (accumulating or reads_destination(self.node))
        with self._vectors(axis, f"lo{axis}, hi{axis}", overlap):
            yield

    def _vectors(self, axis: int, ends: str, overlap: bool) -> AbstractContextManager[None]:
        start = f"fixed_vectors({self.node.sizes[axis]}" if self.nest.fixed else f"vectors({ends}"
        return self.scopes.nested(f"for i{axis}, lanes in k.{start}, {self.nest.lanes}, {overlap})", [axis])

    @property
    def _covers(self) -> bool:
        """Whether vectors run along a fold axis that is never shorter than they are, as axis 0 may be."""
        return self.nest.inner in self.fold_axes and self.nest.inner != 0 and self.nest.lanes > 1

    def _fold_in_registers(self, fold: Fold) -> str:
        """Each lane folds for an element of its own or, along a fold axis, a part of the same element."""
        along = self.nest.inner in self.fold_axes
        lanes = "1" if self.nest.inner is None else "lanes"
        totals = self.scopes.define("t", f"k.buffer({NAMES[fold.dtype]!r}, {self.nest.lanes})", None)
        self.scopes.add(f"{totals}.store({self.exprs.value(fold.start)}, 0, 1, {self.nest.lanes})")
        if self.nest.wide:
            self._fold_several_rows(fold, totals)
        else:
            with self._loops(self.fold_axes, self._covers):
                self._accumulate(fold, totals, f"0, 1, {lanes}")
        if along:
            return (
                f"k.reduce({QUOTED[fold.op]}, {NAMES[fold.dtype]!r}, {totals}.load(0, 1, {self.nest.lanes}))"
            )
        return f"{totals}.load(0, 1, {lanes})"

    def _fold_several_rows(self, fold: Fold, totals: str) -> None:
        """A wide vector's spare lanes reach into the next row, so the last rows go singly."""
        (*outer, last), columns, wide = self.fold_axes, self.nest.lanes, self.nest.wide
        rows, name = wide // columns, repr(NAMES[fold.dtype])
        together = self.exprs.number((self.node.sizes[last] - (wide % columns > 0)) // rows * rows)
        parts = self.scopes.define("t", f"k.buffer({name}, {wide})", None)
        self.scopes.add(f"{parts}.store({self.exprs.value(fold.start)}, 0, 1, {wide})")
        with self._loops(outer):
            for sums, lanes, steps in (
                (parts, wide, f"0, {together}, {rows}"),
                (totals, columns, f"{together}, {self._size(last)}"),
            ):
                with self.scopes.nested(f"for i{last} in k.range({steps})", [last]):
                    self.scopes.add(f"lanes = {lanes}")
                    self._accumulate(fold, sums, "0, 1, lanes")
        op, start = f"{QUOTED[fold.op]}, {name}", self.exprs.value(fold.start)
        stacked = f"k.stacked({op}, {parts}.load(0, 1, {wide}), {columns}, {start})"
        self.scopes.add(f"{totals}.store(k.apply({op}, {totals}.load(0, 1, lanes), {stacked}), 0, 1, lanes)")

    def _fold_into_row(self, fold: Fold) -> str:
        """The fold axes go outside the inner one, so that memory is read in long runs, a few at a time."""
        inner, (*outer, last), name = self.nest.inner, self.fold_axes, repr(NAMES[fold.dtype])
        rows, columns = self.nest.tile
        totals = self.scopes.define("t", f"k.buffer({name}, {columns + self.nest.lanes})")
        held = self.scopes.define("t", f"k.buffer({name}, {self.nest.lanes})")
        column, size = f"i{inner} - lo{inner}", self._size(last)
        if not reads_destination(self.node):  # the last vector steps back, and has totals of its own
            column = f"({column} + (lanes - 1)) // lanes * lanes"
        place = f"{column}, 1, lanes"
        with self._inner_loop():
            self.scopes.add(f"{totals}.store({self.exprs.value(fold.start)}, {place})")
        with (
            self._loops(outer),
            self.scopes.nested(f"for top in k.range(0, {size}, {rows})"),
            self._inner_loop(),
        ):
            # Summed apart, the few terms cost the large total only one rounding.
            self.scopes.add(f"{held}.store({self.exprs.value(fold.start)}, 0, 1, lanes)")
            with self.scopes.nested(f"for i{last} in k.range(top, k.least(top + {rows}, {size}))", [last]):
                self._accumulate(fold, held, "0, 1, lanes")
                self._prefetch_lanes([x for x in self.node.reads if x.strides[last]], last, rows)
            total = f"k.apply({QUOTED[fold.op]}, {name}, {totals}.load({place}), {held}.load(0, 1, lanes))"
            self.scopes.add(f"{totals}.store({total}, {place})")
        return f"{totals}.load({place})"

    def _accumulate(self, fold: Fold, totals: str, place: str) -> None:
        body = self.exprs.value(fold.body)
        if self._covers:
            body = f"{body} if new is None else k.where(new, {body}, {self.exprs.value(fold.start)})"
        total = f"k.apply({QUOTED[fold.op]}, {NAMES[fold.dtype]!r}, {totals}.load({place}), {body})"
        self.scopes.add(f"{totals}.store({total}, {place})")

    def _store(self) -> None:
        axis = self.nest.unrolled
        if axis is None:
            self._store_lanes()
            return
        unrolled = self.scopes.nested(f"for i{axis} in range({self.node.sizes[axis]})", [axis])
        if not self.nest.interleaved:
            with unrolled:
                self._store_lanes()
            return
        columns = self.scopes.define("c", "[]", None)
        with unrolled:
            self.scopes.add(f"{columns}.append({self.exprs.value(self.node.value)})")
        array, offset, _, valid = self.exprs.place(self.node.store, without=axis)
        self.scopes.add(f"{array}.store_interleaved({columns}, {offset}, lanes, {self._guarded(valid)})")

    def _store_lanes(self) -> None:
        value = self.exprs.value(self.node.value)
        array, offset, stride, valid = self.exprs.place(self.node.store)
        lanes = self.exprs.lanes(self.scopes.axes)
        self.scopes.add(f"{array}.store({value}, {offset}, {stride}, {lanes}, {self._guarded(valid)})")

    def _guarded(self, valid: str) -> str:
        if self.guard is None:
            return valid
        return self.exprs.truth(self.guard) + ("" if valid == "None" else f" & {valid}")
