"""A convolution as a node: a product of the weights and a masked load of the image.

Along an axis whose padding is ever read, the image's access has a Lookup of an Index, the pixel that the tap
lands on, and so reads zero outside the image. Along any other, outputs and taps have plain strides.
"""

from raster.ir.commands import Conv2d
from raster.plan.axes import Remap, picking
from raster.plan.exprs import apply, cast, constant, identity
from raster.plan.nodes import Access, Expr, Fold, Index, Load, Lookup, Node
from raster.plan.scratch import without_fold_axes


def convolution(command: Conv2d, store: Access, image: Expr, weight: Expr, bias: Expr | None) -> Node:
    """Each operand is given over its own axes, and the weight and bias in the dtype of the sum.

    The node's axes are image, group, filter, row and column; then channel, and the window's row and column.
    """
    (count, filters, *pixels), (_, depth, *window) = command.dst.size, command.weight.size
    filters //= command.groups
    sizes = (count, command.groups, filters, *pixels, depth, *window)

    def along_filters(axis: int, before: list[int | None], after: list[int | None]) -> Remap:
        return Remap((*picking(before).moves, ((axis, filters),), *picking([axis, *after]).moves))

    value: Expr = constant(0, weight.dtype)
    if depth:
        assert isinstance(image, Load)
        taps = along_filters(0, [None], [None, None, 1, 2, 3]).expr(weight)
        term = apply("multiply", taps, cast(_swept(command, image.access), weight.dtype))
        value = Fold("add", identity("add", weight.dtype), term)
    if bias is not None:
        value = apply("add", value, along_filters(0, [None], [None] * 5).expr(bias))
    result = along_filters(1, [0], [2, 3, None, None, None])
    node = Node(sizes, result.access(store).rebuilt(result.expr), value, folded=3)
    return node if depth else without_fold_axes(node, value)


def _swept(command: Conv2d, image: Access) -> Load:
    moves = list(picking([0, None, None, None, None, 1, None, None]).moves)
    moves[1] = ((1, command.weight.size[1]),)
    masks = []
    for k, sweep in enumerate(command.sweeps):
        steps = {3 + k: sweep.stride * (sweep.outputs > 1), 6 + k: sweep.dilation * (sweep.taps > 1)}
        if sweep.stays_inside:
            for axis, step in steps.items():
                moves[axis] = ((2 + k, step),)
        else:
            pixel = Index(-sweep.before, tuple(steps.get(axis, 0) for axis in range(len(moves))), 0)
            masks.append(Lookup(pixel, image.strides[2 + k], sweep.pixels))
    remap = Remap(tuple(moves))
    moved = remap.access(image).rebuilt(remap.expr)
    return Load(moved._replace(lookups=(*moved.lookups, *masks)))
