"""Plain products by `numpy.matmul`, which hands them to its BLAS."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raster.codegen.kernel import Kernel
from raster.devices.base import Launcher
from raster.plan.products.cublas import Cublas, Operand


def launcher(kernel: Kernel, call: Cublas) -> Launcher:
    def launch(slots: list[int], stream: int) -> None:
        operands = zip((call.left, call.right, call.result), kernel.words, strict=True)
        b, a, result = (_transposes(operand, word.value(slots), call.batches) for operand, word in operands)
        with np.errstate(all="ignore"):
            np.matmul(a, b, out=result)

    return launch


def _transposes(operand: Operand, address: int, batches: int) -> NDArray[Any]:
    """The call is described in column-major matrices, whose transposes are ours."""
    shape, width = (batches, operand.columns, operand.rows), operand.dtype.itemsize
    strides = (operand.spacing * width, operand.pitch * width, width)
    extent = width + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = memoryview((ctypes.c_char * extent).from_address(address))
    matrices: NDArray[Any] = np.ndarray(shape, operand.dtype, memory, strides=strides)
    return matrices.mT if operand.transposed else matrices
