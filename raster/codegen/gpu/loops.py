"""The generated functions of a sequential loop that is one launch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import cast

from raster.codegen import scalars
from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Pending, Place
from raster.codegen.gpu.bits import Bits
from raster.codegen.gpu.entries import defines
from raster.codegen.gpu.family import family, getter
from raster.codegen.gpu.loop_values import Anchors, LoopValues, Phase, at_hand
from raster.codegen.gpu.points import Points
from raster.codegen.gpu.text import Affine, Body, Row, dot, variable
from raster.codegen.kernel import PART, Word
from raster.codegen.sources import kernel_file
from raster.ir.dtypes import is_float
from raster.plan.axes import picking
from raster.plan.facts import Target
from raster.plan.launches import Launch, Piece
from raster.plan.loops import over_iterations
from raster.plan.nodes import Access, Apply, Expr, Fold, Load, Mode, Node
from raster.plan.overlap import memory
from raster.plan.persistent.images import Image
from raster.plan.persistent.schedule import Carried


def _phase(position: int, piece: Piece, count: int) -> Phase:
    node, schedule = piece
    assert isinstance(schedule, Carried)

    def timed(node: Node) -> Node:
        """In a launch of one iteration the steps stay, for the host to apply."""
        still = picking([None, *range(len(node.sizes))])
        return over_iterations(node, count, {}) if count > 1 else still.node(node, (1, *node.sizes))

    def moved(loads: Sequence[Load]) -> tuple[Load, ...]:
        return tuple(cast(Load, timed(replace(node, value=load)).value) for load in loads)

    changing, held, fetched = map(moved, (schedule.changing, schedule.held, schedule.fetched))
    return Phase(
        position,
        timed(node),
        replace(schedule, changing=changing, held=held, fetched=fetched),
        schedule.items(node),
    )


def carried(launch: Launch, row: Row, target: Target) -> str:
    printer = _Printer(launch, row)
    team, count = printer.team, row.number(launch.count, "iterations") if launch.count > 1 else "Index(1)"
    functions = (
        getter("iteration_count", count)
        + getter("part", f"Index({row.word(Word(PART))})" if team.parts > 1 else "Index(0)")
        + _function(
            "fill_images(ROW_PARAMETER, Index group)", [x for i in team.images for x in printer.fill(i)]
        )
        + printer.registers("Held", "hold(ROW_PARAMETER, Index group")
        + printer.registers("Fetched", "fetch(ROW_PARAMETER, Index group, Index iteration")
        + _function(
            "iterate(ROW_PARAMETER, Index group, Index iteration, bool is_last, "
            "OWN(Held) held, OWN(Fetched) fetched)",
            list(printer.iterate()),
        )
    )
    steps = row.number(team.steps, "steps") if team.parts > 1 else count
    return (
        defines({"BLOCKS": team.blocks, "THROUGH_MEMORY": int(team.through_memory)})
        + kernel_file("cuda_kernels/loops.cuh" if target.kind == "cuda" else "vk_kernels/loops.glsl")
        + family("loop.inc", functions, STEPS=steps)
    )


def _function(signature: str, lines: Sequence[str]) -> str:
    name, parameters = signature.split("(", 1)
    return f"FUNCTION void OWN({name})({parameters} {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def _block(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]


class _Printer:
    def __init__(self, launch: Launch, row: Row) -> None:
        self.row, self.anchors = row, Anchors()
        self.phases = [_phase(position, piece, launch.count) for position, piece in enumerate(launch.pieces)]
        self.team = self.phases[0].schedule.team
        self.in_registers: dict[int, dict[Load, list[Pending]]] = {
            phase.position: {} for phase in self.phases
        }

    def _each_item(self, items: int, lines: Sequence[str]) -> list[str]:
        """The lines, for each of this thread's items. The last workgroup may have fewer slices."""
        team, limit = self.team, str(items)
        if team.slices > 1:
            left = f"{self.row.number(prod(team.axes), 'slices')} - group * {team.slices}"
            limit = f"min({left}, Index({team.slices})) * {items // team.slices}"
        if items > team.threads:
            return _block(f"for (Index item = Index(THREAD); item < {limit}; item += THREADS)", lines)
        return _block(f"if (Index(THREAD) < {limit})", ["Index item = Index(THREAD);", *lines])

    def _located(self, body: Body, counts: Sequence[int]) -> tuple[Affine, list[Affine], list[Affine]]:
        """Of `item`: its slice within the workgroup, that slice's coordinates, and its own among `counts`."""
        team, item, group = self.team, variable("item"), variable("group")
        member, *inner = body.unravel(item, [team.slices, *counts])
        if team.slices == 1:
            member, inner = Affine(), body.unravel(item, counts)
        sizes = [*team.axes, *([team.blocks] if team.blocks > 1 else [])]
        return member, body.unravel(group.times(team.slices).plus(member), sizes), inner

    def fill(self, image: Image) -> list[str]:
        if image.transient:
            return []
        body = Body(self.row)
        member, leading, (element,) = self._located(body, [image.span])
        source = Access(image.storage, image.low, ())
        (loaded,) = accesses.load(body, source, [Place(dot(leading, image.strides).plus(element), ())])
        bits, at = (
            loaded(),
            member.times(image.slice_bytes).plus(element.times(image.width)).plus(image.start),
        )
        for copy in range(0, image.total_bytes(self.team.slices), image.slice_bytes * self.team.slices):
            for k, word in enumerate(filter(None, [bits.word, bits.high])):
                body.do(f"share32(u32({body.index(at.plus(copy + 4 * k))}), {word})")
        return self._each_item(self.team.slices * image.span, body.lines)

    def _values(
        self, body: Body, phase: Phase, steps: Sequence[Affine], iteration: bool = True
    ) -> LoopValues:
        """The item's lanes, at each of these positions along the fold axes in turn."""
        node, lanes = phase.node, phase.schedule.lanes
        counts = list(node.outer[1 + self.team.depth :])
        if lanes > 1:
            counts[-1] //= lanes
        member, leading, inner = self._located(body, counts)
        first = [variable("iteration") if iteration else Affine(), *leading, *inner]
        outer = [[*first[:-1], first[-1].times(lanes).plus(lane)] for lane in range(lanes)]
        folded = [body.unravel(step, node.sizes[len(node.outer) :]) for step in steps]
        points = Points([lane + step for step in folded for lane in outer])
        values = LoopValues(body, points, phase, member, self.anchors)
        if len(steps) == node.fold_steps:
            values.loaded |= self.in_registers[phase.position]
        return values

    def registers(self, struct: str, signature: str) -> str:
        """A struct of loaded words, and the function that fills it."""
        name, fields, lines = struct.lower(), list[str](), []
        for phase in self.phases:
            loads: Sequence[Load] = getattr(phase.schedule, name)
            if not loads:
                continue
            body, kept = Body(self.row), dict[str, str]()
            values = self._values(
                body, phase, [Affine((), k) for k in range(phase.node.fold_steps)], name != "held"
            )
            values.loaded.clear()
            for load in loads:
                lanes = [values.bits(load, lane) for lane in range(values.points.count)]
                for word in (word for bits in lanes for word in (bits.word, bits.high) if word):
                    if word not in kept:
                        fields.append(f"w{len(fields)}")
                        kept[word] = f"{name}.{fields[-1]}"
                        body.do(f"{kept[word]} = {word}")
                moved = (bits._replace(word=kept[bits.word], high=kept.get(bits.high, "")) for bits in lanes)
                self.in_registers[phase.position][load] = list(map(at_hand, moved))
            lines += self._each_item(phase.items, body.lines)
        declared = f"struct OWN({struct}) {{ u32 {', '.join(fields) or 'nothing'}; }};\n"
        return declared + _function(f"{signature}, OUT(OWN({struct})) {name})", lines)

    def iterate(self) -> Iterator[str]:
        for run in _runs(self.phases):
            first, last = run[0], run[-1]
            if first.node.mode is Mode.ORDERED:
                lines = self._ordered(first)
            else:
                lines = self._maps(run) if first.node.is_map else self._fold(first)
            yield from self._each_item(first.items, lines)
            if last.schedule.barrier:
                yield f"{last.schedule.barrier.name}_BARRIER();"

    def _maps(self, run: Sequence[Phase]) -> list[str]:
        """One hands its values to the next in registers, and the stores come last."""
        body, near, far = Body(self.row), list[str](), list[str]()
        stored: dict[Load, list[Pending]] = {}
        for phase in run:
            values = self._values(body, phase, [Affine()])
            values.loaded |= stored
            bits = values.bits(phase.node.value, 0)
            to_image, to_memory = values.stores([bits])
            near, far = near + to_image, far + to_memory
            stored[Load(phase.node.store)] = [at_hand(bits)]
        return body.lines + near + far

    def _ordered(self, phase: Phase) -> list[str]:
        values = self._values(Body(self.row), phase, [variable("turn")])
        near, far = values.stores([values.bits(phase.node.value, 0)])
        return _turns(phase.node.fold_steps, values.body.lines + near + far)

    def _fold(self, phase: Phase) -> list[str]:
        fold, lanes, chunk = phase.node.value, phase.schedule.lanes, phase.schedule.chunk
        assert isinstance(fold, Fold)
        turns = phase.node.fold_steps // chunk
        first = variable("turn").times(chunk) if turns > 1 else Affine()
        terms = self._values(Body(self.row), phase, [first.plus(k) for k in range(chunk)])
        for point in range(terms.points.count):
            total = f"total{point % lanes}"
            folded = _folded(fold, terms, point, total)
            terms.body.lines.append(f"{total} = {folded};")
        start = scalars.literal(fold.dtype, fold.start.bits)
        lines = [f"{scalars.register(fold.dtype)} total{lane} = {start};" for lane in range(lanes)]
        lines += _turns(turns, terms.body.lines)

        finish = self._values(Body(self.row), phase, [Affine()])
        finish.known |= {(fold, lane): f"total{lane}" for lane in range(lanes)}
        results: list[Bits] = [finish.bits(fold, lane) for lane in range(lanes)]
        near, far = finish.stores(results)
        return lines + finish.body.lines + near + far


def _turns(count: int, lines: Sequence[str]) -> list[str]:
    return _block(f"for (Index turn = Index(0); turn < {count}; ++turn)" if count > 1 else "", lines)


def _folded(fold: Fold, values: LoopValues, point: int, total: str) -> str:
    term: Expr = fold.body
    if fold.op == "add" and is_float(fold.dtype) and isinstance(term, Apply) and term.op == "multiply":
        return f"fma({', '.join(values.value(factor, point) for factor in term.args)}, {total})"
    return scalars.apply(fold.op, fold.dtype, [total, values.value(term, point)])


def _runs(phases: Sequence[Phase]) -> list[list[Phase]]:
    runs: list[list[Phase]] = []
    for phase in phases:
        if runs and _continues(runs[-1], phase.node):
            runs[-1].append(phase)
        else:
            runs.append([phase])
    return runs


def _continues(run: Sequence[Phase], node: Node) -> bool:
    """Whether a map reads nothing that the maps before it store, except the very elements that they do."""
    last = run[-1]
    if last.schedule.barrier or not (node.is_map and last.node.is_map and node.sizes == last.node.sizes):
        return False
    for read in node.reads:
        writers = [phase.node for phase in run if memory(phase.node.store.storage) == memory(read.storage)]
        if writers and (writers[-1].store != read or writers[-1].guard or read.lookups):
            return False
    return True
