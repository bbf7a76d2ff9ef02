"""The ways to run a sequential loop on a GPU, and which is best."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from raster.plan import launches
from raster.plan.arithmetic import ceil_div
from raster.plan.decisions import decide
from raster.plan.exprs import cost
from raster.plan.facts import Options, Target
from raster.plan.limits import mostly_idle, unlimited
from raster.plan.nodes import Node, Repeat
from raster.plan.persistent import costs
from raster.plan.persistent.kernel import Body, Timed
from raster.plan.persistent.previous import with_own_state
from raster.plan.persistent.slices import dealt, sliced
from raster.plan.persistent.stepwise import stepwise
from raster.plan.persistent.sums import with_bare_folds
from raster.plan.persistent.team import WARP, Kind, Team, units
from raster.plan.scatters.destinations import resolved

COOPERATIVE = "cooperative"  # a feature: a launch can ask for all of its workgroups to run at once
_MAX_READS, _MAX_CODE = 256, 4096  # in a body, to bound the time to plan and to compile it
_THREADS_FOR_SMALL_SLICES = 256
_CLUSTER_SIZES = (2, 4, 8)  # that every device with clusters has
_MAX_TEAMS_TRIED, _MAX_SLICES = 5, 32
# One launch also spares the host, and needs no graph. On CUDA it is kept until it looks this much slower.
_RELUCTANCE = 2
_QUICK = 1500  # cycles for an iteration; several workgroups would spend half as many just on meeting


class Way(NamedTuple):
    """A loop's whole body as one kernel, which runs all the iterations or one; and nodes to run around it."""

    stage: launches.Sequence
    cycles: float
    before: tuple[Node, ...] = ()
    after: tuple[Node, ...] = ()


def as_one_kernel(loop: Repeat, target: Target, options: Options) -> Way | None:
    """None where it is better to give each node of the body its own launches."""
    reads, code = sum(1 + len(n.reads) for n in loop.body), sum(cost(n.exprs) for n in loop.body)
    if reads > _MAX_READS or code > _MAX_CODE:
        return None
    return decide("loop", loop.body, _ways(loop, target), options)


def _ways(loop: Repeat, target: Target) -> Iterator[Way | None]:
    """Best first. Ways that would lose just by meeting, or by launching, are planned only on demand."""
    bare = _bare(unlimited(loop), loop, target)
    before, own_state = with_own_state(bare, loop.count)
    variants = [((), bare), (tuple(before), own_state)] if before else [((), bare)]
    bodies = [
        (first, Body(*sliced(nodes, loop.count), False, loop.count, target)) for first, nodes in variants
    ]

    def whole(found: Iterable[Timed | None], first: tuple[Node, ...] = ()) -> list[Way | None]:
        stages = ((launches.Sequence(1, (replace(x.launch, limit=loop.limit),)), x) for x in found if x)
        return [Way(stage, timed.cycles, first) for stage, timed in stages]

    def rank(way: Way | None) -> tuple[bool, float]:
        if way is None:
            cycles = costs.replayed_cycles(loop.body, target)
        else:
            cycles = way.cycles + costs.replayed_cycles([*way.before, *way.after], target) / loop.count
        relaunched = way is None or way.stage.count > 1
        reluctant = relaunched and target.kind == "cuda"
        return relaunched and mostly_idle(loop), cycles * (_RELUCTANCE if reluctant else 1)

    ways = [way for first, body in bodies for way in whole([_best(body, _alone(body))], first)]
    ways += whole(body.kernel(_alone(body)[0], on_chip=False) for _, body in bodies[:1])
    ways.sort(key=rank)
    if ways and rank(ways[0])[1] < _QUICK:
        yield ways.pop(0)
    ways += [way for first, body in bodies for way in whole(_shared(body), first)]
    ways.sort(key=rank)
    if ways and rank(ways[0]) < min((False, costs.LAUNCH), rank(None)):
        yield ways.pop(0)
    ways += [*_stepwise(_bare(loop.body, loop, target) if loop.limit else bare, loop.count, target), None]
    yield from sorted(ways, key=rank)


def _bare(body: Sequence[Node], loop: Repeat, target: Target) -> list[Node]:
    """The body with each fold in a node of its own.

    It is resolved as for a device without atomics: the thread that owns a destination stores in order.
    """
    parts = [part for node in body for part in resolved(node, replace(target, kind="cpu"), Options())]
    return with_bare_folds(parts, loop.private, loop.count)


def _shared(alone: Body) -> Iterator[Timed | None]:
    """The best cluster and the best grid."""
    target = alone.target
    if target.kind == "cuda" and (nodes := dealt(alone.nodes, alone.depth, alone.count)):
        body = Body(nodes, alone.depth, True, alone.count, target)
        yield _best(body, _clusters(body))
        yield _best(body, _filling(body, Kind.GRID) if COOPERATIVE in target.features else [])


def _stepwise(bare: Sequence[Node], count: int, target: Target) -> Iterator[Way]:
    nodes, depth = sliced(bare, count)
    shared = dealt(nodes, depth, count)
    loop = stepwise(shared, depth, count) if shared else None
    if loop is None:
        return
    body = Body(loop.body, depth, True, 1, target)
    if best := _best(body, _filling(body, Kind.RELAUNCHED) or [Team(body.axes, 1, 2, Kind.RELAUNCHED)]):
        stage = launches.Sequence(count, (best.launch,))
        yield Way(stage, costs.LAUNCH + best.cycles, tuple(loop.before), tuple(loop.after))


def _best(body: Body, teams: Iterable[Team]) -> Timed | None:
    return min(filter(None, map(body.kernel, teams)), key=lambda timed: timed.cycles, default=None)


def _alone(body: Body) -> list[Team]:
    """Small slices share a workgroup: enough to fill a warp, and more once the device is full.

    Or each multiprocessor takes its whole share of them, with one copy of what they have in common.
    """
    widest, total = max(prod(node.sizes[body.depth :]) for node in body.nodes), prod(body.axes)
    wanted = max(total // body.target.processors // WARP * WARP, WARP // widest)
    fewest = max(min(wanted, _THREADS_FOR_SMALL_SLICES // widest, total), 1)
    most = min(ceil_div(total, body.target.processors), _MAX_SLICES)
    return [Team(body.axes, slices) for slices in dict.fromkeys([fewest, max(fewest, most)])]


def _clusters(body: Body) -> Iterator[Team]:
    """With a slice each, or with so many that all the clusters run at once."""
    for blocks in _CLUSTER_SIZES if body.target.capability >= 90 else ():
        together = max(costs.processors(Kind.CLUSTER, body.target) // blocks, 1)
        for slices in sorted({1, ceil_div(prod(body.axes), together)}):
            yield Team(body.axes, slices, blocks, Kind.CLUSTER)


def _filling(body: Body, kind: Kind) -> list[Team]:
    """With at most a workgroup for each multiprocessor. Larger teams spread the weights more thinly."""
    total, size = prod(body.axes), max(body.nodes, key=lambda node: prod(node.sizes)).sizes[body.depth]
    teams = []
    for count in (1 << power for power in range(min(total, body.target.processors // 2).bit_length())):
        blocks = ceil_div(size, units(size, body.target.processors // count))
        teams += [Team(body.axes, ceil_div(total, count), blocks, kind)] if blocks > 1 else []
    return teams[:_MAX_TEAMS_TRIED]
