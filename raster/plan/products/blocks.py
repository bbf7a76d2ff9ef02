"""What the product kernels that multiply in ordinary registers decide alike."""

from collections.abc import Iterable
from math import gcd

from raster.ir.ops import LOOPING
from raster.plan.exprs import cost
from raster.plan.facts import Target
from raster.plan.lanes import per_chunk
from raster.plan.nodes import Access, Expr, Load, walk
from raster.plan.products.recognise import Axes, Product, Side

_MAX_TRIPS = 48_000  # some Vulkan drivers silently end a thread's loops after 65,535 trips in all
_TRIPS_IN_AN_OP = 64
_MAX_CODE = 12_000  # rough instructions of prologue and epilogue in one kernel, to bound its compile time


def reads_of(side: Side) -> list[Access]:
    return [expr.access for expr in walk([side.value]) if isinstance(expr, Load)]


def running_along(accesses: Iterable[Access], axes: Axes) -> list[Access]:
    """Those whose neighbouring elements lie along the innermost of `axes`."""
    return [x for x in accesses if axes.numbers and abs(x.strides[axes.numbers[-1]]) == 1 and not x.layout]


def run_width(accesses: Iterable[Access], axes: Axes) -> int:
    """How many neighbours along `axes` make the widest access of any of these. It divides their rows."""
    return max((gcd(per_chunk(x), axes.sizes[-1]) for x in running_along(accesses, axes)), default=1)


def affordable(product: Product, target: Target, factors: int, turns: int, outputs: int) -> bool:
    """Whether a thread may evaluate so many `factors` in each of its `turns`, and finish `outputs`."""
    sides = walk([product.a.value, product.b.value])
    epilogue = set(product.node.exprs).difference(walk([product.fold]))
    if factors * cost(sides) + outputs * cost(epilogue) > _MAX_CODE:
        return False
    # A wide load has a loop too, for the ends of its buffer.
    trips = turns * (1 + factors * _trips(sides) + factors // 2) + outputs * _trips(epilogue)
    return target.kind != "vulkan" or trips <= _MAX_TRIPS


def _trips(exprs: Iterable[Expr]) -> int:
    return _TRIPS_IN_AN_OP * sum(cost([expr]) > LOOPING for expr in exprs)
