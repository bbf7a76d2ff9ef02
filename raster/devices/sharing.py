"""Copies between Vulkan and CUDA that stay on the card: CUDA maps Vulkan's block, and makes the copy."""

from typing import Any

from raster.devices.base import Device
from raster.errors import RasterError


def same_card(first: Device, second: Device) -> bool:
    return {first.target.kind, second.target.kind} == {"cuda", "vulkan"} and first.card == second.card


def copy_on_card(target: Any, to: int, source: Any, origin: int, nbytes: int) -> bool:
    """Copy after both devices' queued work, and wait. False, with nothing done, if a driver refuses."""
    cuda, vulkan = (target, source) if target.target.kind == "cuda" else (source, target)
    address = to if vulkan is target else origin
    try:
        mapped = vulkan.address_in(cuda.import_memory, address, nbytes)
    except RasterError:  # the way through the host reports a device that is broken
        return False
    vulkan.synchronize()  # also for a target, whose memory may have been another array's
    cuda.copy(*((mapped, origin) if vulkan is target else (to, mapped)), nbytes)
    return True
