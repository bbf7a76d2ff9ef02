"""The planner's passes in order: lower, batch, fuse, simplify, schedule."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from raster.errors import UnsupportedError
from raster.ir.custom import expanded
from raster.ir.dtypes import FLOAT64
from raster.ir.program import Loop, Program, place
from raster.plan import launches, product_choices
from raster.plan.destinations import resolved
from raster.plan.facts import Options, Placement, Target
from raster.plan.folds import in_stages
from raster.plan.fuse import Item, fuse, fuse_epilogues, nodes_of
from raster.plan.liveness import inherited
from raster.plan.loops import LoweredLoop, plan_loop
from raster.plan.lower import Bindings, Lowering
from raster.plan.nodes import Apply, Node, Repeat, Storage
from raster.plan.report import Plan
from raster.plan.schedule import launches as scheduled
from raster.plan.scratch import lay_out_arena
from raster.plan.simplify import simplified


def make_plan(
    program: Program,
    target: Target,
    placements: Sequence[Placement] | None = None,
    options: Options = Options(),  # noqa: B008 (immutable)
) -> Plan:
    """The launches that run `program` on arguments that lie as `placements` say."""
    program = expanded(program)
    items = _batched(list(_lowered(program, Bindings(program, placements))))
    items = fuse_epilogues(fuse(items, _is_scratch), _is_scratch)
    stages = []
    for count, body in _stretches(items):
        nodes = list(_finished(body, target, options))
        stages.append(launches.Sequence(count, scheduled(nodes, count, target, options)))
    return Plan(tuple(stages), *lay_out_arena(stages))


def _is_scratch(storage: Storage) -> bool:
    return storage.argument is None


def _lowered(program: Program, bindings: Bindings) -> Iterator[LoweredLoop]:
    """Each step as a loop: a lone command is one of a single iteration."""
    for number, step in enumerate(program.steps):
        if not isinstance(step, Loop):
            yield LoweredLoop(1, Lowering(bindings, place(number), step.origin, 1).command(step), False, None)
            continue
        limit = None
        if step.limit is not None:
            keeping, limit = Lowering(bindings, place(number), None, 1).limit(step.limit)
            yield LoweredLoop(1, keeping, False, None)
        body = []
        for index, command in enumerate(step.commands if step.count else ()):
            body += Lowering(bindings, place(number, index), command.origin, step.count).command(command)
        if body:
            yield LoweredLoop(step.count, body, step.parallel, limit)


def _batched(loops: Sequence[LoweredLoop]) -> list[Item]:
    """Planned from the last step back, since a loop must know which scratch is read after it."""
    planned: list[list[Item]] = []
    read_later: set[Storage] = set()
    for loop in reversed(loops):
        planned.append(plan_loop(loop, read_later))
        read_later |= inherited(loop.body)
    return [item for items in reversed(planned) for item in items]


def _stretches(items: Iterable[Item]) -> Iterator[tuple[int, Sequence[Node]]]:
    for repeats, run in groupby(items, key=lambda item: isinstance(item, Repeat)):
        if repeats:
            yield from ((item.count, item.body) for item in run if isinstance(item, Repeat) and item.body)
        else:
            yield 1, [node for item in run for node in nodes_of(item)]


def _finished(nodes: Iterable[Node], target: Target, options: Options) -> Iterator[Node]:
    for node in nodes:
        for part in resolved(node, target, options):
            _check_features(part, target)
            part = simplified(part)
            yield from product_choices.stages(part, target) or in_stages(part, target)


def _check_features(node: Node, target: Target) -> None:
    if "float64" in target.features:
        return
    computed = (expr for expr in node.exprs if isinstance(expr, Apply) and expr.op != "where")
    folds = node.value.dtype == FLOAT64 and (node.accumulate or not node.is_map)
    if folds or any(e.dtype == FLOAT64 for expr in computed for e in (expr, *expr.args)):
        raise UnsupportedError(f"{', '.join(node.origins)} computes in float64, which this device lacks")
