"""The convolution of 16-bit floats on tensor cores.

Only the image passes through shared memory. The weights are repacked into whole fragments, in the order of
their use, which each subgroup loads straight into its registers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from raster.ir.geometry import dense_strides
from raster.plan.arithmetic import ceil_div
from raster.plan.axes import reordered
from raster.plan.convolutions.patches import Patch
from raster.plan.facts import Fragment, Layout, Target
from raster.plan.lanes import CHUNK
from raster.plan.lowering.layouts import without_layouts
from raster.plan.nodes import Access, Load, Mode, Node, Storage
from raster.plan.products.tensor_cores import fragment_for
from raster.plan.rewriting import with_replaced
from raster.plan.scratch import clearing
from raster.plan.simplify import simplified

_MOST_TAPS = 49  # they are unrolled
_MOST_TURNS = 4  # positions of the patch that a thread fetches in one phase
# Each of a warp's threads finds its part of a 16 x 16 fragment in one chunk.
_CUDA_ROWS, _CUDA_TERMS = ((2, 2), (8, 32)), ((2, 4), (4, 8), (2, 1))


class Shape(NamedTuple):
    subgroups: tuple[int, int]  # along filters and along pixels
    fragments: tuple[int, int]  # of each, likewise
    resident: int  # workgroups that a multiprocessor is to hold
    taps: int  # the most whose weights a subgroup fetches together
    wgmma: bool = False


SHAPES = (
    Shape((4, 1), (2, 6), 2, 3),
    Shape((4, 1), (2, 5), 2, 3),
    Shape((2, 2), (2, 4), 3, 3),
    Shape((2, 4), (2, 2), 2, 3),
    Shape((2, 2), (2, 2), 4, 3),
    Shape((1, 4), (1, 2), 4, 3),
)
HOPPER_SHAPES = (
    Shape((8, 1), (1, 13), 1, 9, True),
    Shape((8, 1), (1, 10), 1, 9, True),
    Shape((8, 1), (1, 7), 1, 9, True),
    Shape((8, 1), (1, 4), 1, 9, True),
    Shape((4, 1), (1, 8), 3, 5, True),
    Shape((4, 1), (1, 4), 3, 9, True),
)


@dataclass(frozen=True)
class TensorConvolution:
    """Its tiles cover positions, so some of their sums lie in the padding and are dropped."""

    patch: Patch
    shape: Shape
    fragment: Fragment
    lanes: int  # threads in a subgroup
    on_cuda: bool
    kernel = "tensor-core convolution"
    parts = 1

    @cached_property
    def threads(self) -> int:
        return prod(self.shape.subgroups) * self.lanes

    @cached_property
    def tile(self) -> tuple[int, int]:
        """Filters and positions."""
        (down, across), (rows, columns), *_ = self.shape
        return down * rows * self.fragment.m, across * columns * self.fragment.n

    @cached_property
    def steps(self) -> int:
        return ceil_div(self.patch.channels.size, self.fragment.k)

    @property
    def plane(self) -> int:
        """The positions in each of the patch's planes."""
        return self.tile[1] + self.patch.reach

    @cached_property
    def positions(self) -> int:
        return prod(self.patch.planes) * self.plane

    @cached_property
    def turns(self) -> int:
        return ceil_div(self.positions, self.threads)

    @property
    def phases(self) -> int:
        return ceil_div(self.patch.taps.size, self.shape.taps)

    @property
    def pitches(self) -> tuple[int, int]:
        """The bytes from one position to the next, and from one chunk of its channels to the next."""
        if self.shape.wgmma:
            return CHUNK, CHUNK * self.positions
        return (2 * self.fragment.k // CHUNK | 1) * CHUNK, CHUNK

    @property
    def stage_bytes(self) -> int:
        return self.positions * max(self.pitches[0], 2 * self.fragment.k)

    @property
    def strip_pitch(self) -> int:
        """Sums leave through shared memory, a fragment's rows by a subgroup's threads at a time."""
        return 4 * self.lanes + 2 * CHUNK

    @cached_property
    def shared_bytes(self) -> int:
        strips = prod(self.shape.subgroups) * self.fragment.m * self.strip_pitch
        return max(min(self.steps, 2) * self.stage_bytes, strips)

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """Tiles along the positions, the batch and the filters."""
        convolution, (filters, positions) = self.patch.convolution, self.tile
        batches = convolution.product.batch.size
        return ceil_div(self.patch.length, positions), batches, ceil_div(convolution.filters.size, filters)

    def groups(self, node: Node) -> int:
        return prod(self.counts)

    def describe(self, node: Node) -> str:
        by = " by wgmma" if self.shape.wgmma else ""
        return "tile {}x{}{}, {} taps to a patch".format(*self.tile, by, self.patch.taps.size)

    def cycles(self, target: Target, parts: int = 1) -> float:
        """Roughly, of the busiest multiprocessor, if the channels are split into so many parts."""
        (rows, columns), (filters, positions) = self.shape.fragments, self.tile
        slowness = 1.05 if self.shape.wgmma else 1.5 + 1 / rows + 2 / columns
        multiplying = self.patch.taps.size * filters * positions * self.fragment.k / 2048 * slowness
        masked = len(self.patch.channels.numbers) > 1
        steps = ceil_div(self.steps, parts)
        work = steps * (multiplying + self.positions * (1.5 if masked else 0.3)) + filters * positions / 5
        groups = ceil_div(prod(self.counts) * parts, target.processors)
        waiting = 3000 + steps * (200 + 600 * self.phases)
        together = min(self.shape.resident, target.shared_room // self.shared_bytes)
        return groups * work + ceil_div(groups, together) * waiting

    @property
    def filter_fragments(self) -> int:
        return ceil_div(self.patch.convolution.filters.size, self.fragment.m)

    def packed(self, storage: Storage) -> Access:
        """The weights as the kernel wants them: by batch, fragment of filters, step and tap."""
        convolution, (_, m, _, k, _) = self.patch.convolution, self.fragment
        roles = (convolution.product.batch, convolution.filters, self.patch.channels, self.patch.taps)
        counts = (roles[0].size, self.filter_fragments, self.steps, roles[3].size)
        batches, filters, steps, taps = zip(counts, dense_strides([*counts, m * k]), strict=False)
        rows, terms = (_CUDA_ROWS, _CUDA_TERMS) if self.on_cuda else (((m, k),), ((k, 1),))
        layout: Layout = tuple(x for x in (batches, filters, *rows, steps, *terms, taps) if x[0] > 1)
        strides = [0] * len(convolution.product.node.sizes)
        padded = (counts[0], counts[1] * m, counts[2] * k, counts[3])
        for axes, unit in zip(roles, dense_strides(padded), strict=True):
            for axis, stride in zip(axes.numbers, dense_strides(axes.sizes), strict=True):
                strides[axis] = stride * unit
        return Access(storage, 0, tuple(strides), layout=layout)

    @property
    def has_its_weights(self) -> bool:
        access = self.patch.convolution.weights.access
        return (
            access is not None and access.storage.argument is None and access == self.packed(access.storage)
        )

    def after_packing(self) -> list[Node]:
        """The nodes that repack the weights, and then the convolution that reads them."""
        convolution, (_, m, _, k, _) = self.patch.convolution, self.fragment
        node, weights = convolution.product.node, convolution.weights
        count = self.counts[1] * self.filter_fragments * self.steps * self.patch.taps.size * m * k
        packed = self.packed(Storage("packed weights", weights.dtype, 0, count))
        axes = [axis for axis, stride in enumerate(packed.strides) if stride]
        copy = Node(node.sizes, packed, weights.value, 0, Mode.DISTINCT, origins=node.origins)
        copy = reordered(copy, axes)
        # A layout that is affine in a loop's first iteration need not be in the others.
        copies = [copy if any(read.step for read in copy.reads) else without_layouts(copy, 1)]
        if self.patch.channels.size % k:  # whatever else lies past the last channel might be a NaN
            copies.insert(0, clearing(packed.storage, node.origins))
        reading = with_replaced(node, weights.value, Load(packed))
        return [*map(simplified, copies), reading]


def schedules(patch: Patch, target: Target) -> Iterator[TensorConvolution]:
    fragment = fragment_for(patch.convolution.product, target)
    if fragment is None or patch.convolution.image.dtype.itemsize != 2 or target.subgroup % fragment.n:
        return
    for shape in HOPPER_SHAPES if target.capability == 90 else SHAPES:
        schedule = TensorConvolution(patch, shape, fragment, target.subgroup, target.kind == "cuda")
        if (
            patch.taps.size <= _MOST_TAPS
            and schedule.turns <= _MOST_TURNS * schedule.phases
            and schedule.threads <= target.max_threads
            and schedule.shared_bytes <= target.shared_room
        ):
            yield schedule
