"""What the product kernels that multiply in ordinary registers decide alike."""

from collections.abc import Iterable
from math import gcd

from raster.plan.exprs import cost, loads_under, loop_trips
from raster.plan.facts import Target
from raster.plan.lanes import per_chunk
from raster.plan.nodes import Access, walk
from raster.plan.products.recognise import Axes, Product, Side, remembered

_MAX_TRIPS = 48_000  # some Vulkan drivers silently end a thread's loops after 65,535 trips in all
_MAX_CODE = 12_000  # rough instructions of prologue and epilogue in one kernel, to bound its compile time


def reads_of(side: Side) -> list[Access]:
    return [load.access for load in loads_under(side.value)]


def running_along(accesses: Iterable[Access], axes: Axes) -> list[Access]:
    """Those whose neighbouring elements lie along the innermost of `axes`."""
    return [x for x in accesses if axes.numbers and abs(x.strides[axes.numbers[-1]]) == 1 and not x.layout]


def run_width(accesses: Iterable[Access], axes: Axes) -> int:
    """How many neighbours along `axes` make the widest access of any of these. It divides their rows."""
    return max((gcd(per_chunk(x), axes.sizes[-1]) for x in running_along(accesses, axes)), default=1)


def affordable(product: Product, target: Target, factors: int, turns: int, outputs: int) -> bool:
    """Whether a thread may evaluate so many `factors` in each of its `turns`, and finish `outputs`."""
    (factor_code, factor_trips), (output_code, output_trips) = _prices(product)
    if factors * factor_code + outputs * output_code > _MAX_CODE:
        return False
    # A wide load has a loop too, for the ends of its buffer.
    trips = turns * (1 + factors * factor_trips + factors // 2) + outputs * output_trips
    return target.kind != "vulkan" or trips <= _MAX_TRIPS


@remembered
def _prices(product: Product) -> list[tuple[int, int]]:
    """The instructions and loop trips of both sides, and then of the epilogue."""
    sides = walk([product.a.value, product.b.value])
    epilogue = set(product.node.exprs).difference(walk([product.fold]))
    return [(cost(exprs), loop_trips(exprs)) for exprs in (sides, epilogue)]
