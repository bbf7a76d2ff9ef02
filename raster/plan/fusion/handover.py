"""A node that reads each of another's results exactly once, so that the two can be one at no extra work."""

from math import prod
from typing import NamedTuple

from raster.plan.axes import Remap
from raster.plan.compose import Box, Split, access_axes, locate, split_to_fit
from raster.plan.exprs import addressing
from raster.plan.nodes import Load, Node
from raster.plan.overlap import colliding_axes, footprint, meet


class Handover(NamedTuple):
    reader: Node  # with axes split, where they wrapped around the writer's
    load: Load  # by which it reads the results
    remap: Remap  # the writer's parallel axes, as functions of the reader's


def handover(writer: Node, reader: Node, count: int) -> Handover | None:
    """`writer` is simplified, and both run `count` times."""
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
    return Handover(fitted, loads(fitted)[0], remap)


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
