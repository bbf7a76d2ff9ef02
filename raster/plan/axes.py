"""Changing a node's coordinates. Every split, merge, flip, slice and permutation is one affine map."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from raster.plan.nodes import Access, Expr, Index, Load, Node, rewriter

Move = tuple[tuple[int, int], ...]  # (old axis, distance along it), for each old axis that moves


class Remap(NamedTuple):
    """Old coordinates as a function of new ones."""

    moves: tuple[Move, ...]  # where one step along each new axis goes
    start: Move = ()  # where the new origin lies

    def keeps(self, rank: int) -> bool:
        """Whether the new coordinates are just the old ones, of which there are `rank`."""
        same_axes = self.moves == tuple([((axis, 1),) for axis in range(rank)])
        return same_axes and not any(distance for _, distance in self.start)

    def affine(self, offset: int, strides: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        for axis, times in self.start:
            offset += strides[axis] * times
        moved = []
        for move in self.moves:  # plain loops: a comprehension for each move costs three times as much
            distance = 0
            for axis, times in move:
                distance += strides[axis] * times
            moved.append(distance)
        return offset, tuple(moved)

    def access(self, access: Access) -> Access:
        """The access itself; the expressions in its lookups are left to `leaf`."""
        offset, strides = self.affine(access.offset, access.strides)
        return Access(access.storage, offset, strides, *access[3:])

    def leaf(self, expr: Expr) -> Expr:
        if isinstance(expr, Load):
            return Load(self.access(expr.access))
        if isinstance(expr, Index):
            return Index(*self.affine(expr.offset, expr.strides), expr.step)
        return expr

    def expr(self, expr: Expr) -> Expr:
        return rewriter(self.leaf)(expr)

    def node(self, node: Node, sizes: Iterable[int], **fields: Any) -> Node:
        return node.rewritten(self.leaf, store=self.access(node.store), sizes=tuple(sizes), **fields)


def picking(axes: Iterable[int | None], start: Move = ()) -> Remap:
    """The new axes are these old ones; along a None nothing moves."""
    return Remap(tuple([() if axis is None else ((axis, 1),) for axis in axes]), start)


def reordered(node: Node, axes: Sequence[int], start: Move = (), **fields: Any) -> Node:
    """The node over these of its axes, in this order. The others stay at `start`, or at 0."""
    if not start and list(axes) == list(range(len(node.sizes))):
        return replace(node, **fields) if fields else node
    return picking(axes, start).node(node, (node.sizes[axis] for axis in axes), **fields)


def part_of(node: Node, axis: int, start: int, stop: int) -> Node:
    """The points from `start` to before `stop` along the axis."""
    sizes = (*node.sizes[:axis], stop - start, *node.sizes[axis + 1 :])
    return picking(range(len(sizes)), ((axis, start),)).node(node, sizes)


def split(node: Node, axis: int, inner: int) -> Node:
    """The same points in the same order, with `axis` as two, the second of size `inner`."""
    moves = list(picking(range(len(node.sizes))).moves)
    moves.insert(axis, ((axis, inner),))
    sizes = (*node.sizes[:axis], node.sizes[axis] // inner, inner, *node.sizes[axis + 1 :])
    return Remap(tuple(moves)).node(node, sizes, folded=node.folded + (axis >= len(node.outer)))
