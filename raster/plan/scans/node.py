"""A scan: a node whose last axis is time, and whose points hand values on along it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, cast

from raster.ir.dtypes import DType
from raster.plan.axes import Remap
from raster.plan.nodes import Access, Expr, Load, Mode, Node, immutable, walk
from raster.plan.simplify import simplified


@immutable
class State(Expr):
    """What carry `number` holds as a step begins."""

    number: int
    dtype: DType


class Carry(NamedTuple):
    start: Expr  # the same at every time
    update: Expr


class Output(NamedTuple):
    place: Load  # where it is stored; as a load, it follows every change of the node's axes
    value: Expr


@immutable
class Recurrence(Expr):
    carries: tuple[Carry, ...]
    outputs: tuple[Output, ...]  # stored at every step
    finals: tuple[Output, ...]  # stored once, with each State as the last step leaves it
    board: Load | None  # cleared scratch, through which workgroups pass totals on

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return (*self.outputs, *self.finals)[0].value.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        pairs = (*self.carries, *self.outputs, *self.finals)
        return (*(expr for pair in pairs for expr in pair), *filter(None, [self.board]))

    def rebuilt(self, visit: Callable[[Expr], Expr]) -> Expr:
        def load(place: Load) -> Load:
            return cast(Load, visit(place))

        carries = tuple(Carry(visit(start), visit(update)) for start, update in self.carries)
        outputs = tuple(Output(load(place), visit(value)) for place, value in self.outputs)
        finals = tuple(Output(load(place), visit(value)) for place, value in self.finals)
        return Recurrence(carries, outputs, finals, self.board and load(self.board))

    def with_board(self, board: Load) -> Recurrence:
        return Recurrence(self.carries, self.outputs, self.finals, board)


@immutable
class Scan(Node):
    """No load sees what the scan stores: it reads memory as it was before the launch.

    `value` is a Recurrence, and `store` repeats its first place.
    """

    @staticmethod
    def of(
        sizes: Sequence[int],
        carries: Iterable[Carry],
        outputs: Iterable[Output],
        finals: Iterable[Output],
        origins: tuple[str, ...],
    ) -> Scan:
        value = Recurrence(tuple(carries), tuple(outputs), tuple(finals), None)
        store = (*value.outputs, *value.finals)[0].place.access
        return Scan(tuple(sizes), store, value, 1, Mode.ORDERED, origins=origins)

    @property
    def recurrence(self) -> Recurrence:
        assert isinstance(self.value, Recurrence)
        return self.value

    @property
    def count(self) -> int:
        """The number of steps, which is at least 2."""
        return self.sizes[-1]

    @property
    def states(self) -> list[State]:
        return [State(k, carry.update.dtype) for k, carry in enumerate(self.recurrence.carries)]

    @property
    def stepped(self) -> list[Expr]:
        """What each step evaluates."""
        return [x.update for x in self.recurrence.carries] + [x.value for x in self.recurrence.outputs]

    @property
    def stores(self) -> tuple[Access, ...]:
        places = [output.place for output in (*self.recurrence.outputs, *self.recurrence.finals)]
        return tuple(place.access for place in (*places, self.recurrence.board) if place)

    @property
    def sources(self) -> tuple[Access, ...]:
        evaluated = walk([*self.stepped, *(carry.start for carry in self.recurrence.carries)])
        return tuple(expr.access for expr in evaluated if isinstance(expr, Load))

    @cached_property
    def late_loads(self) -> list[Load]:
        """Those whose addresses depend on the state, so that they cannot be started early."""
        return [expr for expr in self.exprs if isinstance(expr, Load) and holds_state(expr)]

    def remapped(self, remap: Remap, sizes: Iterable[int]) -> Scan:
        return cast(Scan, remap.node(self, sizes))

    def simplified(self) -> Scan:
        return cast(Scan, simplified(self))


def holds_state(expr: Expr) -> bool:
    return any(isinstance(part, State) for part in walk([expr]))
