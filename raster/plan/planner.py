"""The planner's passes in order: lower, batch, fuse, resolve, simplify, schedule."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from raster.errors import UnsupportedError
from raster.ir.custom import expanded
from raster.ir.dtypes import FLOAT64
from raster.ir.program import Loop, Program, place
from raster.plan import launches
from raster.plan.alike import OnceForAlike
from raster.plan.arena import lay_out_arena
from raster.plan.collector import collector_paused
from raster.plan.constants.folding import with_constants_folded
from raster.plan.constants.packings import with_packings
from raster.plan.facts import Options, Placement, Target
from raster.plan.folds.stages import in_stages
from raster.plan.fusion.fuse import Item, count_users, fuse, fuse_epilogues, nodes_of
from raster.plan.fusion.rows import in_row_chains
from raster.plan.loops.batching import LoweredLoop, plan_loop
from raster.plan.loops.liveness import inherited
from raster.plan.lowering.commands import Bindings, Lowering
from raster.plan.maps.layers import in_layers
from raster.plan.nests.loops import in_one_kernel
from raster.plan.nests.products import BLAS
from raster.plan.nodes import Apply, Mode, Node, Repeat, Storage
from raster.plan.onto_images import onto_images
from raster.plan.overlap import forget_answers
from raster.plan.persistent.boards import with_boards_cleared
from raster.plan.persistent.choices import as_one_kernel
from raster.plan.products import choices as product_choices
from raster.plan.products import cublas
from raster.plan.report import Plan
from raster.plan.scans import choices as scans
from raster.plan.scans.node import Scan
from raster.plan.scans.prologues import with_prologues
from raster.plan.scans.recognition import with_scans
from raster.plan.scatters.destinations import resolved
from raster.plan.scatters.slabs import in_slabs
from raster.plan.schedule import launches as scheduled
from raster.plan.simplify import simplified
from raster.plan.windows import blocks as window_blocks


@collector_paused()
def make_plan(
    program: Program,
    target: Target,
    placements: Sequence[Placement] | None = None,
    options: Options = Options(),  # noqa: B008 (immutable)
    constants: Collection[str] = (),
) -> Plan:
    """The launches that run `program` on arguments that lie as `placements` say.

    `constants` names the buffers that are the same in every call.
    """
    forget_answers()
    program = expanded(program)
    _check_widths(program, target, placements, constants)
    target = _without_barred_libraries(target, options)
    items = _batched(list(_lowered(program, Bindings(program, placements, constants))))
    items = fuse(items, _is_scratch)
    items = fuse_epilogues(with_constants_folded(items) if constants else items, _is_scratch)
    items = with_scans(onto_images(items, placements), target)
    stretches = list(_stretches(with_prologues(items, _is_scratch, target)))
    shared = {storage for storage, count in count_users(stretches).items() if count > 1}
    stages = [stage for stretch in stretches for stage in _stages(stretch, shared, target, options)]
    stages = with_boards_cleared(stages, lambda nodes: scheduled(nodes, 1, target, options))
    if constants:
        return with_packings(stages, lambda nodes, count: scheduled(nodes, count, target, options))
    return Plan(tuple(stages), *lay_out_arena(stages))


def _without_barred_libraries(target: Target, options: Options) -> Target:
    if not options.libraries:
        return replace(target, features=target.features - {cublas.FEATURE, BLAS})
    if options.deterministic:  # a BLAS may share out its sums as threads come free
        return replace(target, features=target.features - {BLAS})
    return target


def _is_scratch(storage: Storage) -> bool:
    return storage.argument is None and not storage.constant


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


def _stretches(items: Iterable[Item]) -> Iterator[Repeat | Scan]:
    """The loops, and each run of nodes between them as a loop of one iteration."""
    for repeats, run in groupby(items, key=lambda item: isinstance(item, Repeat | Scan)):
        if repeats:
            yield from (item for item in run if isinstance(item, Repeat | Scan) and nodes_of(item))
        else:
            yield Repeat(1, tuple(node for item in run for node in nodes_of(item)))


def _stages(
    stretch: Repeat | Scan, shared: set[Storage], target: Target, options: Options
) -> list[launches.Sequence]:
    """`shared` is the scratch that other stretches use too."""
    way = None
    if isinstance(stretch, Repeat) and stretch.count > 1 and target.kind != "cpu":
        way = as_one_kernel(stretch, target, options)
    if way is None:
        return [_stage(stretch, shared, target, options)]
    for node, _ in way.stage.launches[0].pieces:
        _check_features(node, target)
    before, after = (
        _stage(Repeat(1, nodes), {node.store.storage for node in nodes}, target, options)
        for nodes in (way.before, way.after)
    )
    return [stage for stage in (before, way.stage, after) if stage.launches]


def _stage(
    stretch: Repeat | Scan, shared: set[Storage], target: Target, options: Options
) -> launches.Sequence:
    if isinstance(stretch, Scan):
        return _scan_stage(stretch, target, options)
    nodes: Iterable[Node] = _schedulable(stretch, shared, target, options)
    if stretch.count > 1 and target.kind == "cpu":
        nodes = list(nodes)
        if whole := in_one_kernel(nodes, stretch, target, options):
            return launches.Sequence(1, (whole,))
    return launches.Sequence(stretch.count, scheduled(nodes, stretch.count, target, options))


def _scan_stage(scan: Scan, target: Target, options: Options) -> launches.Sequence:
    def plain(node: Node) -> Sequence[launches.Launch]:
        return _stage(Repeat(1, (node,)), {node.store.storage}, target, options).launches

    _check_features(scan, target)
    return launches.Sequence(1, tuple(scans.launches(scan, target, options, plain)))


def _schedulable(stretch: Repeat, shared: set[Storage], target: Target, options: Options) -> Iterator[Node]:
    """The nodes, ready to schedule. They come one by one, while what staging learnt of each is cached."""
    parts = [part for node in stretch.body for part in resolved(node, target, options)]
    for part in parts:
        _check_features(part, target)
    staged = partial(_staged, target=target, options=options)
    staged_fold = OnceForAlike(staged) if len(parts) > 1 else staged
    for part in in_row_chains(list(map(simplified, parts)), stretch.count, target, shared):
        yield from (staged_fold if part.folded else staged)(part) or (part,)


def _staged(node: Node, target: Target, options: Options) -> list[Node] | None:
    """The nodes that run in place of this one, or None if it runs as it is."""
    on_gpu = target.kind != "cpu"
    if not node.folds:
        nodes = in_layers(node) if on_gpu and node.mode is Mode.DISTINCT else [in_slabs(node)]
    elif on_gpu and window_blocks.suited(node, target):
        return None
    else:
        rounded = product_choices.at_precision(node, target, options)
        nodes = product_choices.stages(rounded, target) or in_stages(in_slabs(rounded), target)
    return None if len(nodes) == 1 and nodes[0] is node else nodes


def _check_widths(
    program: Program, target: Target, placements: Sequence[Placement] | None, constants: Collection[str]
) -> None:
    """A device that binds its buffers holds only 32-bit words."""
    for number, buffer in enumerate(program.arguments if "bindings" in target.features else ()):
        is_ours = buffer.name in constants or (placements and placements[number].by_value)
        if buffer.dtype.itemsize != 4 and not is_ours:
            raise UnsupportedError(
                f"buffer {buffer.name!r} is {buffer.dtype}, but 'kompute' has only 32-bit types "
                "(float32, int32 and uint32); convert it, or use 'vulkan'"
            )


def _check_features(node: Node, target: Target) -> None:
    if "float64" in target.features:
        return
    computed = (expr for expr in node.exprs if isinstance(expr, Apply) and expr.op != "where")
    folds = node.value.dtype == FLOAT64 and (node.accumulate or not (node.is_map or isinstance(node, Scan)))
    if folds or any(e.dtype == FLOAT64 for expr in computed for e in (expr, *expr.args)):
        raise UnsupportedError(f"{', '.join(node.origins)} computes in float64, which this device lacks")
