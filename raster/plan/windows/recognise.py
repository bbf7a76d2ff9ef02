"""Recognising a fold whose neighbouring outputs read some of the same elements."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

from raster.plan.exprs import loads_under, varying_axes
from raster.plan.nodes import Access, Fold, Index, Load, Lookup, Mode, Node
from raster.plan.overlap import colliding_axes


@dataclass(frozen=True)
class Window:
    """Axes are the node's. Whatever else the fold loads counts as weights."""

    node: Node
    image: Load
    taps: tuple[int, ...]  # the fold axes that slide over the image
    pixels: tuple[int, ...]  # the parallel axes that move in the image but not in the weights
    filters: tuple[int, ...]  # those that do not move in the image

    @property
    def fold(self) -> Fold:
        return self.node.folds[0]

    @property
    def pitches(self) -> tuple[int, ...]:
        return pitches(self.image.access)

    def count(self, axes: tuple[int, ...]) -> int:
        return prod(self.node.sizes[axis] for axis in axes)


@lru_cache(maxsize=4)  # staging asks, and then scheduling
def as_window(node: Node) -> Window | None:
    """For a simplified node."""
    if node.mode is not Mode.DISTINCT or len(node.folds) != 1 or not node.outer:
        return None
    loads = loads_under(*node.folds)
    for image in loads:
        if taps := _sliding(node, image.access):
            outer, moving = range(len(node.outer)), varying_axes([image])
            weighted = varying_axes(load for load in loads if load is not image)
            pixels = tuple(axis for axis in outer if axis in moving - weighted)
            filters = tuple(axis for axis in outer if axis not in moving)
            return Window(node, image, taps, pixels, filters) if pixels else None
    return None


def mask_of(lookup: Lookup) -> Index | None:
    """The pixel that a tap lands on, if the lookup only pads the image with zeros."""
    index = lookup.index
    return index if isinstance(index, Index) and not index.step and not lookup.fault else None


def pitches(access: Access) -> tuple[int, ...]:
    """The access's stride along each axis, with what its masks add."""
    masks = [(mask, lookup.stride) for lookup in access.lookups if (mask := mask_of(lookup))]
    return tuple(
        own + sum(mask.strides[axis] * stride for mask, stride in masks)
        for axis, own in enumerate(access.strides)
    )


def _sliding(node: Node, access: Access) -> tuple[int, ...]:
    rank = len(node.outer)
    masks = [mask for mask in map(mask_of, access.lookups) if mask and any(mask.strides[:rank])]
    axes = {axis for mask in masks for axis, stride in enumerate(mask.strides) if stride}
    moving = [size if stride else 1 for size, stride in zip(node.sizes, access.strides, strict=True)]
    overlapping = colliding_axes(access._replace(lookups=()), moving)
    if overlapping and overlapping[0] < rank:
        axes.update(overlapping)
    return tuple(sorted(axis for axis in axes if axis >= rank))
