"""Vulkan's C interface, through the `vulkan` package's cffi layer.

That package's Python wrappers are six times slower and several are wrong, so none is used.
"""

import re
from typing import Any

from raster.errors import DeviceError, UnsupportedError

try:
    from vulkan import ffi, lib
except ImportError:
    raise UnsupportedError(
        'the vulkan package is missing: install the "vulkan" extra (pip install ".[vulkan]" in the checkout)'
    ) from None
except OSError:
    raise UnsupportedError(
        "the Vulkan loader is missing: install your GPU's driver and the loader "
        "(libvulkan1 on Debian and Ubuntu, the Vulkan SDK on macOS)"
    ) from None

Handle = Any  # cffi's objects have no static types
Struct = Any

NULL = ffi.NULL
VERSION = (1 << 22) | (3 << 12)  # 1.3

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_IRREGULAR = {"VULKAN_11": "VULKAN_1_1", "VULKAN_12": "VULKAN_1_2", "VULKAN_13": "VULKAN_1_3"}


def new(name: str, **fields: Any) -> Struct:
    """A pointer to a zeroed Vk<name> with its `sType` set.

    It does not keep alive what its fields point to: the caller holds those in variables.
    """
    constant = _WORD_START.sub("_", name).upper()
    for spelling, official in _IRREGULAR.items():
        constant = constant.replace(spelling, official)
    return ffi.new(f"Vk{name}*", {"sType": getattr(lib, f"VK_STRUCTURE_TYPE_{constant}"), **fields})


def chain(*structs: Struct) -> Struct:
    """Link structs through `pNext`, and return the first."""
    for struct, following in zip(structs, (*structs[1:], NULL), strict=True):
        struct.pNext = following
    return structs[0]


class Names:
    """A C array of strings."""

    def __init__(self, names: list[str]) -> None:
        self._strings = [ffi.new("char[]", name.encode()) for name in names]
        self.array = ffi.new("char*[]", self._strings)
        self.count = len(names)


def text(characters: Any) -> str:
    return ffi.string(characters).decode(errors="replace")


def result_name(result: int) -> str:
    return ffi.string(ffi.cast("VkResult", result))


class CallError(DeviceError):
    """A Vulkan function returned an error code."""

    result = 0


def check(result: int, function: str) -> None:
    if result < 0:
        error = CallError(f"{function} failed with {result_name(result)}")
        error.result = result
        raise error


def call(function: str, *arguments: Any) -> None:
    """Call a function that returns a VkResult, or nothing."""
    check(getattr(lib, function)(*arguments) or 0, function)


def create(function: str, kind: str, *arguments: Any) -> Handle:
    """Call a function whose last parameter receives one Vk<kind>."""
    handle = ffi.new(f"Vk{kind}*")
    call(function, *arguments, handle)
    return handle[0]


def listing(function: str, kind: str, *arguments: Any) -> Any:
    """Call a function whose last parameters are a count and an array of Vk<kind>."""
    count = ffi.new("uint32_t*")
    call(function, *arguments, count, NULL)
    items = ffi.new(f"Vk{kind}[]", count[0])
    call(function, *arguments, count, items)
    return items
