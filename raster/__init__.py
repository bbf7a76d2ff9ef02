"""Strided copies and indexed loops on CUDA, Vulkan and the CPU."""

from raster.errors import RasterError, UnsupportedError
from raster.ir.commands import Binary, MatMul, Region, Select, Unary
from raster.ir.program import Loop, Program
from raster.ir.views import Buffer, Iota, Lookup, View

__all__ = [
    "Binary",
    "Buffer",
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
]
