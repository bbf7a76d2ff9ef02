"""The device's one descriptor set: an array of all its images, which kernels index.

So a dispatch names an image as it does a buffer, by a word among its arguments, and writes no descriptor.
"""

from functools import cached_property

from raster.codegen.kernel import Kernel
from raster.devices.vulkan.adapter import Adapter
from raster.devices.vulkan.api import NULL, Handle, call, chain, create, ffi, lib, new

MOST_IMAGES = 16384
_KIND = lib.VK_DESCRIPTOR_TYPE_STORAGE_IMAGE
_WRITTEN_WHILE_IN_USE = (
    lib.VK_DESCRIPTOR_BINDING_UPDATE_AFTER_BIND_BIT
    | lib.VK_DESCRIPTOR_BINDING_UPDATE_UNUSED_WHILE_PENDING_BIT
    | lib.VK_DESCRIPTOR_BINDING_PARTIALLY_BOUND_BIT
)


def uses_images(kernel: Kernel) -> bool:
    return "uimage2D" in kernel.source


class Descriptors:
    """On a device that lacks the features, `capacity` is 0 and `layouts` is empty."""

    def __init__(self, adapter: Adapter, device: Handle) -> None:
        self._device = device
        self.capacity = min(adapter.max_images, MOST_IMAGES)
        self.layouts = ffi.new("VkDescriptorSetLayout[]", [self._layout()] if self.capacity else [])

    def _layout(self) -> Handle:
        stage = lib.VK_SHADER_STAGE_COMPUTE_BIT
        binding = ffi.new("VkDescriptorSetLayoutBinding*", (0, _KIND, self.capacity, stage, NULL))
        flags = ffi.new("VkDescriptorBindingFlags*", _WRITTEN_WHILE_IN_USE)
        each = new("DescriptorSetLayoutBindingFlagsCreateInfo", bindingCount=1, pBindingFlags=flags)
        info = new("DescriptorSetLayoutCreateInfo", bindingCount=1, pBindings=binding)
        info.flags = lib.VK_DESCRIPTOR_SET_LAYOUT_CREATE_UPDATE_AFTER_BIND_POOL_BIT
        function = "vkCreateDescriptorSetLayout"
        return create(function, "DescriptorSetLayout", self._device, chain(info, each), NULL)

    @cached_property
    def _set(self) -> Handle:
        size = ffi.new("VkDescriptorPoolSize*", (_KIND, self.capacity))
        info = new("DescriptorPoolCreateInfo", maxSets=1, poolSizeCount=1, pPoolSizes=size)
        info.flags = lib.VK_DESCRIPTOR_POOL_CREATE_UPDATE_AFTER_BIND_BIT
        pool = create("vkCreateDescriptorPool", "DescriptorPool", self._device, info, NULL)
        info = new("DescriptorSetAllocateInfo", descriptorPool=pool, descriptorSetCount=1)
        info.pSetLayouts = self.layouts
        sets = ffi.new("VkDescriptorSet[1]")
        call("vkAllocateDescriptorSets", self._device, info, sets)
        return sets

    def write(self, number: int, view: Handle) -> None:
        """One thread at a time, and no queued work may still use that descriptor."""
        image = ffi.new("VkDescriptorImageInfo*", (NULL, view, lib.VK_IMAGE_LAYOUT_GENERAL))
        write = new("WriteDescriptorSet", dstSet=self._set[0], dstArrayElement=number, descriptorCount=1)
        write.descriptorType, write.pImageInfo = _KIND, image
        lib.vkUpdateDescriptorSets(self._device, 1, write, 0, NULL)

    def bind(self, commands: Handle, layout: Handle) -> None:
        point = lib.VK_PIPELINE_BIND_POINT_COMPUTE
        lib.vkCmdBindDescriptorSets(commands, point, layout, 0, 1, self._set, 0, NULL)
