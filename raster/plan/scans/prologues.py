"""A running fold computes its own terms, where a cheap map would pass them to it through scratch.

Other scans leave theirs to the map, which has a thread for each term where they may have few.
"""

from collections.abc import Callable, Sequence

from raster.plan.exprs import cost
from raster.plan.facts import Options, Target
from raster.plan.fusion.fuse import MAX_READS, Item, count_users, is_plain, nodes_of
from raster.plan.fusion.handover import handover
from raster.plan.nodes import Node, Storage
from raster.plan.overlap import memory
from raster.plan.rewriting import joined_origins, with_replaced
from raster.plan.scans.choices import ways
from raster.plan.scans.node import Scan
from raster.plan.scans.running import running_fold
from raster.plan.simplify import simplified

_CHEAP = 16  # instructions for one term
_LOOK_BACK = 4  # items searched for the map


def with_prologues(items: Sequence[Item], removable: Callable[[Storage], bool], target: Target) -> list[Item]:
    if not any(isinstance(item, Scan) for item in items):
        return list(items)
    users = count_users(items)
    kept: list[Item] = []
    for item in items:
        if isinstance(item, Scan) and running_fold(item):
            handed = {x.storage for x in item.sources if users[x.storage] == 2 and removable(x.storage)}
            for at in range(len(kept) - 1, max(len(kept) - _LOOK_BACK, 0) - 1, -1):
                writer = kept[at]
                if isinstance(writer, Node) and writer.store.storage in handed:
                    fused = _fused(writer, kept[at + 1 :], item)
                    if fused and ways(fused, target, Options()):
                        item = fused
                        del kept[at]
        kept.append(item)
    return kept


def _fused(writer: Node, between: Sequence[Item], scan: Scan) -> Scan | None:
    if writer.folded or writer.lookups or not is_plain(writer) or cost(writer.exprs) > _CHEAP:
        return None
    writer = simplified(writer)
    stored = [*scan.stores, *(x for item in between for node in nodes_of(item) for x in node.stores)]
    changed = {memory(access.storage) for access in stored}
    if any(memory(access.storage) in changed for access in writer.accesses) or not _is_streamed(writer):
        return None
    found = handover(writer, scan, 1)
    if not found or found.reader.folded > 1:  # time is one axis
        return None
    value = found.remap.expr(writer.value)
    fused = with_replaced(found.reader, found.load, value, origins=joined_origins(writer, scan))
    assert isinstance(fused, Scan)
    return fused.simplified() if len(fused.reads) <= MAX_READS else None


def _is_streamed(writer: Node) -> bool:
    """A scan has no tiles, so it must not take over a map that transposes."""
    return bool(writer.sizes) and all(
        abs(x.strides[-1]) <= 1 and not x.layout and not x.storage.image for x in writer.accesses
    )
