"""The ways to run a sequential loop on a GPU, and which is best."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from math import prod
from typing import NamedTuple

from raster.plan import launches
from raster.plan.destinations import resolved
from raster.plan.exprs import cost
from raster.plan.facts import Options, Target
from raster.plan.launches import Launch, Piece
from raster.plan.nodes import Fold, Mode, Node, Repeat
from raster.plan.persistent import costs, sums
from raster.plan.persistent.barriers import barriers
from raster.plan.persistent.images import images
from raster.plan.persistent.previous import with_own_state
from raster.plan.persistent.registers import with_registers
from raster.plan.persistent.schedule import Carried, Team
from raster.plan.persistent.slices import dealt, sliced, written_reads
from raster.plan.persistent.stepwise import stepwise

_MAX_READS, _MAX_CODE = 256, 4096  # in a body, to bound the time to plan and to compile it
_MAX_TERMS = 16_384  # that one thread folds, which keeps a float32 sum's rounding error small
_MAX_THREADS, _WARP = 512, 32
_THREADS_FOR_SMALL_SLICES = 256
_CLUSTER_SIZES = range(8, 1, -1)  # that every device with clusters has
_MAX_BLOCKS = 128  # that share a slice in a launch of one iteration
_ROLLED_CHUNK = 8
# For one Vulkan dispatch. Some drivers silently end a thread's loops after 65,535 trips in all, and others
# reset a device that is busy for two seconds.
_MAX_TRIPS, _MAX_CYCLES = 60_000, 1 << 23


class Way(NamedTuple):
    """A loop's whole body as one kernel, which runs all the iterations or one; and nodes to run around it."""

    stage: launches.Sequence
    before: tuple[Node, ...] = ()
    after: tuple[Node, ...] = ()


def as_one_kernel(loop: Repeat, target: Target, options: Options) -> Way | None:
    """None where it is better to give each node of the body its own launches."""
    reads, code = sum(1 + len(n.reads) for n in loop.body), sum(cost(n.exprs) for n in loop.body)
    if reads > _MAX_READS or code > _MAX_CODE:
        return None
    # As for a device without atomics: the thread that owns a destination makes its stores in order.
    body = [part for node in loop.body for part in resolved(node, replace(target, kind="cpu"), Options())]
    bare = sums.with_bare_folds(body, loop.private, loop.count)
    body, depth = sliced(bare, loop.count)
    stages = _persistent(body, depth, loop.count, (True, False), target)
    ways = [*map(Way, stages), *_stepwise(body, depth, loop.count, target), None]
    before, body = with_own_state(bare, loop.count)
    if before:
        stages = _persistent(*sliced(body, loop.count), loop.count, (True,), target)
        ways += [Way(stage, tuple(before)) for stage in stages]

    def cycles(way: Way | None) -> float:
        if way is None:
            return costs.replayed_cycles(loop.body, target)
        around = costs.replayed_cycles([*way.before, *way.after], target)
        return costs.stage_cycles(way.stage, target) + around / loop.count

    return sorted(ways, key=cycles)[options.choice % len(ways)]


def _persistent(
    body: Sequence[Node], depth: int, count: int, on_chip: Sequence[bool], target: Target
) -> Iterator[launches.Sequence]:
    teams = [(body, 1)]
    if target.kind == "cuda" and target.capability >= 90:
        clusters = ((dealt(body, depth, blocks, count), blocks) for blocks in _CLUSTER_SIZES)
        teams += islice(((nodes, blocks) for nodes, blocks in clusters if nodes), 1)
    for (nodes, blocks), keeps in product(teams, on_chip):
        launch = _launch(nodes, _team(nodes, depth, blocks, target), count, keeps, target)
        if launch:
            yield launches.Sequence(1, (launch,))


def _stepwise(body: Sequence[Node], depth: int, count: int, target: Target) -> Iterator[Way]:
    """With about a workgroup for each multiprocessor."""
    most = min(max(target.processors // prod(body[0].sizes[:depth]), 2), _MAX_BLOCKS)
    nodes = next(filter(None, (dealt(body, depth, blocks, count) for blocks in range(most, 1, -1))), None)
    loop = stepwise(nodes, depth, count) if nodes else None
    launch = _launch(loop.body, _team(loop.body, depth + 1, 1, target), 1, True, target) if loop else None
    if loop and launch:
        yield Way(launches.Sequence(count, (launch,)), tuple(loop.before), tuple(loop.after))


def _team(body: Sequence[Node], depth: int, blocks: int, target: Target) -> Team:
    """Small slices share a workgroup: enough to fill a warp, and more once the device is full."""
    axes = body[0].sizes[:depth]
    widest = max(prod(node.sizes[depth:]) for node in body)
    wanted = max(prod(axes) // target.processors // _WARP * _WARP, _WARP // widest)
    slices = min(wanted, _THREADS_FOR_SMALL_SLICES // widest, prod(axes)) if blocks == 1 else 1
    return Team(axes, max(slices, 1), blocks, min(_MAX_THREADS, target.max_threads), ())


def _launch(nodes: Sequence[Node], team: Team, count: int, on_chip: bool, target: Target) -> Launch | None:
    """Without `on_chip` the state stays in global memory, and one thread folds each output."""
    body, lanes = _with_shared_folds(nodes, team, count) if on_chip else (list(nodes), [1] * len(nodes))
    depth = len(team.axes)
    kept = images(body, depth, team.blocks, team.slices, count, target.shared_bytes) if on_chip else []
    waits = barriers(body, lanes, kept, depth, team.blocks, count)
    items = max(team.slices * prod(n.outer[team.depth :]) // k for n, k in zip(body, lanes, strict=True))
    threads = min(-(-items // _WARP) * _WARP, team.threads)
    team = team._replace(threads=threads, images=tuple(kept), through_memory=waits.through_memory)
    schedules = [
        Carried(team, k, _chunk(node, k, on_chip), barrier, changing)
        for node, k, barrier, changing in zip(
            body, lanes, waits.after, written_reads(body, count), strict=True
        )
    ]
    if on_chip:
        schedules = with_registers(body, schedules)

    steps = _steps(list(map(Piece, body, schedules)), count, target)
    if not steps or _most_words(nodes) > target.max_words or any(n.fold_steps > _MAX_TERMS for n in body):
        return None
    team = team._replace(steps=steps, parts=-(-count // steps))
    pieces = (Piece(node, replace(each, team=team)) for node, each in zip(body, schedules, strict=True))
    return Launch(tuple(pieces), count=count, in_order=True)


def _with_shared_folds(nodes: Sequence[Node], team: Team, count: int) -> tuple[list[Node], list[int]]:
    """The body, and each node's lanes."""
    body, lanes = list(nodes), [1] * len(nodes)
    for position in range(len(body)):
        if isinstance(body[position].value, Fold):
            share = sums.best_share(body[position], team.depth, team.slices, team.threads, count)
            lanes[position] = share.lanes
            if share.parts > 1:
                body = sums.in_parts(body, position, share, team.depth, count) or body
    return body, lanes


def _chunk(node: Node, lanes: int, unrolled: bool) -> int:
    if node.is_map or node.mode is Mode.ORDERED:
        return 1
    if unrolled and sums.unrolls(node, node.fold_steps * lanes):
        return node.fold_steps
    sizes = range(_ROLLED_CHUNK, 1, -1)
    return next(
        (k for k in sizes if node.folded and node.sizes[-1] % k == 0 and sums.unrolls(node, k * lanes)), 1
    )


def _steps(pieces: Sequence[Piece], count: int, target: Target) -> int:
    """The iterations that one dispatch may run."""
    if target.kind != "vulkan":
        return count
    return min(
        count, _MAX_TRIPS // costs.trips(pieces), int(_MAX_CYCLES / costs.carried_cycles(pieces, target))
    )


def _most_words(body: Sequence[Node]) -> int:
    """A bound on the kernel's arguments."""
    leaves = {expr for node in body for expr in node.exprs if not expr.children}
    return 8 + len(leaves) + sum(4 * (1 + len(node.reads)) + 2 * len(node.lookups) for node in body)
