"""The thirteen dtypes, and how they promote."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from raster.errors import RasterTypeError

DType = np.dtype[Any]
Scalar = bool | int | float

BOOL: DType = np.dtype("bool")
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

SIGNED = (INT8, INT16, INT32, INT64)
UNSIGNED = (UINT8, UINT16, UINT32, UINT64)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
DTYPES = (BOOL, *SIGNED, *UNSIGNED, *FLOATS)

NAMES = {dtype: dtype.name for dtype in DTYPES}  # dtype.name itself costs microseconds
_CANONICAL = {dtype: dtype for dtype in DTYPES}
_FLOATS, _INTEGERS = frozenset(FLOATS), frozenset(SIGNED + UNSIGNED)


def as_dtype(spelling: Any) -> DType:
    """One of DTYPES, from whatever NumPy takes for a dtype, or from PyTorch's."""
    if type(spelling).__module__ == "torch":
        spelling = str(spelling).removeprefix("torch.")
    try:
        if spelling is not None:
            return _CANONICAL[np.dtype(spelling)]
    except (TypeError, ValueError, KeyError, SyntaxError):
        pass
    raise RasterTypeError(f"unsupported dtype {spelling!r}; use one of {', '.join(NAMES.values())}")


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_integer(dtype: DType) -> bool:
    return dtype in _INTEGERS


def widen(dtype: DType) -> DType:
    """The dtype of at least 32 bits that holds every value of `dtype`."""
    if dtype.itemsize >= 4:
        return dtype
    return FLOAT32 if is_float(dtype) else UINT32 if dtype in UNSIGNED else INT32


def promote(*operands: DType | Scalar) -> DType:
    """NumPy 2's promotion of dtypes and Python scalars, except that a Python float asks for float32."""
    result = _promote_dtypes(*(operand for operand in operands if isinstance(operand, np.dtype)))
    kinds = {type(operand) for operand in operands}
    if float in kinds and not is_float(result):
        return FLOAT32
    if int in kinds and result == BOOL:
        return INT64
    return result


@cache
def _promote_dtypes(*dtypes: DType) -> DType:
    result = BOOL
    for dtype in dtypes:
        # np.promote_types refuses most pairs with bfloat16; a ufunc resolves them all.
        result = np.maximum(np.zeros(1, result), np.zeros(1, dtype)).dtype
    return _CANONICAL[result]


def fold_dtype(dst: DType, *sources: DType | Scalar) -> DType:
    """What a product or an `accumulate` computes in."""
    return widen(promote(dst, *sources))
