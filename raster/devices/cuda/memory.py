"""Memory from the driver: blocks for the pool, and Vulkan's blocks mapped into CUDA."""

import os
import struct
from ctypes import c_size_t, c_uint64, c_void_p

from raster.devices.cuda import driver
from raster.errors import RasterError

_OPAQUE_FD = 1  # CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD
_HANDLE = struct.Struct("<i4x i12x Q 72x")  # CUDA_EXTERNAL_MEMORY_HANDLE_DESC: its type, handle and size
_WHOLE = struct.Struct("<8x Q 72x")  # CUDA_EXTERNAL_MEMORY_BUFFER_DESC: its size


class Slab:
    """Freed only by `destroy`."""

    def __init__(self, context: c_void_p, size: int) -> None:
        self._context, self.size = context, size
        with driver.current(context), driver.relaxed():
            self.address: int = driver.query("cuMemAlloc_v2", c_uint64, c_size_t(size))

    def destroy(self) -> None:
        with driver.current(self._context), driver.relaxed():
            driver.call("cuMemFree_v2", c_uint64(self.address))


class Imported:
    """Another API's allocation, whose file descriptor this takes over. Unmapped only by `destroy`."""

    def __init__(self, context: c_void_p, descriptor: int, size: int) -> None:
        self._context, self.size = context, size
        with driver.current(context), driver.relaxed():
            try:
                memory = driver.query(
                    "cuImportExternalMemory", c_void_p, _HANDLE.pack(_OPAQUE_FD, descriptor, size)
                )
            except RasterError:
                os.close(descriptor)
                raise
            self._memory = c_void_p(memory)
            try:
                self.address: int = driver.query(
                    "cuExternalMemoryGetMappedBuffer", c_uint64, self._memory, _WHOLE.pack(size)
                )
            except RasterError:
                driver.call("cuDestroyExternalMemory", self._memory)
                raise

    def destroy(self) -> None:
        with driver.current(self._context), driver.relaxed():
            driver.call("cuMemFree_v2", c_uint64(self.address))
            driver.call("cuDestroyExternalMemory", self._memory)
