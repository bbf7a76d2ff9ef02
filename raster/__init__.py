"""Strided copies and indexed loops on CUDA, Vulkan and the CPU."""

from raster.devices.registry import devices
from raster.errors import RasterError, UnsupportedError
from raster.ir.commands import Binary, MatMul, Region, Select, Unary
from raster.ir.program import Loop, Program
from raster.ir.views import Buffer, Iota, Lookup, View
from raster.runtime.executor import Executor, supports
from raster.runtime.faults import synchronize

__version__ = "0.1.0"

__all__ = [
    "Binary",
    "Buffer",
    "Executor",
    "Iota",
    "Lookup",
    "Loop",
    "MatMul",
    "Program",
    "RasterError",
    "Region",
    "Select",
    "Unary",
    "UnsupportedError",
    "View",
    "devices",
    "supports",
    "synchronize",
]
