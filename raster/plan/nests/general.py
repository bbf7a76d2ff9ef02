"""The nests that can run any node."""

from raster.plan.facts import Target
from raster.plan.launches import Schedule
from raster.plan.nests.folds import FoldNests, narrowed
from raster.plan.nests.maps import MapNests
from raster.plan.nodes import Mode, Node


def candidates(node: Node, target: Target) -> list[Schedule]:
    """Best first. The thread count changes only how units are cut, and so never a result's bits."""
    if node.mode is Mode.ROWS:
        return list(FoldNests(node, target).rows())
    nests = FoldNests(narrowed(node), target) if node.folds else MapNests(node, target)
    return list(dict.fromkeys(nests.ranked()))
