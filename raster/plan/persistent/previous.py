"""State that a loop reads back from the row that it last wrote, given an array of its own to keep on chip."""

from collections.abc import Sequence
from dataclasses import replace

from raster.plan.compose import Box, access_axes, fits
from raster.plan.nodes import Access, Expr, Load, Mode, Node, Storage
from raster.plan.overlap import meet_across, racing_reads, reach
from raster.plan.persistent.images import stores_everywhere
from raster.plan.persistent.slices import Use, uses
from raster.plan.scratch import without_fold_axes


def with_own_state(body: Sequence[Node], count: int) -> tuple[list[Node], list[Node]]:
    """Nodes that copy the rows from before the first iteration, if there is any such state; and the body.

    The body's folds must be bare, since one may read the state that its node goes on to replace.
    """
    before, nodes = list[Node](), list(body)
    for key in uses(body):
        writer = _row_writer(uses(nodes)[key], count)
        if writer and (found := _with_state(nodes, writer)):
            before, nodes = [*before, found[0]], found[1]
    return before, nodes


def _row_writer(users: Sequence[Use], count: int) -> Use | None:
    """The one store, if it fills a new row in each iteration and every read sees only the latest row."""
    writer, *others = (use for use in users if use.writes)
    row, sizes = writer.access, writer.node.sizes
    box = Box.of(row, sizes) if stores_everywhere(writer.node) else None
    if others or not box or not row.step or meet_across(writer.footprint, writer.footprint, count):
        return None

    def row_offset(use: Use) -> int:
        """From the row that holds the state when this access is made, to the one being written."""
        return row.step if use.position <= writer.position and not use.writes else 0

    for use in users:
        access = use.access
        alike = access.storage is row.storage and access.step == row.step and not access.layout
        if not (alike and fits(access.offset + row_offset(use), access_axes(access, use.node.sizes), box)):
            return None
    low, high = reach(row, sizes)
    inside = row.storage.low <= low - row.step and high - row.step <= row.storage.high
    return writer if inside and any(map(row_offset, users)) else None


def _with_state(body: Sequence[Node], writer: Use) -> tuple[Node, list[Node]] | None:
    """The node that gives the state its first value, and the body using the state in place of the row."""
    row = writer.access
    low, high = reach(row, writer.node.sizes)
    state = Storage(row.storage.name, row.storage.dtype, 0, high - low)

    def moved(access: Access, offset: int) -> Access:
        return access._replace(storage=state, offset=access.offset + offset - low, step=0)

    def reading_state(position: int, node: Node) -> Node:
        def change(expr: Expr) -> Expr:
            if isinstance(expr, Load) and expr.access.storage is row.storage:
                return Load(moved(expr.access, row.step if position <= writer.position else 0))
            return expr

        return node.rewritten(change, store=moved(row, 0) if position == writer.position else node.store)

    def copy(to: Access, source: Access) -> Node:
        return without_fold_axes(replace(writer.node, store=to, mode=Mode.DISTINCT), Load(source))

    nodes = [reading_state(position, node) for position, node in enumerate(body)]
    if racing_reads(nodes[writer.position]):
        return None
    nodes.insert(writer.position + 1, copy(row, moved(row, 0)))
    return copy(moved(row, 0), row._replace(offset=row.offset - row.step, step=0)), nodes
