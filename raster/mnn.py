"""MNN's Raster regions and LoopParam tables, as dicts in MNN's JSON spelling, turned into lists of steps.

Where MNN's CPU backend departs from what a table says, the table wins; docs/mnn.md lists the cases.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raster.errors import RasterTypeError, RasterValueError, UnsupportedError
from raster.ir.bounds import prove_inside, reach
from raster.ir.checks import MAX_COMMANDS, Shape, brief, flag, integer, per_axis, sequence, suggest
from raster.ir.commands import Binary, Command, MatMul, Region, Unary
from raster.ir.coverage import covers
from raster.ir.dtypes import NAMES, is_float
from raster.ir.ops import FOLDS
from raster.ir.program import Loop, Step
from raster.ir.tables import at, entries, table
from raster.ir.views import Buffer, Lookup, View

__all__ = ["loop", "regions"]

# MNN's names in the order of their codes, each with our op where that is not the same name in lower case.
_UNARY = """
    ABS NEG:negative FLOOR CEIL SQUARE SQRT RSQRT EXP LOG SIN COS TAN ASIN ACOS ATAN RECIPROCAL LOG1P
    BNLL:softplus ACOSH SINH ASINH ATANH SIGN ROUND:round_half_away COSH ERF ERFC ERFINV EXPM1 SIGMOID TANH
    HARDSWISH GELU:gelu_tanh GELU_STANDARD:gelu SILU
"""
_BINARY = """
    ADD SUB:subtract MUL:multiply DIV:divide MAX_TEMP:maximum MIN_TEMP:minimum POW REALDIV:divide MINIMUM
    MAXIMUM GREATER GREATER_EQUAL LESS FLOORDIV:floor_divide SquaredDifference:squared_difference EQUAL
    LESS_EQUAL FLOORMOD:remainder 18: MOD:fmod ATAN2 LOGICALOR:logical_or NOTEQUAL:not_equal BITWISE_AND
    BITWISE_OR BITWISE_XOR LOGICALXOR:not_equal LEFTSHIFT:bitwise_left_shift RIGHTSHIFT:bitwise_right_shift
    MUL_SILU:
"""
_ON_INTEGERS = {"divide": "trunc_divide", "fmod": "remainder"}

_LOOP_KEYS = (
    *("tensorNumber", "inputIndexes", "outputIndexes", "loopNumber", "parallel", "commands", "initCommand"),
    *("extraTensorInfos", "inputs", "outputs"),  # these say nothing that the Buffers do not
)
_COMMAND_KEYS = ("op", "size", "view", "steps", "iterIndexes", "fuse")
_PARAMETER_KEYS = {
    "UnaryOp": ("opType", "T", "tableInt8"),
    "BinaryOp": ("opType", "T", "activationType"),
    "MatMul": ("transposeA", "transposeB", "T", "weight", "bias"),
}
_INDEX_LIMIT = 2**31 - 1  # MNN's indices are int32

Table = Mapping[str, Any]
Slots = Mapping[int, Buffer]


def regions(regions: Iterable[Table], buffers: Sequence[Buffer], output: Buffer) -> list[Step]:
    """The steps of a Raster op. Each region copies from `buffers[origin]` into `output`.

    What no region writes is zero. A region with a destination stride of 0 stores the sum along that axis.
    """
    sources = dict(enumerate(_buffers(buffers, "buffers")))
    _buffers([output], "output")
    steps: list[Region] = []
    for value, path in entries(regions, "regions"):
        with at(path):
            steps += _region(table(value, path, ("size", "src", "dst"), ("origin",)), path, sources, output)
    if covers([(x.dst.offset, x.dst.size, x.dst.strides) for x in steps], output.count):
        return [*steps]
    return [Region(output.view(), 0), *steps]


def _region(region: Table, path: str, sources: Slots, output: Buffer) -> list[Region]:
    size = _three(region["size"], "size")
    source = _slot(sources, region.get("origin", 0), "origin")
    dst, src = (
        _view(output, size, region["dst"], f"{path}.dst"),
        _view(source, size, region["src"], f"{path}.src"),
    )
    prove_inside([dst, src], 1)
    totals = dst[tuple(slice(1 if stride == 0 else None) for stride in dst.strides)]
    return [_copy(dst, src)] if totals.size == size else [Region(totals, 0), _copy(dst, src, "add")]


def loop(param: Table, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> list[Step]:
    """The steps of a LoopParam table, or of the While op that holds one: its init commands, then a Loop.

    An index that would take an operand outside its buffer reads zeros or drops the write.
    """
    if isinstance(param, Mapping) and param.get("main_type") == "LoopParam":
        param = param.get("main", {})
    param = table(param, "LoopParam", ("commands",), _LOOP_KEYS)
    inputs, outputs = _buffers(inputs, "inputs"), _buffers(outputs, "outputs")
    with at("LoopParam"):
        slots = _bind(param, inputs, outputs)
        count = integer(param.get("loopNumber", 0), "loopNumber", 0)
        parallel = flag(param.get("parallel", True), "parallel")
    steps: list[Step] = [
        _init(*entry, slots) for entry in entries(param.get("initCommand", []), "initCommand")
    ]
    commands = [_command(*entry, slots, count) for entry in entries(param["commands"], "commands")]
    # `parallel` is MNN's default and is never checked there. Whether it holds of an indexed destination
    # depends on the data, so that promise is not passed on.
    parallel &= not any(command.dst.lookups for command in commands)
    return [*steps, Loop(count, commands, parallel)]


def _bind(param: Table, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Slots:
    slots: dict[int, Buffer] = {}
    for key, buffers in ("inputIndexes", inputs), ("outputIndexes", outputs):
        numbers = [integer(number, path, 0) for number, path in entries(param.get(key, []), key)]
        if len(numbers) != len(buffers):
            raise RasterValueError(f"{key} has {len(numbers)} slots, but {len(buffers)} buffers were given")
        for number, buffer in zip(numbers, buffers, strict=True):
            if slots.setdefault(number, buffer) != buffer:
                raise RasterValueError(f"slot {number} holds both {slots[number].name!r} and {buffer.name!r}")
    if "tensorNumber" in param and max(slots, default=-1) >= integer(param["tensorNumber"], "tensorNumber"):
        raise RasterValueError(f"slot {max(slots, default=0)} is beyond tensorNumber {param['tensorNumber']}")
    return slots


def _init(value: Any, path: str, slots: Slots) -> Region:
    command = table(value, path, ("indexes",), _COMMAND_KEYS)
    with at(path):
        if "op" not in command:
            numbers = sequence(command["indexes"], "indexes", 4)
            return Region(_slot(slots, numbers[0] if numbers else None, "indexes[0]").view(), 0)
        dst, src = _operands({**command, "steps": None, "iterIndexes": None}, path, slots, (2,))
        prove_inside([dst, src], 1)
        return _copy(dst, src)


def _command(value: Any, path: str, slots: Slots, count: int) -> Command:
    command = table(value, path, ("op", "indexes"), _COMMAND_KEYS)
    kind, parameters = _op(command["op"], f"{path}.op")
    with at(path):
        accumulate = _fuse(command.get("fuse", -1), path)
        views = _operands(command, path, slots, {"UnaryOp": (2,), "BinaryOp": (3,), "MatMul": (3, 4)}[kind])
        if kind == "MatMul":
            views = _matrices(views, parameters or {})
        views = _index(views, command.get("iterIndexes"), slots)
        prove_inside(views, count)
        if kind == "MatMul":
            return MatMul(views[0], views[1], views[2], views[3] if views[3:] else None, accumulate)
        if kind == "UnaryOp" and parameters is None:
            return _copy(views[0], views[1], accumulate)
        op = _our_op(_UNARY if kind == "UnaryOp" else _BINARY, (parameters or {}).get("opType", 0), path)
        if kind == "UnaryOp":
            return Unary(op, views[0], views[1], accumulate)
        op = op if is_float(views[1].dtype) else _ON_INTEGERS.get(op, op)
        return Binary(op, views[0], views[1], views[2], accumulate)


def _op(op: Any, path: str) -> tuple[str, Table | None]:
    """The op's type, and its parameter table if it has one."""
    op = table(op, path, ("type",), ("main_type", "main", "name", "defaultDimentionFormat"))
    kind = op["type"]
    if not isinstance(kind, str) or kind not in _PARAMETER_KEYS:
        raise RasterValueError(f"{path}: unknown type {brief(kind)}{suggest(kind, _PARAMETER_KEYS)}")
    if op.get("main") is None:
        return kind, None
    return kind, table(op["main"], f"{path}.main", (), _PARAMETER_KEYS[kind])


def _our_op(names: str, code: Any, path: str) -> str:
    """Our name for one of MNN's ops, given by name or by number."""
    ops = {word.split(":")[0]: word.split(":")[-1].lower() for word in names.split()}
    name = list(ops)[code] if type(code) is int and 0 <= code < len(ops) else code
    if not isinstance(name, str) or name not in ops:
        raise RasterValueError(f"unknown op {brief(code)}{suggest(code, ops)}")
    if not ops[name]:
        raise UnsupportedError(f"{path}: MNN's binary op {name} has no meaning in a loop")
    return ops[name]


def _fuse(code: Any, path: str) -> str | None:
    code = integer(code, "fuse")
    if code < 0:
        return None
    op = _our_op(_BINARY, code, path)
    if op not in FOLDS:
        raise UnsupportedError(f"{path}: fuse {code} folds with {op}; only {', '.join(FOLDS)} can fold")
    return op


def _operands(command: Table, path: str, slots: Slots, allowed: tuple[int, ...]) -> list[View]:
    """The destination and the sources, as they would be without `iterIndexes`."""
    numbers = sequence(command["indexes"], "indexes", MAX_COMMANDS)
    if len(numbers) not in allowed:
        wanted = " or ".join(map(str, allowed))
        raise RasterValueError(f"this op takes {wanted} operands, but indexes has {len(numbers)}")
    size = _three(command.get("size"), "size")
    tables = _per_operand(command.get("view"), "view", len(numbers), None)
    steps = _per_operand(command.get("steps"), "steps", len(numbers), 0)
    return [
        _view(_slot(slots, number, f"indexes[{k}]"), size, tables[k], f"{path}.view[{k}]", steps[k])
        for k, number in enumerate(numbers)
    ]


def _matrices(views: list[View], flags: Table) -> list[View]:
    """C, A, B and the bias as matrices, from views over the axes (rows, summed, columns).

    MNN's CPU takes each as dense and follows the transpose flags, and its recurrent products rely on that:
    their strides are wrong. So strides count only where they agree with the flags, as padded rows do.
    """
    c, a, b = (_axes(view, *axes) for view, axes in zip(views, [(0, 2), (0, 1), (1, 2)], strict=False))
    flip_a, flip_b = (flag(flags.get(key, False), key) for key in ("transposeA", "transposeB"))
    flip_c = c.strides[0] == 1
    if not (_lies_in_rows(a, flip_a) and _lies_in_rows(b, flip_b)):
        a, b = _dense(a, flip_a), _dense(b, flip_b)
    if not _lies_in_rows(c, flip_c):
        c = _dense(c, flip_c)
    return [c, a, b, *(replace(bias, size=c.size[1:], strides=(1,)) for bias in views[3:])]


def _axes(view: View, i: int, j: int) -> View:
    return replace(view, size=(view.size[i], view.size[j]), strides=(view.strides[i], view.strides[j]))


def _lies_in_rows(matrix: View, transposed: bool) -> bool:
    stored = matrix.T if transposed else matrix
    return stored.strides[1] == 1 and stored.strides[0] >= stored.size[1]


def _dense(matrix: View, transposed: bool) -> View:
    return replace(matrix, strides=(1, matrix.size[0]) if transposed else (matrix.size[1], 1))


def _index(views: list[View], iter_indexes: Any, slots: Slots) -> list[View]:
    numbers = _per_operand(iter_indexes, "iterIndexes", len(views), -1)
    return [
        view if integer(number, "iterIndexes") < 0 else _indexed(view, _slot(slots, number, "iterIndexes"))
        for view, number in zip(views, numbers, strict=True)
    ]


def _indexed(view: View, indices: Buffer) -> View:
    """The view moved by `indices[i]` steps instead of `i`, for every index that keeps it in its buffer."""
    low, high = reach(view) or (0, 0)
    room = view.buffer.count - 1 - high if view.step > 0 else low
    # At least 1, so that a box that fits nowhere is refused instead of being skipped every time.
    extent = max(1, room // abs(view.step) + 1) if view.step else _INDEX_LIMIT
    lookup = Lookup(View(indices, (), (), step=1), view.step, extent if view.buffer.count else 0, "skip")
    return replace(view, step=0, lookups=(lookup,))


def _view(buffer: Buffer, size: Shape, value: Any, path: str, step: int = 0) -> View:
    view = table(value, path, ("stride",), ("offset",))
    with at(path):
        return View(buffer, size, _three(view["stride"], "stride"), view.get("offset", 0), step)


def _copy(dst: View, src: View, accumulate: str | None = None) -> Region:
    if dst.dtype != src.dtype:
        raise RasterValueError(
            f"MNN copies bits, but {src.buffer.name!r} is {NAMES[src.dtype]} "
            f"and {dst.buffer.name!r} is {NAMES[dst.dtype]}"
        )
    return Region(dst, src, accumulate)


def _three(values: Any, what: str) -> Shape:
    values = per_axis(values, what)
    if len(values) != 3:
        raise RasterValueError(f"{what} must have 3 entries, but is {list(values)}")
    return values


def _per_operand(values: Any, what: str, count: int, default: Any) -> tuple[Any, ...]:
    values = (default,) * count if values is None else sequence(values, what, MAX_COMMANDS)
    if len(values) != count:
        raise RasterValueError(f"{what} has {len(values)} entries for {count} operands")
    return tuple(values)


def _slot(slots: Slots, number: Any, what: str) -> Buffer:
    if integer(number, what) not in slots:
        raise RasterValueError(f"{what} is {number}, but there are buffers only at {brief(sorted(slots))}")
    return slots[number]


def _buffers(values: Any, what: str) -> tuple[Buffer, ...]:
    buffers = sequence(values, what, MAX_COMMANDS)
    for buffer in buffers:
        if not isinstance(buffer, Buffer):
            raise RasterTypeError(f"{what}: expected a Buffer, not {brief(buffer)}")
    return buffers
