"""Folds whose wide loads overhang odd rows and unaligned starts, and the ways that their totals finish."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from harness import FULL, GUARD_BYTE, check
from test_reductions import HOPPER, VULKAN, choices, traced, values

import raster as rs
from raster.codegen.generate import generate
from raster.codegen.gpu import memory
from raster.codegen.sources import kernel_file
from raster.devices.registry import open_device
from raster.plan.folds import reductions
from raster.plan.planner import make_plan

# The shape, the axes folded, the dtype, and the elements before the array's start.
SHAPES = {
    "odd rows": ((37, 131), (1,), "uint8", 0),
    "odd columns": ((131, 37), (0,), "uint8", 3),
    "short rows": ((1501, 3), (1,), "float16", 1),
    "few columns": ((1501, 3), (0,), "uint8", 0),
    "few terms": ((3, 5, 301), (1,), "int16", 1),
    "around a kept axis": ((23, 19, 11), (0, 2), "float16", 1),
    "between short axes": ((29, 41, 5), (1,), "float16", 2),
    "runs of two chunks": ((37, 19, 8), (0, 2), "float32", 1),
    "totals in rounds": ((300, 2131), (0,), "uint8", 0),
    "unaligned doubles": ((70, 64), (0,), "float64", 1),
}


@pytest.fixture
def gpu(device):
    if device in ("reference", "cpu"):
        pytest.skip("these schedules are for GPUs")
    return device


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(reductions, "_LARGE", 0)


def folded(function, shape, axes, dtype, lead, change=lambda x: x):
    flat = values(lead + math.prod(shape), dtype)
    return traced(lambda x: function(change(x[lead:].reshape(shape)), axes), [flat])


@pytest.mark.parametrize("name", SHAPES)
def test_every_candidate(name, gpu, at_any_size):
    program, arrays, tolerance = folded(rs.sum, *SHAPES[name])
    assert "overhanging" in str(make_plan(program, HOPPER))
    for choice in choices(program, open_device(gpu).target) if FULL else [0]:
        check(program, arrays, gpu, tolerance=tolerance, choice=choice)


@pytest.mark.parametrize("name", SHAPES)
def test_compiles_for_cuda(name, at_any_size):
    nvrtc = pytest.importorskip("raster.devices.cuda.nvrtc")
    plan = make_plan(folded(rs.max, *SHAPES[name])[0], HOPPER)
    for launch in plan.distinct_launches():
        assert nvrtc.compile_cubin(generate(launch, plan.arena, HOPPER).source, 90)


@pytest.mark.parametrize("seed", range(300 if FULL else 6))
def test_a_random_fold(seed, gpu, at_any_size):
    dice, shape = random.Random(seed), ()
    while not 4096 < math.prod(shape) < 50_000:
        shape = dice.choices([2, 3, 4, 5, 7, 8, 15, 16, 17, 33, 42, 130, 257, 1031], k=dice.randint(2, 4))
    axes = tuple(dice.sample(range(len(shape)), dice.randint(1, len(shape) - 1)))
    dtype, lead = dice.choice(["uint8", "int8", "int16", "int32", "int64"]), dice.randrange(5)
    flipped, first = tuple(k for k in range(len(shape)) if dice.random() < 0.2), dice.random() < 0.2
    program, arrays, _ = folded(rs.sum, shape, axes, dtype, lead, lambda x: rs.flip(x, flipped)[..., +first:])
    check(program, arrays, gpu, choice=dice.choice([0, 0, 1, 2]))


def test_a_lane_that_overhangs_is_no_term(gpu, at_any_size):
    x = values((67, 90), "float16")
    x[:, 75:] = np.nan
    for axis in (0, 1):
        program, arrays, tolerance = traced(lambda x, axis=axis: rs.sum(x[:, :75], axis), [x])
        assert "overhanging" in str(make_plan(program, HOPPER))
        check(program, arrays, gpu, tolerance=tolerance)


TELLTALE = f"""
void touch(u64 address, u32 bytes) {{
    for (u32 k = 0u; k < bytes; ++k) if (load8(address + k) == {GUARD_BYTE}u) store8(address + k, 0u);
}}
#define load8(address) (touch(address, 1u), load8(address))
#define load32(address) (touch(address, 4u), load32(address))
#define load64(address) (touch(address, 8u), load64(address))
#define load128(address) (touch(address, 16u), load128(address))
"""


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("name", ["odd rows", "odd columns", "short rows"])
def test_no_load_leaves_its_buffer(name, backwards, device, at_any_size, monkeypatch):
    """Each load spoils any byte of a guard zone that it reads."""
    if device != "vulkan":
        pytest.skip("the loads are replaced in GLSL")
    monkeypatch.setattr(memory, "kernel_file", lambda x: kernel_file(x) + TELLTALE * ("addresses" in x))
    shape, axes, _, _ = SHAPES[name]
    x = values(shape, "uint8") % 128
    program, arrays, _ = traced(lambda x: rs.max(rs.flip(x) if backwards else x, axes), [x])
    check(program, arrays, device)


def test_unaligned_terms_that_lie_8_mib_apart(gpu):
    """A load's constant offset has 24 bits, which NVRTC overflows if it starts from an unaligned address."""
    if gpu != "cuda":
        pytest.skip("the fault is NVRTC's")
    x = values(1 + 2048 * 32768, "float64")
    got = rs.jit(lambda x: rs.sum(x[1:].reshape(2048, 32768), 0))(rs.to_device(x, gpu)).numpy()
    assert np.allclose(got, x[1:].reshape(2048, 32768).sum(0), rtol=0, atol=1e-11)


@pytest.mark.parametrize("target", [HOPPER, VULKAN], ids=["cuda", "vulkan"])
@pytest.mark.parametrize("rows", [100_003, 1 << 17, 131_071])
def test_one_launch_reads_nearly_all_of_a_long_fold(rows, target):
    x = rs.Buffer("x", rows * 1021, "uint8").view((rows, 1021))
    y = rs.Buffer("y", 1021, "uint8").view((1, 1021)).broadcast_to((rows, 1021))
    first, *others = make_plan(rs.Program([rs.Region(y, x, accumulate="maximum")]), target).launches
    ((node, schedule),) = first.pieces
    assert math.prod(node.sizes) > 0.999 * rows * 1021 and schedule.lanes.count_of_lanes >= 4
    assert len(others) <= 2


@pytest.mark.parametrize(("columns", "launches"), [(8192, 1), (16_384, 1), (17_792, 2)])
def test_a_fold_is_cut_unless_it_fills_the_processors_evenly(columns, launches):
    x = rs.Buffer("x", 16_384 * columns, "float32").view((16_384, columns))
    y = rs.Buffer("y", columns, "float32").view((1, columns)).broadcast_to((16_384, columns))
    assert len(make_plan(rs.Program([rs.Region(y, x, accumulate="add")]), HOPPER).launches) == launches


@pytest.mark.parametrize("shape", [(16_384, 8192), (1 << 19, 8192), (4099, 4099), (1 << 22, 12)])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_order_of_the_terms_does_not_depend_on_their_address(shape, axis):
    kept = tuple(1 if k == axis else size for k, size in enumerate(shape))
    y = rs.Buffer("y", max(kept), "float32").view(kept).broadcast_to(shape)
    orders = []
    for lead in (0, 1):
        x = rs.View(rs.Buffer("x", 1 + math.prod(shape), "float32"), shape, (shape[1], 1), offset=lead)
        plan = make_plan(rs.Program([rs.Region(y, x, accumulate="add")]), HOPPER)
        orders.append(str(plan).replace(", overhanging", ""))
    assert orders[0] == orders[1]


def test_a_short_fold_of_very_many_unaligned_operands():
    inputs = [np.zeros(1 + (1 << 20), "float32")] * 200
    program = rs.jit(lambda *xs: rs.sum(sum(x[1:].reshape(2, -1) for x in xs), 0)).executor(*inputs).program
    assert "partial folds" not in str(make_plan(program, VULKAN))


@pytest.mark.parametrize("total", ["int32", "int64"])
def test_totals_are_regrouped_only_where_shared_memory_holds_them(total, vulkan, monkeypatch):
    device = open_device(vulkan)
    monkeypatch.setattr(device, "target", replace(device.target, shared_bytes=16 << 10))
    program, arrays, _ = traced(
        lambda x: rs.sum(x.astype(total), 0).astype("int8"), [values((3, 4096), "int8")]
    )
    for choice in choices(program, device.target):
        check(program, arrays, vulkan, choice=choice)
