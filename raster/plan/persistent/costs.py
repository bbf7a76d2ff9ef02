"""Rough GPU cycles for one iteration. They only rank the ways to run a loop, and bound a dispatch."""

from collections.abc import Sequence
from math import prod

from raster.plan import launches
from raster.plan.exprs import cost, varying_axes
from raster.plan.facts import Target
from raster.plan.launches import Piece
from raster.plan.nodes import Apply, Load, Node
from raster.plan.persistent.barriers import Scope
from raster.plan.persistent.schedule import Carried

_LAUNCH, _GLOBAL_LOAD, _SHARED_LOAD = 5000, 300, 40  # waits
_BARRIERS = {Scope.THREAD: 0, Scope.WORKGROUP: 30, Scope.CLUSTER: 700}
_INSTRUCTIONS, _LOADS, _LOADS_IN_A_LOOP = 128, 12, 4  # that a multiprocessor finishes in a cycle
_RESIDENT_THREADS = 1024
# The ops whose code has a loop of its own, and a bound on its trips.
_LOOPING, _TRIPS_IN_AN_OP = ("pow", "fmod", "remainder", "floor_divide", "trunc_divide", "erfinv"), 256


def stage_cycles(stage: launches.Sequence, target: Target) -> float:
    """Of a stage that is one kernel."""
    relaunched = stage.count > 1
    return _LAUNCH * relaunched + carried_cycles(stage.launches[0].pieces, target, relaunched)


def carried_cycles(pieces: Sequence[Piece], target: Target, relaunched: bool = False) -> float:
    waiting = working = 0.0
    for node, schedule in pieces:
        assert isinstance(schedule, Carried)
        team = schedule.team
        near = set() if relaunched else {*schedule.held, *schedule.fetched}
        on_chip = {image.storage for image in team.images}
        far = [Load(read) for read in node.reads if read.storage not in on_chip and Load(read) not in near]
        loads = sum(schedule.lanes if len(node.outer) - 1 in varying_axes([load]) else 1 for load in far)
        chunks = schedule.turns(node) * node.fold_steps // schedule.chunk
        waiting += chunks * (_GLOBAL_LOAD if far else _SHARED_LOAD) + _BARRIERS[schedule.barrier]
        each = max(
            schedule.lanes * cost(node.exprs) / _INSTRUCTIONS,
            loads / (_LOADS if relaunched and chunks == 1 else _LOADS_IN_A_LOOP),
        )
        working += schedule.items(node) * node.fold_steps * each
    waves = -(-team.groups * team.threads // (target.processors * _RESIDENT_THREADS))
    return waiting * waves + working * -(-team.groups // target.processors)


def replayed_cycles(body: Sequence[Node], target: Target) -> float:
    """With a launch or more for each node."""
    working = sum(
        prod(node.sizes) * cost(node.exprs) / _INSTRUCTIONS
        + prod(node.outer) * (1 + len(node.reads)) / _LOADS
        for node in body
    )
    return _LAUNCH * len(body) + working / target.processors


def trips(pieces: Sequence[Piece]) -> int:
    """A bound on how often one thread goes round any loop in one iteration."""
    total = 1
    for node, schedule in pieces:
        assert isinstance(schedule, Carried)
        in_ops = (
            _TRIPS_IN_AN_OP
            * schedule.lanes
            * sum(isinstance(e, Apply) and e.op in _LOOPING for e in node.exprs)
        )
        total += schedule.turns(node) * (2 + node.fold_steps // schedule.chunk + node.fold_steps * in_ops)
    return total
