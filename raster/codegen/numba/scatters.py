"""A scatter of rows as a loop nest in which no two threads store to the same row."""

from raster.codegen.kernel import Word
from raster.codegen.numba.printer import NestPrinter
from raster.plan.nests.schedules import OwnedNest

_BATCH = 4096  # indices that are sifted at once
_AHEAD = 8  # rows


class OwnedPrinter(NestPrinter):
    """A unit first lists its own steps of a batch, since a branch for each would often be mispredicted."""

    nest: OwnedNest

    def print(self) -> tuple[str, list[Word]]:
        (step,), (lookup,), number = self.fold_axes, self.node.store.lookups, self.exprs.number
        self.scopes.add(f"steps, found = k.buffer('int64', {_BATCH}), k.buffer('int64', 1)")
        size = self._size(step)
        with self._units("owner"), self.scopes.nested(f"for top in k.until_stopped(0, {size}, {_BATCH})"):
            self.scopes.add("found.store(k.index(0), 0)")
            with self.scopes.nested(f"for i{step} in k.range(top, k.least(top + {_BATCH}, {size}))", [step]):
                group = f"{self.exprs.position(lookup)}[0] >> {number(self.nest.shift)}"
                self.scopes.add(f"steps.store(i{step}, found.load(0))")
                mine = f"k.dealt({group}, {number(self.nest.owners)}).equals(owner)"
                self.scopes.add(f"found.store(k.where({mine}, found.load(0) + 1, found.load(0)), 0)")
            with self.scopes.nested("for n in k.range(0, found.load(0))"):
                later = f"k.least(n + {_AHEAD}, found.load(0) - 1)"
                with self.scopes.nested(f"for i{step} in [steps.load({later})]", [step]):
                    self._prefetch_rows(step)
                with self.scopes.nested(f"for i{step} in [steps.load(n)]", [step]), self._inner_loop():
                    self._store()
        return self.scopes.text(), self.exprs.words

    def _prefetch_rows(self, step: int) -> None:
        """The sources' rows lie as unpredictably as the destination's."""
        inner, nbytes = self.nest.inner, self.nest.ahead[2] if self.nest.ahead else 1
        assert inner is not None
        for access in dict.fromkeys(self.node.accesses):
            is_plain = access.strides[step] and not (access.lookups or access.layout)
            if access.strides[inner] == 1 and (is_plain or access == self.node.store):
                array, offset, _, _ = self.exprs.place(access, without=inner)
                self.scopes.add(f"{array}.prefetch({offset} + lo{inner}, {self.exprs.number(nbytes)})")
