"""Images of RGBA texels, and the pool that reuses them: making one takes hundreds of microseconds.

As with buffers, a dropped image is handed out again at once, since barriers are placed by its address.
"""

import threading
from collections import defaultdict, deque
from math import prod

from raster.devices.base import Usage
from raster.devices.registry import release_gpu_memory
from raster.devices.vulkan.api import NULL, CallError, call, ffi, lib, new
from raster.devices.vulkan.buffers import OUT_OF_MEMORY, Location, memory_type
from raster.devices.vulkan.context import Context
from raster.devices.vulkan.queue import Queue
from raster.errors import RasterMemoryError, UnsupportedError
from raster.ir.dtypes import DType
from raster.plan.facts import DESCRIPTOR_SHIFT, IMAGE_MARK
from raster.plan.texels import LANES, extent

DTYPES = ("float32", "float16", "int8", "int16", "int32", "uint8", "uint16", "uint32")
IDLE_SHARE = 1 / 8  # of the heap that dropped images may hold when another is made
_USE_BUFFERS = "use storage='buffer'"
_FORMATS = {
    1: lib.VK_FORMAT_R8G8B8A8_UINT,
    2: lib.VK_FORMAT_R16G16B16A16_UINT,
    4: lib.VK_FORMAT_R32G32B32A32_UINT,
}
_WHOLE = (lib.VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1)

Form = tuple[int, int, int]  # width, height, and the bytes of a lane


class Image:
    """With memory of its own. Freed only by `destroy`."""

    def __init__(self, context: Context, form: Form, number: int) -> None:
        self._context, self.form, self.number = context, form, number
        self.address = IMAGE_MARK | number << DESCRIPTOR_SHIFT
        self.layout = lib.VK_IMAGE_LAYOUT_UNDEFINED
        self.handle = self.view = self._memory = NULL
        try:
            self._create(*form)
        except CallError as error:
            self.destroy()
            if error.result in OUT_OF_MEMORY:
                size = f"{form[0]} x {form[1]} texels"
                raise RasterMemoryError(f"device {context.name} has no room for {size}: {error}") from None
            raise

    def _create(self, width: int, height: int, itemsize: int) -> None:
        context, texel = self._context, _FORMATS[itemsize]
        info = new("ImageCreateInfo", imageType=lib.VK_IMAGE_TYPE_2D, format=texel, extent=(width, height, 1))
        info.mipLevels = info.arrayLayers = 1
        info.samples, info.usage = lib.VK_SAMPLE_COUNT_1_BIT, lib.VK_IMAGE_USAGE_STORAGE_BIT
        self.handle = context.create("Image", info)
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetImageMemoryRequirements(context.handle, self.handle, needs)
        self.nbytes: int = needs.size
        index = memory_type(context.adapter, Location.DEVICE, needs.memoryTypeBits)
        info = new("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=index)
        self._memory = context.allocate_memory(info)
        call("vkBindImageMemory", context.handle, self.handle, self._memory, 0)
        info = new("ImageViewCreateInfo", image=self.handle, format=texel, subresourceRange=_WHOLE)
        info.viewType = lib.VK_IMAGE_VIEW_TYPE_2D
        self.view = context.create("ImageView", info)

    def make_general(self, queue: Queue) -> None:
        """Queue the transition to the one layout in which kernels can both load and store."""
        if self.layout == lib.VK_IMAGE_LAYOUT_GENERAL:
            return
        change = new("ImageMemoryBarrier2", image=self.handle, subresourceRange=_WHOLE)
        change.oldLayout, change.newLayout = self.layout, lib.VK_IMAGE_LAYOUT_GENERAL
        change.dstStageMask = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
        change.dstAccessMask = lib.VK_ACCESS_SHADER_READ_BIT | lib.VK_ACCESS_SHADER_WRITE_BIT
        info = new("DependencyInfo", imageMemoryBarrierCount=1, pImageMemoryBarriers=change)
        queue.fenced(lambda commands: lib.vkCmdPipelineBarrier2(commands, info))
        self.layout = lib.VK_IMAGE_LAYOUT_GENERAL

    def destroy(self) -> None:
        """No queued work may still use it."""
        lib.vkDestroyImageView(self._context.handle, self.view, NULL)
        lib.vkDestroyImage(self._context.handle, self.handle, NULL)
        self._context.free_memory(self._memory)


class Lease:
    """An image while it holds a tensor of this shape."""

    __slots__ = ("__weakref__", "_dropped", "address", "image", "shape")

    def __init__(self, image: Image, shape: tuple[int, ...], dropped: deque[Image]) -> None:
        self.image, self.address, self.shape, self._dropped = image, image.address, shape, dropped

    def __del__(self) -> None:
        # The garbage collector may run this while the pool's lock is held, so it only leaves a note.
        self._dropped.append(self.image)


class Images:
    def __init__(self, context: Context, queue: Queue, heap_bytes: int) -> None:
        self._context, self._queue, self._heap_bytes = context, queue, heap_bytes
        self.max_side: int = context.adapter.limits.maxImageDimension2D
        self.max_bytes = context.adapter.max_allocation
        self._reserved = self._pooled = self._peak = 0  # bytes, as in Usage
        self._lock = threading.RLock()
        self._dropped: deque[Image] = deque()
        self._spare: defaultdict[Form, list[Image]] = defaultdict(list)
        self._numbers = list(reversed(range(context.descriptors.capacity)))  # of the free descriptors

    def refusal(self, shape: tuple[int, ...], dtype: DType) -> str | None:
        """Why no image can hold this 4-d tensor, if none can."""
        device, (width, height) = f"device {self._context.name}", extent(shape)
        needs = (
            f"an image of shape {shape} is {width} texels wide (W * ceil(C / 4)) and {height} high (N * H)"
        )
        if not self._context.descriptors.capacity:
            return f"{device} lacks the descriptor indexing that images need; {_USE_BUFFERS}"
        if dtype.name not in DTYPES:
            return f"an image holds float32, float16 or integers of 8 to 32 bits, not {dtype}; {_USE_BUFFERS}"
        if max(width, height) > self.max_side:
            return f"{needs}, but maxImageDimension2D of {device} is {self.max_side}; {_USE_BUFFERS}"
        if width * height * LANES * dtype.itemsize > self.max_bytes:
            return f"{needs}, but maxMemoryAllocationSize of {device} is {self.max_bytes}; {_USE_BUFFERS}"
        return None

    def form(self, shape: tuple[int, ...], dtype: DType) -> Form:
        if reason := self.refusal(shape, dtype):
            raise UnsupportedError(reason)
        return (*extent(shape), dtype.itemsize) if prod(shape) else (1, 1, dtype.itemsize)

    def allocate(self, form: Form, shape: tuple[int, ...]) -> Lease:
        """With undefined contents."""
        self._context.require_usable()
        try:
            return self._lease(form, shape)
        except RasterMemoryError:
            release_gpu_memory()
        return self._lease(form, shape)

    def _lease(self, form: Form, shape: tuple[int, ...]) -> Lease:
        with self._lock:
            self._collect()
            if spare := self._spare.get(form):
                image = spare.pop()
                self._pooled -= image.nbytes
            else:
                image = self._new(form)
            self._peak = max(self._peak, self._reserved - self._pooled)
            lease = Lease(image, shape, self._dropped)
            image.make_general(self._queue)
        return lease

    def usage(self) -> Usage:
        with self._lock:
            self._collect()
            return Usage(self._reserved - self._pooled, self._pooled, self._peak, self._reserved)

    def release(self) -> None:
        """Give the dropped images back to the driver."""
        with self._lock:
            self._collect()
            if self._pooled:
                self._queue.synchronize()
            while self._spare:
                for image in self._spare.popitem()[1]:
                    image.destroy()
                    self._reserved -= image.nbytes
                    self._pooled -= image.nbytes
                    self._numbers.append(image.number)

    def _collect(self) -> None:
        while self._dropped:
            image = self._dropped.popleft()
            self._spare[image.form].append(image)
            self._pooled += image.nbytes

    def _new(self, form: Form) -> Image:
        if not self._numbers or self._pooled > IDLE_SHARE * self._heap_bytes:
            self.release()
        if not self._numbers:
            most = self._context.descriptors.capacity
            raise UnsupportedError(f"device {self._context.name} holds {most} images at most; {_USE_BUFFERS}")
        image = Image(self._context, form, self._numbers[-1])
        self._numbers.pop()
        self._reserved += image.nbytes
        self._context.descriptors.write(image.number, image.view)
        return image
