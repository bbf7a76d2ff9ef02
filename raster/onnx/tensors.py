"""ONNX's element types and stored tensors, as NumPy's."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from raster.errors import RasterValueError, UnsupportedError
from raster.ir.dtypes import DTYPES, NAMES, DType

_SPELLINGS = {"float32": "FLOAT", "float64": "DOUBLE"}
_CODES = {d: onnx.TensorProto.DataType.Value(_SPELLINGS.get(NAMES[d], NAMES[d].upper())) for d in DTYPES}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        names = onnx.TensorProto.DataType
        raise UnsupportedError(
            f"dtype {names.Name(code) if code in names.values() else code} is not supported"
        )
    return _DTYPES[code]


def code_of(dtype: DType) -> int:
    return _CODES[dtype]


def array_of(tensor: onnx.TensorProto) -> NDArray[Any]:
    dtype = dtype_of(tensor.data_type)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise RasterValueError(f"tensor {tensor.name!r} is in a file of its own; give the model's path")
    try:
        return frozen(onnx.numpy_helper.to_array(tensor).astype(dtype, copy=False))
    except ValueError as error:
        raise RasterValueError(f"tensor {tensor.name!r} is damaged: {error}") from None


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """An immutable copy, which every trace can capture as it is."""
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)
