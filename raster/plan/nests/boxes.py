"""Permutations of short axes on the CPU. A unit is a box of several, which is long runs in both arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from raster.ir.geometry import dense_strides
from raster.plan.arithmetic import ceil_div, power_below
from raster.plan.nests.accesses import SHORT, is_plain_map, widest
from raster.plan.nests.machine import LINE_BYTES, VECTOR_BYTES
from raster.plan.nests.schedules import Nest
from raster.plan.nodes import Node

_SIDE, _SIDE_BYTES = 256, 512  # a side of a box has at most so many elements, and so many bytes
_LEAST_TILE, _LEAST_RUN_BYTES = 512, 128  # of a tile of two axes: its elements, and each side
_MOST_AXES = 6  # in a side
_CELL_BYTES = 128
_LONG = 32  # elements: enough for vectors, and too many to compile in

Axes = tuple[int, ...]


@dataclass(frozen=True)
class BoxNest(Nest):
    """Axes are listed outermost first, and only that one of each side may be in `blocks`.

    If `staged`, the box is first turned into a tile of those rows and columns. Otherwise both sides end in
    `run`, and if that is several axes it is one vector, whose lanes are shuffled.
    """

    rows: Axes = ()  # one run of the source
    columns: Axes = ()  # the destination's innermost axes, apart from those of a tile's rows
    run: Axes = ()  # the last few of them, which the vectors go through as one
    turned: int = 1  # rows that are turned at once

    @property
    def kernel(self) -> str:
        return "box nest"

    def describe(self, node: Node) -> str:
        blocks = dict(self.blocks)
        sides = (prod(blocks.get(axis, node.sizes[axis]) for axis in x) for x in (self.rows, self.columns))
        return f"{self.lanes} lanes, boxes of {' x '.join(map(str, sides))}"


def box_nest(node: Node, work: int) -> BoxNest | None:
    """For a map of one plain source, where a tile of only two axes would have short sides."""
    if len(node.sizes) < 3 or len(node.reads) != 1 or not all(node.reads[0].strides):
        return None
    if not is_plain_map(node) or _two_axes_suffice(node):
        return None
    (source,), inner, cell = node.reads, len(node.sizes) - 1, _cell(node)
    itemsize, staged = source.storage.dtype.itemsize, not cell
    side = min(_SIDE, _SIDE_BYTES // itemsize) if staged else _SIDE_BYTES // itemsize
    rows, columns, lengths = _sides(node, side, cell)
    if not rows or max(len(rows), len(columns)) < 2 or rows == cell[-1:]:
        return None
    blocks = {x: length for x, length in lengths.items() if length < node.sizes[x] or _is_batch(node, x)}
    run = cell or _dense_end(node, columns)
    length = _length(run, lengths)
    fixed = len(cell) > 1 or (length <= _LONG and run[0] not in blocks)
    lanes = length if len(cell) > 1 else VECTOR_BYTES // widest(node)

    def distance(axis: int) -> int:
        strides = (abs(access.strides[axis]) for access in (node.store, source))
        return min(filter(None, strides), default=0) * blocks.get(axis, 1)

    grid = (axis for axis in range(inner + 1) if axis in blocks or axis not in lengths)
    return BoxNest(
        grid=tuple(sorted(grid, key=distance, reverse=True)),
        work=work,
        inner=inner,
        lanes=length if fixed and length <= lanes else min(lanes, power_below(length)),
        blocks=tuple(blocks.items()),
        staged=staged,
        tile=(side, side + LINE_BYTES // itemsize),
        fixed=fixed,
        rows=rows,
        columns=columns,
        run=run,
        turned=min(16 // itemsize, power_below(_length(rows, lengths))),
    )


def _two_axes_suffice(node: Node) -> bool:
    """Whether the two arrays' inner axes are both long, or a long one is only shuffled with a tiny one."""
    sizes, strides, itemsize = node.sizes, node.reads[0].strides, node.reads[0].storage.dtype.itemsize
    if strides[-1] == 1:
        return sizes[-1] * itemsize >= LINE_BYTES
    if 1 not in strides:
        return True
    inner, across = sizes[-1], sizes[strides.index(1)]
    if abs(strides[-1]) <= SHORT:
        return inner * itemsize >= VECTOR_BYTES
    if inner <= SHORT and strides[-2] == 1:
        return across * itemsize >= VECTOR_BYTES
    return min(inner, across) * itemsize >= _LEAST_RUN_BYTES and inner * across >= _LEAST_TILE


def _is_batch(node: Node, axis: int) -> bool:
    """Whether it is outermost in both arrays. Its size must then not choose the kernel."""
    strides = node.reads[0].strides
    return axis == 0 and abs(strides[0]) == max(map(abs, strides))


def _cell(node: Node) -> Axes:
    """The fewest inner axes that are one run of both arrays. If several, they must fit one vector."""
    source, rank = node.reads[0], len(node.sizes)
    if source.strides[-1] == 1:
        return (rank - 1,)
    for first in reversed(range(1, rank - 1)):
        axes = tuple(range(first, rank))
        if prod(node.sizes[first:]) * widest(node) > _CELL_BYTES:
            break
        in_source = sorted(axes, key=source.strides.__getitem__, reverse=True)
        dense = dense_strides([node.sizes[axis] for axis in in_source])
        if dense == tuple(source.strides[axis] for axis in in_source) and _dense_end(node, axes) == axes:
            return axes
    return ()


def _sides(node: Node, side: int, cell: Axes) -> tuple[Axes, Axes, dict[int, int]]:
    """The rows, the columns, and the box's length along each. The shorter side takes the next axis."""
    sizes, strides, inner = node.sizes, node.reads[0].strides, len(node.sizes) - 1
    lengths = {axis: sizes[axis] for axis in cell}

    def take(axes: list[int], axis: int | None) -> bool:
        """Whether the side may grow on."""
        room = side // _length(axes, lengths)
        if axis is None or room < 2:
            return False
        axes.insert(0, axis)
        endless = _is_batch(node, axis)
        lengths[axis] = room if endless else ceil_div(sizes[axis], ceil_div(sizes[axis], room))
        return not endless and sizes[axis] <= room and len(axes) < _MOST_AXES

    rows, columns, more_rows = list(cell), list(cell), True
    more_columns = bool(cell) or take(columns, inner)
    while more_rows or more_columns:
        free = [axis for axis in reversed(range(inner)) if axis not in lengths]
        reached = _length(rows, lengths)
        if more_rows and not (more_columns and _length(columns, lengths) < reached):
            more_rows = take(rows, next((axis for axis in free if strides[axis] == reached), None))
        else:
            more_columns = take(columns, next(iter(free), None))
    return tuple(rows), tuple(columns), lengths


def _length(axes: Sequence[int], lengths: dict[int, int]) -> int:
    return prod(lengths[axis] for axis in axes)


def _dense_end(node: Node, axes: Axes) -> Axes:
    """The last few axes that are one run of the destination."""
    strides, first = node.store.strides, len(axes) - 1
    while first and strides[axes[first - 1]] == strides[axes[first]] * node.sizes[axes[first]]:
        first -= 1
    return axes[first:]
