"""A convolution as a loop nest over patches of its image."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from raster.codegen.kernel import Word
from raster.codegen.numba.printer import NestPrinter
from raster.ir.dtypes import NAMES
from raster.plan.axes import picking
from raster.plan.nests.accesses import axes_by_expr, one_run
from raster.plan.nests.patches import PANEL_BYTES, PATCH_BYTES, SUMS_BYTES, PatchNest, panel_pitch
from raster.plan.nodes import Expr, Index, Load, Node, Storage
from raster.plan.products.recognise import product_of
from raster.plan.windows.sweeps import Sweep, as_swept, masks_along

_MOST_UNROLLED = 11  # taps of a row


class PatchPrinter(NestPrinter):
    """From the outside in: units, runs of channels, tiles of filters, tiles of pixels, channels, taps.

    The node is first given an axis for each role that it lacks, so that one nest serves all.
    """

    nest: PatchNest

    def __init__(self, node: Node, nest: PatchNest, arena: Mapping[Storage, int]) -> None:
        swept = as_swept(product_of(node))
        assert swept
        sweeps, spare = (swept.filters, swept.rows, swept.columns), iter(range(2))
        taps = [swept.rows.tap, swept.columns.tap]
        axes = [None, None, *range(len(node.outer)), *(swept.channels or [None]), *taps]
        remap, sizes = picking(axes), [1 if axis is None else node.sizes[axis] for axis in axes]
        self.filter, self.row, self.column = (next(spare) if x.axis is None else x.axis + 2 for x in sweeps)
        self.rows, self.columns = (
            sweep._replace(tap=len(axes) + k) for k, sweep in ((-2, swept.rows), (-1, swept.columns))
        )
        self.image, self.weight = remap.expr(swept.image), remap.expr(swept.weight)
        self.depth, self.phases, self.dtype = swept.depth, swept.phases, swept.product.fold.dtype
        grid = tuple(range(2 + len(node.outer)))
        blocks = tuple(zip((self.filter, self.row, self.column), nest.patch, strict=False))
        whole = remap.node(node, sizes, folded=len(axes) - len(node.outer) - 2)
        super().__init__(whole, replace(nest, grid=grid, blocks=blocks, inner=self.column), arena)
        self.exprs.unrolled = self.columns.tap

    def print(self) -> tuple[str, list[Word]]:
        patch, held, number = self.nest.patch, self.nest.held, self.exprs.number
        f, r, c = self.filter, self.row, self.column
        self._set(depth=number(self.depth), run=number(patch.channels))
        self._set(pitch=number(patch.pitch), plane=number(patch.plane), span=number(patch.span))
        # While there are more channels to come, each filter's sums wait in a place of their own.
        self._set(apart=number(patch.span if patch.channels < self.depth else 0))
        self._set(patch=self._buffer(PATCH_BYTES), sums=self._buffer(SUMS_BYTES))
        self._set(held=self._buffer(held.filters * held.pixels * self.dtype.itemsize))
        if self.nest.staged:
            self._set(panel=self._buffer(PANEL_BYTES))
        # Vectors overrun the pixels, and whatever the stack held there might be slow to multiply.
        with self.scopes.nested(f"for n in k.range(0, run * {self.phases} * plane, {held.lanes})"):
            self.scopes.add(f"patch.store({self._zero}, n, 1, {held.lanes})")
        with self._units(), self._early_guard(), self.scopes.nested("for first in k.range(0, depth, run)"):
            self._set(last="k.least(first + run, depth)")
            self._stage_image()
            with self.scopes.nested(f"for top in k.range(lo{f}, hi{f}, {held.filters})"):
                self._set(own=f"(top - lo{f}) * apart")
                if self.nest.staged:
                    self._stage_weights()
                pixels = f"(hi{r} - lo{r} - 1) * pitch + hi{c} - lo{c}"
                with self.scopes.nested(f"for start in k.range(0, {pixels}, {held.pixels})"):
                    self._multiply()
                with self.scopes.nested("with k.when(last.equals(depth))"):
                    self._finish()
        return self.scopes.text(), self.exprs.words

    def _set(self, **values: str) -> None:
        for name, text in values.items():
            self.scopes.add(f"{name} = {text}")

    def _buffer(self, nbytes: int) -> str:
        return f"k.buffer({NAMES[self.dtype]!r}, {nbytes // self.dtype.itemsize})"

    @property
    def _zero(self) -> str:
        return f"k.scalar({NAMES[self.dtype]!r}, 0)"

    @contextmanager
    def _channels(self) -> Iterator[None]:
        axes = self.fold_axes[:-2]
        with self.scopes.nested("for channel in k.range(first, last)", axes):
            rest = "channel"
            for axis in reversed(axes[1:]):
                self.scopes.add(
                    f"i{axis}, rest = {rest} % {self.node.sizes[axis]}, {rest} // {self.node.sizes[axis]}"
                )
                rest = "rest"
            self.scopes.add(f"i{axes[0]} = {rest}")
            yield

    @contextmanager
    def _taps(self, sweep: Sweep, count: int, unrolled: bool = False) -> Iterator[None]:
        assert sweep.tap is not None
        loop = f"range({count})" if unrolled or count == 1 else f"k.range(0, {count})"
        with self.scopes.nested(f"for i{sweep.tap} in {loop}", [sweep.tap]):
            yield

    @contextmanager
    def _terms(self, unrolled: bool) -> Iterator[None]:
        rows, columns = self.rows, self.columns
        with self._channels(), self._taps(rows, rows.taps), self._taps(columns, columns.taps, unrolled):
            yield

    def _plane(self) -> str:
        """Where the channel's phase for these taps starts in the patch."""
        rows, columns = (f"i{x.tap} % {x.period}" for x in (self.rows, self.columns))
        return f"((channel - first) * {self.phases} + {rows} * {self.columns.phases} + {columns}) * plane"

    def _stage_image(self) -> None:
        """Each phase is what its first tap reads, carried on past the unit as far as its last is shifted."""
        r, c = self.row, self.column
        row_halo, column_halo = (
            f"({x.taps - 1} - i{x.tap}) // {x.period} * {x.step}" for x in (self.rows, self.columns)
        )
        with (
            self._channels(),
            self._taps(self.rows, self.rows.phases),
            self._taps(self.columns, self.columns.phases),
            self.scopes.nested(f"for i{r} in k.range(lo{r}, hi{r} + {row_halo})", [r]),
        ):
            self._set(line=f"{self._plane()} + (i{r} - lo{r}) * pitch - lo{c}")
            self._set(left=f"lo{c}", right=f"hi{c} + {column_halo}")
            image = self._between_zeros()
            with self.scopes.nested(
                f"for i{c}, lanes in k.vectors(left, right, {self.nest.lanes}, True)", [c]
            ):
                self.scopes.add(f"patch.store({self.exprs.value(image)}, line + i{c}, 1, lanes)")

    def _between_zeros(self) -> Expr:
        """Fills the row's padding, and narrows `left` and `right` to the rest, which then needs no mask."""
        masks = masks_along(self.image, self.column)
        if not masks:
            return self.image
        ((load, lookup),) = masks
        mask, access = lookup.index, load.access
        assert isinstance(mask, Index)
        terms, _ = self.exprs.affine(mask.strides, without=self.column)
        pixel = " + ".join([self.exprs.number(mask.offset), *terms])
        inside = (
            f"k.inside({pixel}, {mask.strides[self.column]}, {self.exprs.number(lookup.extent)}, left, right)"
        )
        self.scopes.add(f"inner_left, inner_right = {inside}")
        with self.scopes.nested("for ends in (left, inner_left), (inner_right, right)"):
            self.scopes.add(f"for n in k.range(*ends): patch.store({self._zero}, line + n)")
        self._set(left="inner_left", right="inner_right")
        plain = access._replace(
            offset=access.offset + mask.offset * lookup.stride,
            strides=tuple(a + b * lookup.stride for a, b in zip(access.strides, mask.strides, strict=True)),
            lookups=tuple(other for other in access.lookups if other is not lookup),
        )
        node = replace(self.node, value=self.image).rewritten(
            lambda expr: Load(plain) if expr is load else expr
        )
        self.exprs.varying |= axes_by_expr(node)
        return node.value

    @property
    def _panel_row(self) -> str:
        return f"row * {panel_pitch(self.nest.held.filters, self.dtype.itemsize)}"

    @property
    def _in_panel(self) -> str:
        rows, columns = self.rows, self.columns
        term = f"((channel - first) * {rows.taps} + i{rows.tap}) * {columns.taps} + i{columns.tap}"
        return f"{self._panel_row} + {term}"

    def _stage_weights(self) -> None:
        """A vector at a time, where each filter's terms are one run of memory."""
        axis = one_run(self.weight, self.node.sizes, self.fold_axes)
        if axis is None:
            with self._terms(unrolled=False), self._filters():
                self.scopes.add(f"panel.store({self.exprs.value(self.weight)}, {self._in_panel})")
            return
        f, taps, nest = self.filter, self.rows.taps * self.columns.taps, self.nest
        self._set(**{f"i{other}": "0" for other in self.fold_axes})
        with (
            self._along(axis, nest.held.lanes),
            self.scopes.nested(f"for row in k.range(0, {nest.held.filters})", [f]),
        ):
            self._set(**{f"i{f}": f"k.least(top + row, hi{f} - 1)"})
            vectors = f"k.vectors(first * {taps}, last * {taps}, {nest.held.lanes}, True)"
            with self.scopes.nested(f"for i{axis}, lanes in {vectors}", self.fold_axes):
                place = f"{self._panel_row} + i{axis} - first * {taps}"
                self.scopes.add(f"panel.store({self.exprs.value(self.weight)}, {place}, 1, lanes)")

    def _multiply(self) -> None:
        assert self.fold
        _, vectors, lanes = self.nest.held
        in_held = f"(row * {vectors} + n) * {lanes}, 1, {lanes}"
        in_sums = f"own + row * span + start + n * {lanes}, 1, {lanes}"
        self._each_sum(f"held.store({self.exprs.value(self.fold.start)}, {in_held})")
        with self.scopes.nested("with k.when(first > 0)"):
            self._each_sum(f"held.store(sums.load({in_sums}), {in_held})")
        rows, columns = (f"i{x.tap} // {x.period} * {x.step}" for x in (self.rows, self.columns))
        with self._terms(unrolled=self.columns.taps <= _MOST_UNROLLED):
            self._set(seen=f"{self._plane()} + {rows} * pitch + start + {columns}")
            self._set(pixels=f"[patch.load(seen + n * {lanes}, 1, {lanes}) for n in range({vectors})]")
            with self._filters():
                weight = (
                    f"panel.load({self._in_panel})" if self.nest.staged else self.exprs.value(self.weight)
                )
                total = f"k.multiply_add({weight}, pixel, held.load({in_held}))"
                self.scopes.add(f"for n, pixel in enumerate(pixels): held.store({total}, {in_held})")
        self._each_sum(f"sums.store(held.load({in_held}), {in_sums})")

    def _each_sum(self, statement: str) -> None:
        with self.scopes.nested(f"for row in range({self.nest.held.filters})"):
            self.scopes.add(f"for n in range({self.nest.held.vectors}): {statement}")

    @contextmanager
    def _filters(self) -> Iterator[None]:
        """Unrolled. Past the end of the unit, its last filter is computed again."""
        f = self.filter
        filters = f"k.least(top + n, hi{f} - 1) for n in range({self.nest.held.filters})"
        with self.scopes.nested(f"for row, i{f} in enumerate({filters})", [f]):
            yield

    def _finish(self) -> None:
        f, r, c = self.filter, self.row, self.column
        with (
            self.scopes.nested(
                f"for i{f} in k.range(top, k.least(top + {self.nest.held.filters}, hi{f}))", [f]
            ),
            self.scopes.nested(f"for i{r} in k.range(lo{r}, hi{r})", [r]),
            self._inner_loop(),
        ):
            place = f"own + (i{f} - top) * span + (i{r} - lo{r}) * pitch + i{c} - lo{c}"
            self.scopes.define("v", f"sums.load({place}, 1, lanes)", None, self.fold)
            self._store()
