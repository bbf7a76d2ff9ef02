"""Rough GPU cycles for one iteration. They only rank the ways to run a loop, and bound a dispatch."""

from collections.abc import Iterable, Sequence
from math import prod

from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import cost, loop_trips
from raster.plan.facts import Target
from raster.plan.nodes import Node
from raster.plan.persistent.barriers import Scope
from raster.plan.persistent.schedule import Carried
from raster.plan.persistent.team import Kind, Team
from raster.plan.persistent.work import Cycles

LAUNCH = 5000
_WORKGROUP_BARRIER, _TEAM_BARRIERS = 30, {Kind.CLUSTER: 700, Kind.GRID: 2200}
_POSTING, _POSTED_BYTES = 1500, 12  # to get anything across a grid, and how much then arrives in a cycle
_INSTRUCTIONS, _LOADS = 128, 12  # that a multiprocessor finishes in a cycle
_RESIDENT_THREADS = 1024
_CLUSTERED = 0.92  # of the multiprocessors: a cluster's must be neighbours, which leaves some over


def processors(kind: Kind, target: Target) -> int:
    return max(int(target.processors * _CLUSTERED), 1) if kind is Kind.CLUSTER else target.processors


def on_device(
    cycles: Iterable[Cycles], team: Team, target: Target, resident: int = _RESIDENT_THREADS
) -> float:
    """`resident` workgroups at most wait together on one multiprocessor."""
    each = ceil_div(team.groups, processors(team.kind, target))
    waves = ceil_div(each, max(min(resident, _RESIDENT_THREADS // team.threads), 1))
    return sum(waiting * waves + working * each for waiting, working in cycles)


def meetings(schedules: Sequence[Carried]) -> Cycles:
    """The time spent at barriers, and in waiting for posted state."""
    waits = {Scope.WORKGROUP: _WORKGROUP_BARRIER, Scope.TEAM: _TEAM_BARRIERS.get(schedules[0].team.kind, 0)}
    posted = (image for image in schedules[0].chip.images if image.posted)
    posting = sum(_POSTING + image.copy_bytes / _POSTED_BYTES for image in posted)
    return Cycles(posting + sum(waits.get(schedule.barrier, 0) for schedule in schedules), 0)


def replayed_cycles(body: Sequence[Node], target: Target) -> float:
    """With a launch or more for each node."""
    working = sum(
        2 * prod(node.sizes) * cost(node.exprs) / _INSTRUCTIONS
        + sum(_elements(access.strides, node) for access in node.accesses) / _LOADS
        for node in body
    )
    return LAUNCH * len(body) + working / target.processors


def _elements(strides: Sequence[int], node: Node) -> int:
    return prod(size for size, stride in zip(node.sizes, strides, strict=True) if stride)


def trips(body: Sequence[Node], schedules: Sequence[Carried]) -> int:
    """A bound on how often one thread goes round any loop in one iteration."""
    total = 1
    for node, schedule in zip(body, schedules, strict=True):
        steps = schedule.share.steps(node.fold_steps)
        in_ops = schedule.share.outputs * loop_trips(node.exprs)
        total += schedule.deal(node).turns * (2 + steps // schedule.chunk + steps * in_ops)
    return total
