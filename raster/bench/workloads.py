"""The rows of the benchmark: each one's work, our version, the peers' versions and the goal."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import raster as rs
from raster.bench.case import Case, Workload, cut
from raster.bench.convolutions import CONVOLUTIONS
from raster.bench.inputs import Shape, random_indices, random_inputs
from raster.bench.launches import MANY_LAUNCHES
from raster.bench.products import PRODUCTS
from raster.bench.recurrences import RECURRENCES
from raster.bench.reductions import REDUCTIONS
from raster.bench.scans import SCANS

IMAGES = (0,), (2, 3)  # an NCHW batch shrinks by losing images, and then pixels


def copy(halvings: int, full: Shape = (1 << 27,)) -> Case:
    shape = cut(full, halvings, tuple(range(len(full))))
    inputs = random_inputs("float32", shape)
    return Case(
        work=f"{inputs[0].size} elements",
        inputs=inputs,
        shape=shape,
        ours=rs.jit(lambda x: x.copy()),
        numpy=lambda xp, x: x.copy(),
        torch=lambda torch, x: x.clone(),
        expected=lambda x, *at: x[at],
    )


def permute(dtype: str, full: Shape, order: str, groups: tuple[Shape, ...], halvings: int) -> Case:
    shape, axes = cut(full, halvings, *groups), tuple(map(int, order))
    inputs, result = random_inputs(dtype, shape), tuple(shape[axis] for axis in axes)
    return Case(
        work=f"{shape}.T" if order == "10" else f"{shape}, axes {order}",
        inputs=inputs,
        shape=result,
        ours=rs.jit(lambda x: x.transpose(axes).copy()),
        numpy=lambda xp, x: x.transpose(axes).copy(),
        torch=lambda torch, x: x.permute(axes).contiguous(),
        expected=lambda x, *at: x[tuple(at[axes.index(axis)] for axis in range(len(axes)))],
    )


def flip(halvings: int) -> Case:
    shape = cut((16384, 8192), halvings, (0, 1))
    inputs = random_inputs("float16", shape)
    return Case(
        work=f"{shape}[:, ::-1]",
        inputs=inputs,
        shape=shape,
        ours=rs.jit(lambda x: x[:, ::-1].copy()),
        numpy=lambda xp, x: x[:, ::-1].copy(),
        torch=lambda torch, x: x.flip(1),
        expected=lambda x, i, j: x[i, shape[1] - 1 - j],
    )


def concat(halvings: int) -> Case:
    count = 64
    rows, width = shape = cut((32768, 50), halvings, (0,))
    inputs, result = random_inputs("float16", *[shape] * count), (rows, count * width)

    def expected(*arguments: Any) -> Any:
        *parts, i, j = arguments
        values = np.empty(len(i), np.float16)
        for number, part in enumerate(parts):
            here = j // width == number
            values[here] = part[i[here], j[here] % width]
        return values

    return Case(
        work=f"{count} arrays {shape}, axis 1",
        inputs=inputs,
        shape=result,
        ours=rs.jit(lambda *parts: rs.concat(parts, axis=1)),
        numpy=lambda xp, *parts: xp.concatenate(parts, axis=1),
        torch=lambda torch, *parts: torch.cat(parts, dim=1),
        expected=expected,
    )


def pad_reflect(halvings: int) -> Case:
    pad = 3
    widths = (0, 0), (0, 0), (pad, pad), (pad, pad)
    n, c, h, w = shape = cut((32, 64, 224, 224), halvings, (0,), (1,), (2, 3))
    inputs, result = random_inputs("float16", shape), (n, c, h + 2 * pad, w + 2 * pad)

    def mirror(index: Any, length: int) -> Any:
        return length - 1 - abs(length - 1 - abs(index - pad))

    return Case(
        work=f"{shape}, {pad} on each side of H and W",
        inputs=inputs,
        shape=result,
        ours=rs.jit(lambda x: rs.pad(x, widths, mode="reflect")),
        numpy=lambda xp, x: xp.pad(x, widths, mode="reflect"),
        torch=lambda torch, x: torch.nn.functional.pad(x, (pad, pad, pad, pad), mode="reflect"),
        expected=lambda x, n, c, i, j: x[n, c, mirror(i, h), mirror(j, w)],
    )


def upsample(halvings: int) -> Case:
    n, c, h, w = shape = cut((32, 64, 128, 128), halvings, (0,), (1,), (2, 3))
    inputs, result = random_inputs("float16", shape), (n, c, 2 * h, 2 * w)

    return Case(
        work=f"{shape}, nearest",
        inputs=inputs,
        shape=result,
        ours=rs.jit(lambda x: rs.upsample_nearest2d(x, scale=2)),
        numpy=lambda xp, x: x.repeat(2, axis=3).repeat(2, axis=2),
        torch=lambda torch, x: torch.nn.functional.interpolate(x, scale_factor=2, mode="nearest"),
        expected=lambda x, n, c, i, j: x[n, c, i // 2, j // 2],
    )


def tanh(halvings: int) -> Case:
    shape = cut((1 << 27,), halvings, (0,))
    inputs = random_inputs("float16", shape)
    return Case(
        work=f"{shape[0]} elements",
        inputs=inputs,
        shape=shape,
        ours=rs.jit(lambda x: rs.tanh(x)),
        numpy=lambda xp, x: xp.tanh(x),
        torch=lambda torch, x: torch.tanh(x),
        expected=lambda x, i: np.tanh(x[i].astype(np.float64)),
        tolerance=1e-3,
    )


def add_channel(halvings: int) -> Case:
    shape, channels = cut((128, 64, 112, 112), halvings, *IMAGES), (1, 64, 1, 1)
    inputs = random_inputs("float16", shape, channels)
    return Case(
        work=f"{shape} + {channels}",
        inputs=inputs,
        shape=shape,
        ours=rs.jit(lambda x, bias: x + bias),
        numpy=lambda xp, x, bias: x + bias,
        torch=lambda torch, x, bias: x + bias,
        expected=lambda x, bias, n, c, i, j: x[n, c, i, j] + bias[0, c, 0, 0],
    )


def add_transposed(halvings: int) -> Case:
    shape = cut((8192, 8192), halvings, (0, 1))
    inputs = random_inputs("float32", shape, shape[::-1])
    return Case(
        work=f"a + b.T, {shape}",
        inputs=inputs,
        shape=shape,
        ours=rs.jit(lambda a, b: a + b.T),
        numpy=lambda xp, a, b: a + b.T,
        torch=lambda torch, a, b: a + b.T,
        expected=lambda a, b, i, j: a[i, j] + b[j, i],
    )


def swiglu_chain(halvings: int) -> Case:
    shape = cut((1 << 26,), halvings, (0,))
    inputs = random_inputs("float16", shape, shape, shape)

    def formula(xp: Any, a: Any, b: Any, c: Any) -> Any:
        return a / (1 + xp.exp(-a)) * b + c

    return Case(
        work=f"silu(a) * b + c, {shape[0]} elements",
        inputs=inputs,
        shape=shape,
        ours=rs.jit(lambda a, b, c: rs.silu(a) * b + c),
        numpy=formula,
        torch=lambda torch, a, b, c: torch.nn.functional.silu(a) * b + c,
        expected=lambda a, b, c, i: formula(np, a[i].astype(np.float64), b[i], c[i]),
        tolerance=5e-3,  # unfused, it rounds to float16 five times, and the sum may cancel
    )


def gather_rows(halvings: int) -> Case:
    rows, width = shape = cut((262144, 768), halvings, (0,))
    count = rows // 2
    ids = random_indices(count, rows)
    inputs = (*random_inputs("float16", shape), ids)

    return Case(
        work=f"{count} random rows of {shape}",
        inputs=inputs,
        shape=(count, width),
        ours=rs.jit(lambda table, ids: table[ids]),
        numpy=lambda xp, table, ids: table.take(ids, axis=0),
        torch=lambda torch, table, ids: table.index_select(0, ids),
        expected=lambda table, ids, i, j: table[ids[i], j],
        bytes_read=count * width * 2 + ids.nbytes,
    )


def tiny_add(halvings: int) -> Case:
    shape = (256,)
    inputs = random_inputs("float32", shape, shape)
    return Case(
        work="256 elements: the cost of one call",
        inputs=inputs,
        shape=shape,
        ours=rs.jit(lambda a, b: a + b),
        numpy=lambda xp, a, b: a + b,
        torch=lambda torch, a, b: a + b,
        expected=lambda a, b, i: a[i] + b[i],
    )


def permutation(dtype: str, shape: Shape, order: str, *groups: Shape) -> Callable[[int], Case]:
    """A dense copy with its axes in another order. `groups` are the axes that shrink; by default, all."""
    return partial(permute, dtype, shape, order, groups or (tuple(range(len(shape))),))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("copy_f32", copy, on_images=partial(copy, full=(128, 64, 128, 128))),
        Workload("transpose_f32", permutation("float32", (8192, 8192), "10")),
        Workload("transpose_f16", permutation("float16", (16384, 8192), "10"), goal=1.05),
        Workload("transpose_u8", permutation("uint8", (16384, 16384), "10"), goal=1.05),
        Workload("transpose_odd_f32", permutation("float32", (8191, 8193), "10"), goal=1.2),
        Workload("nchw_to_nhwc_f16", permutation("float16", (128, 64, 112, 112), "0231", *IMAGES)),
        Workload(
            "nhwc_to_nchw_c3_u8", permutation("uint8", (256, 512, 512, 3), "0312", (0,), (1, 2)), goal=1.7
        ),
        Workload("split_heads_f16", permutation("float16", (32, 2048, 32, 64), "0213", (0,), (1,))),
        Workload("reverse_6d_f32", permutation("float32", (24, 20, 18, 22, 16, 21), "543210"), goal=1.15),
        Workload("pack_nc4hw4_f16", permutation("float16", (128, 16, 4, 112, 112), "01342", (0,), (3, 4))),
        Workload(
            "depth_to_space_f16", permutation("float16", (32, 16, 2, 2, 256, 256), "014253", (0,), (4, 5))
        ),
        Workload("flip_f16", flip),
        Workload("concat_64_f16", concat, goal=1.7),
        Workload("pad_reflect_f16", pad_reflect),
        Workload("upsample_2x_f16", upsample),
        Workload("tanh_f16", tanh),
        Workload("add_channel_f16", add_channel, on_images=add_channel),
        Workload("add_transposed_f32", add_transposed),
        Workload("swiglu_chain_f16", swiglu_chain),
        Workload("gather_rows_f16", gather_rows),
        *REDUCTIONS,
        *SCANS,
        *PRODUCTS,
        *RECURRENCES,
        *(replace(workload, on_images=workload.case) for workload in CONVOLUTIONS),
        MANY_LAUNCHES,
        Workload("tiny_add_f32", tiny_add, goal=1.0, vulkan_seconds=15e-6, measures_call=True),
    )
}
