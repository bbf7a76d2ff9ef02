"""Gathers and scatters. A stray index is an IndexError, as under `bounds="raise"`."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

import raster as rs
from raster.ir.dtypes import is_float
from raster.notation.shapes import along, as_axis
from raster.onnx.ops.common import chosen, on_axis, positions, widened
from raster.onnx.registry import Array, op

_FOLDS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}


@op("Gather")
def gather(x: Array, indices: Any, *, axis: int = 0) -> Array:
    if isinstance(indices, np.ndarray) and not indices.ndim:
        return x[(*along(as_axis(axis, x.ndim), int(indices)), ...)]
    return rs.take(x, indices, axis)


def _along_axis(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if indices.ndim != x.ndim:
        raise ValueError(f"indices of shape {indices.shape} must have as many axes as the data, {x.shape}")
    axis = as_axis(axis, x.ndim)
    return tuple(indices if k == axis else positions(indices.shape, k) for k in range(x.ndim))


def _by_tuples(indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    batches = (positions(indices.shape[:-1], k) for k in range(batch_dims))
    return (*batches, *(indices[..., k] for k in range(indices.shape[-1])))


@op("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = as_axis(axis, x.ndim)
    if any(n > x.shape[k] for k, n in enumerate(indices.shape) if k != axis):
        raise ValueError(f"indices of shape {indices.shape} reach outside the data, {x.shape}")
    covered = tuple(slice(None if k == axis else n) for k, n in enumerate(indices.shape))
    return rs.take_along_axis(x[covered], indices, axis)


@op("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"indices of shape {indices.shape} do not have the batches of the data, {x.shape}")
    if not indices.shape[-1]:  # each empty tuple picks a whole batch
        spread = (*[slice(None)] * batch_dims, *[None] * (indices.ndim - 1 - batch_dims), ...)
        return rs.broadcast_to(x[spread], indices.shape[:-1] + x.shape[batch_dims:])
    return x[_by_tuples(indices, batch_dims)]


@op("ScatterElements", "Scatter")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    _check_updates(updates, indices.shape)
    return _scattered(x, _along_axis(x, indices, axis), updates, reduction)


@op("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    _check_updates(updates, indices.shape[:-1] + x.shape[indices.shape[-1] :])
    if not indices.shape[-1]:
        return _scattered(x[None], (rs.zeros(indices.shape[:-1], "int64"),), updates, reduction)[0]
    return _scattered(x, _by_tuples(indices), updates, reduction)


def _check_updates(updates: Array, shape: tuple[int, ...]) -> None:
    if updates.shape != shape:
        raise ValueError(f"updates of shape {updates.shape} do not fit the indices, which need {shape}")


def _scattered(x: Array, key: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    """A copy of `x` with `updates` folded into `x[key]`."""
    fold = chosen("reduction", reduction, _FOLDS)
    if reduction == "mean":
        return _averaged(x, key, updates)
    y = rs.empty(x.shape, x.dtype)
    y[...] = x
    if fold is None:
        y[key] = updates
    elif fold == "add":
        y[key] += updates
    elif fold == "multiply":
        y[key] *= updates
    else:  # only `scatter` folds with the others, and it takes one index
        picked = x.shape[: len(key)]
        rows = rs.arange(prod(picked)).reshape(picked)[key]
        rs.scatter(y.reshape(prod(picked), *x.shape[len(key) :]), rows, updates, accumulate=fold)
    return y


def _averaged(x: Array, key: tuple[Array, ...], updates: Array) -> Array:
    terms = widened(x) if is_float(x.dtype) else x.astype("int64")
    total, count = _scattered(terms, key, updates, "add"), rs.ones(x.shape, "int32")
    count[key] += 1
    divide = rs.divide if is_float(x.dtype) else rs.floor_divide
    return divide(total, count.astype(total.dtype)).astype(x.dtype, copy=False)


@op("TensorScatter")
def tensor_scatter(
    cache: Array, update: Array, starts: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    axis = as_axis(axis, cache.ndim)
    places = positions(update.shape[: axis + 1], axis)
    if starts is not None:
        places = places + on_axis(starts, 0, axis + 1)
    if chosen("mode", mode, {"linear": False, "circular": True}):
        places = places % cache.shape[axis]
    key = (*(positions(update.shape[: axis + 1], k) for k in range(axis)), places)
    return _scattered(cache, key, update, "none")


@op("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    time, ends = positions(x.shape, time_axis), on_axis(lengths, batch_axis, x.ndim)
    return rs.take_along_axis(x, rs.where(time < ends, ends - 1 - time, time), time_axis)
