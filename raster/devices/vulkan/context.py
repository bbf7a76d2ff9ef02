"""A logical device, and whether it may still be used."""

import os
import threading

from raster.devices.vulkan import api
from raster.devices.vulkan.adapter import Adapter
from raster.devices.vulkan.descriptors import Descriptors
from raster.devices.vulkan.instance import FORKED, refuse_after_fork
from raster.errors import DeviceError

LOST = "The device is lost, with its queued work and its arrays, until the process restarts"


class Context:
    """Lives as long as the process, so that no mapped memory or handle can outlive it."""

    def __init__(self, adapter: Adapter, name: str) -> None:
        refuse_after_fork()
        self.adapter = adapter
        self.name = name
        self.handle = adapter.create_device()
        self.descriptors = Descriptors(adapter, self.handle)
        self.allocations: set[api.Handle] = set()
        self._allocating = threading.Lock()
        # Why the device is unusable. Test it before taking a lock: a fork may have left that locked.
        self.failure: str | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self.fail(FORKED))

    def create(self, kind: str, info: api.Struct) -> api.Handle:
        return api.create(f"vkCreate{kind}", kind, self.handle, info, api.NULL)

    def allocate_memory(self, info: api.Struct) -> api.Handle:
        """Many drivers allow only 4,096 allocations, and need not refuse one more."""
        with self._allocating:
            if len(self.allocations) >= (most := self.adapter.limits.maxMemoryAllocationCount):
                action = f"allocating past the maxMemoryAllocationCount of {most}"
                api.check(api.lib.VK_ERROR_TOO_MANY_OBJECTS, action)
            memory = api.create("vkAllocateMemory", "DeviceMemory", self.handle, info, api.NULL)
            self.allocations.add(memory)
            return memory

    def free_memory(self, memory: api.Handle) -> None:
        with self._allocating:
            self.allocations.discard(memory)
            api.lib.vkFreeMemory(self.handle, memory, api.NULL)

    def check(self, result: int, action: str) -> None:
        """For calls that queued work depends on: after one fails, no later result could be trusted."""
        if result < 0:
            self.fail(f"{action} failed with {api.result_name(result)}. {LOST}")
            self.require_usable()

    def fail(self, reason: str) -> None:
        self.failure = self.failure or f"device {self.name}: {reason}"

    def require_usable(self) -> None:
        if self.failure:
            raise DeviceError(self.failure) from None
