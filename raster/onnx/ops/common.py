"""What several families of ops share."""

from typing import Any

import raster as rs
from raster.errors import UnsupportedError
from raster.ir.dtypes import FLOAT32, DType, is_float, widen
from raster.notation.shapes import as_axis
from raster.onnx.registry import Array


def widened(x: Array) -> Array:
    """An op of several steps computes 16-bit floats in float32, and rounds once."""
    return x.astype(widen(x.dtype), copy=False) if is_float(x.dtype) else x


def as_float(x: Array, for_integers: DType = FLOAT32) -> Array:
    return widened(x) if is_float(x.dtype) else x.astype(for_integers)


def alike(*arrays: Array) -> tuple[Array, ...]:
    if len({x.dtype for x in arrays}) > 1:
        raise TypeError(f"its inputs must have one dtype, but have {', '.join(str(x.dtype) for x in arrays)}")
    return arrays


def on_axis(vector: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis."""
    return vector.reshape(vector.size, *[1] * (rank - 1 - as_axis(axis, rank)))


def positions(shape: tuple[int, ...], axis: int) -> Array:
    return on_axis(rs.arange(shape[axis]), axis, len(shape))


def chosen(attribute: str, value: Any, choices: dict[Any, Any]) -> Any:
    if value not in choices:
        raise UnsupportedError(f"{attribute}={value!r} is not supported")
    return choices[value]
