"""A scatter into more rows than a GPU's cache holds runs a slab of columns at a time.

The rows that it comes back to are then still in the cache, so each reaches memory once.
"""

from math import prod

from raster.plan.axes import reordered, split
from raster.plan.exprs import varying_axes
from raster.plan.nodes import Mode, Node
from raster.plan.overlap import reach

_CACHE_BYTES = 32 << 20  # about what a large GPU keeps of a destination while the sources stream past
_LINE = 128  # bytes; an operand read in shorter stretches costs more than the cache saves


def in_slabs(node: Node) -> Node:
    """A simplified node, perhaps with the slabs of its last axis as a new first one."""
    if node.mode is not Mode.ATOMIC or len(node.sizes) < 2:
        return node
    last, columns = len(node.sizes) - 1, node.sizes[-1]
    accesses = node.accesses
    moving = [access for access in accesses if access.strides[last]]
    if node.store.strides[last] != 1 or any(access.strides[last] != 1 for access in moving):
        return node
    if last in varying_axes(child for access in accesses for child in access.children):
        return node

    low, high = reach(node.store, node.sizes)
    column_bytes = (high - low) * node.store.storage.dtype.itemsize // columns
    if prod(node.sizes) < high - low or column_bytes * columns <= 2 * _CACHE_BYTES:
        return node
    width = _LINE // min(access.storage.dtype.itemsize for access in moving)
    if columns % width or width == columns or column_bytes * width > 2 * _CACHE_BYTES:
        return node
    while columns % (2 * width) == 0 and column_bytes * 2 * width <= _CACHE_BYTES:
        width *= 2
    return reordered(split(node, last, width), [last, *range(last), last + 1])
