"""Reading and writing strided arrays where they lie, by folding their layouts into plain strides."""

from collections.abc import Sequence

from raster.plan.axes import Remap
from raster.plan.compose import Box, Split, access_axes, locate, split_to_fit, with_strides
from raster.plan.nodes import Access, Node, Storage
from raster.plan.rewriting import with_accesses


def without_layouts(node: Node, count: int) -> Node:
    """The node with every layout composed away that is affine over `count` iterations."""
    for storage in dict.fromkeys(access.storage for access in node.accesses if access.layout):
        node = _composed(node, storage, count) or node
    return node


def _locate(access: Access, sizes: Sequence[int], count: int) -> Remap | Split | None:
    assert access.layout
    box = Box.dense([size for size, _ in access.layout])
    return locate(access.offset, [*access_axes(access, sizes), (count, access.step)], box)


def _composed(node: Node, storage: Storage, count: int) -> Node | None:
    def attempts(node: Node) -> list[Remap | Split | None]:
        return [_locate(a, node.sizes, count) for a in node.accesses if a.storage is storage]

    fitted = split_to_fit(node, attempts)
    if fitted is None:
        return None

    def plain(access: Access) -> Access:
        if access.storage is not storage:
            return access
        remap = _locate(access, fitted.sizes, count)
        assert access.layout and isinstance(remap, Remap)
        offset, strides = remap.affine(0, [stride for _, stride in access.layout])
        return with_strides(access, offset, strides)._replace(step=strides[-1], layout=None)

    return with_accesses(fitted, plain)
