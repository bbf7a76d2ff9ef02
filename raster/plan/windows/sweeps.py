"""A product as filters that sweep over the rows and columns of an image.

A plain product is the case without taps: its second side is an image of one row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

from raster.plan.exprs import loads_under, varying_axes
from raster.plan.nodes import Expr, Index, Load, Lookup, Node, walk
from raster.plan.products.recognise import Product
from raster.plan.windows.recognise import as_window, mask_of

_MOST_PHASES = 16


class Sweep(NamedTuple):
    """Going `period` taps on reads what the output `step` further on reads.

    So the image is `phases` interleaved lines, and each tap sees one of them, shifted.
    """

    axis: int | None = None  # of the outputs
    size: int = 1
    tap: int | None = None  # the fold axis
    taps: int = 1
    period: int = 1
    step: int = 1

    @property
    def phases(self) -> int:
        return min(self.period, self.taps)

    @property
    def halo(self) -> int:
        """How far the last tap is shifted."""
        return (self.taps - 1) // self.period * self.step


@dataclass(frozen=True)
class Swept:
    product: Product
    image: Expr  # the two factors, in the dtype of the sum
    weight: Expr
    filters: Sweep  # it has no taps
    rows: Sweep
    columns: Sweep
    channels: tuple[int, ...]  # the other fold axes

    @property
    def depth(self) -> int:
        return prod(self.product.node.sizes[axis] for axis in self.channels)

    @property
    def phases(self) -> int:
        return self.rows.phases * self.columns.phases


def as_swept(product: Product) -> Swept | None:
    node, window = product.node, as_window(product.node)
    sides = [(product.b, product.n), (product.a, product.m)]
    if window and window.image not in walk([product.b.value]):
        sides.reverse()
    (image, pixels), (_, filters) = sides
    if not pixels.numbers or not _can_stage(image.value, pixels.numbers[-1]):
        return None
    channels = list(range(len(node.outer), len(node.sizes)))
    sweeps = [Sweep(), Sweep()]
    for k, axis in enumerate(reversed(pixels.numbers[-2:])):
        sweeps[k] = sweep_along(node, image.value, axis, channels)
        channels = [other for other in channels if other != sweeps[k].tap]
    factors = sorted(
        product.fold.body.children, key=lambda factor: pixels.numbers[-1] not in varying_axes([factor])
    )
    across = Sweep(filters.numbers[-1], filters.sizes[-1]) if filters.numbers else Sweep()
    return Swept(product, factors[0], factors[1], across, sweeps[1], sweeps[0], tuple(channels))


def masks_along(image: Expr, axis: int) -> list[tuple[Load, Lookup]]:
    loads = loads_under(image)
    return [(load, x) for load in loads for x in load.access.lookups if axis in varying_axes([x.index])]


def _can_stage(image: Expr, columns: int) -> bool:
    """Whether each row of the image is one run of pixels between zeros."""
    if not all(mask_of(x) for load in loads_under(image) for x in load.access.lookups):
        return False
    match masks_along(image, columns):
        case []:
            return True
        case [(load, Lookup(index=Index(strides=strides)))]:
            return load is image and strides[columns] > 0
    return False


def sweep_along(node: Node, image: Expr, axis: int, fold_axes: Sequence[int]) -> Sweep:
    """With the fold axis whose taps are nearest along this parallel one, if there is any."""
    leaves = (e.access if isinstance(e, Load) else e for e in walk([image]) if isinstance(e, Load | Index))
    every = [leaf.strides for leaf in leaves]
    first, size = next(strides for strides in every if strides[axis]), node.sizes[axis]
    found = []
    for tap in (tap for tap in fold_axes if first[tap] * first[axis] > 0):
        common = gcd(first[axis], first[tap])
        sweep = Sweep(axis, size, tap, node.sizes[tap], abs(first[axis]) // common, abs(first[tap]) // common)
        agree = all(strides[axis] * sweep.step == strides[tap] * sweep.period for strides in every)
        shares = sweep.step < size if sweep.halo else node.folded > 1
        if agree and shares and sweep.phases <= _MOST_PHASES:
            found.append(sweep)
    return min(found, key=lambda sweep: (not sweep.halo, sweep.step, sweep.period), default=Sweep(axis, size))
