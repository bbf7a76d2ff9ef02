"""The benchmark's matrix products."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import raster as rs
from raster.bench.case import Case, Workload, cut
from raster.bench.inputs import Input, Shape, random_indices, random_inputs

TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
FLOAT32_SHARE, TENSOR_CORE_SHARE = 0.8, 0.55  # Vulkan's, where arithmetic is the limit


def shrunk(full: Shape, halvings: int, elements: Callable[..., int], *groups: Shape) -> Shape:
    """The sizes, cut until the operands have been halved so many times: no one axis is in them all."""
    shapes = (cut(full, cuts, *groups) for cuts in range(4 * halvings + 1))
    wanted = 1.05 * elements(*full) / 2**halvings
    return next((shape for shape in shapes if elements(*shape) <= wanted), cut(full, 4 * halvings, *groups))


def _weights(source: Input) -> Input:
    """Scaled as a layer's are, so that results stay near 1 however long the sum."""
    scaled = source.block.astype(np.float32) / np.sqrt(source.shape[-2])
    return replace(source, block=scaled.astype(source.dtype))


def _matmul(xp: Any, a: Any, b: Any) -> Any:
    """NumPy's own loop for 16-bit floats is a hundred times slower than going through its BLAS."""
    if xp is np and a.dtype.itemsize == 2:
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)
    return a @ b


def _dot(a: Any, b: Any) -> Any:
    return (a.astype(np.float64) * b.astype(np.float64)).sum(axis=-1)


def dense(dtype: str, full: Shape, halvings: int, *, arithmetic: bool = False) -> Case:
    """`full` is (batch, m, k, n). `arithmetic` says that operations, not bytes, are the limit."""
    batch, m, k, n = shrunk(full, halvings, lambda s, m, k, n: s * (m * k + k * n + m * n), (0,), (1, 2, 3))
    lead = (batch,) if full[0] > 1 else ()
    a, b = random_inputs(dtype, (*lead, m, k), (*lead, k, n))

    def expected(a: Any, b: Any, *at: Any) -> Any:
        *outer, i, j = (axis[:, None] for axis in at)
        return _dot(a[*outer, i, np.arange(k)], b[*outer, np.arange(k), j])

    return Case(
        work=f"{batch} x " * len(lead) + f"({m},{k})@({k},{n})",
        inputs=(a, _weights(b)),
        shape=(*lead, m, n),
        ours=rs.jit(lambda a, b: a @ b),
        numpy=_matmul,
        torch=lambda torch, a, b: a @ b,
        expected=expected,
        tolerance=TOLERANCE[dtype],
        operations=2 * batch * m * k * n if arithmetic else 0,
    )


def gather_bmm(halvings: int) -> Case:
    uses = 4  # of each matrix, on average
    matrices, m, k, n = shrunk(
        (256, 16, 512, 512), halvings, lambda w, m, k, n: w * (k * n + uses * m * (k + n)), (0,), (2, 3)
    )
    count = uses * matrices
    x, w = random_inputs("float16", (count, m, k), (matrices, k, n))
    ids = random_indices(count, matrices)

    def ours(x: Any, w: Any, ids: Any) -> Any:
        y = rs.empty((count, m, n), x.dtype)
        for i in rs.loop(count):
            y[i] = x[i] @ w[ids[i]]
        return y

    def expected(x: Any, w: Any, ids: Any, *at: Any) -> Any:
        s, i, j = (axis[:, None] for axis in at)
        return _dot(x[s, i, np.arange(k)], w[ids[s], np.arange(k), j])

    return Case(
        work=f"x[i] @ w[ids[i]]; x {x.shape}, w {w.shape}",
        inputs=(x, _weights(w), ids),
        shape=(count, m, n),
        ours=rs.jit(ours),
        numpy=lambda xp, x, w, ids: _matmul(xp, x, w.take(ids, axis=0)),
        torch=lambda torch, x, w, ids: torch.bmm(x, w.index_select(0, ids)),
        expected=expected,
        tolerance=TOLERANCE["float16"],
        bytes_read=x.nbytes + ids.nbytes + len(np.unique(ids.block)) * w.nbytes // matrices,
    )


def lora(halvings: int) -> Case:
    rank, uses = 16, 4
    adapters, width = cut((64, 4096), halvings, (0,), (1,))
    count = uses * adapters
    shapes = (count, width), (count, width), (adapters, width, rank), (adapters, rank, width)
    y, x, a, b = random_inputs("float16", *shapes)

    def ours(y: Any, x: Any, a: Any, b: Any, ids: Any) -> Any:
        out = rs.empty(y.shape, y.dtype)
        for i in rs.loop(count):
            out[i] = y[i] + x[i] @ a[ids[i]] @ b[ids[i]]
        return out

    def with_numpy(xp: Any, y: Any, x: Any, a: Any, b: Any, ids: Any) -> Any:
        low = _matmul(xp, x[:, None], a.take(ids, axis=0))
        return y + _matmul(xp, low, b.take(ids, axis=0))[:, 0]

    def with_torch(torch: Any, y: Any, x: Any, a: Any, b: Any, ids: Any) -> Any:
        low = torch.bmm(x[:, None], a.index_select(0, ids))
        return torch.baddbmm(y[:, None], low, b.index_select(0, ids))[:, 0]

    def expected(y: Any, x: Any, a: Any, b: Any, ids: Any, i: Any, j: Any) -> Any:
        down = a.numpy()[ids.block].transpose(0, 2, 1)
        low = _dot(x.numpy()[:, None], down).astype(np.float16)
        return y[i, j] + _dot(low[i], b[ids[i][:, None], np.arange(rank), j[:, None]])

    return Case(
        work=f"y[i] + x[i] @ a[ids[i]] @ b[ids[i]]; x {x.shape}, {adapters} adapters of rank {rank}",
        inputs=(y, x, _weights(a), _weights(b), random_indices(count, adapters)),
        shape=y.shape,
        ours=rs.jit(ours),
        numpy=with_numpy,
        torch=with_torch,
        expected=expected,
        tolerance=1e-2,  # it rounds to float16 three times
    )


def _by_arithmetic(name: str, dtype: str, sizes: Shape, goal: float = 0.97) -> Workload:
    share = FLOAT32_SHARE if dtype == "float32" else TENSOR_CORE_SHARE
    return Workload(name, partial(dense, dtype, sizes, arithmetic=True), goal, vulkan_share=share)


PRODUCTS = (
    Workload("bmm_4_f32", partial(dense, "float32", (1 << 21, 4, 4, 4)), goal=1.2, vulkan_share=0.95),
    Workload("bmm_16_f32", partial(dense, "float32", (131072, 16, 16, 16)), goal=1.4, vulkan_share=0.95),
    Workload("bmm_32_f16", partial(dense, "float16", (65536, 32, 32, 32))),
    Workload("bmm_attention_f16", partial(dense, "float16", (384, 512, 64, 512))),
    _by_arithmetic("bmm_512_f32", "float32", (64, 512, 512, 512)),
    _by_arithmetic("bmm_1024_f16", "float16", (64, 1024, 1024, 1024)),
    Workload("bmm_odd_f16", partial(dense, "float16", (64, 577, 513, 769)), goal=2.0),
    _by_arithmetic("matmul_4096_f16", "float16", (1, 4096, 4096, 4096)),
    Workload("gather_bmm_f16", gather_bmm, goal=2.5, most_launches=2),
    Workload("lora_f16", lora, goal=2.0, most_launches=2),
)
