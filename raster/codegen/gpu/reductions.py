"""The generated functions of folds that a team of threads shares."""

from collections.abc import Sequence
from itertools import groupby, product

from raster.codegen import scalars
from raster.codegen.gpu import overhangs
from raster.codegen.gpu.family import family, getter, store, values_at
from raster.codegen.gpu.points import Points, block_lanes
from raster.codegen.gpu.text import Affine, Body, Row, variable
from raster.codegen.gpu.values import Values
from raster.codegen.sources import kernel_file
from raster.plan.facts import Target
from raster.plan.folds.blocks import overhanging_loads
from raster.plan.folds.reductions import Reduction
from raster.plan.folds.teams import Teams, block_counts
from raster.plan.lanes import Block
from raster.plan.nodes import Fold, Node


def reduction(node: Node, schedule: Reduction, row: Row, target: Target) -> str:
    (fold,) = node.folds
    total = scalars.register(fold.dtype)
    ragged = any(size % side for size, side in zip(node.outer, schedule.lanes.sides, strict=False))
    functions = f"struct Totals {{ {total} lane[LANES]; }};\n" + _turn_functions(node, schedule, row)
    if not schedule.regroups:
        functions += _finish_item(node, schedule, row)
    if schedule.regroups or ragged:
        functions += _finish_lane(node, schedule, row)
    functions += team_functions(node, schedule, row)
    functions += getter("turn_count", row.number(schedule.turns(node), "turns"))
    return family(
        "reduce.inc",
        functions
        + kernel_file(f"common_kernels/reduce_{'regrouped' if schedule.regroups else 'direct'}.inc"),
        TEAM=schedule.team,
        APART=schedule.apart,
        TOGETHER=schedule.near,
        SLOTS=schedule.slots,
        UNROLL=schedule.unroll,
        LANES=schedule.outputs,
        START=_start(fold),
        Lane=total,
        LANE_BYTES=schedule.total_bytes,
        OVERHANGS=int(schedule.overhangs),
        RAGGED=int(ragged),
    )


def _turn_functions(node: Node, schedule: Reduction, row: Row) -> str:
    (fold,), body = node.folds, Body(row)
    item, turn = (body.let("Index", f"Index({name})") for name in ("item", "turn"))
    present = body.let("bool", "bool(present)")
    terms = Values(body, turn_points(body, node, schedule, item, turn), [fold.body])
    for load in overhanging_loads(node, schedule.lanes) if schedule.overhangs else ():
        terms.loaded[load] = overhangs.load(body, load.access, terms.points)
    terms.start_loads()
    inside = _inside(body, node, schedule.lanes, terms.points, range(len(node.outer), len(node.sizes)))
    body.end_loads()
    for output in range(schedule.outputs):
        total = body.let(scalars.register(fold.dtype), f"totals.lane[{output}]")
        for when, lanes in groupby(lanes_of(output, schedule.outputs, terms), inside.__getitem__):
            total = with_terms(fold, total, terms, list(lanes), body.all_of([present, *when]))
        body.do(f"totals.lane[{output}] = {total}")
    body.do("return totals")
    return (_clear_of_ends(node, schedule, row) if schedule.overhangs else "") + body.two_functions(
        "Held",
        "void OWN(load_turn)(ROW_PARAMETER, Index item, Index turn, bool present, bool clear, {held})",
        "Totals OWN(fold_turn)(ROW_PARAMETER, {held}, Totals totals)",
    )


def _inside(body: Body, node: Node, lanes: Block, points: Points, axes: range) -> list[tuple[str, ...]]:
    """For each lane, the conditions that it does not overhang these axes. Only a last block's lanes can."""
    corner, whole = points.coordinates[0], {}
    for axis in (axis for axis in axes if node.sizes[axis] % lanes.sides[axis]):
        last = body.row.number(node.sizes[axis] - lanes.sides[axis], ("last whole", axis))
        whole[axis] = body.let("bool", f"{body.index(corner[axis])} <= {last}")
    return [
        tuple(name for axis, name in whole.items() if lane[axis] >= node.sizes[axis] % lanes.sides[axis])
        for lane in product(*map(range, lanes.sides))
    ]


def _clear_of_ends(node: Node, schedule: Reduction, row: Row) -> str:
    body = Body(row)
    points = turn_points(body, node, schedule, "item", "turn")
    tests = [
        overhangs.is_clear(body, load.access, points) for load in overhanging_loads(node, schedule.lanes)
    ]
    body.do(f"return {' && '.join(tests)}")
    signature = "bool OWN(clear_of_ends)(ROW_PARAMETER, Index item, Index turn)"
    return body.function(signature)


def _finish_item(node: Node, schedule: Reduction, row: Row) -> str:
    """It returns false, and does nothing, for an item that overhangs the node."""
    body = Body(row)
    finish = values_at(body, node, turn_points(body, node, schedule, "item", None))
    for whole in _inside(body, node, schedule.lanes, finish.points, range(len(node.outer)))[-1]:
        body.do("return false", [f"!{whole}"])
    finish.known |= {(node.folds[0], k): f"totals.lane[{k}]" for k in range(schedule.outputs)}
    store(node, finish)
    body.do("return true")
    return body.function("bool OWN(finish_item)(ROW_PARAMETER, Index item, Totals totals)")


def _finish_lane(node: Node, schedule: Reduction, row: Row) -> str:
    body, sides = Body(row), schedule.lanes.sides
    at = list(turn_points(body, node, schedule, "item", None).coordinates[0])
    axes = [axis for axis in range(len(node.outer)) if sides[axis] > 1]
    for axis, within in zip(axes, body.unravel(variable("lane"), [sides[k] for k in axes]), strict=True):
        at[axis] = at[axis].plus(within)
        if node.sizes[axis] % sides[axis]:
            body.do("return", [f"{body.index(at[axis])} >= {row.number(node.sizes[axis], ('size', axis))}"])
    finish = values_at(body, node, Points([at]))
    finish.known[node.folds[0], 0] = "total"
    store(node, finish)
    return body.function("void OWN(finish_lane)(ROW_PARAMETER, Index item, Index lane, Lane total)")


def lanes_of(output: int, outputs: int, turn: Values) -> range:
    terms = turn.points.count // outputs
    return range(output * terms, (output + 1) * terms)


def turn_points(
    body: Body, node: Node, schedule: Teams, item: str, turn: str | None, active: Sequence[str] = ()
) -> Points:
    """The lanes of an item in one turn or, with no turn, just its outputs."""
    counts, rank = block_counts(node, schedule.lanes), len(node.outer)
    corner = [Affine()] * len(counts)
    for position, axes in ((item, schedule.order), (turn, range(rank, len(counts)))):
        walked = [axis for axis in axes if counts[axis] > 1]
        if position:
            digits = body.unravel(variable(position), [counts[axis] for axis in walked])
            for axis, digit in zip(walked, digits, strict=True):
                corner[axis] = digit.times(schedule.lanes.sides[axis])
    sides = [side if turn or axis < rank else 1 for axis, side in enumerate(schedule.lanes.sides)]
    return Points(block_lanes(corner, sides), active)


def _start(fold: Fold) -> str:
    return scalars.literal(fold.dtype, fold.start.bits)


def with_terms(fold: Fold, total: str, turn: Values, lanes: Sequence[int], when: Sequence[str]) -> str:
    """The total so far, if there is one, with these lanes folded in: by pairs, for short dependencies."""
    kind = scalars.register(fold.dtype)

    def combined(terms: Sequence[str]) -> str:
        if len(terms) == 1:
            return terms[0]
        halves = combined(terms[: len(terms) // 2]), combined(terms[len(terms) // 2 :])
        return turn.body.let(kind, scalars.apply(fold.op, fold.dtype, halves))

    terms = combined([turn.value(fold.body, lane) for lane in lanes])
    result = combined([total, terms]) if total else terms
    return turn.body.let(kind, f"{when[0]} ? {result} : {total or _start(fold)}") if when else result


def team_functions(node: Node, schedule: Teams, row: Row) -> str:
    """The code by which a team combines its totals: `team_total_<number>` for each of the node's folds."""
    code = kernel_file("common_kernels/team.inc")
    code += getter("item_count", row.number(schedule.items(node), "items"))
    for number, fold in enumerate(node.folds):
        dtype = fold.dtype
        bits = f"u{8 * dtype.itemsize}(bits)"
        functions = {
            "u64 FOLD(to_bits)(Total total)": f"u64({scalars.encode(dtype, 'total')})",
            "Total FOLD(from_bits)(u64 bits)": scalars.decode(dtype, bits),
            "Total FOLD(combine)(Total a, Total b)": scalars.apply(fold.op, dtype, ["a", "b"]),
        }
        text = "".join(f"FUNCTION {head} {{ return {value}; }}\n" for head, value in functions.items())
        constants = {"NEAR": schedule.near, "Total": scalars.register(dtype), "TOTAL_BYTES": dtype.itemsize}
        code += (
            f"#define FOLD(name) name##_{number}\n{family('team_total.inc', text, **constants)}#undef FOLD\n"
        )
    return code
