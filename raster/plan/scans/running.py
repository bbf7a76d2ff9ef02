"""Scans that carry one running fold. Rule 2 lets its terms combine in any order, and stay wide."""

from functools import reduce
from math import prod
from typing import NamedTuple

from raster.ir.dtypes import BOOL, DType, is_float, promote, widen
from raster.plan.arithmetic import power_below
from raster.plan.axes import Remap, picking
from raster.plan.exprs import apply, cast, identity
from raster.plan.nodes import Apply, Expr, Fold, Load, Mode, Node, rewriter
from raster.plan.scans.node import Carry, Output, Scan, State, holds_state
from raster.plan.scratch import temporary

_FOLDS = {"add": "add", "subtract": "add", "multiply": "multiply", "minimum": "minimum", "maximum": "maximum"}


class Running(NamedTuple):
    """A scan with one carry, of 32 bits or more, whose update is `op(state, term)`."""

    scan: Scan
    op: str
    term: Expr

    @staticmethod
    def of(scan: Scan) -> "Running":
        update = scan.recurrence.carries[0].update
        assert isinstance(update, Apply)
        return Running(scan, update.op, update.args[1])

    @property
    def fold(self) -> Fold:
        return Fold(self.op, identity(self.op, self.term.dtype), self.term)


def running_fold(scan: Scan) -> Running | None:
    """The same scan in the form of a Running, if it has one."""
    if len(scan.states) != 1 or scan.late_loads:
        return None
    (old,), (carry,) = scan.states, scan.recurrence.carries
    inner = _uncast(carry.update)
    if not (isinstance(inner, Apply) and inner.op in _FOLDS) or old.dtype == BOOL:
        return None
    op, wide = _FOLDS[inner.op], widen(inner.dtype)
    terms = _terms(inner, cast(old, inner.dtype), op, wide)
    if not terms or not _casts_can_wait(op, old.dtype, inner):
        return None
    state = State(0, wide)
    update = apply(op, state, reduce(lambda a, b: apply(op, a, b), terms))

    def widened(expr: Expr) -> Expr:
        if expr is carry.update or expr is old:
            return cast(update if expr is carry.update else state, old.dtype)
        return done.get(expr) or done.setdefault(expr, expr.rebuilt(widened))

    done: dict[Expr, Expr] = {}
    outputs, finals = (
        [Output(place, widened(value)) for place, value in part]
        for part in (scan.recurrence.outputs, scan.recurrence.finals)
    )
    carries = [Carry(cast(carry.start, wide), update)]
    return Running.of(Scan.of(scan.sizes, carries, outputs, finals, scan.origins))


def _uncast(expr: Expr) -> Expr:
    return expr.args[0] if isinstance(expr, Apply) and expr.op == "cast" else expr


def _terms(expr: Expr, state: Expr, op: str, wide: DType) -> list[Expr] | None:
    """What `expr` folds into the state; None if it does anything else with it."""
    if expr is state:
        return []
    if not (isinstance(expr, Apply) and _FOLDS.get(expr.op) == op):
        return None
    carried, term = expr.args
    if expr.op != "subtract" and holds_state(term):
        carried, term = term, carried
    earlier = None if holds_state(term) else _terms(carried, state, op, wide)
    if earlier is None:
        return None
    return [*earlier, apply("negative", cast(term, wide)) if expr.op == "subtract" else cast(term, wide)]


def _casts_can_wait(op: str, held: DType, inner: Apply) -> bool:
    """Whether the state may stay in the dtype of its update, where the loop casts it back at every step."""
    if inner.dtype == held:
        return True
    if promote(held, inner.dtype) != inner.dtype or is_float(held) != is_float(inner.dtype):
        return False
    fitting = all(promote(held, _uncast(arg).dtype) == held for arg in inner.args)
    return is_float(held) or op in ("add", "multiply") or fitting


def as_folds(running: Running) -> list[Node] | None:
    """A scan that stores only its last state is an ordinary fold."""
    scan = running.scan
    if scan.recurrence.outputs or len(scan.recurrence.finals) > 1:
        return None
    ((place, value),), (carry,) = scan.recurrence.finals, scan.recurrence.carries
    total = apply(running.op, carry.start, running.fold)
    value = rewriter(lambda expr: total if isinstance(expr, State) else expr)(value)
    return [Node(scan.sizes, place.access, value, 1, Mode.DISTINCT, origins=scan.origins)]


def in_blocks(running: Running, length: int) -> list[Node]:
    """Time cut into blocks that run side by side: their totals, a scan of those, and then each block's scan.

    No workgroup waits for another, at the price of reading the terms twice. It needs 2 * length + 2 steps.
    """
    scan, dtype, rank = running.scan, running.term.dtype, len(running.scan.outer)
    count = (scan.count - (scan.count % length == 1) * 2) // length  # a tail has at least 2 steps
    tail, sizes = scan.count - count * length, (*scan.outer, count, length)
    blocked = Remap((*picking(range(rank)).moves, ((rank, length),), ((rank, 1),)))
    with_steps = picking([*range(rank + 1), None])

    def table(name: str) -> Load:
        """Laid out like the result, so that threads run along both alike."""
        if rank and abs(scan.store.strides[rank]) > abs(scan.store.strides[rank - 1]):
            access = temporary(name, dtype, (count, *scan.outer))
            return Load(access._replace(strides=(*access.strides[1:], access.strides[0])))
        return Load(temporary(name, dtype, sizes[:-1]))

    totals, starts, state = table("totals of blocks"), table("starts of blocks"), State(0, dtype)
    rest = temporary("start of the tail", dtype, scan.outer)
    last = Load(rest._replace(strides=(*rest.strides, 0)))
    fold = blocked.expr(running.fold)
    carry = Carry(scan.recurrence.carries[0].start, apply(running.op, state, totals))
    finals = [Output(last, state)] if tail else scan.recurrence.finals
    stages = [
        Node(sizes, with_steps.access(totals.access), fold, 1, Mode.DISTINCT, origins=scan.origins),
        Scan.of(sizes[:-1], [carry], [Output(starts, state)], finals, scan.origins),
        _restarted(_without_finals(scan).remapped(blocked, sizes), with_steps.expr(starts)),
    ]
    if tail:
        end = picking(range(rank + 1), ((rank, count * length),))
        stages.append(_restarted(scan.remapped(end, (*scan.outer, tail)), last))
    return stages


def block_length(running: Running, lines: int, least: int, most: int) -> int:
    """A power of two that gives about so many independent lines."""
    return min(max(power_below(prod(running.scan.sizes) // lines), least), most)


def _without_finals(scan: Scan) -> Scan:
    return Scan.of(scan.sizes, scan.recurrence.carries, scan.recurrence.outputs, (), scan.origins)


def _restarted(scan: Scan, start: Expr) -> Scan:
    recurrence = scan.recurrence
    carries = [recurrence.carries[0]._replace(start=start)]
    return Scan.of(scan.sizes, carries, recurrence.outputs, recurrence.finals, scan.origins)
