"""The generated functions of the linear map."""

from collections.abc import Iterator

from raster.codegen.gpu.atomics import fold_atomically
from raster.codegen.gpu.entries import divider
from raster.codegen.gpu.family import family, getter, store, values_at
from raster.codegen.gpu.points import Frame, points
from raster.codegen.gpu.text import Affine, Body, Row, function_text
from raster.codegen.kernel import ZERO, Word
from raster.plan.facts import Target
from raster.plan.maps.linear import BAND, Linear
from raster.plan.nodes import Mode, Node


def linear(node: Node, schedule: Linear, row: Row, target: Target) -> str:
    body = Body(row)
    item, present = body.let("Index", "Index(item)"), body.let("bool", "bool(present)")
    layers = [
        values_at(body, node, points(body, node, frame, schedule.lanes, item, [present]))
        for frame in _frames(node, schedule)
    ]
    layers[0].start_loads()
    body.end_loads()
    helpers = ""
    for values in layers:
        if node.mode is Mode.ATOMIC:
            helpers += fold_atomically(node, values, target)
        else:
            store(node, values)
    functions = body.two_functions(
        "Held",
        "void OWN(load_item)(ROW_PARAMETER, Index item, bool present, {held})",
        "void OWN(store_item)(ROW_PARAMETER, {held})",
    )
    count = getter("item_count", row.number(schedule.items(node), "items"))
    if interleaved := schedule.stretches > 1:
        count += _stretches(schedule.stretches, schedule.groups(node), row)
    walk = {"UNROLL": schedule.unroll, "TRIPS": schedule.trips, "BAND": f"{BAND}u"}
    return helpers + family("map_linear.inc", count + functions, INTERLEAVED=int(interleaved), **walk)


def _frames(node: Node, schedule: Linear) -> Iterator[Frame]:
    """One for each layer. They differ by constants, so the body shares all that it works out for them."""
    whole = Frame.whole(node)
    for layer in range(schedule.layers):
        origin = [Affine((), layer * (axis == schedule.layer_axis)) for axis in range(len(node.sizes))]
        yield whole._replace(extent=schedule.extent(node), origin=origin)


def _stretches(count: int, groups: int, row: Row) -> str:
    """Their number is an argument, since it is often the batch size."""
    along = f"return Index(divide_by(u32(group), {row.word(Word(ZERO, divider(count)), 'divider')}));"
    return (
        getter("stretches", row.number(count, "stretches"))
        + getter("stretch_groups", row.number(groups // count, "stretch groups"))
        + function_text("Index OWN(along_stretch)(ROW_PARAMETER, Index group)", [along])
    )
