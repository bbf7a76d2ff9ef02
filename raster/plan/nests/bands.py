"""Cutting a fold of columns into bands of whole rows, which CPU threads read faster than strips."""

from math import prod

from raster.plan.arithmetic import ceil_div
from raster.plan.nests.machine import work_of
from raster.plan.nodes import Load, Node, walk
from raster.plan.products.recognise import as_product

_MANY_UNITS, _FEWEST = 64, 4  # and the bands that are worth another launch
_WIDE_BYTES = 16 << 10  # of all the columns, from which every thread's strip is long enough
_ROW = 4096  # columns that one unit takes
_LEAST_TERMS, _LEAST_WORK = 64, 256 << 10  # in a part, beside which its totals must cost little


def bands_wanted(node: Node) -> int:
    """The number does not depend on the threads, so a result's bits do not."""
    loads = [expr.access for expr in walk(node.folds) if isinstance(expr, Load)]
    dense = {axis for access in loads for axis, stride in enumerate(access.strides) if abs(stride) == 1}
    if len(dense) != 1 or min(dense) >= len(node.outer) or as_product(node):
        return 1
    if prod(node.outer) * max(access.storage.dtype.itemsize for access in loads) >= _WIDE_BYTES:
        return 1
    columns = node.sizes[min(dense)]
    units = prod(node.outer) // columns * ceil_div(columns, _ROW)
    most = min(node.fold_steps // _LEAST_TERMS, work_of(node) // (units * _LEAST_WORK))
    bands = min(_MANY_UNITS // units, most)
    return bands if bands >= _FEWEST else 1
