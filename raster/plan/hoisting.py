"""Taking folds and products out of a sequential loop, so that all their iterations run as one batch.

One that needs no earlier iteration goes before the loop. One that no later iteration needs goes after it.
Elementwise work stays: it costs less where it is than a trip through memory would.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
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
    chosen: set[int] = set()
    for position in reversed(range(len(body) if len(body) <= _MAX_NODES else 0)):
        if body[position].folded and position not in chosen:
            more = _with_dependants(body, chosen | {position})
            parted = _parted(body, more, count) if len(more) < len(body) else None
            if parted and batchable(parted[1]):
                best, chosen = parted, more
    return best


def _with_dependants(body: Sequence[Node], chosen: set[int]) -> set[int]:
    """These positions in the body, and those of every node that touches what they write."""
    while True:
        written = {memory(body[position].store.storage) for position in chosen}
        more = {
            position
            for position, node in enumerate(body)
            if memory(node.store.storage) in written or written & _read_by(node.exprs)
        }
        if more == chosen:
            return chosen
        chosen = more


def _parted(body: Sequence[Node], chosen: set[int], count: int) -> tuple[list[Node], list[Node]] | None:
    """As `after`, if the chosen nodes leave. None where recording would be about as much work as they are."""
    state = {memory(node.store.storage) for position, node in enumerate(body) if position not in chosen}
    leaving = {memory(body[position].store.storage) for position in chosen}
    staying: list[Node] = []
    late: list[Node] = []
    records: list[Node] = []
    for position, node in enumerate(body):
        if position not in chosen:
            staying.append(node)
            continue
        while load := next((e for e in node.exprs if _is_load_of(e, state)), None):
            if leaving & _read_by(walk([load])):
                return None
            record, node = _recorded(node, load)
            staying.append(record)
            records.append(record)
        late.append(node)
    storages = [record.store.storage for record in records]
    saved, added = (sum(prod(node.sizes) for node in nodes) for nodes in (late, records))
    if saved <= 2 * added or history_bytes(storages, count) > MAX_HISTORY_BYTES:
        return None
    nodes = _with_history([*staying, *late], storages, count)
    return nodes[: len(staying)], nodes[len(staying) :]


def _is_load_of(expr: Expr, memories: Collection[Hashable]) -> bool:
    return isinstance(expr, Load) and memory(expr.access.storage) in memories


def _recorded(node: Node, load: Expr) -> tuple[Node, Node]:
    record, recalled = spill(node, load, "history")
    return record, with_replaced(node, load, recalled)
