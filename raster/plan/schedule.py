"""From nodes to launches: choose each node's schedule, and let independent neighbours share a kernel."""

from collections.abc import Iterable, Iterator
from itertools import chain

from raster.plan.alike import OnceForAlike
from raster.plan.decisions import decide, position
from raster.plan.facts import Options, Target
from raster.plan.folds import choices as folds
from raster.plan.launches import Launch, Piece, Schedule
from raster.plan.maps import choices as maps
from raster.plan.maps.sharing import independent_groups, shared_launch
from raster.plan.nests import products as nests
from raster.plan.nodes import Node
from raster.plan.products import choices as product_choices
from raster.plan.windows import blocks as window_blocks


def candidates(node: Node, target: Target) -> Iterable[Schedule]:
    """The ways to run a simplified node, best first."""
    if target.kind == "cpu":
        return nests.candidates(node, target)
    if node.is_map:
        return maps.candidates(node, target)
    general = product_choices.candidates(node, target, others=folds.candidates(node, target))
    return chain(window_blocks.candidates(node, target), general)


def launches(nodes: Iterable[Node], count: int, target: Target, options: Options) -> tuple[Launch, ...]:
    """The launches for simplified nodes that run `count` times over."""

    def chosen(node: Node) -> Schedule:
        return decide("node", [node], _distinct(node, target), options)

    # The tuner's list of decisions must name every node that each one shapes.
    choose = chosen if options.picks and options.picks.listing else OnceForAlike(chosen)
    pieces = (Piece(node, choose(node)) for node in nodes)
    groups = independent_groups(pieces, count, target)
    # Weaving replaces the pieces' schedules, so a forced choice goes without it.
    return tuple(
        shared_launch(group, target, weaves=not any(position("node", [x.node], options) for x in group))
        for group in groups
    )


def _distinct(node: Node, target: Target) -> Iterator[Schedule]:
    seen: list[Schedule] = []
    for schedule in candidates(node, target):
        if schedule not in seen:
            seen.append(schedule)
            yield schedule
