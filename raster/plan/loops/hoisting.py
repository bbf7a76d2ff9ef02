"""Taking folds and products out of a sequential loop, so that all their iterations run as one batch.

One that needs no earlier iteration goes before the loop. One that no later iteration needs goes after it.
Elementwise work stays: it costs less where it is than a trip through memory would.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import NamedTuple

from raster.plan.exprs import any_steps
from raster.plan.nodes import Access, Expr, Load, Node, Storage, walk
from raster.plan.overlap import memory
from raster.plan.rewriting import with_accesses, with_replaced
from raster.plan.scratch import spill, with_fold_spilt

MAX_HISTORY_BYTES = 1 << 30  # of scratch, once each iteration has its own copy
_MAX_NODES = 256  # in a body that is searched


class Early(NamedTuple):
    once: list[Node]  # the same in every iteration
    batched: list[Node]
    rest: list[Node]


def history_bytes(storages: Iterable[Storage], count: int) -> int:
    return sum(storage.high * storage.dtype.itemsize for storage in storages) * count


def before(body: Sequence[Node], private: Collection[Storage], count: int, may_batch: bool) -> Early:
    """The body, parted into what can run before the loop and the rest.

    `private` is the scratch that carries nothing into an iteration, and nothing out of the loop.
    """
    if len(body) > _MAX_NODES:
        return Early([], [], list(body))
    known = _made_from_inputs(body, private)
    changing = {memory(node.store.storage) for node in body} - known
    nodes: list[Node] = []
    for node in body:
        if node.folds and node.store.storage not in known and changing.isdisjoint(_read_by(walk(node.folds))):
            writer, node = with_fold_spilt(node, "sums")
            nodes.append(writer)
            known.add(writer.store.storage)
        nodes.append(node)

    hoisted = _feeding_folds(nodes, known)
    stepping = _stepping([node for node in nodes if node.store.storage in hoisted])
    if history_bytes(stepping, count) > (MAX_HISTORY_BYTES if may_batch else 0):
        return Early([], [], list(body))
    early = Early([], [], [])
    for node, kept in zip(nodes, _with_history(nodes, stepping, count), strict=True):
        storage = node.store.storage
        part = early.batched if storage in stepping else early.once if storage in hoisted else early.rest
        part.append(kept)
    return early


def _read_by(exprs: Iterable[Expr]) -> set[Hashable]:
    return {memory(expr.access.storage) for expr in exprs if isinstance(expr, Load)}


def _made_from_inputs(body: Sequence[Node], private: Collection[Storage]) -> set[Storage]:
    """The private scratch whose values depend on nothing else that the loop writes."""
    written = {memory(node.store.storage) for node in body}
    known = set(private)
    seen: set[Storage] = set()
    for node in body:  # scratch that is used again has no one value for its readers to share
        known -= seen & {node.store.storage}
        seen |= {read.storage for read in node.reads} - {node.store.storage}
    while lost := known & {node.store.storage for node in body if _read_by(node.exprs) & (written - known)}:
        known -= lost
    return known


def _feeding_folds(body: Sequence[Node], known: set[Storage]) -> set[Storage]:
    """Those of `known` that a fold writes, and those from which they are computed."""
    found = {node.store.storage for node in body if node.folded} & known
    while True:
        read = {access.storage for node in body if node.store.storage in found for access in node.reads}
        if read & known <= found:
            return found
        found |= read & known


def _stepping(nodes: Sequence[Node]) -> set[Storage]:
    """The storages whose values may differ between iterations, or whose writers may report a stray index."""
    found: set[Storage] = set()

    def steps(node: Node) -> bool:
        moves = any(access.step or access.storage in found for access in node.accesses)
        return moves or node.may_fault or any_steps(node.exprs)

    while more := {node.store.storage for node in nodes if steps(node)} - found:
        found |= more
    return found


def _with_history(nodes: Sequence[Node], storages: Collection[Storage], count: int) -> list[Node]:
    """The nodes with a new copy of these storages for each iteration."""
    copies = {storage: replace(storage, high=storage.high * count, history=True) for storage in storages}

    def moved(access: Access) -> Access:
        copy = copies.get(access.storage)
        return access._replace(storage=copy, step=access.step + access.storage.high) if copy else access

    return [with_accesses(node, moved) for node in nodes]


def after(
    body: Sequence[Node], count: int, batchable: Callable[[Sequence[Node]], bool]
) -> tuple[list[Node], list[Node]]:
    """The nodes that stay in the loop, and those that can run after it on records of its state."""
    best: tuple[list[Node], list[Node]] = list(body), []
    if len(body) > _MAX_NODES:
        return best
    search, chosen = _Search(body, count), set[int]()
    for position in reversed(range(len(body))):
        if body[position].folded and position not in chosen:
            more = chosen | search.dependants(position)
            parted = search.parted(more) if len(more) < len(body) else None
            if parted and batchable(parted[1]):
                best, chosen = parted, more
    return best


class _Search:
    """Tries sets of nodes, given by their positions in the body, as those that leave the loop."""

    def __init__(self, body: Sequence[Node], count: int) -> None:
        self.body = body
        self.writes = [memory(node.store.storage) for node in body]
        self.reads = [frozenset(_read_by(node.exprs)) for node in body]
        self.users: dict[Hashable, set[int]] = defaultdict(set)
        for position, (written, read) in enumerate(zip(self.writes, self.reads, strict=True)):
            for key in (written, *read):
                self.users[key].add(position)
        self.on_records = cache(partial(_on_records, count=count))

    def dependants(self, position: int) -> set[int]:
        """The node, every node that touches what it writes, and so on."""
        found, waiting = {position}, [position]
        while waiting:
            more = self.users[self.writes[waiting.pop()]] - found
            found |= more
            waiting += more
        return found

    def parted(self, chosen: set[int]) -> tuple[list[Node], list[Node]] | None:
        """As `after`, if these nodes leave. None where recording would be about as much work as they are."""
        state = {key for position, key in enumerate(self.writes) if position not in chosen}
        staying, records, late = list[Node](), list[Node](), list[Node]()
        for position, node in enumerate(self.body):
            if position in chosen:
                *recording, node = self.on_records(node, self.reads[position] & state)
                staying += recording
                records += recording
            (late if position in chosen else staying).append(node)
        leaving = {self.writes[position] for position in chosen}
        if any(leaving & _read_by(record.exprs) for record in records):
            return None
        saved, added = (sum(prod(node.sizes) for node in nodes) for nodes in (late, records))
        kept = history_bytes((record.store.storage for record in records), 1)
        return (staying, late) if saved > 2 * added and kept <= MAX_HISTORY_BYTES else None


def _on_records(node: Node, state: Collection[Hashable], count: int) -> list[Node]:
    """Nodes that record what this one reads of the state in each iteration; then it, reading the records."""
    records = []
    while load := next((x for x in map(Load, node.reads) if memory(x.access.storage) in state), None):
        record, recalled = spill(node, load, "history")
        records.append(record)
        node = with_replaced(node, load, recalled)
    return _with_history([*records, node], [record.store.storage for record in records], count)
