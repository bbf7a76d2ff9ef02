"""The patch: the pixels that a workgroup's outputs need, laid out so that each tap is a constant shift.

Think of every padded row of every image as one long line. An output has a position on that line, and the
tap (i, j) reads `i * row length + j` further on. A stride of s sorts the pixels into s such lines, the
planes, on each of which the stride is 1. A patch is the same stretch of each plane, for a few channels.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

from raster.ir.geometry import dense_strides
from raster.plan.arithmetic import ceil_div
from raster.plan.convolutions.recognise import Convolution, Slide
from raster.plan.products.recognise import Axes

_LIMIT = 1 << 30  # positions are 32-bit


@dataclass(frozen=True)
class Patch:
    convolution: Convolution
    slides: tuple[Slide, ...]  # whose taps share the patch; the taps of any other count as channels

    @cached_property
    def taps(self) -> Axes:
        return self._axes([slide.tap for slide in self.slides])

    @cached_property
    def channels(self) -> Axes:
        return self._axes([x for x in self.convolution.product.k.numbers if x not in self.taps.numbers])

    @cached_property
    def planes(self) -> tuple[int, ...]:
        """For each slide. Tap t reads plane `t % stride`, `t // stride * dilation` further along its axis."""
        return tuple(slide.stride for slide in self.slides)

    @cached_property
    def periods(self) -> tuple[int, ...]:
        """For each of the pixel axes, how many positions there are before the next axis moves."""
        wider = {slide.output: self._period(slide) for slide in self.slides}
        return tuple(wider.get(axis, size) for axis, size in zip(*self.convolution.pixels, strict=True))

    @cached_property
    def pitches(self) -> dict[int, int]:
        """The positions from one output to the next along each of the pixel axes."""
        return dict(zip(self.convolution.pixels.numbers, dense_strides(self.periods), strict=True))

    @cached_property
    def reach(self) -> int:
        """How far past an output's position its last tap reads."""
        return sum(self._halo(slide) * self.pitches[slide.output] for slide in self.slides)

    @cached_property
    def length(self) -> int:
        """The positions from the first output to the last."""
        pixels = self.convolution.pixels
        return 1 + sum((size - 1) * self.pitches[axis] for axis, size in zip(*pixels, strict=True))

    def span(self, outputs: int) -> int:
        """The most positions that so many outputs in a row can cover."""
        sizes, pitches = self.convolution.pixels.sizes, list(self.pitches.values())
        span = outputs
        for inner in range(1, len(sizes)):
            wraps = ceil_div(outputs - 1, prod(sizes[inner:]))
            span += wraps * (self.periods[inner] - sizes[inner]) * pitches[inner]
        return min(span, self.length)

    def _axes(self, numbers: list[int]) -> Axes:
        return Axes(tuple(numbers), tuple(self.convolution.product.node.sizes[axis] for axis in numbers))

    def _halo(self, slide: Slide) -> int:
        return (self.convolution.product.node.sizes[slide.tap] - 1) // slide.stride * slide.dilation

    def _period(self, slide: Slide) -> int:
        """Outputs and halo, less the zeros that end one row and can also begin the next."""
        (first, steps, extent, _), outputs = slide.mask, self.convolution.product.node.sizes[slide.output]
        step, whole = steps[slide.output], outputs + self._halo(slide)
        leading = max(-((first + (slide.stride - 1) * steps[slide.tap]) // step), 0)
        return min(whole, max(outputs, -((first - extent) // step), whole - leading))


def patches(convolution: Convolution) -> Iterator[Patch]:
    """With every slide, and then without the outer ones, which suits long rows and few channels."""
    for first in range(len(convolution.slides)):
        patch = Patch(convolution, convolution.slides[first:])
        if patch.length + patch.reach < _LIMIT:
            yield patch
