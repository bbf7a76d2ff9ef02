"""Which kernel takes a convolution on a GPU, and in what stages. Any that these leave is a plain product."""

from collections.abc import Sequence

from raster.ir.dtypes import FLOAT32
from raster.plan.axes import reordered
from raster.plan.convolutions import tensor_cores, tiles
from raster.plan.convolutions.patches import patches
from raster.plan.convolutions.recognise import Convolution, as_convolution
from raster.plan.convolutions.tensor_cores import TensorConvolution
from raster.plan.convolutions.tiles import TiledConvolution
from raster.plan.facts import Target
from raster.plan.folds.choices import serial
from raster.plan.folds.stages import in_parts
from raster.plan.nodes import Node
from raster.plan.products.recognise import Product, as_product, remembered

PatchSchedule = TensorConvolution | TiledConvolution

_WORTH_A_LAUNCH = 1 << 24  # multiplications; fewer are done before weights could be repacked or parts added
_FEWEST_FILTERS = 8
_LISTED = 6
_MOST_PARTS = 64
_LAUNCH_CYCLES = 4500
_GRANULE = 16  # channels; parts are multiples of it
_SUMS_IN_A_CYCLE = 2  # that a multiprocessor stores and loads again


def schedules(product: Product, target: Target) -> list[PatchSchedule]:
    """Best first."""
    ready = (x for x in _every(product, target) if isinstance(x, TiledConvolution) or x.has_its_weights)
    return sorted(ready, key=lambda x: x.cycles(target))[:_LISTED]


def stages(product: Product, target: Target) -> list[Node] | None:
    """The nodes that run a convolution, or None if it is left to the kernels of products."""
    if product.multiplications < _WORTH_A_LAUNCH or serial(product.node, target).parts > 1:
        return None
    ways = [(x, parts) for x in _every(product, target) for parts in _splits(x)]
    if not ways:
        return None
    best, parts = min(ways, key=lambda way: _cycles(way[0], way[1], target))
    if parts == 1:
        return _prepared(best)
    summing, adding = _split(best, parts)
    every = _every(part, target) if (part := as_product(summing)) else []
    return [*_prepared(min(every, key=lambda x: x.cycles(target))), adding] if every else _prepared(best)


def _suitable(product: Product) -> Convolution | None:
    convolution = as_convolution(product) if product.fold.dtype == FLOAT32 else None
    return convolution if convolution and convolution.filters.size >= _FEWEST_FILTERS else None


@remembered
def _every(product: Product, target: Target) -> Sequence[PatchSchedule]:
    """Those on tensor cores, if there are any."""
    convolution = _suitable(product)
    ways = list(patches(convolution)) if convolution else []
    on_tensor_cores = [x for patch in ways for x in tensor_cores.schedules(patch, target)]
    return on_tensor_cores or [x for patch in ways for x in tiles.schedules(patch, target)]


def _prepared(schedule: PatchSchedule) -> list[Node]:
    if isinstance(schedule, TensorConvolution):
        return schedule.after_packing()
    return [schedule.patch.convolution.product.node]


def _longest_channels(schedule: PatchSchedule) -> tuple[int, int]:
    """The size and the number of that axis."""
    channels = schedule.patch.channels
    return max(zip(channels.sizes, channels.numbers, strict=True), default=(1, 0))


def _splits(schedule: PatchSchedule) -> list[int]:
    """The numbers of equal parts that the channels can be cut into."""
    size, _ = _longest_channels(schedule)
    return [
        1,
        *(
            parts
            for parts in range(2, min(size // _GRANULE, _MOST_PARTS) + 1)
            if size % (parts * _GRANULE) == 0
        ),
    ]


def _cycles(schedule: PatchSchedule, parts: int, target: Target) -> float:
    sums = parts * schedule.patch.convolution.product.outputs / target.processors
    return schedule.cycles(target, parts) + (parts > 1) * (_LAUNCH_CYCLES + sums / _SUMS_IN_A_CYCLE)


def _split(schedule: PatchSchedule, parts: int) -> list[Node]:
    product, (_, axis) = schedule.patch.convolution.product, _longest_channels(schedule)
    others = (other for other in product.k.numbers if other != axis)
    return in_parts(reordered(product.node, [*range(len(product.node.outer)), axis, *others]), parts)
