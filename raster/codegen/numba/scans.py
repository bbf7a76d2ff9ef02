"""A scan as a loop nest: time runs outside a unit's vectors, whose states stay on the stack."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from raster.codegen.kernel import Word
from raster.codegen.numba.expressions import QUOTED
from raster.codegen.numba.printer import NestPrinter
from raster.ir.dtypes import NAMES
from raster.plan.nodes import Expr
from raster.plan.scans.node import Output, Scan
from raster.plan.scans.running import Running


class ScanPrinter(NestPrinter):
    node: Scan

    def print(self) -> tuple[str, list[Word]]:
        scan, time = self.node, len(self.node.outer)
        recurrence, inner = scan.recurrence, self.nest.inner
        self._here = "0" if inner is None else f"i{inner} - lo{inner}, 1, lanes"
        with self._units():
            self._rows = [
                self.scopes.define("t", f"k.buffer({NAMES[state.dtype]!r}, {self.nest.tile[1]})")
                for state in scan.states
            ]
            if recurrence.carries:
                with self._inner_loop(accumulating=True):
                    self._keep([carry.start for carry in recurrence.carries])
            with self._step(f"k.until_stopped(0, {self._size(time)})"):
                for expr in scan.stepped:  # a store may replace what the step reads
                    self.exprs.value(expr)
                self._prefetch_next_step()
                self._store_all(recurrence.outputs)
                self._keep([carry.update for carry in recurrence.carries])
            if recurrence.finals:
                with self._step("[0]"):
                    self._store_all(recurrence.finals)
        if self.nest.uncached:
            self.scopes.add("k.fence()")
        return self.scopes.text(), self.exprs.words

    @contextmanager
    def _step(self, times: str) -> Iterator[None]:
        time = len(self.node.outer)
        with self.scopes.nested(f"for i{time} in {times}", [time]), self._inner_loop(accumulating=True):
            for state, row in zip(self.node.states, self._rows, strict=True):
                self.scopes.define("v", f"{row}.load({self._here})", None, state)
            yield

    def _prefetch_next_step(self) -> None:
        """A unit's part of each step is too short a run for the processor to get ahead by itself."""
        self._prefetch_lanes([x for x in self.node.sources if x.strides[-1]], -1, 1)

    def _keep(self, states: Sequence[Expr]) -> None:
        for state, row in zip(states, self._rows, strict=True):
            self.scopes.add(f"{row}.store({self.exprs.value(state)}, {self._here})")

    def _store_all(self, outputs: Sequence[Output]) -> None:
        for place, value in outputs:
            array, offset, stride, _ = self.exprs.place(place.access)
            lanes = self.exprs.lanes(self.scopes.axes)
            self.scopes.add(f"{array}.store({self.exprs.value(value)}, {offset}, {stride}, {lanes})")


class RunningPrinter(ScanPrinter):
    """Each vector of terms is scanned within its register, and then joined to the state."""

    def print(self) -> tuple[str, list[Word]]:
        scan, time, fold = self.node, len(self.node.outer), Running.of(self.node).fold
        (state,), (carry,) = scan.states, scan.recurrence.carries
        op = f"{QUOTED[fold.op]}, {NAMES[fold.dtype]!r}"
        identity = f"k.scalar({NAMES[fold.dtype]!r}, {hex(fold.start.bits)})"
        with self._units():
            self.scopes.add(f"held = k.buffer({NAMES[fold.dtype]!r}, 1)")
            self.scopes.add(f"held.store({self.exprs.value(carry.start)}, 0)")
            with self._vectors(time, f"0, {self._size(time)}", overlap=False):
                terms = f"k.running({op}, {self.exprs.value(fold.body)}.spread(lanes), {identity})"
                after = self.scopes.define("v", f"k.apply({op}, held.load(0), {terms})", None, carry.update)
                self.scopes.define("v", f"k.shifted({after}, 1, held.load(0))", None, state)
                for expr in scan.stepped:  # a store may replace what the step reads
                    self.exprs.value(expr)
                self._store_all(scan.recurrence.outputs)
                self.scopes.add(f"held.store({after}.lane(lanes - 1), 0)")
            if scan.recurrence.finals:
                with self.scopes.nested(f"for i{time}, lanes in [(0, 1)]", [time]):
                    self.scopes.define("v", "held.load(0)", None, state)
                    self._store_all(scan.recurrence.finals)
        if self.nest.uncached:
            self.scopes.add("k.fence()")
        return self.scopes.text(), self.exprs.words
