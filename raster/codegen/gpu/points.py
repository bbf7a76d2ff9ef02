"""The coordinates of one item's lanes. Loads use coordinates clamped into the node, so they need no test."""

from collections.abc import Collection, Sequence
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from raster.codegen.gpu.text import Affine, Body, dot, variable
from raster.plan.arithmetic import ceil_div
from raster.plan.lanes import Block, Lanes, Run
from raster.plan.maps.linear import item_counts
from raster.plan.nodes import Access, Node

Coordinates = dict[int, Affine]  # by axis


class Frame(NamedTuple):
    """The box that the items cover."""

    extent: tuple[int, ...]
    origin: Sequence[Affine]
    spills: Sequence[bool]  # for each axis, whether the box can reach outside the node
    ragged: bool = False  # its part of a run is a row of its own, which need not end between chunks

    @staticmethod
    def whole(node: Node) -> "Frame":
        return Frame(node.sizes, [Affine()] * len(node.sizes), [False] * len(node.sizes))


class Points:
    """Lanes with fixed offsets from one another."""

    loose = False  # whether some lanes of an active item may lie outside the node

    def __init__(self, coordinates: Sequence[Sequence[Affine]], active: Sequence[str] = ()) -> None:
        self.coordinates = coordinates
        self.local = coordinates  # within the frame
        self.active = tuple(active)
        self.count = len(coordinates)

    def offset(self, strides: Sequence[int], lane: int) -> Affine:
        return dot(self.coordinates[lane], strides)


def block_lanes(corner: Sequence[Affine], sides: Sequence[int]) -> list[list[Affine]]:
    """The coordinates of each point of a block, in C order."""
    lanes = product(*map(range, sides))
    return [[start.plus(k) for start, k in zip(corner, lane, strict=True)] for lane in lanes]


def along_every_axis(coordinates: Coordinates, node: Node) -> list[Affine]:
    """With 0 along the axes that are missing."""
    return [coordinates.get(axis, Affine()) for axis in range(len(node.sizes))]


def points(body: Body, node: Node, frame: Frame, lanes: Lanes, item: str, active: Sequence[str]) -> Points:
    if isinstance(lanes, Run):
        return RunPoints(body, node, frame, lanes, item, active)
    digits = body.unravel(variable(item), item_counts(frame.extent, lanes))
    corner, inside = _corner(body, node, frame, lanes, dict(enumerate(digits)))
    within = [digit.times(side) for digit, side in zip(digits, lanes.sides, strict=True)]
    found = Points(block_lanes(corner, lanes.sides), body.all_of([*active, *inside]))
    found.local = block_lanes(within, lanes.sides)
    return found


def _corner(
    body: Body, node: Node, frame: Frame, block: Block, digits: Coordinates
) -> tuple[list[Affine], list[str]]:
    """The first lane's coordinates along the axes in `digits`, and the conditions for being in the node."""
    corner, inside = [Affine()] * len(node.sizes), []
    for axis, digit in digits.items():
        side = block.sides[axis]
        origin = frame.origin[axis].over(side)
        assert origin is not None
        blocks = origin.plus(digit)
        if frame.spills[axis]:
            blocks, within = _clamped(body, blocks, _length(body, node, axis, 1, side), origin.constant < 0)
            inside.append(within)
        corner[axis] = blocks.times(side)
    return corner, inside


def span(body: Body, node: Node, frame: Frame, axis: int, clamped: bool) -> tuple[Affine, Affine]:
    """The frame's first and last coordinates along an axis."""
    first, last = frame.origin[axis], frame.origin[axis].plus(frame.extent[axis] - 1)
    if clamped and frame.spills[axis]:
        length = _length(body, node, axis, 1, 1)
        first, last = (_clamped(body, end, length, may_be_negative=True)[0] for end in (first, last))
    return first, last


def _length(body: Body, node: Node, axis: int, times: int, over: int) -> str:
    """The outermost size is an argument, so that a new batch size compiles nothing."""
    length = node.sizes[axis] * times // over
    return body.let("Index", body.row.number(length, ("size", times, over)) if axis == 0 else f"«{length}»")


def _clamped(body: Body, value: Affine, length: str, may_be_negative: bool) -> tuple[Affine, str]:
    """The value held to 0..length-1, and the condition that it was there already."""
    name = body.index(value)
    clamped = f"min({name}, {length} - 1)"
    clamped = body.let("Index", f"max({clamped}, Index(0))" if may_be_negative else clamped)
    return variable(clamped), f"{clamped} == {name}"


class Rows(NamedTuple):
    """The rows into which an item's lanes may reach, where one operand is evenly spaced only within a row."""

    starts: Points  # a lane for the first point of each
    length: int
    pace: int  # the operand's stride along a row
    first: Affine  # the position along the whole run at which the first row starts


class RunPoints(Points):
    """Lanes that follow one another along a run of axes, perhaps overhanging its ends."""

    def __init__(
        self, body: Body, node: Node, frame: Frame, run: Run, item: str, active: Sequence[str]
    ) -> None:
        self.body, self.node, self.frame, self.run, self.count = body, node, frame, run, run.width
        first, self.sizes = run.axes[0], [node.sizes[axis] for axis in run.axes]
        self.inner = prod(self.sizes[1:])
        whole = frame.extent[first] == node.sizes[first] and frame.origin[first] == Affine()
        self.cut = not whole and not frame.ragged
        others = [axis for axis in range(len(node.sizes)) if axis not in run.axes]
        *digits, chunk = body.unravel(variable(item), item_counts(frame.extent, run, slack=not self.cut))
        self.digits = dict(zip(others, digits, strict=True))
        self.corner, inside = _corner(body, node, frame, Block((1,) * len(node.sizes)), self.digits)
        before_frame = frame.origin[first].times(self.inner)
        if frame.ragged:
            self.corner[first] = frame.origin[first]

        self.within = chunk.times(run.width)  # the first lane's position in the frame
        if run.slack:
            self.within = self.within.plus(self._phase(node.store).times(-1))
        self.start = self.within if frame.ragged else before_frame.plus(self.within)  # and along the row
        chunks = self.start.over(run.width)
        self.loose = chunks is None or bool(self.start.constant % run.width or prod(self.sizes) % run.width)
        self.before = bool(run.slack) or self.start.constant < 0
        if self.loose:
            self.length = _length(body, node, first, self.inner, 1)
            if frame.ragged:
                left = f"{self.length} - {body.index(before_frame)}"
                self.length = body.let("Index", f"min({left}, Index(«{frame.extent[first] * self.inner}»))")
            start = body.index(self.start)
            inside.append(f"{start} < {self.length} && {start} > {-run.width}")
        elif chunks and frame.spills[first]:
            length = _length(body, node, first, self.inner, run.width)
            chunks, within = _clamped(body, chunks, length, self.before)
            self.start = chunks.times(run.width)
            inside.append(within)
        self.active = body.all_of([*active, *inside])

    def _phase(self, store: Access) -> Affine:
        """How many elements past an aligned address this row of the store starts."""
        body, width = self.body, store.storage.dtype.itemsize
        pointer = body.row.address(store.storage, store.offset, store.step, key=store)
        terms, constant = dot(self.corner, store.strides)
        row = body.index(Affine(terms, constant % self.run.align))
        return variable(
            body.let("Index", f"Index((u32({pointer}) / {width}u + u32({row})) & {self.run.align - 1}u)")
        )

    def pace(self, strides: Sequence[int]) -> int | None:
        """The one stride by which these move along the whole run, if there is one."""
        pace, covered = strides[self.run.axes[-1]], 1
        for axis in reversed(self.run.axes):
            if strides[axis] != pace * covered:
                return None
            covered *= self.node.sizes[axis]
        return pace

    def rows(self, strides: Sequence[int], breaks: Collection[int] = ()) -> Rows | None:
        """The longest rows that have one pace and no axis in `breaks`, if the lanes reach into few."""
        outer, length, pace = list(self.run.axes), 1, strides[self.run.axes[-1]]
        while outer and outer[-1] not in breaks and strides[outer[-1]] == pace * length:
            length *= self.node.sizes[outer.pop()]
        apart = gcd(length, self.start.constant, *(factor for _, factor in self.start.terms))
        count = (length - apart + self.count - 1) // length + 1
        if not outer or count > self.run.most_rows:
            return None
        body, sizes = self.body, self.sizes[: len(outer)]
        row = body.quotient(self._position(0), length)
        rows = _length(body, self.node, outer[0], prod(sizes[1:]), 1)
        numbers = [row, *(_clamped(body, row.plus(k), rows, False)[0] for k in range(1, count))]
        within = (dict(zip(outer, body.unravel(number, sizes), strict=True)) for number in numbers)
        starts = [[x.get(axis, self.corner[axis]) for axis in range(len(self.corner))] for x in within]
        return Rows(Points(starts, self.active), length, pace, row.times(length))

    def sweep(self, strides: Sequence[int], pace: int) -> Affine:
        """The offset of the first lane, not clamped."""
        return dot(self.corner, strides).plus(self.start.times(pace))

    def offset(self, strides: Sequence[int], lane: int) -> Affine:
        row, pace = dot(self.corner, strides), self.pace(strides)
        if pace == 0:
            return row
        if pace is not None:
            return row.plus(self._position(lane).times(pace))
        if len(self.sizes) > 2 and (rows := self.rows(strides)):
            return self._offset_by_rows(rows, strides, lane)
        along = self.body.unravel(self._position(lane), self.sizes)
        return row.plus(dot(along, [strides[axis] for axis in self.run.axes]))

    def _offset_by_rows(self, rows: Rows, strides: Sequence[int], lane: int) -> Affine:
        """Choosing the lane's row costs less than a division for each axis."""
        body, along = self.body, self._position(lane).plus(rows.first.times(-1))
        chosen = body.index(rows.starts.offset(strides, 0))
        for k in range(1, min(ceil_div(lane, rows.length) + 1, rows.starts.count)):
            later = body.index(rows.starts.offset(strides, k).plus(-k * rows.length * rows.pace))
            chosen = body.let("Index", f"{body.index(along)} >= «{k * rows.length}» ? {later} : {chosen}")
        return variable(chosen).plus(variable(body.index(along)).times(rows.pace))

    def _position(self, lane: int) -> Affine:
        position = self.start.plus(lane)
        return _clamped(self.body, position, self.length, self.before)[0] if self.loose else position
