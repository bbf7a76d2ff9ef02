"""Compiled kernels, and the cache that keeps them."""

import threading
import weakref
from collections import OrderedDict

from raster.devices.vulkan import glslang
from raster.devices.vulkan.api import NULL, Handle, create, ffi, lib, new
from raster.devices.vulkan.context import Context
from raster.devices.vulkan.saved import saved_pipeline

PUSH_BYTES = 128  # of push constants, which every device has
CACHED_PIPELINES = 1024

# Sets TABLED in addresses.glsl.
_FIRST_CONSTANT, _TRUE = ffi.new("VkSpecializationMapEntry*", (0, 0, 4)), ffi.new("VkBool32*", 1)
_TABLED = ffi.new("VkSpecializationInfo*", (1, _FIRST_CONSTANT, 4, _TRUE))


class Pipeline:
    """Destroyed with its last reference. The cache, launchers and unfinished batches hold those."""

    def __init__(
        self, context: Context, layout: Handle, spirv: bytes, subgroup: int | None, tabled: bool
    ) -> None:
        code = ffi.from_buffer("uint32_t[]", spirv)
        module = context.create(
            "ShaderModule", new("ShaderModuleCreateInfo", codeSize=len(spirv), pCode=code)
        )
        try:
            name = ffi.new("char[]", b"main")
            stage = new(
                "PipelineShaderStageCreateInfo",
                stage=lib.VK_SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName=name,
            )
            size = new(
                "PipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=subgroup or 0
            )
            stage.pNext = size if subgroup else NULL
            stage.pSpecializationInfo = _TABLED if tabled else NULL
            info = new("ComputePipelineCreateInfo", stage=stage[0], layout=layout)
            with saved_pipeline(context, spirv, (subgroup, tabled)) as saved:
                self.handle = create(
                    "vkCreateComputePipelines", "Pipeline", context.handle, saved, 1, info, NULL
                )
        finally:
            lib.vkDestroyShaderModule(context.handle, module, NULL)
        weakref.finalize(self, _destroy, context, self.handle).atexit = False


def _destroy(context: Context, pipeline: Handle) -> None:
    if not context.failure:
        lib.vkDestroyPipeline(context.handle, pipeline, NULL)


class Pipelines:
    """The most recently used pipelines, by source. All share one layout."""

    def __init__(self, context: Context) -> None:
        self._context = context
        push = ffi.new("VkPushConstantRange*", (lib.VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_BYTES))
        info = new("PipelineLayoutCreateInfo", pushConstantRangeCount=1, pPushConstantRanges=push)
        info.setLayoutCount, info.pSetLayouts = len(context.descriptors.layouts), context.descriptors.layouts
        self.layout = context.create("PipelineLayout", info)
        self._lock = threading.Lock()
        self._cache: OrderedDict[tuple[str, bool], Pipeline] = OrderedDict()

    def get(self, source: str, tabled: bool = False) -> Pipeline:
        """A `tabled` one is pushed the address of its words, however few they are."""
        key = source, tabled
        self._context.require_usable()
        with self._lock:
            if key not in self._cache:
                self._cache[key] = self.build(source, tabled)
            self._cache.move_to_end(key)
            while len(self._cache) > CACHED_PIPELINES:
                self._cache.popitem(last=False)
            return self._cache[key]

    def build(self, source: str, tabled: bool) -> Pipeline:
        # Cooperative matrices are dealt out to subgroups of the size that the target tells.
        size = self._context.adapter.required_subgroup if "coopmat" in source else None
        return Pipeline(self._context, self.layout, glslang.spirv(source), size, tabled)
