"""The stages of a fold over a sliding window."""

from raster.plan.facts import Target
from raster.plan.nodes import Node
from raster.plan.windows import blocks


def stages(node: Node, target: Target) -> list[Node] | None:
    """The nodes that run a simplified node, or None to leave it to the products and the other folds."""
    return [node] if target.kind != "cpu" and blocks.suited(node, target) else None
