"""The generated functions of the linear map."""

from raster.codegen.gpu.atomics import fold_atomically
from raster.codegen.gpu.family import family, getter, store, values_at
from raster.codegen.gpu.points import Frame, points
from raster.codegen.gpu.text import Body, Row
from raster.plan.facts import Target
from raster.plan.maps.linear import Linear
from raster.plan.nodes import Mode, Node


def linear(node: Node, schedule: Linear, row: Row, target: Target) -> str:
    body = Body(row)
    item, present = body.let("Index", "Index(item)"), body.let("bool", "bool(present)")
    values = values_at(body, node, points(body, node, Frame.whole(node), schedule.lanes, item, [present]))
    values.start_loads()
    body.end_loads()
    helpers = ""
    if node.mode is Mode.ATOMIC:
        helpers = fold_atomically(node, values, target)
    else:
        store(node, values)
    functions = body.two_functions(
        "Held",
        "void OWN(load_item)(ROW_PARAMETER, Index item, bool present, {held})",
        "void OWN(store_item)(ROW_PARAMETER, {held})",
    )
    count = getter("item_count", row.number(schedule.items(node), "items"))
    return helpers + family("map_linear.inc", count + functions, UNROLL=schedule.unroll)
