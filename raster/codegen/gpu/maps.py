"""The generated functions of the linear and the tiled map."""

from collections.abc import Sequence
from math import prod

from raster.codegen.gpu import accesses
from raster.codegen.gpu.atomics import fold_atomically
from raster.codegen.gpu.bits import packed
from raster.codegen.gpu.family import family, getter, store, values_at
from raster.codegen.gpu.points import Frame, RunPoints, along_every_axis, points
from raster.codegen.gpu.text import Affine, Body, Row
from raster.codegen.gpu.values import Values
from raster.plan.arithmetic import round_up
from raster.plan.facts import Target
from raster.plan.maps.linear import Linear, item_counts
from raster.plan.maps.tiles import Stage, Tiled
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


def _frame(body: Body, node: Node, schedule: Tiled, with_halo: bool) -> Frame:
    """The tile that workgroup `group` takes."""
    counts, origin = schedule.tile_counts(node), [Affine()] * len(node.sizes)
    walked = [axis for axis, count in enumerate(counts) if count > 1]
    digits = body.unravel(body.parameter("group"), [counts[axis] for axis in walked])
    for axis, digit in zip(walked, digits, strict=True):
        origin[axis] = digit.times(schedule.tile[axis]).plus(-schedule.halo[axis] if with_halo else 0)
    spills = [
        bool(size % side or margin)
        for size, side, margin in zip(node.sizes, schedule.tile, schedule.halo, strict=True)
    ]
    return Frame(schedule.staged_extent if with_halo else schedule.tile, origin, spills)


def _bounded(body: Body, name: str, count: int, reached: int) -> tuple[str, Sequence[str]]:
    """A number that the kernel takes up to `reached`, held below `count`; and when it was there."""
    if count == reached:
        return body.let("Index", f"Index({name})"), ()
    return body.let("Index", f"min({name}, Index({count - 1}))"), [body.let("bool", f"{name} < {count}")]


def tiled(node: Node, schedule: Tiled, row: Row, target: Target) -> str:
    body = Body(row)
    item, present = _bounded(body, "item", schedule.items, round_up(schedule.items, schedule.threads))
    frame = _frame(body, node, schedule, with_halo=False)
    values = values_at(body, node, points(body, node, frame, schedule.lanes, item, present))
    values.start_loads(skipped=[stage.load for stage in schedule.stages])
    body.end_loads()
    for stage in schedule.stages:
        elements = accesses.load_shared(body, stage, values.points, max(schedule.halo))
        values.supply(stage.load, elements)
    store(node, values)
    functions = body.two_functions(
        "Held",
        "void OWN(load_item)(ROW_PARAMETER, Index group, Index item, {held})",
        "void OWN(store_item)(ROW_PARAMETER, {held})",
    )
    chunks = max((_chunks(schedule, stage) for stage in schedule.stages), default=0)
    if chunks:
        functions += _staging(node, schedule, row, round_up(chunks, schedule.threads))
    return family("map_tiled.inc", functions, ITEMS=schedule.items, CHUNKS=chunks)


def _staged_extent(schedule: Tiled, stage: Stage) -> tuple[int, ...]:
    return tuple(
        side if stride else 1 for side, stride in zip(schedule.staged_extent, stage.strides, strict=True)
    )


def _chunks(schedule: Tiled, stage: Stage) -> int:
    return prod(item_counts(_staged_extent(schedule, stage), stage.run))


def _staging(node: Node, schedule: Tiled, row: Row, reached: int) -> str:
    body, fetched = Body(row), []
    frame = _frame(body, node, schedule, with_halo=True)
    for stage in schedule.stages:
        chunk, present = _bounded(body, "chunk", _chunks(schedule, stage), reached)
        own = frame._replace(extent=_staged_extent(schedule, stage))
        at = RunPoints(body, node, own, stage.run, chunk, present)
        values = Values(body, at, [stage.load])
        values.start_loads()
        fetched.append((stage, at, values, present))
    body.end_loads()
    for stage, at, values, present in fetched:
        width = stage.load.dtype.itemsize
        rows = along_every_axis(at.digits, node)
        offset = accesses.shared_offset(body, stage, rows).plus(at.within.times(width))
        data = packed([values.bits(stage.load, lane) for lane in range(at.count)], width)
        body.do(f"share(u32({body.index(offset)}), {data})", present)
    return body.two_functions(
        "Fetched",
        "void OWN(fetch_chunk)(ROW_PARAMETER, Index group, Index chunk, {held})",
        "void OWN(share_chunk)(ROW_PARAMETER, {held})",
    )
