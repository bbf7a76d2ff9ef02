"""What the driver makes of each shader, kept in the disk cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

from raster.devices import disk
from raster.devices.vulkan.api import NULL, Handle, ffi, lib, new
from raster.devices.vulkan.context import Context


@contextmanager
def saved_pipeline(context: Context, spirv: bytes, variant: tuple[int | None, bool]) -> Iterator[Handle]:
    """A VkPipelineCache for creating one pipeline. Sharing one would mean rewriting it for every kernel."""
    key = (sha256(spirv).hexdigest(), *variant, context.adapter.identity)
    found = disk.read("pipeline", key, precompiled=True) or disk.read("pipeline", key) or b""
    initial = ffi.from_buffer(found)
    info = new("PipelineCacheCreateInfo", initialDataSize=len(found), pInitialData=initial)
    cache = context.create("PipelineCache", info)
    try:
        yield cache
        if not found and (contents := _contents(context, cache)):
            disk.write("pipeline", key, contents)
    finally:
        lib.vkDestroyPipelineCache(context.handle, cache, NULL)


def _contents(context: Context, cache: Handle) -> bytes | None:
    size = ffi.new("size_t*")
    if lib.vkGetPipelineCacheData(context.handle, cache, size, NULL):
        return None
    data = ffi.new("char[]", size[0])
    if lib.vkGetPipelineCacheData(context.handle, cache, size, data):
        return None
    return bytes(ffi.buffer(data, size[0]))
