"""Recognising a product as a convolution: one side is a load over which a window slides.

Nothing here looks at commands, so a product with a `sliding_window_view` is a convolution too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from raster.plan.exprs import constant, cost, loads_under
from raster.plan.nodes import Access, Index, Load, Lookup, rewriter, walk
from raster.plan.products.recognise import Axes, Product, Side
from raster.plan.windows.recognise import mask_of

_CHEAP = 8  # instructions, such as a rounding, that are worth repeating for each pixel fetched
_LIMIT = 1 << 30  # kernels find pixels with 32-bit arithmetic
_MOST_BEFORE = 1 << 22  # elements of padding before the image, which 32-bit offsets leave room for


class Mask(NamedTuple):
    """The image is zero unless the pixel `first + sum(coordinate * step)` is in `0..extent-1`."""

    first: int
    steps: tuple[int, ...]
    extent: int
    stride: int  # what each pixel adds to the address


class Slide(NamedTuple):
    """Two axes that move over the same pixels: `stride` taps go as far as `dilation` outputs."""

    output: int
    tap: int
    stride: int
    dilation: int
    mask: Mask  # without padding, one that holds wherever the node reads


@dataclass(frozen=True)
class Convolution:
    """Its product's batch axes are the groups."""

    product: Product
    image: Side  # `load`, or a function of it
    weights: Side
    pixels: Axes
    filters: Axes
    load: Load
    masks: tuple[Mask, ...]  # in place of the load's lookups
    slides: tuple[Slide, ...]  # outermost first


def as_convolution(product: Product) -> Convolution | None:
    a, b = (product.a, product.m), (product.b, product.n)
    for (image, pixels), (weights, filters) in ((a, b), (b, a)):
        load = _only_load(image)
        if load is None or load.access.layout or not all(map(mask_of, load.access.lookups)):
            continue
        masks = tuple(_mask(lookup) for lookup in load.access.lookups)
        slides = sorted(_slides(load.access, masks, pixels, product.k))
        if slides and _is_affine(weights) and all(_is_small(mask, product.node.sizes) for mask in masks):
            return Convolution(product, image, weights, pixels, filters, load, masks, tuple(slides))
    return None


def _only_load(side: Side) -> Load | None:
    """The load of which the side is a cheap function, if there is one."""
    exprs = walk([side.value])
    loads = [expr for expr in exprs if isinstance(expr, Load)]
    if len(loads) != 1 or cost(exprs) > _CHEAP:
        return None
    if side.value is loads[0]:
        return loads[0]
    rest = rewriter(lambda expr: constant(0, expr.dtype) if expr is loads[0] else expr)(side.value)
    return None if any(isinstance(expr, Index) for expr in walk([rest])) else loads[0]


def _is_affine(side: Side) -> bool:
    return not any(load.access.lookups for load in loads_under(side.value))


def _mask(lookup: Lookup) -> Mask:
    assert isinstance(lookup.index, Index)
    return Mask(lookup.index.offset, lookup.index.strides, lookup.extent, lookup.stride)


def _is_small(mask: Mask, sizes: tuple[int, ...]) -> bool:
    farthest = abs(mask.first) + sum(abs(step) * size for step, size in zip(mask.steps, sizes, strict=True))
    return max(farthest, mask.extent) < _LIMIT and abs(mask.first * mask.stride) < _MOST_BEFORE


def _slides(access: Access, masks: tuple[Mask, ...], pixels: Axes, k: Axes) -> Iterator[Slide]:
    """Of the pairs of axes whose windows overlap, those that overlap most; no axis is in two."""
    found = []
    for output, outputs in zip(*pixels, strict=True):
        for tap, taps in zip(*k, strict=True):
            slide = _slide(access, masks, output, tap, outputs, taps)
            if slide and slide.stride < taps and slide.dilation < outputs:
                found.append(slide)
    taken: set[int] = set()
    for slide in sorted(found, key=lambda slide: slide.stride + slide.dilation):
        if taken.isdisjoint(slide[:2]):
            taken.update(slide[:2])
            yield slide


def _slide(
    access: Access, masks: tuple[Mask, ...], output: int, tap: int, outputs: int, taps: int
) -> Slide | None:
    strides = access.strides[output], access.strides[tap]
    moved = [mask for mask in masks if mask.steps[output] or mask.steps[tap]]
    if not moved and strides[0] * strides[1] > 0:
        stride, dilation = (abs(each) // gcd(*strides) for each in strides)
        steps = tuple({output: stride, tap: dilation}.get(axis, 0) for axis in range(len(access.strides)))
        extent = (outputs - 1) * stride + (taps - 1) * dilation + 1
        return Slide(output, tap, stride, dilation, Mask(0, steps, extent, 0))
    if len(moved) != 1 or any(strides):
        return None
    (mask,) = moved
    stride, dilation = mask.steps[output], mask.steps[tap]
    if min(stride, dilation) <= 0 or sum(map(bool, mask.steps)) > 2:
        return None
    common = gcd(stride, dilation)
    return Slide(output, tap, stride // common, dilation // common, mask)
