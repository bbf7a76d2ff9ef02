"""An executor's constants on each device, and what its plans compute from those alone."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

from raster.codegen.kernel import ARENA, FIRST_ARGUMENT, Fixed
from raster.devices.registry import HOSTS, open_device
from raster.devices.stages import Stage
from raster.ir.program import Program
from raster.plan.nodes import Storage
from raster.runtime.arrays import DeviceArray, allocate

if TYPE_CHECKING:
    from raster.plan.report import Packing, Plan


class Kept:
    """Its memory lives as long as the executor, since a caller's CUDA graph may hold the addresses."""

    def __init__(self, program: Program, constants: Mapping[str, DeviceArray]) -> None:
        self.program, self.constants = program, constants
        self._moved: dict[str, Mapping[str, DeviceArray]] = {}
        self._made: dict[tuple[str, Hashable], tuple[Any, int]] = {}

    def constants_on(self, device: str) -> Mapping[str, DeviceArray]:
        if device in HOSTS or not self.constants:
            return self.constants
        if device not in self._moved:
            from raster.runtime.transfer import to_device  # which builds on this module

            moved = {
                name: array if array.device == device else to_device(array, device)
                for name, array in self.constants.items()
            }
            self._moved.setdefault(device, moved)
        return self._moved[device]

    def arena(self, plan: Plan, device: str) -> Mapping[Storage, int]:
        """The plan's arena together with its packings, which are ready for any stream when this returns."""
        places: dict[Storage, int] = {}
        for packing in plan.packings:
            key = (device, packing.recipe)
            # There is no lock for a fork to strand: threads that race each make a copy, and one is kept.
            made = self._made.get(key) or self._made.setdefault(key, self._make(packing, device, places))
            places[packing.storage] = Fixed(made[1])
        return {**plan.arena, **places}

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
