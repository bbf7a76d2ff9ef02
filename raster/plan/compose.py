"""Finding the addresses of one strided box among the points of another, address for address."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from raster.ir.geometry import dense_strides
from raster.plan.axes import Move, Remap, split
from raster.plan.nodes import Access, Lookup, Node

Axis = tuple[int, int]  # (size, stride)


class Box(NamedTuple):
    """Distinct addresses. Strides are positive and descend."""

    offset: int
    axes: tuple[Axis, ...]

    @staticmethod
    def of(access: Access, sizes: Sequence[int]) -> "Box | None":
        """The addresses of an access without lookups, on the fewest axes; None if they may repeat."""
        axes: list[Axis] = []
        offset, below = access.offset, 0
        for stride, size in sorted(zip(access.strides, sizes, strict=True), key=lambda axis: abs(axis[0])):
            if stride == 0 or size == 1:
                continue
            if abs(stride) <= below:
                return None
            offset += min(stride, 0) * (size - 1)
            below += abs(stride) * (size - 1)
            if axes and abs(stride) == axes[-1][0] * axes[-1][1]:
                axes[-1] = (axes[-1][0] * size, axes[-1][1])
            else:
                axes.append((size, abs(stride)))
        return Box(offset, tuple(reversed(axes)))

    @staticmethod
    def dense(shape: Sequence[int]) -> "Box":
        """An array of this shape in C order, with all its axes."""
        return Box(0, tuple(zip(shape, dense_strides(shape), strict=True)))

    def coordinates(self, address: int) -> list[int] | None:
        rest, found = address - self.offset, []
        for size, stride in self.axes:
            coordinate, rest = divmod(rest, stride)
            if not 0 <= coordinate < size:
                return None
            found.append(coordinate)
        return None if rest else found


class Split(NamedTuple):
    """This axis wraps around one of the box's after every `inner` steps."""

    axis: int
    inner: int


def locate(offset: int, axes: Sequence[Axis], box: Box) -> Remap | Split | None:
    """The box's coordinates as a function of those of `axes`, where that is affine and stays in the box."""
    start = box.coordinates(offset)
    if start is None:
        return None
    lowest, highest = list(start), list(start)
    moves: list[Move] = []
    for axis, (size, stride) in enumerate(axes):
        second = box.coordinates(offset + stride) if size > 1 else start
        if second is None:
            return None
        move = tuple((k, b - a) for k, (a, b) in enumerate(zip(start, second, strict=True)) if a != b)
        room = [(box.axes[k][0] - 1 - start[k]) // d if d > 0 else start[k] // -d for k, d in move]
        run = 1 + min(room, default=size)
        if run < size:
            return None if size % run else Split(axis, run)
        for k, distance in move:
            (highest if distance > 0 else lowest)[k] += distance * (size - 1)
        moves.append(move)
    # Each axis stays inside alone. Together they could still carry from one coordinate into the next.
    if any(low < 0 or high >= size for low, high, (size, _) in zip(lowest, highest, box.axes, strict=True)):
        return None
    return Remap(tuple(moves), tuple(enumerate(start)))


def fits(offset: int, axes: Sequence[Axis], box: Box) -> bool:
    """Whether every address of `axes` provably lies in the box."""
    found = locate(offset, axes, box)
    if not isinstance(found, Split):
        return found is not None
    size, stride = axes[found.axis]
    halves = [(size // found.inner, stride * found.inner), (found.inner, stride)]
    return fits(offset, [*axes[: found.axis], *halves, *axes[found.axis + 1 :]], box)


def access_axes(access: Access, sizes: Sequence[int]) -> list[Axis]:
    """The node's axes, then one for each lookup."""
    return [*zip(sizes, access.strides, strict=True), *((x.extent, x.stride) for x in access.lookups)]


def split_to_fit(node: Node, attempts: Callable[[Node], list[Remap | Split | None]]) -> Node | None:
    """Split the node's axes until each of the `locate` results that `attempts` lists is a Remap."""
    while True:
        misfits = [found for found in attempts(node) if not isinstance(found, Remap)]
        if not misfits:
            return node
        first = misfits[0]
        if first is None or first.axis >= len(node.sizes):  # a lookup or a loop cannot be split
            return None
        node = split(node, *first)


def with_strides(access: Access, offset: int, strides: Sequence[int]) -> Access:
    """The access with new strides, given for its axes and then its lookups."""
    rank = len(access.strides)
    lookups = tuple([Lookup(x.index, strides[k], *x[2:]) for k, x in enumerate(access.lookups, rank)])
    return Access(access.storage, offset, tuple(strides[:rank]), access.step, lookups, access.layout)
