"""Kompute's tensors as a kind of array. They are flat, and what counts is their memory on the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from raster.devices.kompute.blocks import block_of
from raster.devices.registry import ANY_MANAGER, open_device
from raster.errors import RasterValueError, UnsupportedError
from raster.ir.dtypes import DType
from raster.runtime.kinds import Kind
from raster.runtime.operands import Operand, Shape


class KomputeKind(Kind):
    facts = ("len({})", "{}.data().dtype", "{kind}.home({})")

    @staticmethod
    def home(tensor: Any) -> str:
        return block_of(tensor).device or ANY_MANAGER

    def read(self, array: Any, label: str) -> Operand:
        if not len(array):
            raise RasterValueError(f"{label} is a kp tensor that has been destroyed")
        dtype = array.data().dtype
        _check_dtype(dtype, label)
        return Operand(self.home(array), block_of(array).address, (len(array),), (4,), dtype, array, self)

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        _check_dtype(dtype, "a result")
        if not prod(shape):
            raise UnsupportedError(f"a result has shape {shape}, but a kp tensor cannot be empty")
        return partial(open_device(device).new_tensor, prod(shape), dtype.name)  # type: ignore[attr-defined]

    def view(self, array: Any, view: Operand) -> Any:
        is_whole = view.address == block_of(array).address and view.size == len(array) and view.layout is None
        return array if is_whole else None


def _check_dtype(dtype: DType, label: str) -> None:
    if dtype.itemsize != 4:
        raise UnsupportedError(f"{label} is {dtype}, but 'kompute' has only 32-bit types")


KOMPUTE = KomputeKind()
