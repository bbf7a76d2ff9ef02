"""Hopper's product kernel: what it takes and declines, that it compiles, and on such a card its results."""

from dataclasses import replace

import numpy as np
import pytest
from harness import FULL
from matrix_cases import H100, Case, check_exactly, first_kernels, matrices, plain, plans_with

import raster as rs
from raster.codegen.generate import generate
from raster.devices.registry import open_device
from raster.ir.program import as_program
from raster.plan.planner import make_plan

OWN = replace(H100, features=H100.features - {"cublas"})


def gathered(bounds, ids, limit=None):
    """c[i] = a[i] @ b[ids[i]], with the matrices of b numbered from the back."""
    count, m, k, n = len(ids), 130, 72, 136
    a, b, c = (
        matrices(*x) for x in (("a", "f2", count, m, k), ("b", "f2", 4, k, n), ("c", "f2", count, m, n))
    )
    pick = rs.Lookup(
        rs.View(rs.Buffer("ids", count, "int32"), (1, 1), (0, 0), 0, 1), -b.strides[0], 4, bounds
    )
    each = [rs.View(x.buffer, x.size[1:], x.strides[1:], x.offset, x.strides[0]) for x in (c, a)]
    command = rs.MatMul(*each, rs.View(b.buffer, (k, n), b.strides[1:], b[3].offset, lookups=[pick]))
    given = {"ids": np.int32(ids)} | ({"limit": np.int32([limit])} if limit else {})
    return Case(rs.Loop(count, [command], limit=limit and rs.Buffer("limit", 1, "int32").view()), given)


def broadcast():
    a, b = matrices("a", "f2", 3, 1, 129, 40), matrices("b", "f2", 2, 40, 72)
    return Case(rs.MatMul(matrices("c", "f2", 3, 2, 129, 72), a, b))


def with_epilogue():
    product = plain("bfloat16", (2,), 200, 136, 264)
    inner = rs.Buffer("inner", 2 * 200 * 264, "bfloat16", scratch=True).view(2, 200, 264)
    floor = matrices("floor", "bfloat16", 200, 264, pad=5)
    return Case([rs.MatMul(inner, product.a, product.b), rs.Binary("maximum", product.dst, inner, floor)])


def recurrence():
    """Each iteration reads what the last one wrote, so its tensor map moves."""
    size = 384
    states, turn = rs.Buffer("states", 4 * size**2, "f2"), rs.Buffer("turn", size**2, "f2").view(size, size)
    old, new = (rs.View(states, (size, size), (size, 1), k * size**2, size**2) for k in (0, 1))
    shift = np.roll(np.eye(size, dtype="f2"), 1, 0).ravel()
    return Case(rs.Loop(3, [rs.MatMul(new, old, turn)]), {"turn": shift})


def odd_rows(result, n, **options):
    """Each row of the result starts at another alignment."""
    product = plain("f2", (2,), 131, 40, n)
    return Case(rs.MatMul(matrices("c", result, 2, 131, n, pad=1), product.a, product.b, **options))


CASES = {
    "one tile": Case(plain("f2", (), 128, 64, 256)),
    "ragged": Case(plain("f2", (2,), 257, 577, 255)),
    "a turned": Case(plain("bfloat16", (), 255, 129, 264, "a")),
    "b turned": Case(plain("f2", (3,), 65, 63, 130, "b")),
    "both turned": Case(plain("f2", (), 129, 65, 257, "ab")),
    "result turned": Case(plain("f2", (), 136, 32, 300, "c")),
    "many turns": Case(plain("f2", (70,), 300, 72, 264)),
    "two bands": Case(plain("f2", (), 2500, 40, 520)),
    "wide result": Case(plain("bfloat16", (2,), 130, 200, 260, result="f4")),
    "bias": Case(plain("f2", (), 260, 80, 520, bias=rs.Buffer("bias", 520, "f2").view())),
    "accumulate": Case(plain("f2", (2,), 140, 96, 136, accumulate="add")),
    "odd rows": odd_rows("f2", 385),
    "odd wide rows": odd_rows("f4", 259, accumulate="add"),
    "odd rows with bias": odd_rows("f2", 262, bias=rs.Buffer("bias", 262, "f2").view()),
    "broadcast": broadcast(),
    "epilogue": with_epilogue(),
    "gathered": gathered("raise", [3, 0, -1, 2, 0]),
    "skipped": gathered("skip", [1, 4, -1, 3]),
    "stray": gathered("raise", [1, 4, 0]),
    "limit": gathered("raise", [2, 1, 9], limit=2),
    "recurrence": recurrence(),
}


def sampled(name, target):
    """Every tiling of the ragged products, and of the others two in turn."""
    plans, number = plans_with("wgmma", CASES[name].steps, target), list(CASES).index(name)
    assert plans
    return (
        plans
        if FULL or name in ("ragged", "odd rows")
        else [plans[(number + k) % len(plans)] for k in (0, 2)]
    )


@pytest.mark.parametrize("name", CASES)
def test_results(name, cuda):
    target = open_device(cuda).target
    if target.capability != 90:
        pytest.skip("needs a Hopper GPU")
    check_exactly(CASES[name], [choice for choice, _ in sampled(name, target)], "wgmma")


@pytest.mark.parametrize("name", CASES)
def test_it_compiles_and_its_maps_keep_the_copy_engines_rules(name, nvrtc):
    for _, plan in sampled(name, OWN)[: 2 if FULL else 1]:
        (launch,) = (x for x in plan.distinct_launches() if x.pieces[0].schedule.kernel == "wgmma")
        kernel = generate(launch, plan.arena, OWN)
        assert nvrtc(kernel.source, 90).startswith(b"\x7fELF")
        assert OWN.shared_bytes < kernel.dynamic_shared_bytes <= OWN.most_shared_bytes
        for address, sizes, strides, _ in kernel.tensor_maps:
            assert all(number % 16 == 0 for number in (address.add, address.step, *strides))
            assert min(*sizes, *strides) > 0


def test_large_products_take_it_first():
    assert first_kernels(plain("f2", (8,), 1024, 1024, 1024), OWN) == ["wgmma"]
    assert first_kernels(plain("bfloat16", (), 4096, 512, 4096, bias=1.5)) == ["wgmma"]


def test_a_long_epilogue_on_a_short_sum_gets_more_finishers():
    def finishers(k):
        product = plain("f2", (64,), 1024, k, 1024)
        inner = rs.Buffer("inner", 64 << 20, "f2", scratch=True).view(64, 1024, 1024)
        steps = [rs.MatMul(inner, product.a, product.b), rs.Unary("gelu", product.dst, inner)]
        (launch,) = make_plan(as_program(steps), OWN).distinct_launches()
        return launch.pieces[0].schedule.finishers

    assert finishers(512) > finishers(8192)


def test_k_is_split_only_where_few_tiles_would_be_long_busy():
    assert first_kernels(plain("f2", (), 1024, 1024, 1024), OWN) == ["wgmma"]
    parts, _ = first_kernels(plain("f2", (), 256, 16384, 256), OWN)
    assert parts == "wgmma"


@pytest.mark.parametrize(
    "change",
    [
        {"a": matrices("a", "f2", 256, 129, pad=1)[:, :128]},
        {"a": matrices("a", "f2", 256, 136)[:, 1:129]},
        {"a": matrices("a", "f2", 256, 256)[:, ::2]},
        {"a": matrices("a", "f2", 256, 128)[::-1]},
        {"a": matrices("a", "bfloat16", 256, 128)},
        {"dst": matrices("c", "f8", 256, 256)},
    ],
    ids=["odd rows", "odd start", "gaps", "backwards", "two dtypes", "sums in float64"],
)
def test_it_declines(change):
    product = plain("f2", (), 256, 128, 256)
    assert plans_with("wgmma", product, OWN) and not plans_with("wgmma", product, replace(OWN, capability=89))
    assert not plans_with(
        "wgmma", rs.MatMul(**{"dst": product.dst, "a": product.a, "b": product.b} | change), OWN
    )
