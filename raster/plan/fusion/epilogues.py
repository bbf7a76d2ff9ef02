"""Epilogues: an elementwise node that reads each result of a fold once takes the fold into itself."""

from math import prod

from raster.plan.axes import Remap, picking
from raster.plan.compose import Box, Split, access_axes, locate, split_to_fit
from raster.plan.exprs import addressing
from raster.plan.nodes import Load, Node
from raster.plan.overlap import colliding_axes, footprint, meet, stores_distinctly
from raster.plan.rewriting import joined_origins, with_replaced


def with_epilogue(writer: Node, reader: Node, count: int) -> Node | None:
    """The reader with the simplified writer's value in place of its load, and with the writer's fold axes."""
    if reader.folded or not stores_distinctly(reader):
        return None
    rank = len(writer.outer)
    box = Box(writer.store.offset, tuple(zip(writer.outer, writer.store.strides[:rank], strict=True)))
    written = footprint(writer.store, writer.sizes)

    def loads(node: Node) -> list[Load]:
        mine = (e for e in node.exprs if isinstance(e, Load) and e.access.storage is writer.store.storage)
        return [load for load in mine if meet(footprint(load.access, node.sizes), written, count)]

    def located(node: Node) -> list[Remap | Split | None]:
        return [locate(x.access.offset, access_axes(x.access, node.sizes), box) for x in loads(node)]

    if not _reads_each_once(reader, loads(reader), writer):
        return None
    fitted = split_to_fit(reader, located)
    if fitted is None:
        return None
    (remap,) = located(fitted)
    assert isinstance(remap, Remap)
    fold_moves = picking(range(rank, len(writer.sizes))).moves
    value = Remap(remap.moves + fold_moves, remap.start).expr(writer.value)

    with_fold_axes = picking([*range(len(fitted.sizes)), *[None] * writer.folded])
    load = with_fold_axes.expr(loads(fitted)[0])
    widened = with_fold_axes.node(fitted, fitted.sizes + writer.sizes[rank:])
    return with_replaced(widened, load, value, folded=writer.folded, origins=joined_origins(writer, reader))


def _reads_each_once(reader: Node, loads: list[Load], writer: Node) -> bool:
    """Whether one load visits all the writer's results, and no address or guard depends on it."""
    if len(loads) != 1:
        return False
    read = loads[0].access
    return (
        not read.lookups
        and read.step == writer.store.step
        and prod(reader.sizes) == prod(writer.outer)
        and not colliding_axes(read, reader.sizes)
        and loads[0] not in addressing(reader)
    )
