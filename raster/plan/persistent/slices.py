"""Axes that run through every node of a loop's body, and whether work along them is independent."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import combinations_with_replacement, islice
from math import prod
from typing import NamedTuple

from raster.plan.axes import picking, reordered, split
from raster.plan.nodes import Access, Load, Mode, Node
from raster.plan.overlap import Footprint, footprint, meet, meet_across, memory

_MAX_SEEDS = 8  # axes that are tried before the search gives up
_FEW_UNITS = 8


class Use(NamedTuple):
    """One access of the node at `position` in the body."""

    position: int
    node: Node
    access: Access
    writes: bool

    @property
    def footprint(self) -> Footprint:
        return footprint(self.access, self.node.sizes)

    def pace(self, axis: int) -> int:
        """The stride along the axis, in bytes."""
        return self.access.strides[axis] * self.access.storage.dtype.itemsize


def uses(body: Sequence[Node]) -> dict[Hashable, list[Use]]:
    """The accesses to each memory that the body writes, in order."""
    found: dict[Hashable, list[Use]] = defaultdict(list)
    written = {memory(node.store.storage) for node in body}
    for position, node in enumerate(body):
        for read in node.reads:
            if memory(read.storage) in written:
                found[memory(read.storage)].append(Use(position, node, read, False))
        found[memory(node.store.storage)].append(Use(position, node, node.store, True))
    return found


def conflicts(users: Sequence[Use], count: int) -> Iterator[tuple[Use, Use]]:
    """The pairs that may share a byte in any two iterations, and of which at least one writes."""
    for a, b in combinations_with_replacement(users, 2):
        if (a.writes or b.writes) and meet(
            _in_any_iteration(a.footprint, count), _in_any_iteration(b.footprint, count)
        ):
            yield a, b


class Conflict(NamedTuple):
    a: Use
    b: Use
    within: bool  # they may meet in one iteration
    across: bool  # or in two
    crosses: bool  # or from different units of the dealt axis
    pointwise: bool  # their nodes have one shape, and they meet only from the same point of it


class Written(NamedTuple):
    """One memory that the body writes."""

    users: list[Use]
    conflicts: list[Conflict]

    @property
    def crossed(self) -> bool:
        return any(conflict.crosses for conflict in self.conflicts)


def written(body: Sequence[Node], depth: int, is_dealt: bool, count: int) -> list[Written]:
    """For a body with `depth` independent axes, and after them perhaps one that workgroups deal out."""

    def conflict(a: Use, b: Use) -> Conflict:
        axes = range(depth, len(a.node.outer))
        return Conflict(
            a,
            b,
            within=meet(a.footprint, b.footprint, count),
            across=count > 1 and meet_across(a.footprint, b.footprint, count),
            crosses=is_dealt and cross(a, b, depth, count),
            pointwise=a.node.outer == b.node.outer and not any(cross(a, b, axis, count) for axis in axes),
        )

    return [Written(x, [conflict(a, b) for a, b in conflicts(x, count)]) for x in uses(body).values()]


def written_reads(body: Sequence[Node], memories: Iterable[Written], count: int) -> list[tuple[Load, ...]]:
    """For each node, its loads of what the body may have written by then, within `count` iterations."""
    met = set()
    for each in memories:
        for a, b, *_ in each.conflicts:
            if not b.writes:
                met.add((b.position, b.access))
            elif not a.writes and (count > 1 or a.node.mode is Mode.ORDERED):
                met.add((a.position, a.access))
    return [tuple(Load(read) for read in node.reads if (k, read) in met) for k, node in enumerate(body)]


def _in_any_iteration(touched: Footprint, count: int) -> Footprint:
    return touched._replace(terms=(*touched.terms, (touched.step, count - 1)), step=0)


def cross(a: Use, b: Use, axis: int, count: int) -> bool:
    """Whether two conflicting uses may meet from different places along an axis that both nodes have."""
    size, pace = a.node.sizes[axis], a.pace(axis)
    if size != b.node.sizes[axis]:
        return True
    if size == 1:
        return False
    if pace != b.pace(axis) or a.access.layout or b.access.layout:
        return True

    def at_start(use: Use) -> Footprint:
        sizes = use.node.sizes
        return _in_any_iteration(footprint(use.access, (*sizes[:axis], 1, *sizes[axis + 1 :])), count)

    def further(touched: Footprint) -> Footprint:
        return touched._replace(start=touched.start + pace, terms=(*touched.terms, (pace, size - 2)))

    first, second = at_start(a), at_start(b)
    return meet(further(first), second) or meet(first, further(second))


def crossed(users: Sequence[Use], axis: int, count: int) -> bool:
    """Whether work at different places along the axis may meet in this memory."""
    return any(cross(a, b, axis, count) for a, b in conflicts(users, count))


def sliced(body: Sequence[Node], count: int) -> tuple[list[Node], int]:
    """The body with some leading axes along which no point ever touches what another writes; and how many."""
    nodes, depth = list(body), 0
    while True:
        for position, axis in _seeds(sorted(range(len(nodes)), key=lambda k: nodes[k].is_map), nodes, depth):
            found = _followed(nodes, position, axis, depth, _axis_as_long)
            if found and not any(crossed(users, depth, count) for users in uses(found).values()):
                nodes, depth = found, depth + 1
                break
        else:
            return nodes, depth


def dealt(body: Sequence[Node], depth: int, count: int) -> list[Node] | None:
    """The body with an axis after its first `depth` for workgroups to deal out, which few memories cross."""

    def badness(nodes: Sequence[Node]) -> tuple[bool, int, int]:
        units = max(nodes, key=lambda node: prod(node.sizes)).sizes[depth]
        crossings = sum(crossed(users, depth, count) for users in uses(nodes).values())
        return units < _FEW_UNITS, crossings, -units

    seeds = _seeds(sorted(range(len(body)), key=lambda k: not body[k].is_map), body, depth)
    options = (_followed(body, position, axis, depth, _longest_axis) for position, axis in seeds)
    return min(filter(None, options), key=badness, default=None)


def _seeds(order: Sequence[int], body: Sequence[Node], depth: int) -> list[tuple[int, int]]:
    """The first few (position, axis) pairs to try, taking the nodes in this order."""
    every = ((position, axis) for position in order for axis in range(depth, len(body[position].outer)))
    return list(islice(every, _MAX_SEEDS))


class _Factor(NamedTuple):
    """Part of a node's axis that can be split off as an axis of its own: `size` positions, `inner` apart."""

    axis: int
    inner: int
    size: int


def _axis_as_long(node: Node, size: int, depth: int) -> Node | None:
    axes = (axis for axis in range(depth, len(node.outer)) if node.sizes[axis] % size == 0)
    return next(
        (_with_axis(node, _Factor(axis, node.sizes[axis] // size, size), depth) for axis in axes), None
    )


def _longest_axis(node: Node, size: int, depth: int) -> Node:
    if len(node.outer) == depth:
        axes = [*range(depth), None, *range(depth, len(node.sizes))]
        return picking(axes).node(node, (*node.outer, 1, *node.sizes[depth:]))
    axis = max(range(depth, len(node.outer)), key=node.sizes.__getitem__)
    return _with_axis(node, _Factor(axis, 1, node.sizes[axis]), depth)


def _followed(
    body: Sequence[Node], seed: int, axis: int, depth: int, unlinked: Callable[[Node, int, int], Node | None]
) -> list[Node] | None:
    """Follow one node's axis through the memory that the nodes share. The result is only a guess.

    `unlinked` finds an axis in a node to which that does not lead.
    """
    stored = {memory(node.store.storage) for node in body}
    paces: dict[Hashable, tuple[int, int]] = {}  # with the size of the axis
    done: dict[int, Node] = {}
    size = body[seed].sizes[axis]
    found: tuple[int, Node] | None = (seed, _with_axis(body[seed], _Factor(axis, 1, size), depth))
    while found:
        node = done[found[0]] = found[1]
        for access in node.accesses:
            if memory(access.storage) in stored and access.strides[depth]:
                pace = access.strides[depth] * access.storage.dtype.itemsize
                paces.setdefault(memory(access.storage), (pace, node.sizes[depth]))
        waiting = [position for position in range(len(body)) if position not in done]
        linked = (
            (k, _with_axis(body[k], x, depth)) for k in waiting for x in _matches(body[k], paces, depth)
        )
        others = ((k, other) for k in waiting if (other := unlinked(body[k], size, depth)))
        found = next(linked, None) or next(others, None)
    return [done[position] for position in range(len(body))] if len(done) == len(body) else None


def _matches(node: Node, paces: dict[Hashable, tuple[int, int]], depth: int) -> Iterator[_Factor]:
    for access in node.accesses:
        pace, size = paces.get(memory(access.storage), (0, 0))
        for axis in range(depth, len(node.outer)):
            stride = access.strides[axis] * access.storage.dtype.itemsize
            inner = pace // stride if stride and pace % stride == 0 else 0
            if inner > 0 and node.sizes[axis] % (inner * size) == 0:
                yield _Factor(axis, inner, size)


def _with_axis(node: Node, factor: _Factor, depth: int) -> Node:
    """The node with the factor as its axis number `depth`."""
    axis, inner, size = factor
    if inner > 1:
        node = split(node, axis, inner)
    if node.sizes[axis] > size:
        node, axis = split(node, axis, size), axis + 1
    others = [other for other in range(len(node.sizes)) if other != axis]
    return reordered(node, [*others[:depth], axis, *others[depth:]])
