"""Folds apart from what is done with their results, so that threads can share them."""

from collections.abc import Collection, Sequence

from raster.plan.fusion.fuse import fuse
from raster.plan.nodes import Node, Storage
from raster.plan.scratch import with_fold_spilt
from raster.plan.simplify import simplified


def with_bare_folds(body: Sequence[Node], private: Collection[Storage], count: int) -> list[Node]:
    """Each fold stores into scratch of its own. What remains of its node joins its readers if it can."""
    nodes: list[Node] = []
    for node in body:
        nodes += with_fold_spilt(node, "sums") if node.folds else [node]
    # Inside another fold the parts would be combined again for every term.
    refolded = {read.storage for node in nodes if node.folded for read in node.reads}
    results = {node.store.storage for node in body if node.folded and node.store.storage in private}
    fused = fuse(nodes, (results - refolded).__contains__, count)
    return [simplified(node) for node in fused if isinstance(node, Node)]
