"""Loops: independent iterations become one more axis of each node; the others repeat in order."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations
from math import prod

from raster.ir.dtypes import BOOL, fold_dtype, is_float, promote
from raster.plan.fusion.fuse import Item, fuse, fuse_epilogues
from raster.plan.limits import MANY, limited
from raster.plan.loops import hoisting
from raster.plan.loops.liveness import inherited
from raster.plan.nodes import Access, Expr, Index, Load, Mode, Node, Repeat, Storage
from raster.plan.overlap import Footprint, footprint, meet_across, memory, stores_distinctly
from raster.plan.scatters.destinations import spelt_out

_MAX_PAIRS = 20_000  # of accesses compared for one loop; past it the loop just runs in order


@dataclass(frozen=True)
class LoweredLoop:
    count: int
    body: Sequence[Node]
    parallel: bool
    limit: Access | None  # an int64, kept before the loop


def plan_loop(loop: LoweredLoop, read_later: set[Storage]) -> list[Item]:
    """The loop as nodes with a new outermost axis if that keeps its meaning, else as a Repeat."""
    if loop.count == 1 and not loop.limit:
        return list(loop.body)
    private = _private_scratch(loop.body, read_later)
    items = fuse_epilogues(
        fuse(loop.body, private.__contains__, loop.count), private.__contains__, loop.count
    )
    body = [node for node in items if isinstance(node, Node)]
    bounded = _is_bounded(loop, body)
    scattered_bytes = cache(partial(_scattered_bytes, loop, private))  # hoisting asks about a node many times

    def batchable(nodes: Sequence[Node]) -> bool:
        if not bounded:
            return False
        # Once batched, each iteration has its own scratch, and a copy of any product that it must scatter.
        each = hoisting.history_bytes(private & {node.store.storage for node in nodes}, 1)
        each += sum(map(scattered_bytes, nodes))
        return each * loop.count <= hoisting.MAX_HISTORY_BYTES and _independent(loop, nodes, private)

    if loop.count == 1 or batchable(body):
        return _all_at_once(loop, body, private)
    once, early, rest = hoisting.before(body, private, loop.count, may_batch=bounded)
    rest, late = hoisting.after(rest, loop.count, batchable)
    limit = loop.limit.storage if loop.limit else None
    repeat = [Repeat(loop.count, tuple(_within_limit(loop, rest)), frozenset(private), limit)] if rest else []
    return [*once, *_all_at_once(loop, early, set()), *repeat, *_all_at_once(loop, late, private)]


def _is_bounded(loop: LoweredLoop, body: Sequence[Node]) -> bool:
    """A batch visits every iteration, even past the limit. So they must be few, or step through an array."""
    return not loop.limit or loop.count <= MANY or any(x.step for n in body for x in n.accesses)


def _all_at_once(loop: LoweredLoop, body: Sequence[Node], private: set[Storage]) -> list[Item]:
    copied = private & {node.store.storage for node in body}
    copies = {storage: replace(storage, high=storage.high * loop.count) for storage in copied}
    return [_batched(node, loop, copies) for node in _within_limit(loop, body)]


def _within_limit(loop: LoweredLoop, body: Sequence[Node]) -> Sequence[Node]:
    return [limited(node, loop.limit.storage) for node in body] if loop.limit else body


def _private_scratch(body: Sequence[Node], read_later: set[Storage]) -> set[Storage]:
    """Scratch that carries nothing into an iteration, and nothing out of the loop."""
    written = {node.store.storage for node in body if node.store.storage.argument is None}
    return written - read_later - inherited(body)


def _scattered_bytes(loop: LoweredLoop, private: set[Storage], node: Node) -> int:
    """The size of one iteration's results, if the node is a product whose destinations would repeat."""
    if not node.folded or node.store.storage in private or spelt_out(_batched(node, loop, {})):
        return 0
    return prod(node.outer) * node.value.dtype.itemsize


def _promised(loop: LoweredLoop, storage: Storage) -> bool:
    """Whether `parallel=True` vouches for this storage."""
    # The promise has exceptions for scratch, and its author could not know which arguments would alias.
    return loop.parallel and storage.argument is not None and storage.group is None


def _independent(loop: LoweredLoop, body: Sequence[Node], private: set[Storage]) -> bool:
    """Whether each node may do all its iterations before the next node starts."""
    # Iterations of a parallel loop may fold into the same elements, and these folds must keep their order.
    ordered = [node for node in body if node.accumulate and not _folds_in_any_order(node)]
    for node in ordered:
        here = footprint(node.store, node.sizes)
        if node.store.storage not in private and meet_across(here, here, loop.count):
            return False
    doubted = {node.store.storage for node in ordered}

    # A store is listed with its node, and a read with None.
    uses: dict[Hashable, list[tuple[Footprint, Node | None]]] = defaultdict(list)
    for node in body:
        for access, writer in ((node.store, node), *((read, None) for read in node.reads)):
            storage = access.storage
            if storage not in private and (storage in doubted or not _promised(loop, storage)):
                uses[memory(storage)].append((footprint(access, node.sizes), writer))

    shared = [users for users in uses.values() if any(writer for _, writer in users)]
    if sum(len(users) ** 2 for users in shared) > 2 * _MAX_PAIRS:
        return False
    # A store that meets itself in another iteration is just a repeated destination.
    return not any(
        (first or second) and not _commute(first, second) and meet_across(a, b, loop.count)
        for users in shared
        for (a, first), (b, second) in combinations(users, 2)
    )


def _commute(a: Node | None, b: Node | None) -> bool:
    if not (a and b and a.accumulate and a.accumulate == b.accumulate and a.store.storage is b.store.storage):
        return False
    return _folds_in_any_order(a) and _folds_in_any_order(b)


def _folds_in_any_order(node: Node) -> bool:
    """Whether it may skip the cast to the destination between iterations. Floats may, by rule 2."""
    dst, value = node.store.storage.dtype, node.value.dtype
    if dst == BOOL:
        return value == BOOL and node.accumulate != "subtract"
    if is_float(fold_dtype(dst, value)):
        return is_float(dst)
    return node.accumulate in ("add", "subtract", "multiply") or promote(dst, value) == dst


def _batched(node: Node, loop: LoweredLoop, copies: dict[Storage, Storage]) -> Node:
    storage = node.store.storage
    apart = storage in copies or (_promised(loop, storage) and not node.accumulate)
    mode = Mode.DISTINCT if apart and stores_distinctly(node) else Mode.REPEATED
    return replace(over_iterations(node, loop.count, copies), mode=mode)


def over_iterations(node: Node, count: int, copies: Mapping[Storage, Storage]) -> Node:
    """The node with a new first axis for the iterations, whose strides were its steps.

    A storage in `copies` gives way to one that has room for a copy in each iteration.
    """

    def widened(access: Access) -> Access:
        copy = copies.get(access.storage)
        stride = access.storage.high + access.step if copy else access.step
        return access._replace(storage=copy or access.storage, strides=(stride, *access.strides), step=0)

    def change(expr: Expr) -> Expr:
        if isinstance(expr, Index):
            return Index(expr.offset, (expr.step, *expr.strides), 0)
        return Load(widened(expr.access)) if isinstance(expr, Load) else expr

    return node.rewritten(change, store=widened(node.store), sizes=(count, *node.sizes))
