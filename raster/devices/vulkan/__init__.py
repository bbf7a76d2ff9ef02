"""The Vulkan device. Importing this package loads no Vulkan library."""

import threading

from raster.devices.base import Device
from raster.devices.vulkan.glslang import require_kernels, start_warming
from raster.errors import UnsupportedError

_lock = threading.RLock()
_opened: dict[int, Device] = {}


def count() -> int:
    """How many devices work. Where none does, `open(0)` says why."""
    try:
        from raster.devices.vulkan.instance import usable_adapters

        require_kernels()
        start_warming()
        with _lock:
            return len(usable_adapters())
    except UnsupportedError:
        return 0


def open(index: int) -> Device:
    from raster.devices.vulkan.instance import usable_adapters

    require_kernels()
    start_warming()
    name = f"vulkan:{index}" if index else "vulkan"
    with _lock:
        adapters = usable_adapters()
        if not 0 <= index < len(adapters):
            present = ", ".join(adapter.model for adapter in adapters)
            raise UnsupportedError(f"there is no device {name}: Vulkan offers {len(adapters)} ({present})")
        if index not in _opened:
            from raster.devices.vulkan.device import VulkanDevice  # which needs a loader for 1.3

            _opened[index] = VulkanDevice(adapters[index], name)
        return _opened[index]
