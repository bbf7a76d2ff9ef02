"""The generated functions of a sequential loop that is one launch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from raster.codegen import scalars
from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Pending, Place, at_hand
from raster.codegen.gpu.family import family, folded_in, getter
from raster.codegen.gpu.loop_items import Item, block, each_item, each_of, slices_present, team_place
from raster.codegen.gpu.loop_values import Anchors, LoopValues, Phase
from raster.codegen.gpu.text import Affine, Body, Row, conditional, defines, dot, function_text, variable
from raster.codegen.kernel import PART, ZERO, Word
from raster.codegen.sources import kernel_file
from raster.plan.axes import picking
from raster.plan.facts import Target
from raster.plan.launches import Launch, Piece
from raster.plan.loops.batching import over_iterations
from raster.plan.nodes import Access, Fold, Load, Mode, Node
from raster.plan.overlap import memory
from raster.plan.persistent.images import Image
from raster.plan.persistent.schedule import BARRIER_BYTES, Carried
from raster.plan.persistent.team import Kind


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
        position, timed(node), replace(schedule, changing=changing, held=held, fetched=fetched), node
    )


def carried(launch: Launch, row: Row, target: Target) -> str:
    printer = _Printer(launch, row)
    team, chip = printer.team, printer.chip
    count = row.number(launch.count, "iterations") if launch.count > 1 else "Index(1)"
    functions = (
        getter("iteration_count", _within_limit(count, launch, row))
        + getter("part", f"Index({row.word(Word(PART))})" if chip.parts > 1 else "Index(0)")
        + _function(
            "fill_images(ROW_PARAMETER, Index group)", [x for i in chip.images for x in printer.fill(i)]
        )
        + printer.registers("Held", "hold(ROW_PARAMETER, Index group")
        + printer.registers("Fetched", "fetch(ROW_PARAMETER, Index group, Index iteration")
        + _function(
            "iterate(ROW_PARAMETER, Index group, Index iteration, bool is_last, "
            "OWN(Held) held, OWN(Fetched) fetched)",
            list(printer.iterate()),
        )
    )
    constants: dict[str, object] = {
        "BLOCKS": team.blocks,
        "CLUSTERED": int(team.kind is Kind.CLUSTER),
        "THROUGH_MEMORY": int(chip.through_memory),
    }
    files = ["cuda_kernels/loops.cuh" if target.kind == "cuda" else "vk_kernels/loops.glsl"]
    if launch.board:
        constants["BOARDS"] = row.address(launch.board, 0)
        constants |= {"BOARD_BYTES": printer.phases[0].schedule.board_bytes, "BARRIER_BYTES": BARRIER_BYTES}
        files.append("cuda_kernels/grids.cuh")
    steps = row.number(chip.steps, "steps") if chip.parts > 1 else count
    loop = family("loop.inc", functions, STEPS=steps, LIMITED=int(launch.limit is not None))
    return defines(constants) + "".join(map(kernel_file, files)) + loop


def _within_limit(count: str, launch: Launch, row: Row) -> str:
    if launch.limit is None:
        return count
    limit = row.address(launch.limit, 0)
    low, high = f"load32(bare_address({limit}))", f"load32({limit} + u64(4))"
    return f"Index(min(max(i64(join({low}, {high})), i64(0)), i64({count})))"


def _function(signature: str, lines: Sequence[str]) -> str:
    name, parameters = signature.split("(", 1)
    return function_text(f"void OWN({name})({parameters}", lines)


class _Printer:
    def __init__(self, launch: Launch, row: Row) -> None:
        self.row, self.anchors = row, Anchors()
        self.phases = [_phase(position, piece, launch.count) for position, piece in enumerate(launch.pieces)]
        self.team, self.chip = self.phases[0].schedule.team, self.phases[0].schedule.chip
        self.in_registers: dict[int, dict[Load, list[Pending]]] = {
            phase.position: {} for phase in self.phases
        }

    def fill(self, image: Image) -> list[str]:
        """The statements that bring an image into shared memory before the first iteration."""
        if image.fold:
            return []
        body, team, storage = Body(self.row), self.team, image.storage
        member, element = body.unravel(variable("item"), [team.slices, image.span])
        leading, place = team_place(body, team, member)
        offset, valid = dot(leading, image.strides).plus(element), tuple[str, ...]()
        if len(image.strides) > team.depth:  # the last workgroups' units may lie outside the buffer
            node = next(phase.untimed for phase in self.phases if phase.node.store.storage is storage)
            offset = offset.plus(place.times(team.units(node) * image.strides[-1]))
            ends = enumerate((storage.low - image.low, storage.high - image.low))
            low, high = (f"i64({self.row.word(Word(ZERO, end), (storage, 'end', k))})" for k, end in ends)
            valid = body.all_of([f"{low} <= {body.index(offset)} && {body.index(offset)} < {high}"])
        (loaded,) = accesses.load(body, Access(storage, image.low, ()), [Place(offset, valid)])
        bits = loaded()
        at = member.times(image.slice_bytes).plus(element.times(image.width)).plus(image.start)
        for copy in range(0, image.total_bytes, image.copy_bytes):
            for k, word in enumerate(filter(None, [bits.word, bits.high])):
                body.do(f"share32(u32({body.index(at.plus(copy + 4 * k))}), {word})")
        limit = f"{slices_present(team, self.row)} * {image.span}"
        return each_item(limit, team.slices * image.span, team.threads, body.lines)

    def _values(
        self, item: Item, phase: Phase, terms: Sequence[Affine], iteration: bool = True
    ) -> LoopValues:
        """The item's outputs, at each of these positions along the fold axes in turn."""
        points = item.points(variable("iteration") if iteration else Affine(), terms)
        values = LoopValues(item.body, points, phase, self.anchors)
        values.loaded |= self.in_registers[phase.position]
        return values

    def _item(self, phase: Phase, body: Body | None = None) -> Item:
        return Item(body or Body(self.row), phase.untimed, phase.schedule)

    def registers(self, struct: str, signature: str) -> str:
        """A struct of loaded words, and the function that fills it."""
        name, fields, lines = struct.lower(), list[str](), []
        for phase in self.phases:
            loads: Sequence[Load] = getattr(phase.schedule, name)
            if not loads:
                continue
            item, kept = self._item(phase), dict[str, str]()
            steps = range(phase.schedule.share.steps(phase.node.fold_steps))
            values = self._values(item, phase, [item.term(Affine(), k)[0] for k in steps], name != "held")
            values.loaded.clear()
            for load in loads:
                lanes = [values.bits(load, lane) for lane in range(values.points.count)]
                for word in (word for bits in lanes for word in (bits.word, bits.high) if word):
                    if word not in kept:
                        fields.append(f"w{len(fields)}")
                        kept[word] = f"{name}.{fields[-1]}"
                        item.body.do(f"{kept[word]} = {word}")
                moved = (bits._replace(word=kept[bits.word], high=kept.get(bits.high, "")) for bits in lanes)
                self.in_registers[phase.position][load] = list(map(at_hand, moved))
            lines += each_of(phase.untimed, phase.schedule, self.row, item.body.lines, once=True)
        declared = f"struct OWN({struct}) {{ u32 {', '.join(fields) or 'nothing'}; }};\n"
        return declared + _function(f"{signature}, OUT(OWN({struct})) {name})", lines)

    def iterate(self) -> Iterator[str]:
        awaited = {image.alternates or 0: image for image in self.chip.images if image.posted}
        for run in _runs(self.phases):
            first, last = run[0], run[-1]
            if first.node.mode is Mode.ORDERED:
                lines = self._ordered(first)
            else:
                lines = self._maps(run) if first.node.is_map else self._fold(first)
            yield from each_of(first.untimed, first.schedule, self.row, lines)
            if last.schedule.barrier:
                yield from (self._received(awaited.pop(k)) for k in sorted(awaited) if k <= last.position)
                yield f"{last.schedule.barrier.name}_BARRIER();"

    def _received(self, image: Image) -> str:
        shape = f"{image.slices}, {image.span * image.width // 4}, {image.slice_bytes}"
        copy = f"{image.start}u + u32((iteration + 1) & 1) * {image.copy_bytes}u"
        return f"receive<{shape}>(BOARD, iteration, {copy}, u32({slices_present(self.team, self.row)}));"

    def _maps(self, run: Sequence[Phase]) -> list[str]:
        """One hands its values to the next in registers, and the stores come last."""
        body, near, far = Body(self.row), list[str](), list[str]()
        stored: dict[Load, list[Pending]] = {}
        for phase in run:
            values = self._values(self._item(phase, body), phase, [Affine()])
            values.loaded |= stored
            bits = values.bits(phase.node.value, 0)
            to_image, to_memory = values.stores([bits])
            near, far = near + to_image, far + to_memory
            stored[Load(phase.node.store)] = [at_hand(bits)]
        return body.lines + near + far

    def _ordered(self, phase: Phase) -> list[str]:
        values = self._values(self._item(phase), phase, [variable("turn")])
        near, far = values.stores([values.bits(phase.node.value, 0)])
        return _turns(phase.node.fold_steps, values.body.lines + near + far)

    def _fold(self, phase: Phase) -> list[str]:
        """Whole chunks in a loop, and then the steps that are left."""
        fold, share, chunk = phase.node.value, phase.schedule.share, phase.schedule.chunk
        assert isinstance(fold, Fold)
        steps, outputs = share.steps(phase.node.fold_steps), range(share.outputs)
        turns = share.full_steps(phase.node.fold_steps) // chunk if chunk < steps else 0
        start = scalars.literal(fold.dtype, fold.start.bits)
        lines = [f"{scalars.register(fold.dtype)} total{output} = {start};" for output in outputs]
        if turns:
            lines += _turns(turns, self._steps(phase, fold, variable("turn").times(chunk), range(chunk)))
        if turns * chunk < steps:
            lines += block("", self._steps(phase, fold, Affine(), range(turns * chunk, steps)))

        finish = self._values(self._item(phase), phase, [Affine()])
        finish.known |= {(fold, output): f"total{output}" for output in outputs}
        near, far = finish.stores([finish.bits(fold, output) for output in outputs])
        return lines + finish.body.lines + near + far

    def _steps(self, phase: Phase, fold: Fold, first: Affine, steps: range) -> list[str]:
        item = self._item(phase)
        terms, doubts = zip(*(item.term(first, step) for step in steps), strict=True)
        values = self._values(item, phase, terms)
        for point in range(values.points.count):
            step, output = divmod(point, phase.schedule.share.outputs)
            total = f"total{output}"
            folded = folded_in(fold, total, values, point)
            item.body.lines.append(conditional(f"{total} = {folded}", [doubts[step]] if doubts[step] else []))
        return item.body.lines


def _turns(count: int, lines: Sequence[str]) -> list[str]:
    return block(f"for (Index turn = Index(0); turn < {count}; ++turn)", lines)


def _runs(phases: Sequence[Phase]) -> list[list[Phase]]:
    runs: list[list[Phase]] = []
    for phase in phases:
        if runs and _continues(runs[-1], phase):
            runs[-1].append(phase)
        else:
            runs.append([phase])
    return runs


def _continues(run: Sequence[Phase], phase: Phase) -> bool:
    """Whether a map reads nothing that the maps before it store, except the very elements that they do."""
    last, node = run[-1], phase.node
    if last.schedule.barrier or not (node.is_map and last.node.is_map and node.sizes == last.node.sizes):
        return False
    team = last.schedule.team
    if list(team.extents(phase.untimed)) != list(team.extents(last.untimed)):
        return False
    for read in node.reads:
        writers = [each.node for each in run if memory(each.node.store.storage) == memory(read.storage)]
        if writers and (writers[-1].store != read or writers[-1].guard or read.lookups):
            return False
    return True
