"""Moves the accesses of image arguments, which earlier passes took for NCHW buffers, onto their texels.

Any kernel may read an image. Only a map stores to one, since only a map can leave each texel to one thread:
any other work writes scratch, which a map then packs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from raster.ir.geometry import dense_strides
from raster.plan.axes import Remap, picking
from raster.plan.compose import Box, Split, access_axes, locate, split_to_fit, with_strides
from raster.plan.facts import Placement
from raster.plan.fusion.fuse import Item, nodes_of
from raster.plan.nodes import Access, Load, Mode, Node, Repeat, Storage
from raster.plan.overlap import memory, stores_distinctly
from raster.plan.rewriting import with_accesses
from raster.plan.scatters.destinations import spelt_out
from raster.plan.scratch import spill, temporary, without_fold_axes
from raster.plan.texels import LANES, extent, keeps_lanes, pitch, quads, texel_strides

Located = Remap | Split | None


def onto_images(items: Sequence[Item], placements: Sequence[Placement] | None) -> list[Item]:
    places = {number: placed.image for number, placed in enumerate(placements or ()) if placed.image}
    if not places:
        return list(items)
    images: dict[object, Storage] = {}  # arguments that overlap are views of one image
    views: dict[Storage, tuple[Storage, int]] = {}
    for storage in (a.storage for item in items for node in nodes_of(item) for a in node.accesses):
        if storage.argument in places and storage not in views:
            place = places[storage.argument]
            size = extent(place.shape)[1] * pitch(place.shape)
            image = Storage(storage.name, storage.dtype, 0, size, storage.argument, image=place)
            views[storage] = images.setdefault(memory(storage), image), place.start
    return [moved for item in items for moved in _moved(_with_images(item, views))]


def _with_nodes(item: Item, change: Callable[[Node], Node]) -> Item:
    return replace(item, body=tuple(map(change, item.body))) if isinstance(item, Repeat) else change(item)


def _with_images(item: Item, views: Mapping[Storage, tuple[Storage, int]]) -> Item:
    """Every access of a view as one of its whole image, still in NCHW order."""

    def change(access: Access) -> Access:
        if access.storage not in views:
            return access
        image, start = views[access.storage]
        if not access.layout:
            return access._replace(storage=image, offset=access.offset + start)
        # A layout has no offset, so the view becomes the second of two that lie `start` apart.
        offset = access.offset + prod(size for size, _ in access.layout)
        return access._replace(storage=image, offset=offset, layout=((2, start), *access.layout))

    return _with_nodes(item, lambda node: with_accesses(node, change))


def _moved(item: Item) -> list[Item]:
    written = [node.store.storage for node in nodes_of(item) if node.store.storage.image]
    if written:
        direct = _storing_directly(item) if isinstance(item, Node) else None
        return [*direct] if direct else _through_copy(item, written[0])
    if isinstance(item, Repeat):
        return [_with_nodes(item, lambda node: _on_texels(node, item.count))]
    return [_on_texels(part, 1) for part in _cut_between_quads(item)]


def _through_copy(item: Item, image: Storage) -> list[Item]:
    """The item on a copy of the whole image in scratch."""
    shape, origins = _shape(image), nodes_of(item)[0].origins
    copy = temporary(f"{image.name} unpacked", image.dtype, shape)
    whole = copy._replace(storage=image)

    def change(access: Access) -> Access:
        return access._replace(storage=copy.storage) if access.storage is image else access

    before, after = (Node(shape, a, Load(b), origins=origins) for a, b in ((copy, whole), (whole, copy)))
    return [
        *_moved(before),
        *_moved(_with_nodes(item, lambda node: with_accesses(node, change))),
        *_moved(after),
    ]


def _storing_directly(node: Node) -> list[Node] | None:
    """None if the destination's texels cannot be dealt out to threads."""
    plain = spelt_out(node) if node.accumulate else node
    if plain is None or plain.guard or plain.store.lookups or not stores_distinctly(plain):
        return None
    node = replace(plain, mode=Mode.DISTINCT)
    if not node.folded:
        parts = [_on_texels(part, 1) for part in _cut_between_quads(node)]
        if not all(map(_moves_by_lanes_or_texels, parts)):
            return None
        # A thread that puts lanes back must not do so while another reads them.
        reads_itself = any(read.storage is node.store.storage for read in node.reads)
        if not (reads_itself and any(map(keeps_lanes, parts))):
            return parts
    writer, value = spill(node, node.value, f"{node.store.storage.name} unpacked", folds=True)
    packing = _storing_directly(without_fold_axes(node, value))
    return packing and [_on_texels(writer, 1), *packing]


def _moves_by_lanes_or_texels(node: Node) -> bool:
    """Whether each axis of the store either stays in a texel or keeps its lane."""
    store = node.store
    # A short stride is not enough: one lane down and one texel on is a stride of 3.
    axes = zip(node.sizes, store.strides, strict=True)
    spans = [(size - 1) * stride for size, stride in axes if stride % LANES]
    lowest = store.offset % LANES + sum(min(span, 0) for span in spans)
    return not store.layout and 0 <= lowest < LANES - sum(map(abs, spans))


def _cut_between_quads(node: Node) -> Iterator[Node]:
    """A map that runs along channels, as its whole quads and the channels before and after those."""
    first = next((k for k, access in enumerate(node.accesses) if access.storage.image), None)
    fitted = None
    if first is not None and not node.folded and stores_distinctly(node):
        fitted = split_to_fit(node, lambda part: [_in_nchw(part.accesses[first], part.sizes, 1)])
    if fitted is None or first is None:
        yield node
        return
    remap = _in_nchw(fitted.accesses[first], fitted.sizes, 1)
    assert isinstance(remap, Remap)
    channel, moves = remap.affine(0, (0, 1, 0, 0))
    axis = next((axis for axis in range(len(fitted.sizes)) if abs(moves[axis]) == 1), None)
    if axis is None:
        yield fitted
        return
    size = fitted.sizes[axis]
    head = min((-channel if moves[axis] > 0 else channel + 1) % LANES, size)
    tail = size - (size - head) % LANES
    for start, end in ((0, head), (head, tail), (tail, size)):
        if start < end:
            sizes = (*fitted.sizes[:axis], end - start, *fitted.sizes[axis + 1 :])
            yield picking(range(len(sizes)), ((axis, start),)).node(fitted, sizes)


def _on_texels(node: Node, count: int) -> Node:
    """Accesses that are affine in texels get plain strides. The others get a layout, and stay NCHW."""
    for k, access in enumerate(node.accesses):
        if access.storage.image:
            node = _fitted(node, k, count) or node

    def change(access: Access) -> Access:
        if not access.storage.image:
            return access
        shape, remap = _shape(access.storage), _in_quads(access, node.sizes, count)
        if not isinstance(remap, Remap):
            return access._replace(layout=access.layout or ((prod(shape), 1),))
        offset, strides = remap.affine(0, texel_strides(shape))
        return with_strides(access, offset, strides)._replace(step=strides[-1])

    return with_accesses(node, change)


def _fitted(node: Node, k: int, count: int) -> Node | None:
    return split_to_fit(node, lambda part: [_in_quads(part.accesses[k], part.sizes, count)])


def _in_nchw(access: Access, sizes: Sequence[int], count: int) -> Located:
    if access.layout:
        return None
    axes = [*access_axes(access, sizes), (count, access.step)]
    return locate(access.offset, axes, Box.dense(_shape(access.storage)))


def _in_quads(access: Access, sizes: Sequence[int], count: int) -> Located:
    """In the coordinates (picture, quad, lane, row, column)."""
    remap = _in_nchw(access, sizes, count)
    if not isinstance(remap, Remap):
        return remap
    pictures, _, *plane = shape = _shape(access.storage)
    offset, strides = remap.affine(0, dense_strides((pictures, quads(shape) * LANES, *plane)))
    lengths = [*(size for size, _ in access_axes(access, sizes)), count]
    padded = Box.dense((pictures, quads(shape), LANES, *plane))
    return locate(offset, list(zip(lengths, strides, strict=True)), padded)


def _shape(storage: Storage) -> tuple[int, ...]:
    assert storage.image
    return storage.image.shape
