"""The generated functions of folds that a team of threads shares."""

from collections.abc import Sequence
from math import prod

from raster.codegen import scalars
from raster.codegen.gpu.family import family, getter, store, values_at
from raster.codegen.gpu.points import Points, block_lanes
from raster.codegen.gpu.text import Affine, Body, Row, variable
from raster.codegen.gpu.values import Values
from raster.codegen.sources import kernel_file
from raster.plan.facts import Target
from raster.plan.folds.reductions import Reduction
from raster.plan.maps.linear import item_counts
from raster.plan.nodes import Fold, Node


def reduction(node: Node, schedule: Reduction, row: Row, target: Target) -> str:
    (fold,) = node.folds
    outputs = output_count(node, schedule)
    body = Body(row)
    item, turn = (body.let("Index", f"Index({name})") for name in ("item", "turn"))
    present = body.let("bool", "bool(present)")
    terms = Values(body, turn_points(body, node, schedule, item, turn), [fold.body])
    terms.start_loads()
    body.end_loads()
    for output in range(outputs):
        total = body.let(scalars.register(fold.dtype), f"totals.lane[{output}]")
        body.do(f"totals.lane[{output}] = {with_turn(fold, total, terms, output, outputs, [present])}")
    body.do("return totals")

    finishing = Body(row)
    finish = values_at(finishing, node, turn_points(finishing, node, schedule, "item", None))
    finish.known |= {(fold, output): f"totals.lane[{output}]" for output in range(outputs)}
    store(node, finish)
    functions = (
        team_functions(node, schedule, row)
        + getter("turn_count", row.number(schedule.turns(node), "turns"))
        + f"struct Totals {{ {scalars.register(fold.dtype)} lane[LANES]; }};\n"
        + body.two_functions(
            "Held",
            "void OWN(load_turn)(ROW_PARAMETER, Index item, Index turn, bool present, {held})",
            "Totals OWN(fold_turn)(ROW_PARAMETER, {held}, Totals totals)",
        )
        + finishing.function("void OWN(finish)(ROW_PARAMETER, Index item, Totals totals)")
    )
    constants = {"UNROLL": schedule.unroll, "LANES": outputs, "START": _start(fold)}
    return family("reduce.inc", functions, TEAM=schedule.team, APART=schedule.apart, **constants)


def output_count(node: Node, schedule: Reduction) -> int:
    """How many outputs one item has."""
    return prod(schedule.lanes.sides[: len(node.outer)])


def lanes_of(output: int, outputs: int, turn: Values) -> range:
    terms = turn.points.count // outputs
    return range(output * terms, (output + 1) * terms)


def turn_points(
    body: Body, node: Node, schedule: Reduction, item: str, turn: str | None, active: Sequence[str] = ()
) -> Points:
    """The lanes of an item in one turn or, with no turn, just its outputs."""
    counts, rank = item_counts(node.sizes, schedule.lanes), len(node.outer)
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


def with_turn(fold: Fold, total: str, turn: Values, output: int, outputs: int, when: Sequence[str]) -> str:
    """The total so far, if there is one, with a turn's terms folded in: by pairs, for short dependencies."""
    kind = scalars.register(fold.dtype)

    def combined(terms: Sequence[str]) -> str:
        if len(terms) == 1:
            return terms[0]
        halves = combined(terms[: len(terms) // 2]), combined(terms[len(terms) // 2 :])
        return turn.body.let(kind, scalars.apply(fold.op, fold.dtype, halves))

    terms = combined([turn.value(fold.body, lane) for lane in lanes_of(output, outputs, turn)])
    result = combined([total, terms]) if total else terms
    return turn.body.let(kind, f"{when[0]} ? {result} : {total or _start(fold)}") if when else result


def team_functions(node: Node, schedule: Reduction, row: Row) -> str:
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
