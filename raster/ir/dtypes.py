"""The thirteen dtypes, and how they promote.

bfloat16 comes from ml_dtypes, which can take ten times as long to import as all of raster. So the package
asks `is_bfloat16`, and calls `bfloat16()` only once a program has need of it.
"""

import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from raster.errors import RasterTypeError

DType = np.dtype[Any]
Scalar = bool | int | float

BOOL: DType = np.dtype("bool")
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))

SIGNED = (INT8, INT16, INT32, INT64)
UNSIGNED = (UINT8, UINT16, UINT32, UINT64)
_FLOATS, _INTEGERS = frozenset((FLOAT16, FLOAT32, FLOAT64)), frozenset(SIGNED + UNSIGNED)

_BUILT_IN = {dtype.name: dtype for dtype in (BOOL, *SIGNED, *UNSIGNED, FLOAT16, FLOAT32, FLOAT64)}
SPELLINGS = (*list(_BUILT_IN)[:-2], "bfloat16", "float32", "float64")


@cache
def bfloat16() -> DType:
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def is_bfloat16(dtype: Any) -> bool:
    return getattr(dtype, "kind", None) == "V" and "ml_dtypes" in sys.modules and dtype == bfloat16()


def named(name: str) -> DType:
    """The dtype that one of SPELLINGS names."""
    return bfloat16() if name == "bfloat16" else _BUILT_IN[name]


class _Names(dict[DType, str]):
    """Each dtype's name. bfloat16 is added when it is first looked up, so to list them all use SPELLINGS."""

    def __missing__(self, dtype: DType) -> str:
        if not is_bfloat16(dtype):
            raise KeyError(dtype)
        return self.setdefault(dtype, "bfloat16")

    def __contains__(self, dtype: object) -> bool:
        return super().__contains__(dtype) or is_bfloat16(dtype)


NAMES = _Names({dtype: name for name, dtype in _BUILT_IN.items()})  # dtype.name itself costs microseconds


def __getattr__(name: str) -> Any:
    """BFLOAT16, FLOATS and DTYPES, for code that does not mind the import."""
    if name not in ("BFLOAT16", "FLOATS", "DTYPES"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    every = tuple(map(named, SPELLINGS))
    return {"BFLOAT16": bfloat16(), "FLOATS": tuple(filter(is_float, every)), "DTYPES": every}[name]


class FloatLimits(NamedTuple):
    largest: float
    least_exponent: int  # of a normal number
    fraction_bits: int


BFLOAT16_LIMITS = FloatLimits((2 - 2**-7) * 2.0**127, -126, 7)


@cache
def float_limits(dtype: DType) -> FloatLimits:
    if is_bfloat16(dtype):
        return BFLOAT16_LIMITS
    limits = np.finfo(dtype)
    return FloatLimits(float(limits.max), limits.minexp, limits.nmant)


def as_dtype(spelling: Any) -> DType:
    """One of the thirteen, from whatever NumPy takes for a dtype, or from PyTorch's."""
    if type(spelling).__module__ == "torch":
        spelling = str(spelling).removeprefix("torch.")
    if isinstance(spelling, str) and spelling in SPELLINGS:
        return named(spelling)
    if hasattr(spelling, "dtype") and hasattr(spelling, "shape") and not isinstance(spelling, type):
        # NumPy would take its dtype, and an `out` in this place would silently stay unwritten.
        raise RasterTypeError("expected a dtype, not an array; an output goes by keyword, as out=")
    try:
        if spelling is not None:
            return named(NAMES[np.dtype(spelling)])
    except (TypeError, ValueError, KeyError, SyntaxError):
        pass
    raise RasterTypeError(f"unsupported dtype {spelling!r}; use one of {', '.join(SPELLINGS)}")


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS or is_bfloat16(dtype)


def is_half(dtype: DType) -> bool:
    """Whether it is one of the two 16-bit floats."""
    return dtype.itemsize == 2 and is_float(dtype)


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
    return named(NAMES[result])


def fold_dtype(dst: DType, *sources: DType | Scalar) -> DType:
    """What a product or an `accumulate` computes in."""
    return widen(promote(dst, *sources))
