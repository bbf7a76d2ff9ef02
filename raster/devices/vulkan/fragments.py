"""The cooperative matrices that a device multiplies."""

import ctypes

from raster.devices.vulkan.api import NULL, Handle, Struct, check, ffi, lib
from raster.plan.facts import Fragment

# VK_KHR_shader_bfloat16 is newer than the `vulkan` package. This is both its component type and the
# structure type of its features.
_BFLOAT16 = 1000141000
_DTYPES = {lib.VK_COMPONENT_TYPE_FLOAT16_KHR: "float16", _BFLOAT16: "bfloat16"}


class Bfloat16Features(ctypes.Structure):
    """VkPhysicalDeviceShaderBfloat16FeaturesKHR."""

    _fields_ = (
        ("sType", ctypes.c_int32),
        ("pNext", ctypes.c_void_p),
        ("shaderBFloat16Type", ctypes.c_uint32),
        ("shaderBFloat16DotProduct", ctypes.c_uint32),
        ("shaderBFloat16CooperativeMatrix", ctypes.c_uint32),
    )

    def __init__(self) -> None:
        super().__init__(_BFLOAT16)

    def follow(self, last: Struct) -> None:
        """End a chain of structs with this one."""
        last.pNext = ffi.cast("void*", ctypes.addressof(self))


def fragments(instance: Handle, device: Handle, emulated: bool) -> list[Fragment]:
    """Those that a subgroup multiplies from 16-bit floats into float32."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance, name.encode()))
    count = ffi.new("uint32_t*")
    check(query(device, count, NULL), name)
    blank = {"sType": lib.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
    offered = ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
    check(query(device, count, offered), name)
    found = {
        Fragment(_DTYPES[x.AType], x.MSize, x.NSize, x.KSize, emulated)
        for x in offered
        if x.scope == lib.VK_SCOPE_SUBGROUP_KHR
        and x.AType == x.BType in _DTYPES
        and x.CType == x.ResultType == lib.VK_COMPONENT_TYPE_FLOAT32_KHR
        and not x.saturatingAccumulation
    }
    return sorted(found)
