"""NVIDIA GPUs: NVRTC compiles, CuPy loads and lends its pool, and the driver launches."""

from ctypes import c_int

from raster.devices.base import Device
from raster.devices.cuda import driver, nvrtc
from raster.errors import UnsupportedError


def count() -> int:
    """Raises UnsupportedError, saying what to install, where CUDA is missing."""
    if (version := driver.version()) < driver.OLDEST:
        raise UnsupportedError(f"the NVIDIA driver offers CUDA {version // 1000}; update it to 12 or later")
    return driver.query("cuDeviceGetCount", c_int)


def open(index: int) -> Device:
    if index >= (found := count()):
        raise UnsupportedError(f"there is no device 'cuda:{index}': the NVIDIA driver lists {found}")
    try:
        from raster.devices.cuda.device import CudaDevice
    except ImportError as error:
        raise UnsupportedError(f"CUDA needs CuPy ({str(error).strip()[:80]}); {nvrtc.INSTALL}") from error
    return CudaDevice(index)
