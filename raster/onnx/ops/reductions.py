"""Folds over axes, and running folds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import raster as rs
from raster.ir.dtypes import BOOL, FLOAT64, is_float
from raster.notation.shapes import along, as_axes, as_axis
from raster.onnx.ops.common import as_float, positions, widened
from raster.onnx.registry import Array, Ints, op

Axes = tuple[int, ...]


def _sum(x: Array, axes: Axes) -> Array:
    return rs.sum(x, axes, keepdims=True)


def _mean(x: Array, axes: Axes) -> Array:
    if is_float(x.dtype):
        return rs.mean(x, axes, keepdims=True)
    return rs.trunc_divide(_sum(x, axes), math.prod(x.shape[k] for k in axes))


def limits(dtype: Any) -> tuple[Any, Any]:
    if is_float(dtype):
        return -math.inf, math.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _extreme(x: Array, axes: Axes, largest: bool) -> Array:
    if all(x.shape[k] for k in axes):
        return (rs.max if largest else rs.min)(x, axes, keepdims=True)
    shape = [1 if k in axes else n for k, n in enumerate(x.shape)]
    return rs.full(shape, limits(x.dtype)[not largest], x.dtype)


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    peak = _extreme(as_float(x), axes, largest=True)
    peak = rs.where(rs.isfinite(peak), peak, 0)
    return _log_sum_exp_of_shifted(as_float(x) - peak, axes) + peak


def _log_sum_exp_of_shifted(x: Array, axes: Axes) -> Array:
    """The largest terms, which are 1, are counted apart, so that tiny ones are not lost beside them."""
    ties = _sum((x == 0).astype(x.dtype), axes) - 1
    return rs.log1p(ties + _sum(rs.where(x == 0, 0, rs.exp(x)), axes))


def norm(x: Array, axes: Axes, p: int) -> Array:
    if p == 1:
        return _sum(abs(widened(x)), axes)
    total = _sum(abs(as_float(x, FLOAT64)) ** p, axes)
    return rs.sqrt(total) if p == 2 else total ** (1 / p)


# ONNX gives some of these function bodies, but only from opset 18 on.
_REDUCTIONS: dict[str, Callable[[Array, Axes], Array]] = {
    "ReduceL1": lambda x, axes: norm(x, axes, 1),
    "ReduceL2": lambda x, axes: norm(x, axes, 2),
    "ReduceLogSum": lambda x, axes: rs.log(_sum(widened(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: _extreme(x, axes, largest=True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: _extreme(x, axes, largest=False),
    "ReduceProd": lambda x, axes: rs.prod(x, axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(rs.square(widened(x)), axes),
}


def _reduction(fold: Callable[[Array, Axes], Array]) -> Callable[..., Array]:
    def apply(
        x: Array, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        folded = as_axes(axes or (() if noop_with_empty_axes else None), x.ndim)
        y = fold(x, tuple(folded)).astype(x.dtype, copy=False)
        return y if keepdims else y.reshape([n for k, n in enumerate(x.shape) if k not in folded])

    return apply


def _position(find: Callable[..., Array]) -> Callable[..., Array]:
    def apply(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        if select_last_index:
            return x.shape[axis] - 1 - apply(rs.flip(x, axis), axis=axis, keepdims=keepdims)
        return find(x, axis, keepdims=bool(keepdims))

    return apply


def _running(fold: Callable[..., Array]) -> Callable[..., Array]:
    def apply(x: Array, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Array:
        axis, y = as_axis(axis, x.ndim), rs.empty(x.shape, x.dtype)
        terms, out = (rs.flip(x, axis), rs.flip(y, axis)) if reverse else (x, y)
        if x.size:
            terms = terms[along(axis, slice(-1))] if exclusive else terms
            fold(terms, axis, x.dtype, include_initial=bool(exclusive), out=out)
        return y

    return apply


for _name, _fold in _REDUCTIONS.items():
    op(_name)(_reduction(_fold))
op("ArgMax")(_position(rs.argmax))
op("ArgMin")(_position(rs.argmin))
op("CumSum")(_running(rs.cumulative_sum))
op("CumProd")(_running(rs.cumulative_prod))


def _along_rows(function: Callable[[Array, int], Array]) -> Callable[..., Array]:
    def apply(x: Array, *, axis: int | None = None, opset: int) -> Array:
        if opset >= 13:
            return function(x, as_axis(-1 if axis is None else axis, x.ndim))
        axis = as_axis(1 if axis is None else axis, x.ndim)  # a row was then all the axes from this one on
        return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), axis).reshape(x.shape)

    return apply


def _softmax(x: Array, axis: int) -> Array:
    """In the steps of ONNX's body, each of which rounds. `rs.softmax` keeps 16-bit floats wider."""
    if x.dtype == np.float16 and x.shape[axis] > np.finfo(np.float16).max.item():  # the sum could overflow
        return rs.softmax(x, axis)
    powers = rs.exp(x - _extreme(x, (axis,), largest=True))
    return powers / _sum(powers, (axis,))


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = widened(x) - _extreme(widened(x), (axis,), largest=True)
    return (shifted - _log_sum_exp_of_shifted(shifted, (axis,))).astype(x.dtype, copy=False)


def _hardmax(x: Array, axis: int) -> Array:
    return (rs.argmax(x, axis, keepdims=True) == positions(x.shape, axis)).astype(x.dtype) if x.size else x


op("Softmax")(_along_rows(_softmax))
op("LogSoftmax")(_along_rows(_log_softmax))
op("Hardmax")(_along_rows(_hardmax))
