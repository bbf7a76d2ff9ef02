"""The stages of a fold over a sliding window, on a GPU."""

from math import prod

from raster.plan.constants.derived import is_constant
from raster.plan.facts import Target
from raster.plan.lanes import by_stride
from raster.plan.nodes import Load, Node, walk
from raster.plan.scratch import copied
from raster.plan.simplify import simplified
from raster.plan.windows import blocks
from raster.plan.windows.recognise import Window


def stages(node: Node, target: Target) -> list[Node] | None:
    """The nodes that run a simplified node, or None to leave it to the products and the other folds."""
    window = blocks.suited(node, target) if target.kind != "cpu" else None
    return (_with_channels_last_weights(window) or [node]) if window else None


def _with_channels_last_weights(window: Window) -> list[Node] | None:
    """Where neighbouring threads take neighbouring channels, constant weights are repacked to lie so too."""
    node, fast = window.node, blocks.fast_axis(window)
    weights = [expr for expr in walk(node.folds) if isinstance(expr, Load) and expr is not window.image]
    if len(weights) != 1 or not is_constant(weights[0]):
        return None
    access = weights[0].access
    axes = [*(axis for axis in reversed(by_stride(access)) if axis != fast), fast]
    if (
        access.lookups
        or access.strides[fast] in (0, 1)
        or prod(node.sizes[k] for k in axes) > access.storage.high
    ):
        return None
    copy, packed = copied(node, weights[0], axes, "channels-last weights")
    return [simplified(copy), node.rewritten(lambda expr: packed if expr is weights[0] else expr)]
