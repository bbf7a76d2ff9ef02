"""The benchmark's folds, row chains and scatters."""

from functools import cache, partial
from typing import Any

import numpy as np

import raster as rs
from raster.bench.case import Case, Workload, cut
from raster.bench.inputs import random_indices, random_inputs

_EPSILON = 1e-5


def scatter_add_rows(halvings: int) -> Case:
    rows, width = shape = cut((262144, 128), halvings, (0,), (1,))
    count = 2 * rows
    y, x = random_inputs("float32", shape, (count, width))
    ids = random_indices(count, rows)

    def with_numpy(xp: Any, y: Any, ids: Any, x: Any) -> Any:
        if hasattr(y, "at"):  # JAX's spelling
            return y.at[ids].add(x)
        xp.add.at(y, ids, x)
        return y

    def expected(y: Any, ids: Any, x: Any, i: Any, j: Any) -> Any:
        order = np.argsort(ids.block)
        first, end = (np.searchsorted(ids.block[order], i, side) for side in ("left", "right"))
        terms = (
            x[order.take(first + k, mode="clip"), j] * (first + k < end) for k in range((end - first).max())
        )
        return sum(terms, y[i, j].astype(np.float64))

    return Case(
        work=f"{x.shape} added into random rows of {shape}",
        inputs=(y, ids, x),
        shape=shape,
        ours=rs.jit(lambda y, ids, x: rs.scatter(y, ids, x, accumulate="add")),
        numpy=with_numpy,
        torch=lambda torch, y, ids, x: y.index_add_(0, ids, x),
        expected=expected,
        tolerance=1e-5,
        bytes_read=x.nbytes + ids.nbytes + (touched := len(np.unique(ids.block)) * y.nbytes // rows),
        bytes_updated=touched,
    )


def sum_along(axis: int, halvings: int) -> Case:
    shape = cut((16384, 8192), halvings, (0, 1))
    (x,) = random_inputs("float32", shape)
    sums = cache(lambda: x.numpy().sum(axis, np.float64))
    return Case(
        work=f"{shape}, axis {axis}",
        inputs=(x,),
        shape=(shape[1 - axis],),
        ours=rs.jit(lambda x: rs.sum(x, axis)),
        numpy=lambda xp, x: x.sum(axis),
        torch=lambda torch, x: x.sum(axis),
        expected=lambda x, i: sums()[i],
        tolerance=2e-3,
    )


def _softmax(xp: Any, x: Any) -> Any:
    wide = x.astype("float32")
    powers = xp.exp(wide - xp.max(wide, axis=-1, keepdims=True))
    return (powers / xp.sum(powers, axis=-1, keepdims=True)).astype(x.dtype)


def softmax(halvings: int) -> Case:
    shape = cut((16384, 4096), halvings, (0,), (1,))
    (x,) = random_inputs("float16", shape)
    sums = cache(lambda: np.exp(x.numpy(), dtype=np.float32).sum(1, np.float64))
    return Case(
        work=f"{shape}, axis 1",
        inputs=(x,),
        shape=shape,
        ours=rs.jit(lambda x: _softmax(rs, x)),
        numpy=_softmax,
        torch=lambda torch, x: torch.softmax(x, -1),
        expected=lambda x, i, j: np.exp(x[i, j], dtype=np.float64) / sums()[i],
        tolerance=1e-2 / shape[1],  # the results are near 1 / shape[1]
    )


def _layer_norm(xp: Any, x: Any, scale: Any, shift: Any) -> Any:
    wide = x.astype("float32")
    centred = wide - xp.mean(wide, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return (centred * (1 / xp.sqrt(variance + _EPSILON)) * scale + shift).astype(x.dtype)


def layer_norm(halvings: int) -> Case:
    shape = cut((16384, 4096), halvings, (0, 1))
    inputs = random_inputs("float16", shape, shape[1:], shape[1:])

    @cache
    def moments() -> Any:
        wide = inputs[0].numpy().astype(np.float32)
        return wide.mean(1), wide.var(1)

    def expected(x: Any, scale: Any, shift: Any, i: Any, j: Any) -> Any:
        mean, variance = moments()
        return (x[i, j] - mean[i]) / np.sqrt(variance[i] + _EPSILON) * scale[j] + shift[j]

    return Case(
        work=f"{shape}, with a scale and a shift",
        inputs=inputs,
        shape=shape,
        ours=rs.jit(lambda x, scale, shift: _layer_norm(rs, x, scale, shift)),
        numpy=_layer_norm,
        torch=lambda torch, x, *affine: torch.nn.functional.layer_norm(x, shape[1:], *affine, _EPSILON),
        expected=expected,
        tolerance=2e-3,
    )


REDUCTIONS = (
    Workload("scatter_add_rows_f32", scatter_add_rows, goal=1.05),
    Workload("sum_rows_f32", partial(sum_along, 1), vulkan_share=0.95),
    Workload("sum_columns_f32", partial(sum_along, 0), most_launches=2),
    Workload("softmax_f16", softmax, goal=1.0, most_launches=3),  # one on a GPU
    Workload("layer_norm_f16", layer_norm, goal=1.0, most_launches=3),
)
