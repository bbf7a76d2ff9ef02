"""A stretch of dispatches, recorded once into a command buffer that any batch can run.

Vulkan cannot change a recorded argument, so these kernels read theirs from a table, which the queue writes
before each replay.
"""

import weakref
from collections.abc import Iterator, Sequence
from functools import partial

from raster.codegen.kernel import ARENA, Kernel, Span
from raster.devices.ranges import Spans
from raster.devices.stages import Stage, dispatches
from raster.devices.vulkan.api import NULL, Handle, call, create, ffi, lib, new
from raster.devices.vulkan.barriers import BETWEEN_KERNELS
from raster.devices.vulkan.batches import BATCH_BYTES, BATCH_COMMANDS, TABLE_BYTES
from raster.devices.vulkan.context import Context
from raster.devices.vulkan.descriptors import uses_images
from raster.devices.vulkan.hazards import Hazards
from raster.devices.vulkan.pipelines import Pipelines
from raster.devices.words import Words, padded_words

_INHERITS_NOTHING = new("CommandBufferInheritanceInfo")
_BEGIN = new(
    "CommandBufferBeginInfo",
    flags=lib.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT,
    pInheritanceInfo=_INHERITS_NOTHING,
)
_table_words = partial(padded_words, multiple=8)  # so that a short list lies in one cache line


def share_of_recording(kernel: Kernel) -> float:
    """A recording holds no more than a batch does."""
    table_bytes = 8 * len(_table_words(kernel))
    return max(1 / BATCH_COMMANDS, table_bytes / TABLE_BYTES, _touched_bytes(kernel) / BATCH_BYTES)


def _touched_bytes(kernel: Kernel) -> int:
    """By one dispatch. Where an address steps, its span covers the whole loop, and the step is nearer."""
    steps = {word.slot: abs(word.step) for word in kernel.words if word.step}
    spans = [(slot, high - low) for slot, low, high in kernel.reads + kernel.writes if low < high]
    return sum(min(size, max(steps.get(slot, size), size // BATCH_COMMANDS)) for slot, size in spans)


class Recording:
    """Destroyed with its last reference. Its launcher and unfinished batches hold those."""

    def __init__(
        self, context: Context, pipelines: Pipelines, stages: Sequence[Stage], table_address: int
    ) -> None:
        kernels = dispatches(stages)
        sources = dict.fromkeys(kernel.source for kernel in kernels)
        self._pipelines = {source: pipelines.get(source, tabled=True) for source in sources}
        self.words = Words(stages, _table_words)
        self.length = len(kernels)
        self.touched_bytes = sum(map(_touched_bytes, kernels))
        self.barriers = list(_needs_barriers([(kernel.reads, kernel.writes) for kernel in kernels]))

        family = context.adapter.queue_family
        pool = context.create("CommandPool", new("CommandPoolCreateInfo", queueFamilyIndex=family))
        weakref.finalize(self, _destroy, context, pool).atexit = False
        level = lib.VK_COMMAND_BUFFER_LEVEL_SECONDARY
        info = new("CommandBufferAllocateInfo", commandPool=pool, level=level, commandBufferCount=1)
        commands = create("vkAllocateCommandBuffers", "CommandBuffer", context.handle, info)
        call("vkBeginCommandBuffer", commands, _BEGIN)
        bound, layout = None, pipelines.layout
        if any(map(uses_images, kernels)):
            context.descriptors.bind(commands, layout)
        for kernel, start, waits in zip(kernels, self.words.starts.tolist(), self.barriers, strict=True):
            if waits:
                lib.vkCmdPipelineBarrier2(commands, BETWEEN_KERNELS.info)
            if bound is not (pipeline := self._pipelines[kernel.source]):
                lib.vkCmdBindPipeline(commands, lib.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.handle)
                bound = pipeline
            address = (table_address + 8 * start).to_bytes(8, "little")
            lib.vkCmdPushConstants(commands, layout, lib.VK_SHADER_STAGE_COMPUTE_BIT, 0, 8, address)
            lib.vkCmdDispatch(commands, kernel.groups, 1, 1)
        call("vkEndCommandBuffer", commands)
        self.commands = ffi.new("VkCommandBuffer[]", [commands])


def _needs_barriers(accesses: Sequence[tuple[Sequence[Span], Sequence[Span]]]) -> Iterator[bool]:
    """For each dispatch's reads and writes, whether it must wait for those before it."""
    hazards, origin = Hazards(), [0]
    for reads, writes in accesses:
        spans = _wherever(reads), _wherever(writes)
        if waits := hazards.conflict(*spans, origin):
            hazards.clear()
        hazards.add(*spans, origin)
        yield waits


def _wherever(spans: Sequence[Span]) -> Spans:
    """A later call's arrays may overlap in any way, so all of them count as one byte, below the arena."""
    return [(0, low, high) if slot == ARENA else (0, -2, -1) for slot, low, high in spans if low < high]


def _destroy(context: Context, pool: Handle) -> None:
    if not context.failure:
        lib.vkDestroyCommandPool(context.handle, pool, NULL)
