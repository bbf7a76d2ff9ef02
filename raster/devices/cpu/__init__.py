"""The CPU, through Numba. Opening it loads LLVM, and only compiling a kernel imports Numba."""

from importlib.util import find_spec

from raster.devices.base import Device
from raster.errors import UnsupportedError


def count() -> int:
    return 1


def open(index: int) -> Device:
    if index != 0:
        raise UnsupportedError(f"there is no cpu:{index}; all the cores are the one device 'cpu'")
    if find_spec("numba") is None:
        raise UnsupportedError("the cpu device needs Numba: pip install numba")
    from raster.devices.cpu.device import CpuDevice, thread_count

    return CpuDevice(thread_count())
