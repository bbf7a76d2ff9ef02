"""NVIDIA GPUs: NVRTC compiles, and the driver loads, allocates and launches."""

from ctypes import c_int

from raster.devices.base import Device
from raster.devices.cuda import driver
from raster.errors import UnsupportedError


def count() -> int:
    """Raises UnsupportedError, saying what to install, where CUDA is missing."""
    if (version := driver.version()) < driver.OLDEST:
        raise UnsupportedError(f"the NVIDIA driver offers CUDA {version // 1000}; update it to 12 or later")
    return driver.query("cuDeviceGetCount", c_int)


def open(index: int) -> Device:
    if index >= (found := count()):
        raise UnsupportedError(f"there is no device 'cuda:{index}': the NVIDIA driver lists {found}")
    from raster.devices.cuda.device import CudaDevice

    return CudaDevice(index)
