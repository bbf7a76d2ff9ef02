"""A Vulkan buffer with memory of its own."""

from enum import Enum

import numpy as np

from raster.devices.base import Bytes
from raster.devices.vulkan.adapter import Adapter
from raster.devices.vulkan.api import NULL, CallError, call, chain, create, ffi, lib, new
from raster.devices.vulkan.context import Context
from raster.errors import RasterMemoryError

_LOCAL = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_MAPPED = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_USAGE = (
    lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
OUT_OF_MEMORY = (
    lib.VK_ERROR_OUT_OF_DEVICE_MEMORY,
    lib.VK_ERROR_OUT_OF_HOST_MEMORY,
    lib.VK_ERROR_TOO_MANY_OBJECTS,
)


class Location(Enum):
    """Memory properties, best first. Vulkan guarantees a type with the last of each."""

    DEVICE = (_LOCAL,)
    HOST_WRITES = (_MAPPED,)
    HOST_READS = (_MAPPED | _CACHED, _MAPPED)  # reading uncached memory is many times slower


def memory_type(adapter: Adapter, location: Location, allowed: int = -1) -> int:
    """The first fit is the best: drivers list a type before those that only add properties to it."""
    types = adapter.memory.memoryTypes
    return next(
        index
        for flags in location.value
        for index in range(adapter.memory.memoryTypeCount)
        if allowed >> index & 1 and types[index].propertyFlags & flags == flags
    )


class Buffer:
    """Freed only by `destroy`."""

    host: Bytes  # its mapped contents, unless it lies on the device

    def __init__(self, context: Context, size: int, location: Location) -> None:
        self._context = context
        self.size = size
        self.handle = self._memory = NULL
        try:
            self.handle = context.create("Buffer", new("BufferCreateInfo", size=size, usage=_USAGE))
            self._bind(location)
        except CallError as error:
            self.destroy()
            if error.result in OUT_OF_MEMORY:
                raise RasterMemoryError(
                    f"device {context.name} has no room for {size} bytes: {error}"
                ) from None
            raise
        info = new("BufferDeviceAddressInfo", buffer=self.handle)
        self.address: int = lib.vkGetBufferDeviceAddress(context.handle, info)

    def _bind(self, location: Location) -> None:
        device = self._context.handle
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device, self.handle, needs)
        index = memory_type(self._context.adapter, location, needs.memoryTypeBits)
        info = new("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=index)
        flags = new("MemoryAllocateFlagsInfo", flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        self._memory = create("vkAllocateMemory", "DeviceMemory", device, chain(info, flags), NULL)
        call("vkBindBufferMemory", device, self.handle, self._memory, 0)
        if location is not Location.DEVICE:
            pointer = ffi.new("void**")
            call("vkMapMemory", device, self._memory, 0, self.size, 0, pointer)
            self.host = np.frombuffer(ffi.buffer(pointer[0], self.size), np.uint8)

    def destroy(self) -> None:
        """No queued work may still use it."""
        lib.vkDestroyBuffer(self._context.handle, self.handle, NULL)
        lib.vkFreeMemory(self._context.handle, self._memory, NULL)
