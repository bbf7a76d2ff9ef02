"""The code of one piece: its constants and generated functions, followed by its family's kernel file."""

from collections.abc import Sequence
from math import prod

from raster.codegen import scalars
from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Place
from raster.codegen.gpu.bits import packed
from raster.codegen.gpu.points import Frame, Points, RunPoints, points
from raster.codegen.gpu.text import Affine, Body, Row, variable
from raster.codegen.gpu.values import Values
from raster.codegen.kernel import PART, Word
from raster.codegen.sources import kernel_file
from raster.ir.dtypes import FLOAT32, UINT32, is_integer
from raster.plan.facts import Target
from raster.plan.folds import Serial
from raster.plan.launches import Piece
from raster.plan.linear import Linear, item_counts
from raster.plan.nodes import Fold, Mode, Node
from raster.plan.tiles import Stage, Tiled


def piece_code(piece: Piece, row: Row, target: Target) -> str:
    node, schedule = piece
    if isinstance(schedule, Linear):
        return _linear(node, schedule, row, target)
    if isinstance(schedule, Tiled):
        return _tiled(node, schedule, row)
    assert isinstance(schedule, Serial)
    return _ordered(node, schedule, row) if node.mode is Mode.ORDERED else _fold(node, row)


def _family(file: str, functions: str, **constants: object) -> str:
    defined = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return (
        defined
        + functions
        + kernel_file(f"common_kernels/{file}")
        + "".join(f"#undef {name}\n" for name in constants)
    )


def _getter(name: str, value: str) -> str:
    return f"FUNCTION Index OWN({name})(ROW_PARAMETER) {{ return {value}; }}\n"


def _values(body: Body, node: Node, at: Points) -> Values:
    return Values(body, at, (*node.store.children, *filter(None, [node.guard]), node.value), node.store)


def _store_places(node: Node, values: Values) -> list[Place]:
    places = []
    for lane, (offset, valid) in enumerate(values.places(node.store)):
        guard = [values.value(node.guard, lane)] if node.guard else []
        places.append(Place(offset, values.body.all_of([*values.points.active, *guard, *valid])))
    return places


def _store(node: Node, values: Values) -> None:
    at = values.points
    bits = [values.bits(node.value, lane) for lane in range(at.count)]
    if isinstance(at, RunPoints) and at.loose:
        accesses.store_overhanging(values.body, node.store, at, bits)
    else:
        accesses.store(values.body, node.store, _store_places(node, values), bits)


def _linear(node: Node, schedule: Linear, row: Row, target: Target) -> str:
    body = Body(row)
    item, present = body.let("Index", "Index(item)"), body.let("bool", "bool(present)")
    values = _values(body, node, points(body, node, Frame.whole(node), schedule.lanes, item, [present]))
    values.start_loads()
    body.end_loads()
    helpers = ""
    if node.mode is Mode.ATOMIC:
        helpers = _fold_atomically(node, values, target)
    else:
        _store(node, values)
    functions = body.two_functions(
        "Held",
        "void OWN(load_item)(ROW_PARAMETER, Index item, bool present, {held})",
        "void OWN(store_item)(ROW_PARAMETER, {held})",
    )
    count = _getter("item_count", row.number(schedule.items(node), "items"))
    return helpers + _family("map_linear.inc", count + functions, UNROLL=schedule.unroll)


def _fold_atomically(node: Node, values: Values, target: Target) -> str:
    """Returns the code that the statement needs before it, if any."""
    assert node.accumulate
    body, dtype, op = values.body, node.value.dtype, node.accumulate
    ((offset, valid),) = _store_places(node, values)
    at, term, width = (
        accesses.address(body, node.store, offset),
        values.value(node.value, 0),
        8 * dtype.itemsize,
    )
    sign = "-" if op == "subtract" else ""
    if op in ("add", "subtract") and is_integer(dtype):
        body.do(f"atomic_add{width}({at}, {sign}u{width}({term}))", valid)
    elif (
        op in ("add", "subtract")
        and dtype == FLOAT32
        and (target.kind == "cuda" or "atomic_add_f32" in target.features)
    ):
        body.do(f"atomic_add_float({at}, {sign}{term})", valid)
    elif op == "maximum" and dtype == UINT32:
        body.do(f"atomic_max32({at}, {term})", valid)
    else:
        body.do(f"fold_by_swapping({at}, {term})", valid)
        combine = Body(body.row)
        old = combine.let("Total", scalars.decode(dtype, "(bits)"))
        combine.do(
            f"return {scalars.encode(dtype, combine.let('Total', scalars.apply(op, dtype, [old, 'term'])))}"
        )
        names = {
            "Bits": f"u{width}",
            "Total": scalars.register(dtype),
            "compare_and_swap": f"compare_and_swap{width}",
        }
        return _family("swap.inc", combine.function("Bits combine(Bits bits, Total term)"), **names)
    return ""


def _frame(body: Body, node: Node, schedule: Tiled, with_halo: bool) -> Frame:
    """The tile that workgroup `group` takes."""
    counts, origin = schedule.tile_counts(node), [Affine()] * len(node.sizes)
    walked = [axis for axis in schedule.order if counts[axis] > 1]
    digits = body.unravel(variable(body.let("Index", "Index(group)")), [counts[axis] for axis in walked])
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


def _tiled(node: Node, schedule: Tiled, row: Row) -> str:
    def whole_turns(count: int) -> int:
        return -(-count // schedule.threads) * schedule.threads

    body = Body(row)
    item, present = _bounded(body, "item", schedule.items, whole_turns(schedule.items))
    values = _values(
        body, node, points(body, node, _frame(body, node, schedule, False), schedule.lanes, item, present)
    )
    values.start_loads(skipped=[stage.load for stage in schedule.stages])
    body.end_loads()
    for stage in schedule.stages:
        elements = accesses.load_shared(body, stage, values.points, max(schedule.halo))
        values.loaded[stage.load] = [lambda bits=bits: bits for bits in elements]  # type: ignore[misc]
    _store(node, values)
    functions = body.two_functions(
        "Held",
        "void OWN(load_item)(ROW_PARAMETER, Index group, Index item, {held})",
        "void OWN(store_item)(ROW_PARAMETER, {held})",
    )
    chunks = max((_chunks(schedule, stage) for stage in schedule.stages), default=0)
    if chunks:
        functions += _staging(node, schedule, row, whole_turns(chunks))
    return _family("map_tiled.inc", functions, ITEMS=schedule.items, CHUNKS=chunks)


def _staged_extent(schedule: Tiled, stage: Stage) -> tuple[int, ...]:
    return tuple(
        side if stride else 1 for side, stride in zip(schedule.staged_extent, stage.strides, strict=True)
    )


def _chunks(schedule: Tiled, stage: Stage) -> int:
    return prod(item_counts(_staged_extent(schedule, stage), stage.run))


def _staging(node: Node, schedule: Tiled, row: Row, reached: int) -> str:
    body, fetched = Body(row), []
    frame = _frame(body, node, schedule, True)
    for stage in schedule.stages:
        chunk, present = _bounded(body, "chunk", _chunks(schedule, stage), reached)
        at = RunPoints(
            body, node, frame._replace(extent=_staged_extent(schedule, stage)), stage.run, chunk, present
        )
        values = Values(body, at, [stage.load])
        values.start_loads()
        fetched.append((stage, at, values, present))
    body.end_loads()
    for stage, at, values, present in fetched:
        width = stage.load.dtype.itemsize
        rows = [at.digits.get(axis, Affine()) for axis in range(len(node.sizes))]
        offset = accesses.shared_offset(body, stage, rows).plus(at.within.times(width))
        data = packed([values.bits(stage.load, lane) for lane in range(at.count)], width)
        body.do(f"share(u32({body.index(offset)}), {data})", present)
    return body.two_functions(
        "Fetched",
        "void OWN(fetch_chunk)(ROW_PARAMETER, Index group, Index chunk, {held})",
        "void OWN(share_chunk)(ROW_PARAMETER, {held})",
    )


def _point(body: Body, node: Node, turn: Affine) -> Values:
    """One point, from `item` along the parallel axes and `turn` along the fold axes."""
    outer = body.unravel(variable("item"), node.outer)
    return _values(body, node, Points([outer + body.unravel(turn, node.sizes[len(node.outer) :])]))


def _fold(node: Node, row: Row) -> str:
    fold = next(expr for expr in node.exprs if isinstance(expr, Fold))
    step = _point(Body(row), node, variable("turn"))
    step.body.do(f"return {scalars.apply(fold.op, fold.dtype, ['total', step.value(fold.body, 0)])}")
    finish = _point(Body(row), node, Affine())
    finish.known[fold, 0] = "total"
    _store(node, finish)
    functions = (
        _getter("item_count", row.number(prod(node.outer), "items"))
        + step.body.function("Total OWN(fold_step)(ROW_PARAMETER, Index item, Index turn, Total total)")
        + finish.body.function("void OWN(finish)(ROW_PARAMETER, Index item, Total total)")
    )
    return _family(
        "fold.inc",
        functions,
        Total=scalars.register(fold.dtype),
        START=scalars.literal(fold.dtype, fold.start.bits),
        STEPS=f"int({row.number(node.fold_steps, 'steps')})",
    )


def _ordered(node: Node, schedule: Serial, row: Row) -> str:
    step = _point(Body(row), node, variable("turn"))
    _store(node, step)
    functions = (
        _getter("item_count", row.number(prod(node.outer), "items"))
        + _getter("step_count", row.number(node.fold_steps, "steps"))
        + _getter("part", f"Index({row.word(Word(PART))})")
        + step.body.function("void OWN(store_step)(ROW_PARAMETER, Index item, Index turn)")
    )
    return _family("ordered.inc", functions, STEPS=row.number(schedule.steps, "part's steps"))
