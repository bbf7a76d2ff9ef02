"""A Vulkan buffer with memory of its own."""

import threading
from collections.abc import Callable
from enum import Enum

import numpy as np

from raster.devices.base import Bytes
from raster.devices.pool import Slab
from raster.devices.vulkan.adapter import Adapter
from raster.devices.vulkan.api import NULL, CallError, call, chain, check, ffi, lib, new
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
_DESCRIPTOR = lib.VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT
_sharing = threading.Lock()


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

    def __init__(self, context: Context, size: int, location: Location, shareable: bool = False) -> None:
        self._context = context
        self.size = size
        self.handle = self._memory = NULL
        self._shared: Slab | None = None
        info, external = (
            new("BufferCreateInfo", size=size, usage=_USAGE),
            new("ExternalMemoryBufferCreateInfo", handleTypes=_DESCRIPTOR),
        )
        try:
            self.handle = context.create("Buffer", chain(info, external) if shareable else info)
            self._bind(location, shareable)
        except CallError as error:
            self.destroy()
            if error.result in OUT_OF_MEMORY:
                raise RasterMemoryError(
                    f"device {context.name} has no room for {size} bytes: {error}"
                ) from None
            raise

    def _bind(self, location: Location, shareable: bool) -> None:
        device = self._context.handle
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device, self.handle, needs)
        index = memory_type(self._context.adapter, location, needs.memoryTypeBits)
        info = new("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=index)
        flags = new("MemoryAllocateFlagsInfo", flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        export = [new("ExportMemoryAllocateInfo", handleTypes=_DESCRIPTOR)] if shareable else []
        self._memory = self._context.allocate_memory(chain(info, flags, *export))
        self._memory_size: int = needs.size
        call("vkBindBufferMemory", device, self.handle, self._memory, 0)
        asked = new("BufferDeviceAddressInfo", buffer=self.handle)
        self.address: int = lib.vkGetBufferDeviceAddress(device, asked)
        # Mesa's CPU driver passes on the result of a failed mmap as a success.
        if not 0 < self.address <= 2**64 - self.size:
            check(lib.VK_ERROR_OUT_OF_HOST_MEMORY, "vkAllocateMemory")
        if location is not Location.DEVICE:
            pointer = ffi.new("void**")
            call("vkMapMemory", device, self._memory, 0, self.size, 0, pointer)
            self.host = np.frombuffer(ffi.buffer(pointer[0], self.size), np.uint8)

    def shared(self, importer: Callable[[int, int], Slab]) -> Slab:
        """The same memory in another API, which imports it once, given a file descriptor and a size."""
        with _sharing:
            if self._shared is None:
                device, name, descriptor = self._context.handle, "vkGetMemoryFdKHR", ffi.new("int*")
                export = ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(device, name.encode()))
                info = new("MemoryGetFdInfoKHR", memory=self._memory, handleType=_DESCRIPTOR)
                check(export(device, info, descriptor), name)
                self._shared = importer(descriptor[0], self._memory_size)
            return self._shared

    def destroy(self) -> None:
        """No queued work may still use it."""
        if self._shared is not None:
            self._shared.destroy()
        lib.vkDestroyBuffer(self._context.handle, self.handle, NULL)
        self._context.free_memory(self._memory)
