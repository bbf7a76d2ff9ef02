"""Epilogues: an elementwise node that reads each result of a fold once takes the fold into itself."""

from raster.plan.axes import Remap, picking
from raster.plan.fusion.handover import handover
from raster.plan.nodes import Node
from raster.plan.overlap import stores_distinctly
from raster.plan.rewriting import joined_origins, with_replaced


def with_epilogue(writer: Node, reader: Node, count: int) -> Node | None:
    """The reader with the simplified writer's value in place of its load, and with the writer's fold axes."""
    if reader.folded or not stores_distinctly(reader) or not (found := handover(writer, reader, count)):
        return None
    (fitted, load, remap), rank = found, len(writer.outer)
    fold_moves = picking(range(rank, len(writer.sizes))).moves
    value = Remap(remap.moves + fold_moves, remap.start).expr(writer.value)

    with_fold_axes = picking([*range(len(fitted.sizes)), *[None] * writer.folded])
    widened = with_fold_axes.node(fitted, fitted.sizes + writer.sizes[rank:])
    origins = joined_origins(writer, reader)
    return with_replaced(widened, with_fold_axes.expr(load), value, folded=writer.folded, origins=origins)
