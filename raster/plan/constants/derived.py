"""Finding the scratch that holds the same values in every call."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from raster.plan.exprs import any_steps
from raster.plan.nodes import Argument, Expr, Load, Node, Storage, walk

# Scratch that is kept may outgrow the constants behind it by padding, but not by broadcasting.
_GROWTH, _PADDING = 2, 1 << 18  # a factor, and elements


class Step(NamedTuple):
    """A node in the order of execution."""

    node: Node
    repeats: bool = False  # it is in the body of a loop
    movable: bool = True  # False where it is part of a larger kernel


class Derived(NamedTuple):
    """Scratch whose writers need nothing of a call, and have all run before anything else reads it."""

    writers: list[Node]
    elements: int  # of constants that it comes from; none for a fill

    def is_worth_keeping(self, storage: Storage) -> bool:
        return self.elements > 0 and storage.high <= _GROWTH * self.elements + _PADDING


def derived_scratch(steps: Iterable[Step], pinned: Iterable[Storage]) -> dict[Storage, Derived]:
    """Each after those that it is computed from. `pinned` is what a loop touches apart from its nodes."""
    writers: dict[Storage, list[Node]] = defaultdict(list)
    varying = set(pinned)
    finished: dict[Storage, None] = {}  # read by a node that writes elsewhere, in that order
    for step in steps:
        written = {access.storage for access in step.node.stores}
        finished.update(dict.fromkeys(x for x in storages_read(step.node) if x not in written))
        for storage in written:
            writers[storage].append(step.node)
            if storage.argument is not None or storage in finished or not _may_move(step):
                varying.add(storage)

    found: dict[Storage, Derived] = {}
    for storage in (x for x in finished if x in writers and x not in varying):
        sources = {x for node in writers[storage] for x in storages_read(node)} - {storage}
        if all(x in found or (x.constant and x.argument is not None) for x in sources):
            elements = sum(min(x.high, found[x].elements) if x in found else x.high for x in sources)
            found[storage] = Derived(writers[storage], elements)
    return found


def storages_read(node: Node) -> Iterator[Storage]:
    return (storage for expr in node.exprs if (storage := _storage_of(expr)))


def is_constant(expr: Expr) -> bool:
    """Whether a node that stores this value in scratch of about its own size costs a call nothing."""
    parts = walk([expr])
    storages = [storage for part in parts if (storage := _storage_of(part))]
    faults = any(x.fault for part in parts if isinstance(part, Load) for x in part.access.lookups)
    return bool(storages) and all(x.constant for x in storages) and not faults and not any_steps(parts)


def _storage_of(expr: Expr) -> Storage | None:
    if isinstance(expr, Load):
        return expr.access.storage
    return expr.storage if isinstance(expr, Argument) else None


def _may_move(step: Step) -> bool:
    node = step.node
    if not step.movable or node.may_fault:  # a stray index is reported by every call
        return False
    carries = node.accumulate or node.store.storage in storages_read(node)
    return not (step.repeats and (carries or node.store.step or any_steps(node.exprs)))
