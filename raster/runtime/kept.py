"""An executor's constants on each device, and what its plans compute from those alone."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from raster.codegen.kernel import ARENA, FIRST_ARGUMENT, Fixed
from raster.devices.registry import HOSTS, open_device
from raster.devices.stages import Stage
from raster.ir.program import Program
from raster.plan.facts import Options
from raster.runtime.arrays import DeviceArray, allocate
from raster.runtime.immutable import shared_copy

if TYPE_CHECKING:
    from raster.plan.nodes import Storage
    from raster.plan.report import Packing, Plan


@dataclass(eq=False, repr=False)
class _Made:
    owner: Any
    address: int
    sources: list[Any]  # held, because its key has their ids


# Executors that bind the same immutable arrays share what they compute from them, too.
_shared: WeakValueDictionary[Hashable, _Made] = WeakValueDictionary()


class Kept:
    """Its memory lives as long as the executor, since a caller's CUDA graph may hold the addresses."""

    def __init__(self, program: Program, constants: Mapping[str, DeviceArray], options: Options) -> None:
        self.program, self.constants, self.options = program, constants, options
        self._moved: dict[str, Mapping[str, DeviceArray]] = {}
        self._made: dict[Hashable, _Made] = {}

    def constants_on(self, device: str) -> Mapping[str, DeviceArray]:
        if device in HOSTS or not self.constants:
            return self.constants
        if device not in self._moved:
            moved = {
                name: array if array.device == device else shared_copy(array, device)
                for name, array in self.constants.items()
            }
            self._moved.setdefault(device, moved)
        return self._moved[device]

    def arena(self, plan: Plan, device: str) -> Mapping[Storage, int]:
        """The plan's arena together with its packings, which are ready for any stream when this returns."""
        places: dict[Storage, int] = {}
        made: dict[Storage, _Made] = {}
        for packing in plan.packings:
            sources = self._sources(packing, made, device)
            key = (device, self.options, packing.recipe, *map(id, sources))
            # There is no lock for a fork to strand: threads that race each make a copy, and one is kept.
            found = _shared.get(key) or _shared.setdefault(
                key, _Made(*self._make(packing, device, places), sources)
            )
            made[packing.storage] = self._made.setdefault(key, found)
            places[packing.storage] = Fixed(made[packing.storage].address)
        return {**plan.arena, **places}

    def _sources(self, packing: Packing, earlier: Mapping[Storage, _Made], device: str) -> list[Any]:
        """The constants and the earlier packings that it reads, those passed by value included."""
        from raster.plan.constants.derived import storages_read  # slow to import

        nodes = (node for launch in packing.plan.distinct_launches() for node, _ in launch.pieces)
        read = dict.fromkeys(storage for node in nodes for storage in storages_read(node))
        constants = self.constants_on(device)
        return [
            earlier[x] if x in earlier else constants[x.name]
            for x in read
            if x in earlier or x.argument is not None
        ]

    def _make(self, packing: Packing, name: str, places: Mapping[Storage, int]) -> tuple[Any, int]:
        from raster.codegen.generate import generate  # slow to import

        device, storage, plan = open_device(name), packing.storage, packing.plan
        owner, address = _aligned(name, storage.high * storage.dtype.itemsize)
        arena = {**plan.arena, **places, storage: Fixed(address)}
        kernels = [generate(launch, arena, device.target) for launch in plan.distinct_launches()]
        slots = self._slots(name)
        _scratch, slots[ARENA] = _aligned(name, plan.scratch_bytes)
        device.load_program([Stage(kernels)])(slots, 0)
        device.flush()
        device.synchronize()
        return owner, address

    def _slots(self, device: str) -> list[int]:
        slots, constants = [0] * FIRST_ARGUMENT, self.constants_on(device)
        for buffer in self.program.arguments:
            if (array := constants.get(buffer.name)) is None:
                slots.append(0)
            elif device in HOSTS and buffer.count == 1:  # passed by value
                slots.append(int.from_bytes(array.numpy().tobytes(), "little"))
            else:
                slots.append(array.address)
        return slots


def _aligned(device: str, nbytes: int) -> tuple[Any, int]:
    owner, address = allocate(device, nbytes + 256 * (device in HOSTS))
    return owner, address + -address % 256
