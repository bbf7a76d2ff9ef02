"""Before scheduling: mark the scratch that is constant, and take constant arithmetic out of other nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from raster.plan.constants.derived import Step, derived_scratch, is_constant
from raster.plan.exprs import cost, loads_under, varying_axes
from raster.plan.fusion.fuse import Item, nodes_of
from raster.plan.lanes import by_stride
from raster.plan.nodes import Access, Apply, Expr, Load, Node, Repeat, Storage, walk
from raster.plan.rewriting import with_accesses, with_replaced
from raster.plan.scratch import copied

_WORTH_COMPILING = 1 << 18  # instructions that each call is spared
_HIDDEN = 16  # instructions for each element, which the wait for memory hides


def with_constants_folded(items: Sequence[Item]) -> list[Item]:
    steps = (Step(node, movable=node is item) for item in items for node in nodes_of(item))
    limits = (item.limit for item in items if isinstance(item, Repeat) and item.limit)
    marked = {
        storage: replace(storage, constant=True)
        for storage, derived in derived_scratch(steps, limits).items()
        if derived.is_worth_keeping(storage)
    }
    folded: list[Item] = []
    for item in items:
        if isinstance(item, Repeat):
            folded.append(replace(item, body=tuple(_marked(node, marked) for node in item.body)))
        else:
            folded += _apart_from_constants(_marked(item, marked))
    return folded


def _marked(node: Node, marked: dict[Storage, Storage]) -> Node:
    def moved(access: Access) -> Access:
        return access._replace(storage=marked.get(access.storage, access.storage))

    if not any(access.storage in marked for access in node.accesses):
        return node
    return with_accesses(node, moved)


def _apart_from_constants(node: Node) -> list[Node]:
    if node.store.storage.constant or not any(read.storage.constant for read in node.reads):
        return [node]
    writers = []
    while part := next(_constant_parts(node), None):
        writer, load = copied(node, part, _in_memory_order(part, node), "folded constants", constant=True)
        writers.append(writer)
        node = with_replaced(node, part, load)
    return [*writers, node]


def _constant_parts(node: Node) -> Iterator[Expr]:
    """Those that are better looked up than computed, each before its own parts."""
    in_fold = set(walk(node.folds))
    for expr in reversed(node.exprs):
        uses = prod(node.sizes if expr in in_fold else node.outer)
        if isinstance(expr, Apply) and is_constant(expr) and _pays(expr, node, uses):
            yield expr


def _pays(expr: Apply, node: Node, uses: int) -> bool:
    parts = walk([expr])
    loads = [part for part in parts if isinstance(part, Load)]
    if any(part in node.folds for part in parts) or any(x.access.lookups for x in loads):
        return False
    if expr.op == "cast" and expr.dtype.itemsize > expr.args[0].dtype.itemsize:
        return False  # a product looks for its factors under their widening
    points, price = _points(expr, node), cost(parts)
    kept = points * expr.dtype.itemsize
    read = sum(min(_points(x, node), x.access.storage.high) * x.dtype.itemsize for x in loads)
    saves = kept < read or uses > points or price > _HIDDEN
    return kept <= read and saves and uses * price >= _WORTH_COMPILING


def _points(expr: Expr, node: Node) -> int:
    return prod(node.sizes[axis] for axis in varying_axes([expr]))


def _in_memory_order(expr: Expr, node: Node) -> list[int]:
    """Its axes, outermost first, as the largest of its sources lies."""
    largest = max(loads_under(expr), key=lambda x: _points(x, node))
    order = by_stride(largest.access)[::-1]
    return [*sorted(varying_axes([expr]).difference(order)), *order]
