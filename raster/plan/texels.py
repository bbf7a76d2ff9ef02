"""How an NCHW tensor lies in an image, and which stores leave each texel to one thread.

Channels 4q to 4q + 3 of pixel (h, w) in picture n are the lanes of texel (q * W + w, n * H + h): NC4HW4.
The planner addresses an image as if its rows of texels were memory, so a texel is four neighbouring elements.
"""

from raster.plan.arithmetic import ceil_div
from raster.plan.compose import Box, access_axes, fits
from raster.plan.lanes import Block, Lanes
from raster.plan.nodes import Node

LANES = 4


def quads(shape: tuple[int, ...]) -> int:
    """The texels of one pixel."""
    return ceil_div(shape[1], LANES)


def extent(shape: tuple[int, ...]) -> tuple[int, int]:
    """The image's width and height."""
    pictures, _, height, width = shape
    return quads(shape) * width, pictures * height


def pitch(shape: tuple[int, ...]) -> int:
    """Elements from one row to the next. The gap keeps rows an axis of their own, and finding one a shift."""
    return LANES << extent(shape)[0].bit_length()


def texel_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of (picture, quad, lane, row, column)."""
    row = pitch(shape)
    return shape[2] * row, shape[3] * LANES, 1, row, LANES


def row_axes(node: Node) -> set[int]:
    """The axes along which the node goes from row to row of an image."""
    images = ((a, a.storage.image) for a in node.accesses if not a.layout)
    return {
        axis
        for access, image in images
        for axis, stride in enumerate(access.strides)
        if image and abs(stride) == pitch(image.shape)
    }


def texel_block(node: Node) -> Block:
    """The smallest box of a node's points that holds all that it stores in one texel."""
    axes = zip(node.sizes, node.store.strides, strict=True)
    return Block(tuple(min(size, ceil_div(LANES, abs(stride))) if stride else 1 for size, stride in axes))


def owns_texels(node: Node, lanes: Lanes) -> bool:
    """A texel is stored whole, so two threads that each had some of its lanes would undo each other's."""
    if node.store.storage.image is None:
        return True
    if not isinstance(lanes, Block):
        return False
    return not any(side % least for side, least in zip(lanes.sides, texel_block(node).sides, strict=True))


def keeps_lanes(node: Node) -> bool:
    """Whether the node stores texels that have other channels in them, which it must read and put back."""
    store, image = node.store, node.store.storage.image
    if image is None:
        return False
    stored = texel_block(node).count_of_lanes
    if stored != image.shape[1] % LANES:
        return stored != LANES
    (width, height), columns = extent(image.shape), image.shape[3]
    last_quads = Box((width - columns) * LANES, ((height, pitch(image.shape)), (columns * LANES, 1)))
    return not fits(store.offset, access_axes(store, node.sizes), last_quads)
