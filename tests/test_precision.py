"""`precision="reduced"`: what it rounds, how far that may take a result, and what it leaves alone."""

from dataclasses import replace

import numpy as np
import pytest
from harness import Guarded
from matrix_cases import H100
from ml_dtypes import bfloat16
from node_interpreter import run_plan
from product_cases import product

import raster as rs
from raster.codegen.generate import generate
from raster.devices.registry import open_device
from raster.devices.vulkan.glslang import compile_spirv
from raster.ir.program import as_program
from raster.plan.facts import Fragment, Options, Target
from raster.plan.planner import make_plan

BOUND = 2**-7  # of the sum of the terms' magnitudes
VULKAN = Target("vulkan", fragments=(Fragment("bfloat16", 16, 16, 16),))
M, K, N = 70, 61, 67


def plan_for(program, target, reduced=True, **more):
    return make_plan(as_program(program), target, options=Options(reduced_precision=reduced), **more)


def kernels(plan):
    return [launch.pieces[0].schedule.kernel for launch in plan.launches]


def factors(m=M, k=K, n=N):
    """Far outside float16's range both ways, and in one row the largest float32, an infinity and a NaN."""
    rng = np.random.default_rng(0)
    a = (rng.standard_normal((m, k)) * 10.0 ** rng.integers(-15, 15, (m, 1))).astype(np.float32)
    a[:3, 0] = np.finfo(np.float32).min, np.inf, np.nan
    return a, rng.uniform(-0.5, 0.5, (k, n)).astype(np.float32)


def assert_within(bound, got, a, b):
    with np.errstate(invalid="ignore"):
        a, b = a.astype(np.float64), b.astype(np.float64)
        np.testing.assert_array_equal(got[1:3], (a @ b)[1:3])
        finite = np.delete(a, [1, 2], 0)
        assert (abs(np.delete(got, [1, 2], 0) - finite @ b) <= bound * (abs(finite) @ abs(b))).all()


def test_the_plan_rounds_to_bfloat16_and_overflows_nowhere():
    program, (a, b) = as_program(product("float32", M, K, N)), factors()
    memory = Guarded({"a": a, "b": b, "y": np.zeros((M, N), np.float32)})
    spots = [memory.spots[buffer.name] for buffer in program.arguments]
    run_plan(plan_for(program, VULKAN), [(memory.blocks[k], start) for k, start in spots])
    assert_within(BOUND, memory.arrays["y"], a, b)
    a[3:] = a[3:].astype(bfloat16)
    a[0] = memory.arrays["y"][0] = 0
    assert_within(1e-5, memory.arrays["y"], a, b.astype(bfloat16))


def rounds(device):
    target = None if device == "reference" else open_device(device).target
    return bool(target) and (target.capability >= 80 or "bfloat16" in [x.dtype for x in target.fragments])


@pytest.mark.parametrize("sizes", [(M, K, N), (701, 600, 650)], ids=["small", "copied first"])
def test_products(sizes, device):
    if sizes[0] > M and not rounds(device):
        pytest.skip(f"{device} has no tensor cores for bfloat16")
    a, b = factors(*sizes)
    full, reduced = (
        rs.jit(lambda a, b: a @ b, device=device, precision=name)(a, b) for name in ("full", "reduced")
    )
    assert_within(1e-5, full, a, b)
    assert_within(BOUND, reduced, a, b)
    assert np.array_equal(full, reduced, equal_nan=True) != rounds(device)


def test_convolutions(device):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(2, 16, 9, 9), (24, 16, 3, 3)])
    convolve = lambda x, w: rs.conv2d(x, w, padding=1)  # noqa: E731
    exact, scale = (rs.jit(convolve, device="reference")(*pair) for pair in [(x, w), (abs(x), abs(w))])
    error = abs(rs.jit(convolve, device=device, precision="reduced")(x, w) - exact) / scale
    assert error.max() <= BOUND
    assert (error.max() > 1e-5) == rounds(device)


def test_large_sides_are_rounded_once_and_constant_ones_ahead_of_the_calls():
    program = product("float32", 1024, 1024, 1024)
    assert len(kernels(plan_for(program, H100))) == 2
    assert kernels(plan_for(program, H100))[-1] == "wgmma"
    plan = plan_for(product("float32", 128, 1024, 1024, batch=(32,)), H100, constants=["b"])
    assert (len(plan.packings), len(plan.launches)) == (1, 2)


@pytest.mark.parametrize(
    ("program", "target", "reduced"),
    [
        (product("float32", 1024, 1024, 1024), H100, False),
        (product("float32", M, K, N), VULKAN, False),
        (product("float32", M, K, N), replace(VULKAN, fragments=(Fragment("float16", 16, 16, 16),)), True),
        (product("float32", 4, 4, 4, batch=(1 << 16,)), H100, True),
        (product("float64", M, K, N), H100, True),
        (product("int32", M, K, N, into="float32"), H100, True),
        (product("float16", M, K, N, into="float32"), H100, True),
    ],
    ids=["full", "full on Vulkan", "only float16 cores", "tiny", "float64", "integers", "float16"],
)
def test_what_is_never_rounded(program, target, reduced):
    nodes = [node for launch in plan_for(program, target, reduced).launches for node, _ in launch.pieces]
    assert all(expr.dtype != bfloat16 for node in nodes for expr in node.exprs)


def test_the_kernels_compile(nvrtc, vulkan):
    for target, compiler in (H100, lambda source: nvrtc(source, 90)), (VULKAN, compile_spirv):
        plan = plan_for(product("float32", M, K, N), target)
        assert kernels(plan) == ["tensor-core product"]
        assert compiler(generate(next(iter(plan.launches)), plan.arena, target).source)
