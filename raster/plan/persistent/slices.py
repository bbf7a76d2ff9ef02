"""Axes that run through every node of a loop's body, and whether work along them is independent."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations_with_replacement, islice
from typing import NamedTuple

from raster.plan.axes import reordered, split
from raster.plan.nodes import Access, Load, Mode, Node
from raster.plan.overlap import Footprint, footprint, meet, memory

_MAX_SEEDS = 8  # axes that are tried before the search gives up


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
        """In bytes."""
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
        if (a.writes or b.writes) and meet(_ever(a.footprint, count), _ever(b.footprint, count)):
            yield a, b


def written_reads(body: Sequence[Node], count: int) -> list[tuple[Load, ...]]:
    """For each node, its loads of what the body may have written by then, within `count` iterations."""
    met = set()
    for users in uses(body).values():
        for a, b in conflicts(users, count):
            if not b.writes:
                met.add((b.position, b.access))
            elif not a.writes and (count > 1 or a.node.mode is Mode.ORDERED):
                met.add((a.position, a.access))
    return [tuple(Load(read) for read in node.reads if (k, read) in met) for k, node in enumerate(body)]


def _ever(touched: Footprint, count: int) -> Footprint:
    return touched._replace(terms=(*touched.terms, (touched.step, count - 1)), step=0)


def cross(a: Use, b: Use, axis: int, count: int) -> bool:
    """Whether two conflicting uses may meet from different places along an axis that both nodes have."""
    size, pace = a.node.sizes[axis], a.pace(axis)
    if size == 1:
        return False
    if pace != b.pace(axis) or a.access.layout or b.access.layout:
        return True

    def at_start(use: Use) -> Footprint:
        sizes = use.node.sizes
        return _ever(footprint(use.access, (*sizes[:axis], 1, *sizes[axis + 1 :])), count)

    def further(touched: Footprint) -> Footprint:
        return touched._replace(start=touched.start + pace, terms=(*touched.terms, (pace, size - 2)))

    first, second = at_start(a), at_start(b)
    return meet(further(first), second) or meet(first, further(second))


def crossed(users: Sequence[Use], axis: int, count: int) -> bool:
    return any(cross(a, b, axis, count) for a, b in conflicts(users, count))


def sliced(body: Sequence[Node], count: int) -> tuple[list[Node], int]:
    """The body with some leading axes along which no point ever touches what another writes; and how many."""
    nodes, depth = list(body), 0
    while True:
        for position, axis in _seeds(sorted(range(len(nodes)), key=lambda k: nodes[k].is_map), nodes, depth):
            found = _spread(nodes, position, _Digit(axis, 1, nodes[position].sizes[axis]), depth)
            if found and not any(crossed(users, depth, count) for users in uses(found).values()):
                nodes, depth = found, depth + 1
                break
        else:
            return nodes, depth


def dealt(body: Sequence[Node], depth: int, blocks: int, count: int) -> list[Node] | None:
    """The body with an axis of size `blocks` after its first `depth`, which the fewest memories cross."""
    options = []
    for position, axis in _seeds(sorted(range(len(body)), key=lambda k: not body[k].is_map), body, depth):
        inner, rest = divmod(body[position].sizes[axis], blocks)
        found = None if rest else _spread(body, position, _Digit(axis, inner, blocks), depth)
        if found:
            options.append((sum(crossed(users, depth, count) for users in uses(found).values()), found))
    return min(options, key=lambda option: option[0])[1] if options else None


def _seeds(order: Sequence[int], body: Sequence[Node], depth: int) -> list[tuple[int, int]]:
    every = ((position, axis) for position in order for axis in range(depth, len(body[position].outer)))
    return list(islice(every, _MAX_SEEDS))


class _Digit(NamedTuple):
    """`size` values of a node's axis, `inner` apart."""

    axis: int
    inner: int
    size: int


def _spread(body: Sequence[Node], seed: int, digit: _Digit, depth: int) -> list[Node] | None:
    """Follow one node's digit through the memory that the nodes share. The result is only a guess."""
    written = {memory(node.store.storage) for node in body}
    paces: dict[Hashable, int] = {}
    done: dict[int, Node] = {}
    found: tuple[int, _Digit] | None = (seed, digit)
    while found:
        node = done[found[0]] = _carved(body[found[0]], found[1], depth)
        for access in (node.store, *node.reads):
            if memory(access.storage) in written and access.strides[depth]:
                paces.setdefault(
                    memory(access.storage), access.strides[depth] * access.storage.dtype.itemsize
                )
        waiting = [position for position in range(len(body)) if position not in done]
        linked = ((k, match) for k in waiting for match in _matches(body[k], paces, digit.size, depth))
        alike = (
            (k, _Digit(axis, size // digit.size, digit.size))
            for k in waiting
            for axis, size in enumerate(body[k].outer)
            if axis >= depth and size % digit.size == 0
        )
        found = next(linked, None) or next(alike, None)
    return [done[position] for position in range(len(body))] if len(done) == len(body) else None


def _matches(node: Node, paces: dict[Hashable, int], size: int, depth: int) -> Iterator[_Digit]:
    for access in (node.store, *node.reads):
        pace = paces.get(memory(access.storage), 0)
        for axis in range(depth, len(node.outer)):
            stride = access.strides[axis] * access.storage.dtype.itemsize
            inner = pace // stride if stride and pace % stride == 0 else 0
            if inner > 0 and node.sizes[axis] % (inner * size) == 0:
                yield _Digit(axis, inner, size)


def _carved(node: Node, digit: _Digit, depth: int) -> Node:
    """The node with the digit as its axis number `depth`."""
    axis, inner, size = digit
    if inner > 1:
        node = split(node, axis, inner)
    if node.sizes[axis] > size:
        node, axis = split(node, axis, size), axis + 1
    others = [other for other in range(len(node.sizes)) if other != axis]
    return reordered(node, [*others[:depth], axis, *others[depth:]])
