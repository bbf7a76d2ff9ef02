"""Compiled kernels, and all that can be worked out about a dispatch before it is called."""

import struct
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence

from raster.codegen.kernel import ITERATION, ZERO, Kernel, Word
from raster.devices.vulkan import glslang
from raster.devices.vulkan.api import NULL, Handle, create, ffi, lib, new
from raster.devices.vulkan.context import Context
from raster.devices.vulkan.descriptors import uses_images
from raster.devices.vulkan.saved import saved_pipeline
from raster.errors import UnsupportedError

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


class Dispatch:
    """A kernel, ready to be recorded."""

    def __init__(self, kernel: Kernel, pipeline: Pipeline, max_groups: tuple[int, int]) -> None:
        words = kernel.words or (Word(ZERO),)  # Vulkan cannot push nothing
        self.pipeline = pipeline
        self.uses_images = uses_images(kernel)
        self.pack = word_packer(words)
        self.table_bytes = 8 * len(words) if 8 * len(words) > PUSH_BYTES else 0
        self.columns, self.rows = fold_groups(kernel.groups, *max_groups)
        self.reads = [(slot, low, high) for slot, low, high in kernel.reads if low < high]
        self.writes = [(slot, low, high) for slot, low, high in kernel.writes if low < high]
        self.touched_bytes = sum(high - low for _, low, high in self.reads + self.writes)


def fold_groups(groups: int, max_columns: int, max_rows: int) -> tuple[int, int]:
    """A grid of at least `groups` workgroups, with less than one to spare in each row."""
    rows = -(-groups // max_columns)
    if rows > max_rows:
        raise UnsupportedError(
            f"a launch of {groups} workgroups is beyond this Vulkan device's {max_columns} x {max_rows}"
        )
    return -(-groups // rows), rows


def word_packer(words: Sequence[Word]) -> Callable[[list[int]], bytes]:
    """From a call's slots to the kernel's arguments. One compiled expression is far quicker than a loop."""
    arguments = ", ".join(map(_word_expression, words))
    return eval(f"lambda slots: pack({arguments})", {"pack": struct.Struct(f"={len(words)}Q").pack})


def _word_expression(word: Word) -> str:
    terms = [f"slots[{word.slot:d}]"] if word.slot != ZERO else []
    if word.add or not terms:
        terms.append(f"{word.add:d}")
    if word.step:
        terms.append(f"{word.step:d} * slots[{ITERATION}]")
    return f"({' + '.join(terms)}) & {2**64 - 1}"
