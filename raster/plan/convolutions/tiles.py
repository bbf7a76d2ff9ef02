"""The convolution in float32 arithmetic: each thread keeps a block of sums in registers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from raster.plan.arithmetic import ceil_div
from raster.plan.convolutions.patches import Patch
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK
from raster.plan.nodes import Node
from raster.plan.products.blocks import affordable

DEPTH = CHUNK // 4  # channels in a step
_MOST_TAPS = 16  # they are unrolled
_MOST_FETCHED = 14  # chunks that a thread holds while it multiplies


class Shape(NamedTuple):
    threads: tuple[int, int]  # along filters and along pixels
    block: tuple[int, int]  # of each thread, likewise
    resident: int  # workgroups that a multiprocessor is to hold


SHAPES = (
    Shape((8, 16), (8, 8), 2),
    Shape((8, 16), (8, 7), 2),
    Shape((8, 16), (8, 12), 2),
    Shape((8, 32), (8, 8), 1),
    Shape((8, 16), (8, 4), 3),
    Shape((4, 32), (8, 4), 4),
    Shape((16, 16), (4, 4), 2),
    Shape((8, 16), (4, 4), 4),
    Shape((4, 32), (4, 4), 4),
)


@dataclass(frozen=True)
class TiledConvolution:
    patch: Patch
    shape: Shape
    kernel = "tiled convolution"
    parts = 1

    @cached_property
    def threads(self) -> int:
        return prod(self.shape.threads)

    @cached_property
    def tile(self) -> tuple[int, int]:
        """Filters and pixels."""
        (down, across), (rows, columns), _ = self.shape
        return down * rows, across * columns

    @cached_property
    def steps(self) -> int:
        return ceil_div(self.patch.channels.size, DEPTH)

    @cached_property
    def plane(self) -> int:
        """The positions in each of the patch's planes."""
        return self.patch.span(self.tile[1]) + self.patch.reach

    @cached_property
    def chunks(self) -> tuple[int, int]:
        """Of the weights and of the image, in each step."""
        return self.tile[0] * self.patch.taps.size, prod(self.patch.planes) * self.plane

    @cached_property
    def fetched(self) -> int:
        return sum(ceil_div(count, self.threads) for count in self.chunks)

    @cached_property
    def shared_bytes(self) -> int:
        """Two steps. A spare chunk after each thread's filters spreads them over the banks."""
        return 2 * CHUNK * (sum(self.chunks) + self.shape.threads[0])

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """Tiles along the pixels, the batch and the filters."""
        convolution, (filters, pixels) = self.patch.convolution, self.tile
        batches = convolution.product.batch.size
        return ceil_div(convolution.pixels.size, pixels), batches, ceil_div(convolution.filters.size, filters)

    def groups(self, node: Node) -> int:
        return prod(self.counts)

    def describe(self, node: Node) -> str:
        (filters, pixels), (rows, columns) = self.tile, self.shape.block
        tile = f"tile {filters}x{pixels}, {rows}x{columns} outputs to a thread"
        return f"{tile}, {self.patch.taps.size} taps to a patch"

    def cycles(self, target: Target, parts: int = 1) -> float:
        """Roughly, of the busiest multiprocessor, if the channels are split into so many parts."""
        (rows, columns), taps = self.shape.block, self.patch.taps.size
        masked = len(self.patch.channels.numbers) > 1
        step = taps * (DEPTH * rows * columns + 4 * (rows + columns)) + self.fetched * (30 if masked else 16)
        instructions = ceil_div(self.steps, parts) * step + 12 * rows * columns + 400
        groups = ceil_div(prod(self.counts) * parts, target.processors)
        together = min(self.shape.resident, target.shared_room // self.shared_bytes)
        warps = self.threads / 128  # to a scheduler

        def turn(count: int) -> float:
            return instructions * (count * warps + 0.35) + 1500 if count else 0

        return groups // together * turn(together) + turn(groups % together)


def schedules(patch: Patch, target: Target) -> Iterator[TiledConvolution]:
    product = patch.convolution.product
    for schedule in (TiledConvolution(patch, shape) for shape in SHAPES):
        factors, outputs = DEPTH * schedule.fetched, prod(schedule.shape.block)
        if (
            patch.taps.size <= _MOST_TAPS
            and schedule.fetched <= _MOST_FETCHED
            and schedule.threads <= target.max_threads
            and schedule.shared_bytes <= target.shared_room
            and affordable(product, target, factors, schedule.steps, outputs)
        ):
            yield schedule
