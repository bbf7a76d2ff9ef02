"""The generated function of a chain of folds along rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product

from raster.codegen import scalars
from raster.codegen.gpu.bits import CARRIERS, element, packed
from raster.codegen.gpu.family import family, store, values_at
from raster.codegen.gpu.reductions import lanes_of, team_functions, turn_points, with_terms
from raster.codegen.gpu.text import Body, Row, defines, variable
from raster.codegen.gpu.values import Values
from raster.codegen.sources import kernel_file
from raster.plan.exprs import varying_axes
from raster.plan.facts import Target
from raster.plan.folds.rows import Rows
from raster.plan.lanes import CHUNK
from raster.plan.nodes import Expr, Fold, Load, Node, walk


def row_chain(node: Node, schedule: Rows, row: Row, target: Target) -> str:
    chain = _Chain(node, schedule, row)
    for number, fold in enumerate(node.folds):
        chain.fold(number, fold)
    chain.store()
    functions = team_functions(node, schedule, row)
    if schedule.blocks > 1:
        exchange = schedule.shared_bytes - CHUNK * schedule.blocks
        functions += defines({"CLUSTER": schedule.blocks, "EXCHANGE": exchange})
        functions += kernel_file("cuda_kernels/cluster_total.cuh")
    functions += chain.body.function(
        "void OWN(run_rows)(ROW_PARAMETER, Index item, bool present, Index member)"
    )
    return family(
        "reduce_rows.inc", functions, TEAM=schedule.team, APART=schedule.apart, BLOCKS=schedule.blocks
    )


class _Chain:
    def __init__(self, node: Node, schedule: Rows, row: Row) -> None:
        self.node, self.schedule, self.body = node, schedule, Body(row)
        self.outputs, self.team = schedule.outputs, schedule.team * schedule.blocks
        self.totals: dict[tuple[Fold, int], str] = {}
        if schedule.blocks > 1:
            self.body.do("announce_start()")
        self.turns = [self._held_turn(number) for number in range(schedule.unroll)]
        late = _shared_by_rows(node)
        for values, _ in self.turns:
            values.start_loads(skipped=late)
        self._fill_stash()

    def _held_turn(self, number: int) -> tuple[Values, Sequence[str]]:
        """A thread's turn of this number, held inside the row; and whether it was there already."""
        body, turns = self.body, self.schedule.turns(self.node)
        turn, inside = body.index(variable("member").plus(number * self.team)), []
        if (number + 1) * self.team > turns:
            inside = [body.let("bool", f"{turn} < {turns}")]
            turn = body.let("Index", f"min({turn}, Index({turns - 1}))")
        at = turn_points(body, self.node, self.schedule, "item", turn, body.all_of(["present", *inside]))
        return values_at(body, self.node, at), inside

    @contextmanager
    def _stashed_turns(self) -> Iterator[Values]:
        """A loop over the turns that registers have no room for."""
        schedule, body = self.schedule, Body(self.body.row)
        turn = body.let("Index", f"member + ({schedule.unroll} + stashed) * {self.team}")
        values = values_at(body, self.node, turn_points(body, self.node, schedule, "item", turn, ["present"]))
        self._supply_totals(values)
        yield values
        there = f"member + ({schedule.unroll} + stashed) * {self.team} < {schedule.turns(self.node)}"
        head = f"for (Index stashed = 0; stashed < {schedule.stashed}; ++stashed) if ({there}) {{"
        self.body.lines += [head, *(f"    {line}" for line in body.lines), "}"]

    def _places(self) -> Iterator[tuple[Load, int, str]]:
        """Each stashed load, its bytes, and where this thread has it. No other thread looks there."""
        schedule, start = self.schedule, self.schedule.totals_bytes
        for load in schedule.stash:
            size = schedule.stash_bytes(load)
            yield load, size, f"{start}u + (u32(stashed) * u32(THREADS) + THREAD) * {size}u"
            start += size * schedule.stashed * schedule.threads

    def _fill_stash(self) -> None:
        if not self.schedule.stashed:
            return
        with self._stashed_turns() as values:
            for load, size, at in self._places():
                data = packed([values.bits(load, k) for k in range(values.points.count)], load.dtype.itemsize)
                values.body.do(f"share{8 * size if size < CHUNK else ''}({at}, {data})")

    def _from_stash(self, values: Values) -> None:
        for load, size, at in self._places():
            data, width = values.body.let(CARRIERS[size], f"shared{8 * size}({at}, 0u)"), load.dtype.itemsize
            values.loaded[load] = [
                partial(element, data, size, byte, width) for byte in range(0, size, width)
            ]

    def _supply_totals(self, values: Values) -> None:
        for (fold, output), total in self.totals.items():
            values.known |= {(fold, lane): total for lane in lanes_of(output, self.outputs, values)}

    def fold(self, number: int, fold: Fold) -> None:
        body = self.body
        for output in range(self.outputs):
            total, name = "", f"total{number}_{output}"
            for values, inside in self.turns:
                total = with_terms(fold, total, values, lanes_of(output, self.outputs, values), inside)
            body.do(f"{scalars.register(fold.dtype)} {name} = {total}")
            if self.schedule.stashed:
                with self._stashed_turns() as values:
                    self._from_stash(values)
                    lanes = lanes_of(output, self.outputs, values)
                    values.body.do(f"{name} = {with_terms(fold, name, values, lanes, ())}")
            body.do(f"{name} = team_total_{number}({name})")
            if self.schedule.blocks > 1:
                self._across_cluster(number, name)
            self.totals[fold, output] = name
        for values, _ in self.turns:
            self._supply_totals(values)

    def _across_cluster(self, number: int, total: str) -> None:
        side = f"{len(self.totals) % 2}u"
        self.body.do("await_starts()")  # Body.do drops it after the first time
        self.body.do(f"exchange(to_bits_{number}({total}), {side})")
        first, *others = (f"from_bits_{number}(exchanged({side}, {k}u))" for k in range(self.schedule.blocks))
        self.body.do(f"{total} = {first}")
        for other in others:
            self.body.do(f"{total} = combine_{number}({total}, {other})")

    def store(self) -> None:
        node = self.node
        if all(axis < len(node.outer) for axis in varying_axes([Load(node.store)])):
            self._store_totals()
            return
        for values, _ in self.turns:
            values.start_loads()
        for values, _ in self.turns:
            store(node, values)
        if self.schedule.stashed:
            with self._stashed_turns() as values:
                self._from_stash(values)
                store(node, values)

    def _store_totals(self) -> None:
        """For a chain that ends in one value for each row."""
        body, node = self.body, self.node
        first = body.all_of(["present", "member == 0"])
        values = values_at(body, node, turn_points(body, node, self.schedule, "item", None, first))
        for fold, output in product(node.folds, range(self.outputs)):
            values.known[fold, output] = self.totals[fold, output]
        store(node, values)


def _shared_by_rows(node: Node) -> list[Expr]:
    """Loads that no fold needs and that the cache holds, such as a scale. They wait, to save registers."""
    folded, rank = walk(node.folds), len(node.outer)
    loads = (expr for expr in node.exprs if isinstance(expr, Load) and expr not in folded)
    return [load for load in loads if all(axis >= rank for axis in varying_axes([load]))]
