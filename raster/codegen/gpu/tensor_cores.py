"""The generated functions of the tensor-core product."""

from collections.abc import Iterable, Sequence

from raster.codegen.gpu import accesses
from raster.codegen.gpu.bits import CARRIERS, Bits, element, packed
from raster.codegen.gpu.family import store, store_places
from raster.codegen.gpu.points import Coordinates, Points, RunPoints, along_every_axis
from raster.codegen.gpu.text import Body, Row, defines, variable, with_constants
from raster.codegen.gpu.values import Values
from raster.codegen.sources import kernel_file
from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import cost, varying_axes
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, Run
from raster.plan.nodes import Expr, Load, Lookup, Node
from raster.plan.overlap import reach
from raster.plan.products.blocks import reads_of
from raster.plan.products.recognise import Axes, Product, Side
from raster.plan.products.tensor_cores import PER_CHUNK, Operand, TensorTiles
from raster.plan.rewriting import with_replaced
from raster.plan.scratch import temporary

_MARGIN = 3 * PER_CHUNK  # elements by which the window of a chunk may pass the chunk's first element
_LENGTHY = 16  # instructions of epilogue for one element


def tensor_tiles(node: Node, schedule: TensorTiles, row: Row, target: Target) -> str:
    batch = _Batch(schedule, row)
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
    constants = {
        **dict(zip(names, (*shape.subgroups, *shape.fragments, shape.stages), strict=True)),
        **dict(zip(("FRAGMENT_M", "FRAGMENT_N", "FRAGMENT_K"), schedule.fragment[1:4], strict=True)),
        "BFLOAT16": int(schedule.fragment.dtype == "bfloat16"),
        "ROWS": _size(row, product.m),
        "COLUMNS": _size(row, product.n),
        "TERMS": product.k.size,
        "STEADY_END": _steady_end(schedule),
        "ALIGNED": _truth(schedule.a.aligned and schedule.b.aligned),
        "TEAM_BYTES": schedule.team_bytes,
        "STAGE_BYTES": schedule.a.bytes + schedule.b.bytes,
        "STRIP_PITCH": schedule.strip_pitch,
        "VECTOR": schedule.vector,
        "GROUPS": "Index(ARGUMENT(0u))",
        "LAYERS": layers,
        "TOGETHER": min(most, ceil_div(items, schedule.lanes)),
        "RAGGED": _truth(product.m.size % schedule.tile[1] or product.n.size % schedule.tile[2]),
        **dict(zip(("FEW_LAST_ROWS", "FEW_LAST_COLUMNS"), map(int, schedule.thin_edges), strict=True)),
    }
    if schedule.resident:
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


def _size(row: Row, axes: Axes) -> str:
    """The outermost size is an argument, so that a new batch size seldom compiles anything."""
    return row.number(axes.size, "outermost") if 0 in axes.numbers else f"«{axes.size}»"


def _steady_end(schedule: TensorTiles) -> int:
    """The steps before this one are whole, and no window of theirs passes the end of k."""
    margin = 0 if schedule.a.plain and schedule.b.plain else _MARGIN
    return max(schedule.product.k.size - margin, 0) // schedule.tile[3]


class _Batch:
    """What a thread works out once about its product: the coordinates, and the lookups that need no more."""

    def __init__(self, schedule: TensorTiles, row: Row) -> None:
        self.row, self.product, self.teams = row, schedule.product, schedule.tile[0]
        axes = set(self.product.batch.numbers)
        self.lookups = [
            lookup
            for lookup in dict.fromkeys(self.product.node.lookups)
            if varying_axes(filter(None, [lookup.index, lookup.when])) <= axes
        ]

    def coordinates(self, body: Body) -> Coordinates:
        return {
            axis: variable(body.let("Index", f"batch.along{axis}")) for axis in self.product.batch.numbers
        }

    def code(self) -> str:
        body, axes = Body(self.row), self.product.batch
        size = _size(self.row, axes)
        number = body.let("Index", f"min(number, {size} - 1)" if self.teams > 1 else "number")
        found = _neighbours(body, axes, number, 1)[0]
        fields = {"present": ("bool", f"number < {size}" if self.teams > 1 else "true")}
        fields |= {f"along{axis}": ("Index", body.index(at)) for axis, at in found.items()}
        values = Values(body, _points(self.product, [found]), [x.index for x in self.lookups])
        for k, lookup in enumerate(self.lookups):
            position, valid = values.position(lookup, ("batch", k), 0)
            fields |= {f"position{k}": ("Index", position), f"valid{k}": ("bool", valid)}
        for name, (_, value) in fields.items():
            body.do(f"batch.{name} = {value}")
        declared = "".join(f"{kind} {name}; " for name, (kind, _) in fields.items())
        return f"struct Batch {{ {declared}}};\n" + body.function(
            "void open_batch(ROW_PARAMETER, Index number, OUT(Batch) batch)"
        )


class _BatchValues(Values):
    """Takes from the batch the lookups that it has made."""

    def __init__(self, batch: _Batch, body: Body, points: Points, roots: Iterable[Expr]) -> None:
        super().__init__(body, points, roots)
        self._made = batch.lookups

    def position(self, lookup: Lookup, key: object, lane: int) -> tuple[str, str]:
        if lookup not in self._made:
            return super().position(lookup, key, lane)
        k = self._made.index(lookup)
        return self.body.let("Index", f"batch.position{k}"), self.body.let("bool", f"batch.valid{k}")


def _neighbours(body: Body, axes: Axes, position: str, width: int) -> list[Coordinates]:
    """The coordinates of `width` neighbours along the innermost axis. `position` counts such groups."""
    if not axes.numbers:
        return [{}]
    sizes = [*axes.sizes[:-1], ceil_div(axes.sizes[-1], width)]
    *outer, last = body.unravel(variable(body.let("Index", f"Index({position})")), sizes)
    return [dict(zip(axes.numbers, (*outer, last.times(width).plus(k)), strict=True)) for k in range(width)]


def _points(product: Product, lanes: Sequence[Coordinates], active: Sequence[str] = ()) -> Points:
    return Points([along_every_axis(lane, product.node) for lane in lanes], active)


class _RaggedChunk(RunPoints):
    """A chunk that starts inside a run of axes and may overhang its end."""

    def __init__(self, body: Body, product: Product, corner: Coordinates, run: Axes, chunk: str) -> None:
        self.body, self.node, self.corner = body, product.node, along_every_axis(corner, product.node)
        self.run, self.sizes, self.count = Run(run.numbers, PER_CHUNK), list(run.sizes), PER_CHUNK
        self.start = variable(body.let("Index", f"Index({chunk})")).times(PER_CHUNK)
        self.length = body.let("Index", _size(body.row, run))
        self.loose, self.before, self.active = True, False, ()


def _side(name: str, schedule: TensorTiles, batch: _Batch) -> str:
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
        "OUTER": _size(batch.row, outer),
        "SPILLS": _truth(outer.size % extent),
        "COPIED": int(operand.copied),
    }
    code = _loading(schedule, batch, side, operand, outer) + kernel_file("common_kernels/tensor_operand.inc")
    return with_constants(constants, code.replace("SIDE", name))


def _loading(schedule: TensorTiles, batch: _Batch, side: Side, operand: Operand, outer: Axes) -> str:
    product, body = schedule.product, Body(batch.row)
    roles = [(outer, "outer"), (product.k, "k")]
    (across, line), (run, chunk) = roles if operand.along_k else roles[::-1]
    corner = batch.coordinates(body) | _neighbours(body, across, line, 1)[0]
    parameters = "ROW_PARAMETER, Batch batch, Index outer, Index k"
    if operand.copied:
        assert side.access
        first = _points(product, [corner | _neighbours(body, run, chunk, PER_CHUNK)[0]])
        ((offset, valid),) = _BatchValues(batch, body, first, [side.value]).places(side.access)
        body.do(f"found = {valid[0] if valid else 'true'}")
        body.do(f"return {accesses.address(body, side.access, offset)}")
        return body.function(f"u64 source_SIDE({parameters}, OUT(bool) found)")

    if run.sizes[-1] % PER_CHUNK and not operand.plain:
        points: Points = _RaggedChunk(body, product, corner, run, chunk)
    else:
        points = _points(product, [corner | lane for lane in _neighbours(body, run, chunk, PER_CHUNK)])
    if _steady_steps_stay_inside(schedule, side):
        body.away_from_ends = "steady"
    values = _BatchValues(batch, body, points, [side.value])
    values.start_loads()
    body.end_loads()
    body.do(f"return {packed([values.bits(side.value, lane) for lane in range(PER_CHUNK)], 2)}")
    return body.two_functions(
        "Held_SIDE",
        f"void load_SIDE({parameters}, bool steady, {{held}})",
        "Chunk bits_SIDE(ROW_PARAMETER, bool steady, {held})",
    ).replace("OWN(Held_SIDE)", "Held_SIDE")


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


def _item(schedule: TensorTiles, batch: _Batch, body: Body, clamped: bool) -> Points:
    product, active, found = schedule.product, ["present", "batch.present"], []
    for axes, name, extent, width in (
        (product.m, "m", schedule.tile[1], 1),
        (product.n, "n", schedule.tile[2], schedule.vector),
    ):
        position, count = name, f"{_size(batch.row, axes)} / {width}"
        if axes.size % extent:
            position = body.let("Index", f"min({name}, {count} - 1)") if clamped else name
            active.append(f"{name} < {count}")
        found.append(_neighbours(body, axes, position, width))
    (corner,), lanes = found
    return _points(product, [batch.coordinates(body) | corner | lane for lane in lanes], body.all_of(active))


def _totals(body: Body, count: int, width: int) -> list[Bits]:
    """An item's totals, each in a word of the strip: all of it, or the half that lies `shift` bits up."""
    size, found = min(4 * count, CHUNK), []
    for lane in range(count):
        first, byte = divmod(4 * lane, size)
        loaded = body.let(CARRIERS[size], f"shared{8 * size}(at, {first * size}u)")
        word = element(loaded, size, byte, 4)
        found.append(word if width == 4 else Bits(body.let("u32", f"{word.word} >> shift"), alone=False))
    return found


def _epilogue(schedule: TensorTiles, batch: _Batch) -> str:
    body, strip = Body(batch.row), Load(temporary("strip", schedule.total.dtype, ()))
    node = with_replaced(schedule.product.node, schedule.total, strip)
    loads = [expr for expr in node.exprs if isinstance(expr, Load) and expr is not strip]
    # Loads, unlike the store, are made even for an item outside the product.
    values = _BatchValues(batch, body, _item(schedule, batch, body, clamped=bool(loads)), ())
    values.supply(strip, _totals(body, schedule.vector, strip.dtype.itemsize))
    for load in loads:
        values.bits(load, 0)
    store_places(node, values)  # while the batch is at hand
    body.end_loads()
    store(node, values)
    parameters = "ROW_PARAMETER, Batch batch, Index m, Index n, u32 at, u32 shift, bool present"
    return body.two_functions(
        "Held", f"void load_item({parameters}, {{held}})", "void store_item(ROW_PARAMETER, {held})"
    ).replace("OWN(Held)", "Held")
