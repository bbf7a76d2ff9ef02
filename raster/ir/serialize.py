"""Programs to and from JSON. docs/programs.md describes the format; every version stays readable."""

import json
import math
import re
import struct
from dataclasses import MISSING, fields
from functools import cache
from typing import Any

from raster.errors import RasterError
from raster.ir import json_text
from raster.ir.checks import MAX_COMMANDS, MAX_NESTING, MAX_RANK, brief, suggest
from raster.ir.command_base import Source
from raster.ir.commands import Binary, Conv2d, MatMul, Region, Select, Unary
from raster.ir.dtypes import NAMES, SPELLINGS, Scalar
from raster.ir.json_limits import MAX_BUFFERS, check_size
from raster.ir.program import Loop, Program, Step
from raster.ir.tables import DamagedError, at, entries, table
from raster.ir.views import Buffer, Iota, Lookup, View

FORMAT = "raster-program"
VERSION = 1

_STEPS: dict[str, Any] = {k.__name__: k for k in (Region, Unary, Binary, Select, MatMul, Conv2d, Loop)}
_SCALARS = {"bool": bool, "int": int, "float": float}
_NAN_BITS = re.compile(r"nan:([7f]ff[0-9a-f]{13})")
_USUAL_NAN = "7ff8000000000000"


@cache
def _keys(kind: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A record's keys are its fields: those without a default, then those with one."""
    saved = [field for field in fields(kind) if field.compare]
    required = tuple(field.name for field in saved if field.default is MISSING)
    return required, tuple(field.name for field in saved if field.name not in required)


def to_json(program: Program) -> str:
    """One line for each buffer and each command."""
    buffers = [json.dumps({**_fields(buffer), "dtype": NAMES[buffer.dtype]}) for buffer in program.buffers]
    steps = [_step_text(step) for step in program.steps]
    text = (
        f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n'
        f'  "buffers": {_lines(buffers, "  ")},\n  "steps": {_lines(steps, "  ")}\n}}\n'
    )
    check_size(len(text))  # what could not be read back is not written
    return text


def _lines(items: list[str], margin: str) -> str:
    return "[" + ",".join(f"\n{margin}  {item}" for item in items) + f"\n{margin}]" if items else "[]"


def _step_text(step: Step) -> str:
    data = {"type": type(step).__name__, **_fields(step)}
    if isinstance(step, Loop):
        commands = _lines([_step_text(command) for command in data.pop("commands")], "    ")
        return f'{json.dumps(data, default=_plain)[:-1]}, "commands": {commands}}}'
    for name in step.source_fields:
        if isinstance(data.get(name), Scalar):
            data[name] = {type(data[name]).__name__: _spell_scalar(data[name])}
    return json.dumps(data, default=_plain)


def _fields(record: Any) -> dict[str, Any]:
    """Those that differ from their defaults."""
    values = ((field, getattr(record, field.name)) for field in fields(record) if field.compare)
    return {field.name: value for field, value in values if value != field.default}


def _plain(part: Buffer | View | Lookup | Iota | Program) -> Any:
    if isinstance(part, Program):  # the definition of a registered op
        return json.loads(to_json(part))
    if isinstance(part, Buffer):
        return part.name
    return {"iota": _fields(part)} if isinstance(part, Iota) else _fields(part)


def _spell_scalar(value: Scalar) -> Scalar | str:
    if not isinstance(value, float) or math.isfinite(value):
        return value
    bits = struct.pack(">d", value).hex()
    return str(value) if math.isinf(value) or bits == _USUAL_NAN else f"nan:{bits}"


def from_json(text: str | bytes) -> Program:
    return _program(json_text.parse(text), _Reader())


def _program(data: Any, reader: "_Reader") -> Program:
    _check_version(data)
    data = table(data, "the program", ("format", "version", "buffers", "steps"))
    for value, path in entries(data["buffers"], "buffers", MAX_BUFFERS):
        reader.declare(value, path)
    steps = entries(data["steps"], "steps")
    _check_command_count([value for value, _ in steps])
    return Program([reader.step(value, path) for value, path in steps])


def _check_version(data: Any) -> None:
    # Before the keys, because a newer version may have others.
    if not isinstance(data, dict) or data.get("format", FORMAT) != FORMAT:
        raise DamagedError(f'this JSON is not a raster program, which is an object with "format": "{FORMAT}"')
    version = data.get("version", VERSION)
    if type(version) is not int or version < 1:
        raise DamagedError(f"version: expected a positive integer, not {brief(version)}")
    if version > VERSION:
        raise DamagedError(
            f"the program has the newer format version {brief(version)}; this release reads {VERSION}, so "
            "upgrade rasterloop"
        )


def _check_command_count(steps: list[Any]) -> None:
    bodies = (step.get("commands") if isinstance(step, dict) else None for step in steps)
    total = sum(len(body) if isinstance(body, list) else 1 for body in bodies)
    if total > MAX_COMMANDS:
        raise DamagedError(f"steps: there are {total:,} commands; the limit is {MAX_COMMANDS:,}")


class _Reader:
    def __init__(self, in_definition: bool = False) -> None:
        self.in_definition = in_definition
        self.buffers: dict[str, Buffer] = {}

    def declare(self, value: Any, path: str) -> None:
        data = table(value, path, *_keys(Buffer))
        if data["dtype"] not in SPELLINGS:  # NumPy would also take "l", whose width varies
            hint = suggest(data["dtype"], SPELLINGS)
            raise DamagedError(f"{path}: unknown dtype {brief(data['dtype'])}{hint}")
        with at(path):
            buffer = Buffer(**data)
        if buffer.name in self.buffers:
            raise DamagedError(f"{path}: a second buffer is named {brief(buffer.name)}")
        self.buffers[buffer.name] = buffer

    def step(self, value: Any, path: str, in_loop: bool = False) -> Any:
        if not isinstance(value, dict) or "type" not in value:
            any_key = tuple(key for kind in _STEPS.values() for keys in _keys(kind) for key in keys)
            table(value, path, ("type",), any_key)  # refuses it, and tells a misspelt key from a missing one
        name = value["type"]
        if not isinstance(name, str) or name not in _STEPS:
            raise DamagedError(f"{path}: unknown type {brief(name)}{suggest(name, _STEPS)}")
        kind = _STEPS[name]
        data = table({key: value[key] for key in value if key != "type"}, path, *_keys(kind))
        if kind is not Loop:
            self._read_operands(data, path, kind.source_fields)
        elif in_loop:
            raise DamagedError(f"{path}: loops do not nest")
        else:
            self._read_loop(data, path)
        with at(path):
            return kind(**data)

    def _read_loop(self, data: dict[str, Any], path: str) -> None:
        commands = entries(data["commands"], f"{path}.commands")
        data["commands"] = [self.step(*entry, in_loop=True) for entry in commands]
        if data.get("limit") is not None:
            data["limit"] = self.view(data["limit"], f"{path}.limit")

    def _read_operands(self, data: dict[str, Any], path: str, sources: tuple[str, ...]) -> None:
        data["dst"] = self.view(data["dst"], f"{path}.dst")
        for name in sources:
            if data.get(name) is not None:
                data[name] = self.source(data[name], f"{path}.{name}")
        if data.get("definition") is not None:
            if self.in_definition:
                raise DamagedError(f"{path}: definitions do not nest")
            try:
                data["definition"] = _program(data["definition"], _Reader(in_definition=True))
            except RasterError as error:
                raise DamagedError(f"{path}.definition: {error}") from None

    def source(self, value: Any, path: str) -> Source:
        if isinstance(value, Scalar):
            spelling = json.dumps({type(value).__name__: value})
            raise DamagedError(f"{path}: a scalar is written with its type, as in {spelling}")
        if not isinstance(value, dict) or len(value) != 1:
            return self.view(value, path)
        [(key, inner)] = table(value, path, (), ("iota", *_SCALARS, *_keys(View)[0])).items()
        if key == "iota":
            with at(f"{path}.iota"):
                return Iota(**table(inner, f"{path}.iota", *_keys(Iota)))
        return _scalar(key, inner, path) if key in _SCALARS else self.view(value, path)

    def view(self, value: Any, path: str, depth: int = 0) -> View:
        if depth > MAX_NESTING:
            raise DamagedError(f"{path}: lookups are nested deeper than the limit of {MAX_NESTING}")
        data = table(value, path, *_keys(View))
        name = data["buffer"]
        if not isinstance(name, str) or name not in self.buffers:
            raise DamagedError(f"{path}: no buffer is named {brief(name)}{suggest(name, self.buffers)}")
        data["buffer"] = self.buffers[name]
        if "lookups" in data:
            lookups = entries(data["lookups"], f"{path}.lookups", MAX_RANK)
            data["lookups"] = [self.lookup(*entry, depth) for entry in lookups]
        with at(path):
            return View(**data)

    def lookup(self, value: Any, path: str, depth: int) -> Lookup:
        data = table(value, path, *_keys(Lookup))
        data["indices"] = self.view(data["indices"], f"{path}.indices", depth + 1)
        with at(path):
            return Lookup(**data)


def _scalar(kind: str, value: Any, path: str) -> Scalar:
    if type(value) is _SCALARS[kind]:
        return value  # type: ignore[return-value]
    if kind == "float" and type(value) is int and value.bit_length() < 1024:
        return float(value)  # many tools rewrite 1.0 as 1
    if kind == "float" and isinstance(value, str):
        if value in ("inf", "-inf"):
            return float(value)
        if match := _NAN_BITS.fullmatch(f"nan:{_USUAL_NAN}" if value == "nan" else value):
            number: float = struct.unpack(">d", bytes.fromhex(match[1]))[0]
            return number
    raise DamagedError(f"{path}: {brief(value)} is not a valid {kind}")
