"""A permutation as a loop nest over boxes of several axes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod

from raster.codegen.kernel import Word
from raster.codegen.numba.cells import load_cell
from raster.codegen.numba.printer import NestPrinter
from raster.ir.dtypes import NAMES
from raster.plan.nests.boxes import BoxNest
from raster.plan.nodes import Access, Load


class BoxPrinter(NestPrinter):
    """From the outside in: units, the box's axes in the order of the destination, and the vectors' run."""

    nest: BoxNest

    def print(self) -> tuple[str, list[Word]]:
        nest = self.nest
        box = sorted({*nest.rows, *nest.columns})
        for axis in box:
            if axis not in nest.grid:
                self.scopes.add(f"lo{axis}, hi{axis} = k.index(0), {self._size(axis)}")
        if nest.staged:
            self._list_columns()
        with self._units():
            if nest.staged:
                self._stage_box()
            else:
                self._prefetch_box()
            with self._ranges([axis for axis in box if axis not in nest.run]), self._run():
                if len(nest.run) > 1 and not nest.staged:
                    cell = {axis: self.node.sizes[axis] for axis in nest.run}
                    load_cell(self.exprs, self.node.reads[0], cell, nest.lanes)
                self._store()
        return self.scopes.text(), self.exprs.words

    def _inside(self, axes: Sequence[int]) -> str:
        """The elements in one step of the first of these axes."""
        return self.exprs.number(prod(self.node.sizes[axis] for axis in axes[1:]))

    @contextmanager
    def _ranges(self, axes: Sequence[int]) -> Iterator[None]:
        with ExitStack() as loops:
            for axis in axes:
                loops.enter_context(self.scopes.nested(f"for i{axis} in k.range(lo{axis}, hi{axis})", [axis]))
            yield

    @contextmanager
    def _run(self) -> Iterator[None]:
        """The inner axis goes on through the rest of the run, whose coordinates stay 0."""
        nest, (first, *_) = self.nest, self.nest.run
        for axis in nest.run[:-1]:
            self.scopes.add(f"i{axis} = 0")
        if nest.fixed:
            start = f"fixed_vectors({prod(self.node.sizes[axis] for axis in nest.run)}"
        else:
            inside = self._inside(nest.run)
            start = f"vectors(lo{first} * {inside}, hi{first} * {inside}"
        with self.scopes.nested(f"for i{nest.inner}, lanes in k.{start}, {nest.lanes}, True)", nest.run):
            yield

    def _corner(self, access: Access, axes: Sequence[int]) -> tuple[str, str]:
        """The array, and the offset with the coordinates of these axes taken as 0."""
        others = tuple(0 if axis in axes else stride for axis, stride in enumerate(access.strides))
        return self.exprs.place(access._replace(strides=others))[:2]

    def _prefetch_box(self) -> None:
        (source,), (first, *_) = self.node.reads, self.nest.rows
        inside = self._inside(self.nest.rows)
        with self._ranges([axis for axis in self.nest.columns if axis not in self.nest.rows]):
            array, offset = self._corner(source, self.nest.rows)
            nbytes = f"(hi{first} - lo{first}) * {inside} * {source.storage.dtype.itemsize}"
            self.scopes.add(f"{array}.prefetch({offset} + lo{first} * {inside}, {nbytes})")

    def _list_columns(self) -> None:
        """Where each column of a box starts in the source, from the box's corner."""
        axes, blocks, strides = self.nest.columns, dict(self.nest.blocks), self.node.reads[0].strides
        lengths = ", ".join(self.exprs.number(blocks.get(axis, self.node.sizes[axis])) for axis in axes)
        start = " + ".join(f"i{axis} * {self.exprs.number(strides[axis], 's')}" for axis in axes)
        self.scopes.add(f"starts = k.buffer('int64', {self.nest.tile[0]})")
        with self.scopes.nested(
            f"for [{', '.join(f'i{axis}' for axis in axes)}] in k.box([{lengths}])", axes
        ):
            self.scopes.add(f"starts.store({start}, {self._position(axes)})")

    def _position(self, axes: Sequence[int]) -> str:
        """In C order."""
        outer = (f"i{axis} * {self._inside(axes[n:])}" for n, axis in enumerate(axes[:-1]))
        return " + ".join([*outer, f"i{axes[-1]}"])

    def _stage_box(self) -> None:
        nest, (source,), (height, pitch) = self.nest, self.node.reads, self.nest.tile
        sides = nest.rows, nest.columns
        self.scopes.add(f"tile = k.buffer({NAMES[source.storage.dtype]!r}, {height * pitch})")
        array, offset = self._corner(source, (*nest.rows, *nest.columns))
        corner = " + ".join(f"lo{x[0]} * {self.exprs.number(source.strides[x[0]], 's')}" for x in sides)
        shape = ", ".join(f"(hi{x[0]} - lo{x[0]}) * {self._inside(x)}" for x in sides)
        self.scopes.add(
            f"tile.transpose_from({array}, {offset} + {corner}, starts, {shape}, {pitch}, {nest.turned})"
        )
        row, column = (f"{self._position(x)} - lo{x[0]} * {self._inside(x)}" for x in sides)
        self.exprs.staged[Load(source)] = f"tile.load(({row}) * {pitch} + {column}, 1, lanes)"
