"""One launch for each iteration, for a slice that is too much for one workgroup or cluster.

Workgroups cannot wait for one another, so within an iteration none may touch what another writes. State that
they all read gets a row for each iteration: they read one row and write the next.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from raster.plan.compose import Box
from raster.plan.loops.hoisting import MAX_HISTORY_BYTES, history_bytes
from raster.plan.nodes import Access, Expr, Load, Mode, Node, Storage
from raster.plan.persistent.images import stores_everywhere
from raster.plan.persistent.slices import Use, crossed, uses


class Stepwise(NamedTuple):
    before: list[Node]  # copies of the state into its first rows
    body: list[Node]
    after: list[Node]  # and back from its last


def stepwise(body: Sequence[Node], axis: int, count: int) -> Stepwise | None:
    """The body with its points along `axis` independent within each iteration, if that can be arranged."""
    result = Stepwise([], list(body), [])
    for users in uses(body).values():
        if len({use.footprint.step for use in users}) > 1:
            return None  # what holds for the first iteration need not hold for the others
        if crossed(users, axis, 1):
            writer = _only_writer(users, count)
            if writer is None:
                return None
            result = _in_rows(result, writer, count)
    return None if any(crossed(users, axis, 1) for users in uses(result.body).values()) else result


def _only_writer(users: Sequence[Use], count: int) -> Use | None:
    """The one store that replaces the whole storage in every iteration."""
    writer, *others = (use for use in users if use.writes)
    storage = writer.access.storage
    if others or storage.group is not None or any(use.access.step or use.access.layout for use in users):
        return None
    box = Box.of(writer.access, writer.node.sizes) if stores_everywhere(writer.node) else None
    whole = box is not None and storage.low == 0 and prod(size for size, _ in box.axes) == storage.high
    return writer if whole and history_bytes([storage], count) <= MAX_HISTORY_BYTES else None


def _in_rows(loop: Stepwise, writer: Use, count: int) -> Stepwise:
    state, size = writer.access.storage, writer.access.storage.high
    rows = Storage(state.name, state.dtype, 0, size * (count + 1))

    def moved(access: Access, row: int) -> Access:
        if access.storage is not state:
            return access
        return access._replace(storage=rows, offset=access.offset + row * size, step=size)

    def in_rows(position: int, node: Node) -> Node:
        def change(expr: Expr) -> Expr:
            return Load(moved(expr.access, position > writer.position)) if isinstance(expr, Load) else expr

        return node.rewritten(change, store=moved(node.store, 1))

    def copy(to: Access, source: Access) -> Node:
        return replace(writer.node, sizes=(size,), store=to, value=Load(source), folded=0, mode=Mode.DISTINCT)

    own = Access(state, 0, (1,))
    return Stepwise(
        [*loop.before, copy(Access(rows, 0, (1,)), own)],
        [in_rows(position, node) for position, node in enumerate(loop.body)],
        [*loop.after, copy(own, Access(rows, count * size, (1,)))],
    )
