"""Which kernels may take a product on a GPU, and in what stages."""

from collections.abc import Callable, Iterable, Iterator

from raster.plan.facts import Target
from raster.plan.folds import serial
from raster.plan.launches import Schedule
from raster.plan.nodes import Node
from raster.plan.products import Product, as_product

# Best first. Each family lists its schedules for a product, best first, and none for one it does not suit.
_FAMILIES: tuple[Callable[[Product, Target], Iterable[Schedule]], ...] = ()
_WORTH_COMPILING = 1 << 18  # multiplications; the plain fold does fewer in about the time of a launch


def candidates(node: Node, target: Target, others: Iterable[Schedule]) -> Iterator[Schedule]:
    """The product kernels that can run a simplified node, in order among the `others` that can."""
    product = as_product(node)
    if product is None:
        yield from others
    elif _is_small(product):
        yield from others
        yield from _kernels(product, target)
    else:
        yield from _kernels(product, target)
        yield from others


def stages(node: Node, target: Target) -> list[Node] | None:
    """The nodes that run a simplified product, or None to leave it to be staged like any other fold."""
    product = as_product(node) if target.kind != "cpu" else None
    if product is None or _is_small(product) or serial(node, target).parts > 1:
        return None
    return [node] if any(_kernels(product, target)) else None


def _kernels(product: Product, target: Target) -> Iterator[Schedule]:
    return (schedule for family in _FAMILIES for schedule in family(product, target))


def _is_small(product: Product) -> bool:
    return product.multiplications < _WORTH_COMPILING
