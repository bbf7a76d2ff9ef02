"""The generated functions of the tensor-core product."""

from raster.codegen.gpu import accesses
from raster.codegen.gpu.bits import CARRIERS, Bits, element, packed
from raster.codegen.gpu.family import store, store_places
from raster.codegen.gpu.points import Coordinates, Points, RunPoints, along_every_axis
from raster.codegen.gpu.tensor_batches import Batch, BatchValues, neighbours, points_of, size_of
from raster.codegen.gpu.text import Body, Row, defines, variable, with_constants
from raster.codegen.sources import kernel_file
from raster.ir.dtypes import NAMES
from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import cost
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, Run
from raster.plan.nodes import Apply, Expr, Load, Node
from raster.plan.overlap import reach
from raster.plan.products.blocks import reads_of
from raster.plan.products.operands import PER_CHUNK, Operand
from raster.plan.products.recognise import Axes, Product, Side
from raster.plan.products.tensor_cores import TensorTiles
from raster.plan.rewriting import with_replaced
from raster.plan.scratch import temporary

_MARGIN = 3 * PER_CHUNK  # elements by which the window of a chunk may pass the chunk's first element
_LENGTHY = 16  # instructions of epilogue for one element


def tensor_tiles(node: Node, schedule: TensorTiles, row: Row, target: Target) -> str:
    batch = Batch(schedule, row)
    return (
        defines(_constants(node, schedule, row, target))
        + kernel_file("cuda_kernels/fragments.cuh" if target.kind == "cuda" else "vk_kernels/fragments.glsl")
        + kernel_file("common_kernels/tensor_team.inc")
        + batch.code()
        + _side("a", schedule, batch)
        + _side("b", schedule, batch)
        + _epilogue(schedule, batch)
        + kernel_file("common_kernels/tensor_results.inc")
        + kernel_file("common_kernels/tensor_product.inc")
        + kernel_file(f"common_kernels/tensor_{schedule.loop}.inc")
    )


def _constants(node: Node, schedule: TensorTiles, row: Row, target: Target) -> dict[str, object]:
    product, shape = schedule.product, schedule.shape
    names = ("TEAMS", "DOWN", "ACROSS", "M_FRAGMENTS", "N_FRAGMENTS", "K_FRAGMENTS", "STAGES")
    items = schedule.fragment.m * shape.fragments[1] * schedule.fragment.n // schedule.vector
    layers = 4 // schedule.total.dtype.itemsize
    most = 1 if cost(node.exprs) > _LENGTHY else 4 if schedule.vector > 2 else 8
    ragged = product.m.size % schedule.tile[1] or product.n.size % schedule.tile[2]
    constants = {
        **dict(zip(names, (*shape.subgroups, *shape.fragments, shape.stages), strict=True)),
        **dict(zip(("FRAGMENT_M", "FRAGMENT_N", "FRAGMENT_K"), schedule.fragment[1:4], strict=True)),
        "BFLOAT16": int(schedule.fragment.dtype == "bfloat16"),
        "ROWS": size_of(row, product.m),
        "COLUMNS": size_of(row, product.n),
        "TERMS": product.k.size,
        "STEADY_END": _steady_end(schedule),
        "ALIGNED": _truth(schedule.a.grain and schedule.b.grain),
        "TEAM_BYTES": schedule.team_bytes,
        "STAGE_BYTES": schedule.a.bytes + schedule.b.bytes,
        "STRIP_PITCH": schedule.strip_pitch,
        "VECTOR": schedule.vector,
        "GROUPS": "Index(ARGUMENT(0u))",
        "LAYERS": layers,
        "TOGETHER": min(most, ceil_div(items, schedule.lanes)),
        "RAGGED": _truth(ragged),
        # Under Vulkan, a test for each single element costs more than a second copy of the code.
        "TESTS_WHOLE_STRIPS": _truth(ragged and schedule.vector == 1 and target.kind != "cuda"),
        **dict(zip(("FEW_LAST_ROWS", "FEW_LAST_COLUMNS"), map(int, schedule.thin_edges), strict=True)),
    }
    if schedule.resident or shape.overlapped:
        constants["TILES"] = row.number(schedule.tiles, "tiles")
    if layers == 2:
        constants["ROUND_TWO"] = _rounding(schedule.fragment.dtype == "bfloat16", target)
    return constants


def _rounding(to_bfloat16: bool, target: Target) -> str:
    """What the fragments file rounds two sums with: a PTX type, or a GLSL function."""
    if target.kind == "cuda":
        return '"bf16x2"' if to_bfloat16 else '"f16x2"'
    return "round_two_bf16" if to_bfloat16 else "encode_two_f16"


def _truth(condition: object) -> str:
    return "true" if condition else "false"


def _steady_end(schedule: TensorTiles) -> int:
    """The steps before this one are whole, and no window of theirs passes the end of k."""
    margin = 0 if schedule.a.plain and schedule.b.plain else _MARGIN
    return max(schedule.product.k.size - margin, 0) // schedule.tile[3]


class _RaggedChunk(RunPoints):
    """A chunk that starts inside a run of axes and may overhang its end."""

    def __init__(self, body: Body, product: Product, corner: Coordinates, run: Axes, chunk: str) -> None:
        self.body, self.node, self.corner = body, product.node, along_every_axis(corner, product.node)
        self.run, self.sizes, self.count = Run(run.numbers, PER_CHUNK), list(run.sizes), PER_CHUNK
        self.start = variable(body.let("Index", f"Index({chunk})")).times(PER_CHUNK)
        self.length = body.let("Index", size_of(body.row, run))
        self.loose, self.before, self.active = True, False, ()


def _side(name: str, schedule: TensorTiles, batch: Batch) -> str:
    product, (_, rows, columns, _) = schedule.product, schedule.tile
    side, operand, outer, extent = {
        "a": (product.a, schedule.a, product.m, rows),
        "b": (product.b, schedule.b, product.n, columns),
    }[name]
    constants = {
        "ALONG_K": int(operand.along_k),
        "LINES": operand.lines,
        "LINE_CHUNKS": operand.length // PER_CHUNK,
        "PITCH": operand.pitch,
        "START": 0 if name == "a" else schedule.a.bytes,
        "TURNS": operand.turns(schedule.team),
        "OUTER": size_of(batch.row, outer),
        "SPILLS": _truth(outer.size % extent),
        "COPIED": int(operand.copied),
    }
    code = _loading(schedule, batch, side, operand, outer) + kernel_file("common_kernels/tensor_operand.inc")
    return with_constants(constants, code.replace("SIDE", name))


def _loading(schedule: TensorTiles, batch: Batch, side: Side, operand: Operand, outer: Axes) -> str:
    product, body = schedule.product, Body(batch.row)
    roles = [(outer, "outer"), (product.k, "k")]
    (across, line), (run, chunk) = roles if operand.along_k else roles[::-1]
    corner = batch.coordinates(body) | neighbours(body, across, line, 1)[0]
    parameters = "ROW_PARAMETER, Batch batch, Index outer, Index k"
    if operand.copied:
        assert side.access
        first = points_of(product, [corner | neighbours(body, run, chunk, PER_CHUNK)[0]])
        ((offset, valid),) = BatchValues(batch, body, first, [side.value]).places(side.access)
        body.do(f"found = {valid[0] if valid else 'true'}")
        body.do(f"return {accesses.address(body, side.access, offset)}")
        return body.function(f"u64 source_SIDE({parameters}, OUT(bool) found)")

    if 0 < operand.grain < PER_CHUNK:
        points = points_of(product, [corner | lane for lane in _in_grains(body, run, chunk, operand)])
    elif run.sizes[-1] % PER_CHUNK and not operand.plain:
        points = _RaggedChunk(body, product, corner, run, chunk)
    else:
        points = points_of(product, [corner | lane for lane in neighbours(body, run, chunk, PER_CHUNK)])
    if _steady_steps_stay_inside(schedule, side):
        body.away_from_ends = "steady"
    values = BatchValues(batch, body, points, [side.value])
    values.start_loads()
    body.end_loads()
    body.do(f"return {packed([values.bits(side.value, lane) for lane in range(PER_CHUNK)], 2)}")
    return body.two_functions(
        "Held_SIDE",
        f"void load_SIDE({parameters}, bool steady, {{held}})",
        "Chunk bits_SIDE(ROW_PARAMETER, bool steady, {held})",
    ).replace("OWN(Held_SIDE)", "Held_SIDE")


def _in_grains(body: Body, run: Axes, chunk: str, operand: Operand) -> list[Coordinates]:
    """The lanes of a chunk that takes several loads. One past the end of the line repeats the last."""
    loads, lanes = PER_CHUNK // operand.grain, []
    for load in range(loads):
        number = f"{chunk} * {loads} + {load}"
        if load and run.size % PER_CHUNK:
            inside = f"min({number}, {size_of(body.row, run)} / {operand.grain} - 1)"
            number = f"steady ? {number} : {inside}" if operand.along_k else inside
        lanes += neighbours(body, run, number, operand.grain)
    return lanes


def _steady_steps_stay_inside(schedule: TensorTiles, side: Side) -> bool:
    """Whether no window that a steady step loads can leave its buffer. The first step is never steady."""
    product, depth = schedule.product, schedule.tile[3]
    if len(product.k.numbers) > 1 or _steady_end(schedule) < 2:
        return False
    sizes = (*product.node.outer, (_steady_end(schedule) - 1) * depth)
    for access in reads_of(side):
        low, high = reach(access._replace(offset=access.offset + depth * access.strides[-1]), sizes)
        margin = PER_CHUNK + 2 * CHUNK // access.storage.dtype.itemsize
        inside = access.storage.low + margin <= low and high + margin <= access.storage.high
        if access.step or access.layout or not inside:
            return False
    return True


def _item(schedule: TensorTiles, batch: Batch, body: Body, clamped: bool) -> Points:
    product, active, found = schedule.product, ["present", "batch.present"], []
    for axes, name, extent, width in (
        (product.m, "m", schedule.tile[1], 1),
        (product.n, "n", schedule.tile[2], schedule.vector),
    ):
        position, count = name, f"{size_of(batch.row, axes)} / {width}"
        if axes.size % extent:
            position = body.let("Index", f"min({name}, {count} - 1)") if clamped else name
            active.append(f"(inside || {name} < {count})")
        found.append(neighbours(body, axes, position, width))
    (corner,), lanes = found
    return points_of(
        product, [batch.coordinates(body) | corner | lane for lane in lanes], body.all_of(active)
    )


def _totals(body: Body, count: int, width: int) -> list[Bits]:
    """An item's totals, each in a word of the strip: all of it, or the half that lies `shift` bits up."""
    size, found = min(4 * count, CHUNK), []
    for lane in range(count):
        first, byte = divmod(4 * lane, size)
        loaded = body.let(CARRIERS[size], f"shared{8 * size}(at, {first * size}u)")
        word = element(loaded, size, byte, 4)
        found.append(word if width == 4 else Bits(body.let("u32", f"{word.word} >> shift"), alone=False))
    return found


class _Results(BatchValues):
    """Rounds neighbours to float16 two at a time, which a Vulkan driver does not think of by itself."""

    def bits(self, expr: Expr, lane: int) -> Bits:
        is_computed = isinstance(expr, Apply) and expr.op != "where"
        if not is_computed or NAMES[expr.dtype] != "float16" or self.points.count % 2:
            return super().bits(expr, lane)
        low, high = (self._unrounded(expr, own) for own in (lane & ~1, lane | 1))
        return Bits(self.body.let("u32", f"encode_two_f16({low}, {high})"), lane % 2 * 2, alone=False)


def _epilogue(schedule: TensorTiles, batch: Batch) -> str:
    body, strip = Body(batch.row), Load(temporary("strip", schedule.total.dtype, ()))
    node = with_replaced(schedule.product.node, schedule.total, strip)
    loads = [expr for expr in node.exprs if isinstance(expr, Load) and expr is not strip]
    # Loads, unlike the store, are made even for an item outside the product.
    values = _Results(batch, body, _item(schedule, batch, body, clamped=bool(loads)), ())
    values.supply(strip, _totals(body, schedule.vector, strip.dtype.itemsize))
    for load in loads:
        values.bits(load, 0)
    store_places(node, values)  # while the batch is at hand
    body.end_loads()
    store(node, values)
    parameters = "ROW_PARAMETER, Batch batch, Index m, Index n, u32 at, u32 shift, bool present, bool inside"
    return body.two_functions(
        "Held", f"void load_item({parameters}, {{held}})", "void store_item(ROW_PARAMETER, {held})"
    ).replace("OWN(Held)", "Held")
