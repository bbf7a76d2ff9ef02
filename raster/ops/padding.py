"""rs.pad."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from raster.errors import RasterValueError
from raster.ir.checks import brief
from raster.notation.compute import as_value
from raster.notation.indexing import resampled
from raster.notation.library import Array, Operand, operator
from raster.notation.outputs import Pieces, assembled
from raster.notation.shapes import as_int
from raster.ops.creation import arange
from raster.ops.elementwise import clip
from raster.ops.joining import rearranged

_MODES = ("constant", "edge", "reflect", "wrap")
_SLICED_AXES = 4  # each triples the number of pieces, so any more go by index

Widths = list[tuple[int, int]]


@operator
def pad(
    x: Array,
    pad_width: int | Sequence[Any],
    mode: str = "constant",
    constant_values: Operand = 0,
    *,
    out: Operand = None,
) -> Array:
    """NumPy's pad, with the modes "constant", "edge", "reflect" and "wrap".

    `pad_width` and `constant_values` are one value, one (before, after) pair, or a pair for each axis.

    ```python
    import numpy as np, raster as rs

    assert rs.pad(np.int32([1, 2, 3]), (1, 2)).tolist() == [0, 1, 2, 3, 0, 0]
    assert rs.pad(np.int32([1, 2, 3]), 2, mode="reflect").tolist() == [3, 2, 1, 2, 3, 2, 1]
    ```
    """
    if mode not in _MODES:
        raise RasterValueError(f"mode must be one of {', '.join(_MODES)}, not {brief(mode)}")
    widths = [(as_int(a, "a width"), as_int(b, "a width")) for a, b in _pairs(pad_width, x.ndim, "pad_width")]
    if any(min(pair) < 0 for pair in widths):
        raise RasterValueError(f"a width must not be negative, but pad_width is {brief(pad_width)}")
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    if mode == "constant":
        values = [tuple(map(as_value, pair)) for pair in _pairs(constant_values, x.ndim, "constant_values")]
        return assembled(_framed(x, widths, values), shape, x.dtype, out)
    if type(constant_values) is not int or constant_values:
        raise RasterValueError(f"constant_values has no meaning with mode={mode!r}")
    return assembled(_extended(x, widths, mode), shape, x.dtype, out)


def _pairs(value: Any, rank: int, what: str) -> list[Any]:
    """Broadcast to a (before, after) pair for each axis."""

    def entries(value: Any, count: int) -> list[Any]:
        found = list(value) if _is_sequence(value) else [value]
        if len(found) not in (1, count):
            raise RasterValueError(f"{what} must be one value, one pair, or a pair for each of {rank} axes")
        return found * count if len(found) == 1 else found

    nested = _is_sequence(value) and (not len(value) or any(map(_is_sequence, value)))
    return [entries(pair, 2) for pair in entries(value if nested else [value], rank)]


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray | Array) and value.ndim > 0)


def _framed(x: Array, widths: Widths, values: list[Any]) -> Pieces:
    """The array, and slabs of constants around it that never overlap. Corners belong to the later axis."""
    inside = tuple(slice(before, before + size) for (before, _), size in zip(widths, x.shape, strict=True))
    pieces: list[tuple[Any, Any]] = [(inside, x)]
    for axis, middle in enumerate(inside):
        sides = (slice(middle.start), slice(middle.stop, None))
        for side, width, value in zip(sides, widths[axis], values[axis], strict=True):
            if width:
                pieces.append(((..., side, *inside[axis + 1 :]), value))
    return pieces


def _extended(x: Array, widths: Widths, mode: str) -> Pieces:
    pieces: list[list[tuple[slice, slice]]] = []
    indices = {}
    for axis, (before, after) in enumerate(widths):
        size = x.shape[axis]
        if size == 0 and before + after:
            raise RasterValueError(f"axis {axis} is empty, so only mode='constant' can pad it")
        style = "edge" if size == 1 else mode
        sliced = style == "edge" or max(before, after) <= size - (style == "reflect")
        if before + after and not (sliced and sum(len(parts) > 1 for parts in pieces) < _SLICED_AXES):
            indices[axis] = _sources(arange(-before, size + after), size, style)
            before, size, after = 0, before + size + after, 0
        pieces.append(_pieces(before, size, after, style))
    return rearranged(resampled(x, indices), pieces)


def _pieces(before: int, size: int, after: int, mode: str) -> list[tuple[slice, slice]]:
    """(destination, source) along one axis, where each border is a single slice of it."""
    head, tail = {
        "edge": (slice(1), slice(-1, None)),
        "wrap": (slice(size - before, None), slice(after)),
        "reflect": (slice(before, 0, -1), slice(-2, -2 - after, -1)),
    }[mode]
    pieces = [
        (slice(before), head),
        (slice(before, before + size), slice(None)),
        (slice(before + size, None), tail),
    ]
    return [piece for piece, wanted in zip(pieces, (before, True, after), strict=True) if wanted]


def _sources(positions: Array, size: int, mode: str) -> Any:
    if mode == "edge":
        return clip(positions, 0, size - 1)
    if mode == "wrap":
        return positions % size
    return size - 1 - abs(positions % (2 * size - 2) - (size - 1))
