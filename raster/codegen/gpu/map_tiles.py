"""The generated functions of the tiled map."""

from collections.abc import Sequence
from math import prod

from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Place
from raster.codegen.gpu.bits import Bits, packed
from raster.codegen.gpu.family import family, store, values_at
from raster.codegen.gpu.points import Frame, Points, RunPoints, along_every_axis, points
from raster.codegen.gpu.text import Affine, Body, Row, dot
from raster.codegen.gpu.values import Values
from raster.plan.arithmetic import round_up
from raster.plan.facts import Target
from raster.plan.maps.linear import item_counts
from raster.plan.maps.tiles import Stage, Tiled
from raster.plan.nodes import Node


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
        elements = load_shared(body, stage, values.points, max(schedule.halo))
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
        offset = shared_offset(body, stage, rows).plus(at.within.times(width))
        data = packed([values.bits(stage.load, lane) for lane in range(at.count)], width)
        body.do(f"share(u32({body.index(offset)}), {data})", present)
    return body.two_functions(
        "Fetched",
        "void OWN(fetch_chunk)(ROW_PARAMETER, Index group, Index chunk, {held})",
        "void OWN(share_chunk)(ROW_PARAMETER, {held})",
    )


def shared_offset(body: Body, stage: Stage, coordinates: Sequence[Affine]) -> Affine:
    """In bytes."""
    offset = dot(coordinates, stage.strides).plus(stage.start)
    if stage.skew:
        offset = offset.plus(body.quotient(coordinates[stage.skew_axis], stage.skew_every).times(stage.skew))
    return offset


def load_shared(body: Body, stage: Stage, points: Points, margin: int) -> list[Bits]:
    width = stage.load.dtype.itemsize
    local = (points.local_coordinates(lane, margin) for lane in range(points.count))
    places = [Place(shared_offset(body, stage, coordinates), ()) for coordinates in local]
    return accesses.load_shared_places(body, places, width)
