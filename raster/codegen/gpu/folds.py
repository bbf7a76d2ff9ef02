"""The generated functions of the plain fold and of ordered stores."""

from math import prod

from raster.codegen import scalars
from raster.codegen.gpu.family import family, getter, store, values_at
from raster.codegen.gpu.points import Points
from raster.codegen.gpu.text import Affine, Body, Row, variable
from raster.codegen.gpu.values import Values
from raster.codegen.kernel import PART, Word
from raster.plan.facts import Target
from raster.plan.folds.choices import Serial
from raster.plan.nodes import Mode, Node


def serial(node: Node, schedule: Serial, row: Row, target: Target) -> str:
    return _ordered(node, schedule, row) if node.mode is Mode.ORDERED else _fold(node, row)


def _point(body: Body, node: Node, turn: Affine) -> Values:
    """One point, from `item` along the parallel axes and `turn` along the fold axes."""
    outer = body.unravel(variable("item"), node.outer)
    return values_at(body, node, Points([outer + body.unravel(turn, node.sizes[len(node.outer) :])]))


def _fold(node: Node, row: Row) -> str:
    (fold,) = node.folds
    step = _point(Body(row), node, variable("turn"))
    step.body.do(f"return {scalars.apply(fold.op, fold.dtype, ['total', step.value(fold.body, 0)])}")
    finish = _point(Body(row), node, Affine())
    finish.known[fold, 0] = "total"
    store(node, finish)
    functions = (
        getter("item_count", row.number(prod(node.outer), "items"))
        + step.body.function("Total OWN(fold_step)(ROW_PARAMETER, Index item, Index turn, Total total)")
        + finish.body.function("void OWN(finish)(ROW_PARAMETER, Index item, Total total)")
    )
    return family(
        "fold.inc",
        functions,
        Total=scalars.register(fold.dtype),
        START=scalars.literal(fold.dtype, fold.start.bits),
        STEPS=f"int({row.number(node.fold_steps, 'steps')})",
    )


def _ordered(node: Node, schedule: Serial, row: Row) -> str:
    step = _point(Body(row), node, variable("turn"))
    store(node, step)
    functions = (
        getter("item_count", row.number(prod(node.outer), "items"))
        + getter("step_count", row.number(node.fold_steps, "steps"))
        + getter("part", f"Index({row.word(Word(PART))})")
        + step.body.function("void OWN(store_step)(ROW_PARAMETER, Index item, Index turn)")
    )
    return family("ordered.inc", functions, STEPS=row.number(schedule.steps, "part's steps"))
