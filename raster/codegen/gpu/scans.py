"""The generated functions of the two scans."""

from collections.abc import Sequence
from math import prod

from raster.codegen import scalars
from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Place
from raster.codegen.gpu.bits import Bits
from raster.codegen.gpu.family import family, getter
from raster.codegen.gpu.points import Frame, Points, RunPoints, block_lanes
from raster.codegen.gpu.text import Affine, Body, Row, variable
from raster.codegen.gpu.values import Values
from raster.codegen.sources import kernel_file
from raster.plan.facts import Target
from raster.plan.lanes import Block, single
from raster.plan.maps.linear import item_counts
from raster.plan.nodes import Expr, Load, Node
from raster.plan.scans.node import Output, Scan, State
from raster.plan.scans.running import Running
from raster.plan.scans.schedules import Link, Sweep, Walk, forwards


class _Walking(Values):
    """A state is held as its bits, so that one which is only handed on keeps them all."""

    def __init__(self, body: Body, scan: Scan, lanes: Block, turn: Affine, roots: Sequence[Expr]) -> None:
        super().__init__(body, _block(body, scan, lanes, turn), roots)
        self.scan, self.steps = scan, lanes.sides[-1]

    def bits(self, expr: Expr, lane: int) -> Bits:
        if not isinstance(expr, State):
            return super().bits(expr, lane)
        if lane % self.steps:
            return self.bits(self.scan.recurrence.carries[expr.number].update, lane - 1)
        field = f"state.{_field(expr, lane // self.steps)}"
        if expr.dtype.itemsize < 8:
            return Bits(self.body.let("u32", field))
        return Bits.of_u64(self.body.let("u64", field))

    def set_states(self, exprs: Sequence[Expr], when: Sequence[str] = ()) -> None:
        """Each state from its expression, in the turn's last step."""
        ends = range(self.steps - 1, self.points.count, self.steps)
        texts = {
            _field(state, line): self.bits(expr, lane).text(state.dtype.itemsize)
            for state, expr in zip(self.scan.states, exprs, strict=True)
            for line, lane in enumerate(ends)
        }
        for field, text in texts.items():
            self.body.do(f"state.{field} = {text}", when)
        self.body.do("return state")


def _field(state: State, line: int) -> str:
    return f"carry{state.number}_{line}"


def _block(body: Body, scan: Scan, lanes: Block, turn: Affine, active: Sequence[str] = ()) -> Points:
    """The lanes of `item` in one turn, with time changing fastest."""
    digits = [*body.unravel(body.parameter("item"), item_counts(scan.sizes, lanes)[:-1]), turn]
    corner = [digit.times(side) for digit, side in zip(digits, lanes.sides, strict=True)]
    return Points(block_lanes(corner, lanes.sides), active)


def _store(values: Values, output: Output, valid: Sequence[Sequence[str]] | None = None) -> None:
    """`valid` has each lane's conditions; by default, those of the whole item."""
    access, body, at = output.place.access, values.body, values.points
    conditions = valid or [at.active] * at.count
    places = [
        Place(x.offset, body.all_of(when)) for x, when in zip(values.places(access), conditions, strict=True)
    ]
    accesses.store(body, access, places, [values.bits(output.value, lane) for lane in range(at.count)])


def walk(node: Node, schedule: Walk, row: Row, target: Target) -> str:
    assert isinstance(node, Scan)
    recurrence, lanes = node.recurrence, schedule.lanes
    lines = Block((*lanes.sides[:-1], 1))
    fields = "".join(
        f"u{max(8 * state.dtype.itemsize, 32)} {_field(state, line)}; "
        for state in node.states
        for line in range(lines.count_of_lanes)
    )

    starts = [carry.start for carry in recurrence.carries]
    start = _Walking(Body(row), node, lines, Affine(), starts)
    start.body.do("OWN(State) state")
    start.set_states(starts)

    turn_functions = _turn_functions(node, lanes, row)

    finish = _Walking(Body(row), node, lines, Affine(), [])
    for output in recurrence.finals:
        _store(finish, output)

    functions = (
        getter("item_count", row.number(schedule.items(node), "items"))
        + getter("turn_count", row.number(node.count // lanes.sides[-1], "turns"))
        + f"struct OWN(State) {{ {fields or 'u32 nothing; '}}};\n"
        + start.body.function("OWN(State) OWN(start)(ROW_PARAMETER, Index item)")
        + turn_functions
        + finish.body.function("void OWN(finish)(ROW_PARAMETER, Index item, OWN(State) state)")
    )
    return family("scan_walk.inc", functions, DEPTH=schedule.depth)


def _turn_functions(node: Scan, lanes: Block, row: Row) -> str:
    recurrence = node.recurrence
    step = _Walking(Body(row), node, lanes, variable("turn"), node.stepped)
    step.start_loads(skipped=node.late_loads)
    step.body.end_loads()
    # Fresh coordinates, so that no register holds an address while its loads are in flight.
    step.points = _block(step.body, node, lanes, variable("now"), ["present"])
    if node.late_loads:
        step.body.do("return state", ["!present"])
    step.start_loads()
    for output in recurrence.outputs:
        _store(step, output)
    step.set_states([carry.update for carry in recurrence.carries], ["present"])
    return step.body.two_functions(
        "Held",
        "void OWN(load_turn)(ROW_PARAMETER, Index item, Index turn, {held})",
        "OWN(State) OWN(take_turn)(ROW_PARAMETER, Index now, bool present, OWN(State) state, {held})",
    )


def sweep(node: Node, schedule: Sweep, row: Row, target: Target) -> str:
    assert isinstance(node, Scan)
    running, link, board = Running.of(node), schedule.link, node.recurrence.board
    functions = (
        _totals(running)
        + getter("line_count", row.number(prod(node.outer), "lines"))
        + getter("chunk_count", row.number(schedule.chunks(node), "chunks"))
        + getter("tile_count", row.number(schedule.tiles(node), "tiles"))
        + _chunk_functions(node, schedule, row)
        + _end_functions(node, row)
    )
    linking = {}
    if link and board:
        linking = {
            "BAND": link.band,
            "WAITS": int(not link.patience),
            "AHEAD": link.ahead,
            "FETCHED": link.fetched,
        }
        functions += _link_functions(link, board, row, target) + _fetch_function(node, schedule, row)
    dtype = running.term.dtype
    return family(
        "scan_sweep.inc",
        functions,
        Total=scalars.register(dtype),
        IDENTITY=scalars.literal(dtype, running.fold.start.bits),
        HALVES=dtype.itemsize // 4,
        TEAM=schedule.team,
        UNROLL=schedule.unroll,
        RAGGED=int(schedule.chunks(node) % (schedule.team * schedule.unroll) > 0),
        LINKED=int(link is not None),
        REPAIRED=schedule.stretch(node) if link and link.repairs else 0,
        KEEPS=len(node.recurrence.finals),
        **linking,
    )


def _link_functions(link: Link, board: Load, row: Row, target: Target) -> str:
    boards = row.address(board.access.storage, 0)
    return (
        getter("patience", row.number(link.patience, "patience"))
        + f"FUNCTION u64 OWN(boards)(ROW_PARAMETER) {{ return {boards}; }}\n"
        + kernel_file("cuda_kernels/posted.cuh" if target.kind == "cuda" else "vk_kernels/posted.glsl")
        + kernel_file("common_kernels/scan_look_back.inc")
    )


def _totals(running: Running) -> str:
    dtype = running.term.dtype
    decoded = scalars.decode(dtype, f"u{8 * dtype.itemsize}(bits)")
    return (
        f"FUNCTION Total combine(Total a, Total b) {{ return {scalars.apply(running.op, dtype, 'ab')}; }}\n"
        f"FUNCTION u64 total_bits(Total total) {{ return u64({scalars.encode(dtype, 'total')}); }}\n"
        f"FUNCTION Total total_from(u64 bits) {{ return {decoded}; }}\n"
        + kernel_file("common_kernels/scan_totals.inc")
    )


def _chunk(body: Body, node: Scan, schedule: Sweep, active: Sequence[str]) -> RunPoints:
    """The lanes of `chunk` in `line`, in the order of memory."""
    scan, chunks = forwards(node), "OWN(chunk_count)(ROW)"
    place = "chunk" if scan is node else f"{chunks} - 1 - chunk"
    item = body.let("Index", f"line * {chunks} + {place}")
    return RunPoints(body, scan, Frame.whole(scan), schedule.run, item, active)


def _fetch_function(node: Scan, schedule: Sweep, row: Row) -> str:
    body = Body(row)
    at = _chunk(body, node, schedule, ())
    dense = [x for x in forwards(node).sources if abs(x.strides[-1]) == 1 and not (x.lookups or x.layout)]
    dense = [x for x in dense if not x.storage.image]
    fetches = [f"prefetch({accesses.address(body, x, at.offset(x.strides, 0))})" for x in dense]
    body.do(f"return {' | '.join(fetches) or '0u'}")
    return body.function("u32 OWN(fetch_chunk)(ROW_PARAMETER, Index line, Index chunk)")


def _chunk_functions(node: Scan, schedule: Sweep, row: Row) -> str:
    """`scan_chunk` gives a chunk's total, or stores its results, as `storing` is false or true."""
    scan, body = forwards(node), Body(row)
    at = _chunk(body, node, schedule, [body.let("bool", "bool(present)")])
    values = Values(body, at, scan.stepped)
    values.start_loads()
    body.end_loads()

    inside = [list(at.active) for _ in range(at.count)]
    for lane in range(at.count) if at.loose else ():
        position = body.index(at.start.plus(lane))
        inside[lane] += [f"{position} >= 0", f"{position} < {at.length}"]
    (state,), (carry,), total = scan.states, scan.recurrence.carries, body.let("Total", "Total(state)")
    for lane in range(at.count)[:: 1 if scan is node else -1]:
        values.known[state, lane] = total
        (counts,) = body.all_of(inside[lane])
        total = body.let("Total", f"{counts} ? {values.value(carry.update, lane)} : {total}")

    at.active = body.all_of([*at.active, "storing"])
    for output in scan.recurrence.outputs:
        if at.loose and output.place.access == scan.store and schedule.run.align > 1:
            bits = [values.bits(output.value, lane) for lane in range(at.count)]
            accesses.store_overhanging(body, scan.store, at, bits)
        else:
            _store(values, output, [[*conditions, "storing"] for conditions in inside])
    body.do(f"return {total}")
    return body.two_functions(
        "Held",
        "void OWN(load_chunk)(ROW_PARAMETER, Index line, Index chunk, bool present, {held})",
        "Total OWN(scan_chunk)(ROW_PARAMETER, Total state, bool storing, {held})",
    )


def _end_functions(scan: Scan, row: Row) -> str:
    (state,), (carry,) = scan.states, scan.recurrence.carries
    start, finish = (
        Values(body, _block(body, scan, single(scan), Affine()), []) for body in (Body(row), Body(row))
    )
    start.body.do(f"return {start.value(carry.start, 0)}")
    finish.known[state, 0] = "state"
    for output in scan.recurrence.finals:
        _store(finish, output)
    code = start.body.function("Total OWN(start)(ROW_PARAMETER, Index item)")
    return code + finish.body.function("void OWN(finish)(ROW_PARAMETER, Index item, Total state)")
