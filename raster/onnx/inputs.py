"""What a model says of its inputs, and the check of what a caller gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx

from raster.errors import RasterTypeError, RasterValueError, UnsupportedError
from raster.ir.dtypes import NAMES, DType
from raster.onnx.tensors import dtype_of


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # a string stands for any size, and None for any shape

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> Declared:
        kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
        if kind != "tensor_type":
            raise UnsupportedError(f"{info.name!r} has {kind or 'no type'}, and only tensors are supported")
        try:
            dtype = dtype_of(tensor.elem_type)
        except UnsupportedError as error:
            raise UnsupportedError(f"{info.name!r}: {error}") from None
        shape = tuple(
            x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or "?"
            for x in tensor.shape.dim
        )
        return cls(info.name, dtype, shape if tensor.HasField("shape") else None)

    def check(self, array: Any) -> None:
        if array.dtype != self.dtype:
            raise RasterTypeError(f"input {self.name!r} must be {NAMES[self.dtype]}, not {array.dtype}")
        if self.shape is None:
            return
        sizes = zip(self.shape, array.shape, strict=False)
        if len(self.shape) != array.ndim or any(type(a) is int and a != b for a, b in sizes):
            raise RasterValueError(f"input {self.name!r} must have shape {self.shape}, not {array.shape}")
