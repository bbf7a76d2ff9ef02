"""The generated functions of the tiled map."""

from collections.abc import Sequence
from math import prod

from raster.codegen.gpu import accesses, map_stages
from raster.codegen.gpu.family import family, store, values_at
from raster.codegen.gpu.points import Frame, RunPoints, points, span
from raster.codegen.gpu.text import Affine, Body, Row
from raster.codegen.gpu.values import Values
from raster.plan.arithmetic import round_up
from raster.plan.facts import Target
from raster.plan.lanes import Run
from raster.plan.maps.linear import item_counts
from raster.plan.maps.tiles import Stage, Tile, Tiled, with_joined
from raster.plan.nodes import Node


def tiled(node: Node, schedule: Tiled, row: Row, target: Target) -> str:
    body, tile, view = Body(row), schedule.tile, with_joined(node, schedule.tile.joined)
    item, present = _bounded(body, "item", schedule.items, round_up(schedule.items, schedule.threads))
    frame = _frame(body, view, schedule, with_halo=False)._replace(ragged=tile.is_ragged(view))
    values = values_at(body, view, points(body, view, frame, tile.lanes, item, present))
    values.start_loads(skipped=[stage.load for stage in schedule.stages])
    body.end_loads()
    for stage in schedule.stages:
        values.supply(stage.load, map_stages.take(body, stage, tile, values.points))
    store(view, values)
    functions = body.two_functions(
        "Held",
        "void OWN(load_item)(ROW_PARAMETER, Index group, Index item, {held})",
        "void OWN(store_item)(ROW_PARAMETER, {held})",
    )
    chunks = max((_chunks(tile, stage) for stage in schedule.stages), default=0)
    if chunks:
        functions += _fetching(node, schedule, row, round_up(chunks, schedule.threads))
    late = isinstance(tile.lanes, Run) and len(values.loaded) == len(schedule.stages)
    return family("map_tiled.inc", functions, ITEMS=schedule.items, CHUNKS=chunks, LATE_ITEMS=int(late))


def _frame(body: Body, view: Node, schedule: Tiled, with_halo: bool) -> Frame:
    """The tile that workgroup `group` takes."""
    tile = schedule.tile
    counts, origin = tile.counts(view), [Affine()] * len(view.sizes)
    walked = [axis for axis in schedule.walk if counts[axis] > 1]
    digits = body.unravel(body.parameter("group"), [counts[axis] for axis in walked])
    for axis, digit in zip(walked, digits, strict=True):
        origin[axis] = digit.times(tile.sides[axis]).plus(-tile.halo[axis] if with_halo else 0)
    axes = zip(view.sizes, tile.sides, tile.halo, strict=True)
    spills = [bool(size % side or margin) for size, side, margin in axes]
    return Frame(tile.staged_extent if with_halo else tile.sides, origin, spills)


def _bounded(body: Body, name: str, count: int, reached: int) -> tuple[str, Sequence[str]]:
    """A number that the kernel takes up to `reached`, held below `count`; and when it was there."""
    if count == reached:
        return body.let("Index", f"Index({name})"), ()
    return body.let("Index", f"min({name}, Index({count - 1}))"), [body.let("bool", f"{name} < {count}")]


def _staged_extent(tile: Tile, stage: Stage) -> tuple[int, ...]:
    sides = zip(tile.staged_extent, stage.strides, strict=True)
    return tuple(side if stride else 1 for side, stride in sides)


def _chunks(tile: Tile, stage: Stage) -> int:
    return prod(item_counts(_staged_extent(tile, stage), stage.run))


def _fetching(node: Node, schedule: Tiled, row: Row, reached: int) -> str:
    body, fetched, joined = Body(row), [], schedule.tile.joined
    body.away_from_ends = "steady"
    view = with_joined(node, joined)
    frame = _frame(body, view, schedule, with_halo=True)
    for stage in schedule.stages:
        chunk, present = _bounded(body, "chunk", _chunks(schedule.tile, stage), reached)
        own = frame._replace(extent=_staged_extent(schedule.tile, stage))
        at = RunPoints(body, view, own, stage.run, chunk, present)
        if joined:
            sizes = [node.sizes[axis] for axis in joined]
            at.corner[joined[0] : joined[-1] + 1] = body.unravel(at.corner[joined[-1]], sizes)
        values = Values(body, at, [stage.load])
        values.start_loads()
        fetched.append((stage, at, values, present))
    body.end_loads()
    for stage, at, values, present in fetched:
        map_stages.put(body, stage, at, [values.bits(stage.load, lane) for lane in range(at.count)], present)
    functions = body.two_functions(
        "Fetched",
        "void OWN(fetch_chunk)(ROW_PARAMETER, Index group, Index chunk, bool steady, {held})",
        "void OWN(share_chunk)(ROW_PARAMETER, {held})",
    )
    return functions + _steadiness(node, schedule, row, overhangs=body.tests_ends)


def _steadiness(node: Node, schedule: Tiled, row: Row, overhangs: bool) -> str:
    """A function that says whether a tile is so far from its buffers' ends that no load can overhang them."""
    body = Body(row)
    inside = [_stays_inside(body, node, schedule, stage) for stage in schedule.stages if overhangs]
    body.do(f"return {' && '.join(inside) or 'true'}")
    return body.function("bool OWN(is_steady)(ROW_PARAMETER, Index group)")


def _stays_inside(body: Body, node: Node, schedule: Tiled, stage: Stage) -> str:
    access, storage = stage.load.access, stage.load.access.storage
    if storage.image:
        return "true"
    if access.lookups:
        return "false"
    lowest = highest = Affine()
    for (first, last), stride in zip(_spans(body, node, schedule, stage), access.strides, strict=True):
        low, high = (first, last) if stride > 0 else (last, first)
        lowest, highest = lowest.plus(low.times(stride)), highest.plus(high.times(stride))
    # A row's last chunk overhangs it, and the window around a chunk overhangs that.
    start = accesses.address(body, access, lowest.plus(-2 * stage.run.width))
    end = accesses.address(body, access, highest.plus(3 * stage.run.width))
    ends = enumerate((storage.low, storage.high))
    floor, ceiling = (body.row.address(storage, at, key=(storage, which)) for which, at in ends)
    return f"{start} >= {floor} && {end} <= {ceiling}"


def _spans(body: Body, node: Node, schedule: Tiled, stage: Stage) -> list[tuple[Affine, Affine]]:
    """Bounds on the coordinates that a tile fetches. Rows are clamped, but not places in a row."""
    joined = schedule.tile.joined
    view = with_joined(node, joined)
    frame = _frame(body, view, schedule, with_halo=True)
    spans = [span(body, view, frame, axis, axis not in stage.run.axes) for axis in range(len(view.sizes))]
    if joined:
        inner = [node.sizes[axis] for axis in joined[1:]]
        first, last = (body.quotient(end, prod(inner)) for end in spans[joined[-1]])
        spans[joined[0] : joined[-1] + 1] = [(first, last), *((Affine(), Affine((), n - 1)) for n in inner)]
    return spans
