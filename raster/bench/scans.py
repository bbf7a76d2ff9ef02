"""The benchmark's running sums and its elementwise recurrence."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import raster as rs
from raster.bench.case import Case, Workload, cut
from raster.bench.inputs import Input, Shape, random_inputs

_MEMORY = 32  # steps, after which factors of at most 1/2 leave nothing that float32 could hold


def _sums_in_c_order(x: Input, counts: Any) -> Any:
    """Of the first so many elements."""
    sums = np.concatenate([[0], np.cumsum(x.block, dtype=np.float64)])
    periods, rest = np.divmod(counts, len(x.block))
    return periods * sums[-1] + sums[rest]


def _along_rows(x: Input, *at: Any) -> Any:
    position = np.ravel_multi_index(at, x.shape)
    return _sums_in_c_order(x, position + 1) - _sums_in_c_order(x, position - at[-1])


def _down_columns(x: Input, i: Any, j: Any) -> Any:
    return sum(x[np.minimum(i, row), j] * (row <= i) for row in range(x.shape[0]))


def _exactly_summable(x: Input) -> Input:
    """Multiples of 2^-13 whose period sums to zero, so float32 adds them exactly in any order.

    Whole numbers would too, but under Vulkan they show times below the memory's floor, as if compressed.
    """
    units = np.round(x.block * 2**13).astype(np.int64)
    share, rest = divmod(units.sum(), len(units))
    units -= share + (np.arange(len(units)) < rest)
    return replace(x, block=(units / 2**13).astype(x.dtype))


def cumsum(full: Shape, axis: int, halvings: int) -> Case:
    shape = cut(full, halvings, tuple(range(len(full))))
    (x,) = random_inputs("float32", shape)
    return Case(
        work=f"{shape}, axis {axis}",
        inputs=(x if len(shape) > 1 else _exactly_summable(x),),  # rounding would swamp a long check
        shape=shape,
        ours=rs.jit(lambda x: rs.cumulative_sum(x, axis=axis)),
        numpy=lambda xp, x: xp.cumsum(x, axis=axis),
        torch=lambda torch, x: x.cumsum(axis),
        expected=_along_rows if axis == len(shape) - 1 else _down_columns,
        tolerance=2e-3 if len(shape) > 1 else 0,
    )


def _recurrence(a: Any, b: Any) -> Any:
    y, h = rs.empty(a.shape, a.dtype), rs.zeros(a.shape[1:], a.dtype)
    for t in rs.loop(len(a)):
        h[...] = a[t] * h + b[t]
        y[t] = h
    return y


def _recurrence_in(xp: Any, a: Any, b: Any) -> Any:
    """JAX is fastest by composing steps, each a line `h -> a*h + b`, in a tree."""
    if xp.__name__ == "jax.numpy":
        scan = import_module("jax.lax").associative_scan
        return scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b))[1]
    y, h = xp.empty_like(a), xp.zeros_like(a[0])
    for t in range(len(a)):
        y[t] = h = a[t] * h + b[t]
    return y


def linear_recurrence(halvings: int) -> Case:
    shape = cut((2048, 32768), halvings, (0, 1))
    a, b = random_inputs("float32", shape, shape)

    def expected(a: Input, b: Input, i: Any, j: Any) -> Any:
        h = np.zeros(len(i))
        for back in reversed(range(_MEMORY)):
            t = np.maximum(i - back, 0)
            h = (a[t, j] * h + b[t, j]) * (back <= i)
        return h

    return Case(
        work=f"h = a[t]*h + b[t], all h kept; {shape}",
        inputs=(replace(a, block=a.block / 4), b),
        shape=shape,
        ours=rs.jit(_recurrence),
        numpy=_recurrence_in,
        torch=_recurrence_in,
        expected=expected,
        tolerance=1e-5,
    )


SCANS = (
    Workload("cumsum_outer_f32", partial(cumsum, (1024, 65536), 0), goal=1.25),
    Workload("cumsum_inner_f32", partial(cumsum, (8192, 8192), 1)),
    Workload("cumsum_long_f32", partial(cumsum, (1 << 27,), 0), goal=1.0, most_launches=4),
    Workload("linear_recurrence_f32", linear_recurrence, goal=2.8, recurrent=True),
)
