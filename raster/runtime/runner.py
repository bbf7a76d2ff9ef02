"""The general way to run a call: any arrays, any device. fastpath.py is the short cut for repeated ones."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from ctypes import string_at
from functools import cached_property
from typing import Any

from raster.codegen.kernel import ARENA, FAULTS, FIRST_ARGUMENT
from raster.devices.registry import HOSTS, open_device
from raster.ir.dtypes import UINT8
from raster.ir.program import Program
from raster.plan.facts import Options, Placement
from raster.runtime.aliasing import placements
from raster.runtime.arguments import checked_operand
from raster.runtime.arrays import DeviceArray, allocate, operand_of
from raster.runtime.bounded import Bounded
from raster.runtime.faults import faults_of
from raster.runtime.frameworks import ForeignKind
from raster.runtime.kept import Kept
from raster.runtime.kinds import Kind
from raster.runtime.memory import allocated
from raster.runtime.operands import Operand
from raster.runtime.overwritten import overwritten
from raster.runtime.prepared import Prepared, current_options
from raster.runtime.staging import Block, blocks_for
from raster.runtime.streams import one_stream, wait_for

_PLANS = 128  # kept for each executor

# Is given a call's plan, its operands on the device, its slots and its stream.
Observer = Callable[[Prepared, Sequence[Operand], list[int], int], None]


class Runner:
    """An Executor's state."""

    def __init__(
        self,
        program: Program,
        device: str,
        constants: Mapping[str, DeviceArray],
        deterministic: bool,
        reduced_precision: bool = False,
        tune: str = "none",
    ) -> None:
        self.program, self.device, self.tune = program, device, tune
        self.options = Options(deterministic, reduced_precision=reduced_precision)
        self.constants = constants
        self.written = [buffer.name in program.written for buffer in program.arguments]
        self.latest: Prepared | None = None
        self._plans: Bounded[Any, Prepared] = Bounded(_PLANS)
        self._kept = Kept(program, constants, self.options)
        self.constants_on = self._kept.constants_on

    def operands(self, values: Mapping[str, Any]) -> list[Operand]:
        """One for each of the program's arguments, checked."""
        pairs = zip(self.program.arguments, self.written, strict=True)
        return [checked_operand(buffer, values[buffer.name], writes) for buffer, writes in pairs]

    def operands_of_constants(self) -> list[tuple[str, Operand]]:
        return [(f"constant {name!r}", operand_of(array)) for name, array in self.constants.items()]

    def prepared(self, device: str, placed: tuple[Placement, ...] | None) -> Prepared:
        key = (device, placed, current_options(self.options))
        if found := self._plans.get(key):
            return found
        prepared = Prepared(self.program, *key, self._kept)
        if self.tune != "none" and device != "reference":
            from raster.runtime.choices import recalled  # slow to import

            prepared = recalled(prepared, self.tune)
        return self._plans.remember(key, prepared)

    def prepared_for(self, device: str, operands: Sequence[Operand]) -> Prepared:
        """What `run` would launch, with nothing allocated or copied."""
        staged = list(operands)
        for number, block in enumerate(self._blocks(device, operands), 1):
            for i, copy in block.at(device, number << 64, None).items():
                staged[i] = copy
        return self.prepared(device, placements(staged, self.written))

    def run(
        self,
        device: str,
        operands: Sequence[Operand],
        fresh: Collection[str] = (),
        wait: bool = False,
        observe: Observer | None = None,
    ) -> None:
        """`fresh` names the buffers whose contents are undefined. `observe` comes just before the launch."""
        if device not in HOSTS:
            faults_of(device).check()
        self.latest = prepared = self.prepared_for(device, operands)
        if device == "reference":
            from raster import reference

            pairs = zip(self.program.arguments, operands, strict=True)
            self._note_writes(operands)
            reference.run(self.program, {buffer.name: operand.values() for buffer, operand in pairs})
            return
        writes_host = any(o.on_host and writes for o, writes in zip(operands, self.written, strict=True))
        wait = wait or writes_host or any(map(is_borrowed, operands))
        faults = faults_of(device)
        with faults.private() if wait else nullcontext(faults.address) as record:
            with one_stream(device, operands) as (kind, stream):
                self._launch(prepared, operands, fresh, kind, stream, record, observe)
            if wait and device not in HOSTS:
                wait_for(device, stream)
        if wait:
            faults.check()

    def _blocks(self, device: str, operands: Sequence[Operand]) -> list[Block]:
        if device in HOSTS and all(operand.aligned for operand in operands):
            return []
        return [] if device == "reference" else blocks_for(operands, self.written, gpu=device not in HOSTS)

    def _launch(
        self,
        prepared: Prepared,
        operands: Sequence[Operand],
        fresh: Collection[str],
        kind: Kind | None,
        stream: int,
        record: int,
        observe: Observer | None,
    ) -> None:
        name, device, staged = prepared.device, open_device(prepared.device), list(operands)
        launch, returning = prepared.launch, []
        for block in self._blocks(name, operands):
            owner, address = temporary(name, kind, block.nbytes)
            for i, copy in block.at(name, address, owner).items():
                staged[i] = copy
            if block.nbytes and not self._starts_undefined(block, fresh):
                device.upload(address, block.pack(), stream)
            if block.nbytes and any(self.written[i] for i in block.sources):
                returning.append((block, address))
        slots = [0] * FIRST_ARGUMENT
        pairs = zip(staged, prepared.placements or (), strict=True)
        slots += [bits_at(o.address, o.dtype.itemsize) if p.by_value else o.address for o, p in pairs]
        if prepared.untuned:
            prepared = self.latest = self._tuned(prepared, staged, slots, stream)
            launch = prepared.launch
        if observe:
            observe(prepared, staged, slots, stream)
        slots[FAULTS] = record
        if prepared.plan.scratch_bytes:
            _arena, slots[ARENA] = temporary(name, kind, prepared.plan.scratch_bytes)
        self._note_writes(operands)
        launch(slots, stream)
        device.flush()
        for block, address in returning:
            image = block.image()
            device.download(image, address, stream)
            block.unpack(image, self.written)

    def _tuned(self, untuned: Prepared, staged: Sequence[Operand], slots: list[int], stream: int) -> Prepared:
        from raster.runtime.tuner import tuned  # which builds on this module

        key = (untuned.device, untuned.placements, untuned.options)
        return self._plans.remember(key, tuned(untuned, self.tune, staged, slots, stream))

    @cached_property
    def _overwritten(self) -> frozenset[str]:
        return overwritten(self.program)

    def _starts_undefined(self, block: Block, fresh: Collection[str]) -> bool:
        names = [self.program.arguments[i].name for i in block.sources]
        return len(names) == 1 and (names[0] in fresh or names[0] in self._overwritten)

    def _note_writes(self, operands: Sequence[Operand]) -> None:
        for operand, writes in zip(operands, self.written, strict=True):
            if writes and operand.kind and operand.kind.on_write:
                operand.kind.on_write(operand.owner)


def is_borrowed(operand: Operand) -> bool:
    """Whether this is GPU memory that its owner may reuse as soon as the call returns."""
    return isinstance(operand.kind, ForeignKind) and not operand.on_host


def bits_at(address: int, nbytes: int) -> int:
    return int.from_bytes(string_at(address, nbytes), "little")


def temporary(device: str, kind: Kind | None, nbytes: int) -> tuple[Any, int]:
    """Memory for one call, from the framework whose stream it runs on: an owner and an address."""
    if kind is not None:
        array = allocated(kind, device, kind.allocator((nbytes,), UINT8, device))
        return array, kind.read(array, "scratch").address
    owner, address = allocate(device, nbytes + 256 * (device in HOSTS))
    return owner, address + -address % 256
