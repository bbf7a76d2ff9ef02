"""A repeated call on arrays that are used in place, as a few lines of Python written for its key.

A call of a few microseconds has no time for loops over its arguments. For `add(a, b)` the lines are:

    try:
        <return look_up(args, kwargs) unless the arguments have this key>
        p0 = a0.data_ptr()
        p1 = a1.data_ptr()
    ...
    r0 = allocate()
    p2 = r0.data_ptr()
    lie = (p0 & 15, p1 & 15, p2 & 15)
    prepared = known(lie) or learn(lie, p0, p1, p2)
    prepared.launch([0, 0, 0, 0, faults, p0, p1, p2], stream())
    return r0

Anything unusual goes to Binding.run, the general way. No text of the caller's enters the source.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from raster.codegen.kernel import ARENA, FAULTS, FIRST_ARGUMENT
from raster.devices.registry import HOSTS, open_device
from raster.ir.dtypes import FLOAT32, FLOAT64
from raster.ir.views import Buffer
from raster.runtime.aliasing import placements
from raster.runtime.arguments import scalar_array
from raster.runtime.binding import Args, Binding, Kwargs, Span
from raster.runtime.bounded import Bounded
from raster.runtime.faults import faults_of
from raster.runtime.keys import PLAIN, Keys, Path, fetch, names_key
from raster.runtime.kinds import Kind, kind_of_array
from raster.runtime.operands import Operand
from raster.runtime.prepared import Prepared
from raster.runtime.runner import bits_at, temporary
from raster.runtime.streams import stream_kinds

Entry = Callable[[Args, Kwargs], Any]

_MAX_PAIRS = 2048  # of arrays that might overlap; beyond that, sorting their ranges is quicker
_LIES = 64  # alignments and overlaps kept for each key


class Entries(NamedTuple):
    direct: Entry  # for arguments that are known to have the key
    guarded: Entry  # for any: it passes those with another key to `look_up`


def entries(binding: Binding, keys: Keys, args: Args, kwargs: Kwargs, look_up: Entry) -> Entries:
    """The arguments are checked here, once: all that can be wrong with them is in their key."""
    operands = binding.gather(args, kwargs, binding.allocate())
    if not _suits(binding, operands):
        return Entries(binding.run, look_up)
    writer = _Writer(binding, keys, operands, args, kwargs)
    code = _compiled(writer.source())  # which adds to the scope
    scope = writer.scope | {"look_up": look_up, "general": binding.run}
    exec(code, scope)
    return Entries(scope["direct"], scope["guarded"])


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<raster call>", "exec")


def _suits(binding: Binding, operands: Sequence[Operand]) -> bool:
    """Whether nothing needs staging or borrowing."""
    written, on_host = binding.runner.written, binding.device in HOSTS
    ours, buffers = binding.recipe.results.keys() | binding.constants.keys(), binding.runner.program.arguments
    given = [writes for buffer, writes in zip(buffers, written, strict=True) if buffer.name not in ours]
    if binding.device == "reference" or not binding.kind.address or sum(given) * len(given) > _MAX_PAIRS:
        return False
    return all(
        (operand.kind is None or operand.kind.address)
        and (operand.on_host == on_host or (operand.size == 1 and not writes))
        for operand, writes in zip(operands, written, strict=True)
    )


class _Writer:
    """Values go into `scope` under made-up names, so calls of the same form share their compiled code."""

    def __init__(
        self, binding: Binding, keys: Keys, operands: Sequence[Operand], args: Args, kwargs: Kwargs
    ) -> None:
        self.binding, self.keys, self.args, self.kwargs = binding, keys, args, kwargs
        self.operands = [operand._replace(owner=None) for operand in operands]
        self.buffers, self.written = binding.runner.program.arguments, binding.runner.written
        self.results = {name: f"r{i}" for i, name in enumerate(binding.recipe.results)}
        self.scope: dict[str, Any] = {}
        self.locals: dict[Path, str] = {}
        self.fetches: list[str] = []
        self.guards: list[str] = []
        self.given: dict[Kind, dict[str, Any]] = {}
        self._unpack(args, "args", ())
        self._unpack(kwargs, "kwargs", ())
        for kind, arrays in self.given.items():
            self._guard_arrays(kind, arrays)
        # For each of the program's arguments, the variable that holds its array or scalar.
        self.values = [self._value(buffer) for buffer in self.buffers]
        self.arrays = [i for i, operand in enumerate(operands) if operand.kind]
        self.body = self._body()

    def source(self) -> str:
        given = [self._address(i) for i in self.arrays if self.buffers[i].name not in self.results]
        lines = []
        for name, start, otherwise in (
            ("direct", self.fetches, "general"),
            ("guarded", self.guards, "look_up"),
        ):
            lines += [f"def {name}(args, kwargs):", "    try:"]
            lines += [f"        {line}" for line in (*start, *given, "usual = True")]
            lines += ["    except Exception:", "        usual = False"]
            lines += [f"    if not usual: return {otherwise}(args, kwargs)"]
            lines += [f"    {line}" for line in self.body]
        return "\n".join(lines)

    def _name(self, value: Any) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def _unpack(self, value: Any, name: str, path: Path) -> None:
        """Give everything in the call a variable, and test that all but arrays have the same key as now."""
        if kind := kind_of_array(value):
            self.given.setdefault(kind, {})[name] = value
            return
        cls = type(value)
        tests = [f"type({name}) is {self._name(cls)}"] if path else []
        if isinstance(value, dict) and path:
            tests.append(f"{self._name(names_key)}({name}) == {self._name(names_key(value))}")
        elif isinstance(value, dict):  # the keywords
            tests.append(f"tuple({name}) == {self._name(tuple(value))}" if value else f"not {name}")
        elif not isinstance(value, list | tuple) and (key := self.keys.of_value(value)) is not cls:
            by_key = f"{self._name(self.keys.of_value)}({name}) == {self._name(key)}"
            tests.append(f"{name} == {self._name(value)}" if cls in PLAIN else by_key)
        self._guard(" and ".join(tests))
        if isinstance(value, dict | list | tuple):
            items = dict(value.items() if isinstance(value, dict) else enumerate(value))
            for part in items:
                self.locals[*path, part] = f"a{len(self.locals)}"
            inner = [self.locals[*path, part] for part in items]
            if isinstance(value, dict):
                lines = [f"{x} = {name}[{self._name(part)}]" for x, part in zip(inner, items, strict=True)]
            else:  # which tests the length too
                lines = [f"[{', '.join(inner)}] = {name}"]
            self.fetches += lines
            self.guards += lines
            for variable, (part, item) in zip(inner, items.items(), strict=True):
                self._unpack(item, variable, (*path, part))

    def _guard_arrays(self, kind: Kind, arrays: dict[str, Any]) -> None:
        tests, kind_name = [], self._name(kind)
        for name, array in arrays.items():
            cls, *facts = map(self._name, kind.key(array))
            pairs = zip(kind.fact_sources(name, kind_name), facts, strict=True)
            tests += [f"type({name}) is {cls}", *(f"{source} == {fact}" for source, fact in pairs)]
        ways = [tests]
        if quick := kind.quick_test(list(arrays.values())):
            needs = [kind.quick_test_needs.format(name, kind=kind_name) for name in arrays]
            ways.insert(0, [*needs, f"{self._name(quick)}({', '.join(arrays)})"])
        self._guard(" or ".join(map(" and ".join, ways)))

    def _guard(self, test: str) -> None:
        if test:
            self.guards.append(f"if not ({test}): raise LookupError")

    def _value(self, buffer: Buffer) -> str:
        if buffer.name in self.results:
            return self.results[buffer.name]
        if buffer.name in self.binding.constants:
            return self._name(self.binding.constants[buffer.name])
        source = self.binding.recipe.inputs[buffer.name]
        if isinstance(source, Span):
            source = source.path
        return f"{self._name(source)}(args, kwargs)" if callable(source) else self.locals[tuple(source)]

    def _address(self, i: int) -> str:
        kind = self.operands[i].kind
        assert kind and kind.address
        source = self.binding.recipe.inputs.get(self.buffers[i].name)
        shift = f" + {self._name(source.start)}" if isinstance(source, Span) else ""
        return f"p{i} = {kind.address.format(self.values[i], kind=self._name(kind))}{shift}"

    def _body(self) -> list[str]:
        binding, gpu = self.binding, self.binding.device not in HOSTS
        faults = faults_of(binding.device)
        lines = [f"if {self._name(faults)}.pending[0]: return general(args, kwargs)"] if gpu else []
        if self.results:
            lines += ["try:"]
            lines += [f"    r{i} = {self._name(make)}()" for i, make in enumerate(binding.allocators)]
            lines += [f"except {self._name(binding.kind.out_of_memory)}:"]
            lines += [f"    {' = '.join(self.results.values())} = None", "    return general(args, kwargs)"]
        lines += [self._address(i) for i in self.arrays if self.buffers[i].name in self.results]
        plans = _Plans(binding, self.operands, self.arrays)
        addresses = "".join(f", p{i}" for i in self.arrays)
        lines += [
            f"lie = ({''.join(f'{part}, ' for part in self._lie())})",
            f"prepared = {self._name(plans.known.get)}(lie) or {self._name(plans.learn)}(lie{addresses})",
            "if prepared is None: return general(args, kwargs)",
            f"{self._name(binding.runner)}.latest = prepared",
        ]
        slots = ["0"] * FIRST_ARGUMENT + [self._slot(i) for i in range(len(self.buffers))]
        slots[FAULTS] = self._name(faults.address)
        return [*lines, f"slots = [{', '.join(slots)}]", *self._launch(gpu), f"return {self._returned()}"]

    def _lie(self) -> list[str]:
        """What the plan depends on in the addresses: their alignment, and the distance where two overlap."""
        moving = [i for i in self.arrays if self.buffers[i].name not in self.binding.constants]
        filled = [i for i in moving if self.operands[i].size]
        parts = [f"p{i} & 15 if p{i} else None" for i in filled]
        # Results and constants are the engine's own memory, which overlaps nothing.
        given = [i for i in filled if self.buffers[i].name not in self.results]
        spans = {i: self.operands[i]._replace(address=0).reach for i in given}
        for i in filter(self.written.__getitem__, given):
            for j in given:
                if j > i or not self.written[j]:
                    low, high = self._name(spans[j][0] - spans[i][1]), self._name(spans[j][1] - spans[i][0])
                    parts.append(f"d if {low} < (d := p{i} - p{j}) < {high} else None")
        return parts

    def _slot(self, i: int) -> str:
        operand, buffer = self.operands[i], self.buffers[i]
        if operand.kind is None:
            source = self.binding.recipe.inputs[buffer.name]
            is_float = isinstance(source, tuple) and type(fetch(self.args, self.kwargs, source)) is float
            return f"{self._name(_scalar_packer(buffer, is_float))}({self.values[i]})"
        if _by_value(operand, self.written[i]):
            return f"{self._name(bits_at)}(p{i}, {operand.dtype.itemsize})"
        return f"p{i}"

    def _launch(self, gpu: bool) -> list[str]:
        name, device = self.binding.device, open_device(self.binding.device)
        kinds = stream_kinds(self.operands)
        leader = kinds[0] if kinds and kinds[0].has_streams else None
        lines = [
            "if prepared.scratch_bytes:",
            f"    arena, slots[{ARENA}] = {self._name(temporary)}"
            f"({self._name(name)}, {self._name(leader)}, prepared.scratch_bytes)",
        ]
        for operand, buffer, value in zip(self.operands, self.buffers, self.values, strict=True):
            changed = buffer.name in self.binding.runner.program.written and buffer.name not in self.results
            if changed and operand.kind and operand.kind.on_write:
                lines.append(f"{self._name(operand.kind.on_write)}({value})")
        if not gpu:
            return [*lines, "prepared.run_on_host(slots, 0)"]
        if leader is None:
            return [*lines, "prepared.launch(slots, 0)", f"{self._name(device.flush)}()"]
        order = self._name(device.order)  # type: ignore[attr-defined]
        lines += [f"s{i} = {self._name(kind.stream_getter(name))}()" for i, kind in enumerate(kinds)]
        lines += [f"if s{i} != s0: {order}(s{i}, s0)" for i in range(1, len(kinds))]
        lines += ["prepared.launch(slots, s0)"]
        return lines + [f"if s{i} != s0: {order}(s0, s{i})" for i in range(1, len(kinds))]

    def _returned(self) -> str:
        finish, results = self.binding.recipe.finish, list(self.results.values())
        if finish is not None:
            return f"{self._name(finish)}(args, kwargs, ({''.join(f'{result}, ' for result in results)}))"
        return results[0] if results else "None"


def _by_value(operand: Operand, written: bool) -> bool:
    return operand.on_host and operand.size == 1 and not written


class _Plans:
    """The plans of one key, by how its arrays lie."""

    def __init__(self, binding: Binding, operands: Sequence[Operand], arrays: Sequence[int]) -> None:
        self.runner, self.device, self.operands, self.arrays = (
            binding.runner,
            binding.device,
            operands,
            arrays,
        )
        self.known: Bounded[Any, Prepared] = Bounded(_LIES)

    def learn(self, lie: Any, *addresses: int) -> Prepared | None:
        """None if arrays at these addresses need the general way."""
        operands = [operand._replace(shape=(), strides=(), address=-16) for operand in self.operands]
        for i, address in zip(self.arrays, addresses, strict=True):
            operands[i] = self.operands[i]._replace(address=address)
        if not all(operand.aligned and (operand.address or not operand.size) for operand in operands):
            return None
        placed = placements(operands, self.runner.written)
        if [p.by_value for p in placed] != list(map(_by_value, operands, self.runner.written)):
            return None
        prepared = self.runner.prepared(self.device, placed)
        if prepared.untuned:
            return None
        prepared.launch  # noqa: B018 - compile now, so that a refusal finds nothing changed
        return self.known.remember(lie, prepared)


def _scalar_packer(buffer: Buffer, is_float: bool) -> Callable[[Any], int]:
    """A function from a scalar to its bits in the buffer's dtype."""

    def convert(value: Any) -> int:
        return int.from_bytes(
            scalar_array(value, buffer.dtype, f"buffer {buffer.name!r}").tobytes(), "little"
        )

    if not is_float or buffer.dtype not in (FLOAT32, FLOAT64):
        return convert
    pack = struct.Struct("<f" if buffer.dtype == FLOAT32 else "<d").pack

    def convert_float(value: float) -> int:
        try:
            return int.from_bytes(pack(value), "little")
        except OverflowError:
            return convert(value)

    return convert_float
