"""After scheduling: the nodes that fill constant scratch leave the call, for plans of their own."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from raster.plan import launches
from raster.plan.arena import lay_out_arena
from raster.plan.constants.derived import Derived, Step, derived_scratch, storages_read
from raster.plan.launches import Launch
from raster.plan.nodes import Expr, Node, Storage
from raster.plan.report import Packing, Plan
from raster.plan.scans.node import Scan

Scheduler = Callable[[Sequence[Node], int], tuple[Launch, ...]]  # of nodes that run so many times over


def with_packings(stages: Sequence[launches.Sequence], schedule: Scheduler) -> Plan:
    steps = list(_steps(stages))
    pinned = (x for stage in stages for launch in stage.launches for x in launch.own_scratch)
    derived = derived_scratch(steps, pinned)
    kept, moved = _kept_and_moved([step.node for step in steps], derived)
    packings: dict[Storage, Packing] = {}
    for storage in kept:
        nodes = _computing(storage, derived, kept)
        own = (launches.Sequence(1, schedule(nodes, 1)),)
        plan = Plan(own, *lay_out_arena(own, kept))
        packings[storage] = Packing(storage, plan, _recipe(nodes, packings))
    rest = (replace(stage, launches=tuple(_without(stage, moved, schedule))) for stage in stages)
    stages = [stage for stage in rest if stage.launches]
    return Plan(tuple(stages), *lay_out_arena(stages, kept), tuple(packings.values()))


def _steps(stages: Iterable[launches.Sequence]) -> Iterator[Step]:
    for stage in stages:
        for launch in stage.launches:
            whole_loop = launch.count > 1 or launch.in_order
            for node, _ in launch.pieces:
                yield Step(node, stage.count > 1, movable=not (whole_loop or isinstance(node, Scan)))


def _kept_and_moved(
    nodes: Iterable[Node], derived: Mapping[Storage, Derived]
) -> tuple[dict[Storage, None], set[Storage]]:
    """The derived scratch that a call reads from where it is kept, and all that a call no longer writes."""
    read = {x for node in nodes if node.store.storage not in derived for x in storages_read(node)}
    kept, moved = [], set()
    for storage in reversed(list(derived)):
        if storage in read and not derived[storage].is_worth_keeping(storage):
            read.update(x for node in derived[storage].writers for x in storages_read(node))
            continue
        moved.add(storage)
        if storage in read:
            kept.append(storage)
    return dict.fromkeys(reversed(kept)), moved


def _computing(result: Storage, derived: Mapping[Storage, Derived], kept: Collection[Storage]) -> list[Node]:
    """The nodes that fill a storage, after those that fill whatever they read and is not kept."""
    needed, waiting = {result}, [result]
    while waiting:
        sources = {x for node in derived[waiting.pop()].writers for x in storages_read(node)}
        waiting += (new := [x for x in sources if x in derived and x not in kept and x not in needed])
        needed.update(new)
    in_order = [result] if len(needed) == 1 else filter(needed.__contains__, derived)
    return [node for storage in in_order for node in derived[storage].writers]


def _without(stage: launches.Sequence, moved: Collection[Storage], schedule: Scheduler) -> Iterator[Launch]:
    for launch in stage.launches:
        staying = [node for node, _ in launch.pieces if node.store.storage not in moved]
        yield from (launch,) if len(staying) == len(launch.pieces) else schedule(staying, stage.count)


def _recipe(nodes: Sequence[Node], earlier: Mapping[Storage, Packing]) -> Hashable:
    """The nodes as plain data, which is equal between plans although each has storages of its own."""
    numbers: dict[Storage | Expr, int] = {}

    def plain(part: object) -> Hashable:
        if isinstance(part, tuple):
            return tuple(map(plain, part))
        if isinstance(part, Storage) and (part.argument is not None or part in earlier):
            return part.name if part.argument is not None else frozenset([earlier[part].recipe])
        if isinstance(part, Storage):
            return numbers.setdefault(part, len(numbers)), part.dtype, part.high
        return numbers.setdefault(part, len(numbers)) if isinstance(part, Expr) else part

    def fields(node: Node) -> tuple[object, ...]:
        exprs = tuple((expr, type(expr), *vars(expr).values()) for expr in node.exprs)
        return node.sizes, node.folded, node.mode, node.accumulate, node.store, node.guard, node.value, exprs

    return plain(tuple(map(fields, nodes)))
