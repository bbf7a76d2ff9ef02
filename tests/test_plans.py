"""What the planner makes of programs: how many launches, how much scratch, and how it prints."""

from dataclasses import replace
from math import prod

import numpy as np
import pytest
from harness import check

import raster as rs
from raster.codegen.generate import generate
from raster.ir.program import as_program
from raster.plan.facts import Placement, Target
from raster.plan.planner import make_plan

TARGETS = [Target("cpu", processors=2), Target("vulkan"), Target("cuda")]
every_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.kind)


def view(name, *shape, dtype="float32", scratch=False):
    return rs.Buffer(name, prod(shape), dtype, scratch).view(shape)


def temporary(name, *shape, dtype="float32"):
    return view(name, *shape, dtype=dtype, scratch=True)


def row_of(matrix):
    """Row i in iteration i."""
    return rs.View(matrix.buffer, matrix.size[1:], matrix.strides[1:], matrix.offset, step=matrix.strides[0])


def picked_row(matrix, ids, **options):
    lookup = rs.Lookup(row_of(ids), matrix.strides[0], matrix.size[0], **options)
    return rs.View(matrix.buffer, matrix.size[1:], matrix.strides[1:], lookups=[lookup])


def inputs(program):
    rng = np.random.default_rng(0)
    return {b.name: (10 * rng.random(b.count)).astype(b.dtype) for b in as_program(program).arguments}


def plan_of(program, target, *placements):
    return make_plan(as_program(program), target, placements or None)


def indexed_copies(count=100_000):
    source = picked_row(view("table", 10, 8), view("ids", count, dtype="int32"))
    return rs.Loop(count, [rs.Region(row_of(view("out", count, 8)), source)], parallel=True)


def indexed_stores(count=100_000):
    target = picked_row(view("out", count, 8), view("ids", count, dtype="int32"))
    return rs.Loop(count, [rs.Region(target, row_of(view("x", count, 8)))], parallel=True)


def regions():
    out, at, steps = view("out", 90, sum(range(1, 65))), 0, []
    for width in range(1, 65):
        source = view(f"x{width}", 90, width) if width % 3 else view(f"x{width}", width, 90).T
        steps.append(rs.Region(out[:, at : at + width], source))
        at += width
    return steps


def transpose_slice_cast():
    first, second = temporary("a", 6, 4, 5), temporary("b", 3, 20)
    return [
        rs.Region(first, view("x", 4, 5, 6).transpose((2, 0, 1))),
        rs.Region(second, first.reshape((6, 20))[::2]),
        rs.Region(view("out", 60, dtype="float16"), second.reshape((60,))[::-1]),
    ]


def five_elementwise():
    x, a, b = view("x", 30, 7), temporary("a", 30, 7), temporary("b", 30, 7)
    return [
        rs.Unary("gelu_tanh", a, x),
        rs.Binary("multiply", b, a, view("scale", 7)),
        rs.Binary("add", b, b, a),
        rs.Unary("softplus", a, b),
        rs.Binary("subtract", view("out", 30, 7), a, x),
    ]


def scratch_in_a_loop():
    t = temporary("t", 8)
    source = picked_row(view("table", 10, 8), view("ids", 50, dtype="int64"))
    return rs.Loop(
        50, [rs.Unary("tanh", t, source), rs.Binary("add", row_of(view("out", 50, 8)), t, t[::-1])]
    )


def limited_loop():
    body = [rs.Region(row_of(view("out", 50, 8)), row_of(view("x", 50, 8)))]
    return rs.Loop(50, body, limit=view("n", 1, dtype="int32"))


def in_place():
    x = view("x", 40, 6)
    return [rs.Binary("add", x[:, :3], x[:, :3], x[:, 3:])]


def indexed_products():
    w = picked_row(view("w", 10, 4, 5), view("ids", 30, dtype="int32"))
    return rs.Loop(30, [rs.MatMul(row_of(view("y", 30, 3, 5)), row_of(view("x", 30, 3, 4)), w)])


ONE_LAUNCH = [
    indexed_copies,
    regions,
    transpose_slice_cast,
    five_elementwise,
    scratch_in_a_loop,
    limited_loop,
    in_place,
    indexed_products,
]


@every_target
@pytest.mark.parametrize("build", [*ONE_LAUNCH, indexed_stores])
def test_one_launch_and_no_scratch(build, target):
    plan = plan_of(build(), target)
    assert (len(plan.launches), plan.scratch_bytes) == (1, 0), plan


@pytest.mark.parametrize("build", ONE_LAUNCH)
def test_those_launches_are_right(build, device):
    program = indexed_copies(3000) if build is indexed_copies else build()
    check(program, inputs(program), device)


@every_target
def test_a_recurrence_is_planned_without_counting_its_iterations(target):
    h, t = view("h", 8), temporary("t", 8)
    loop = rs.Loop(10**12, [rs.Binary("multiply", t, h, 0.5), rs.Unary("tanh", h, t)])
    plan = plan_of(loop, target)
    assert plan.scratch_bytes == 0 and "1000000000000" in str(plan)
    assert len(plan.launches) == 1 or target.kind == "vulkan"  # which splits it, for the drivers' limits


@every_target
def test_aliased_arguments_are_read_first_only_where_they_cross(target):
    copy = rs.Region(view("y", 100), view("x", 100))
    same = plan_of(copy, target, Placement(group=0), Placement(group=0))
    shifted = plan_of(copy, target, Placement(group=0), Placement(group=0, origin=16))
    assert (len(same.launches), same.scratch_bytes) == (1, 0)
    assert len(shifted.launches) == 2 and shifted.scratch_bytes >= 400


@every_target
def test_scratch_with_separate_lifetimes_shares_the_arena(target):
    x = view("x", 64, 64)
    plan = plan_of([rs.Binary("add", x, x, x.T)] * 10, target)
    assert (len(plan.launches), plan.scratch_bytes) == (20, 64 * 64 * 4)


@every_target
def test_a_costly_value_is_not_recomputed_for_every_row(target):
    t = temporary("t", 512)
    steps = [
        rs.Unary("erf", t, view("x", 512)),
        rs.Binary("add", view("y", 512, 512), view("z", 512, 512), t),
    ]
    assert len(plan_of(steps, target).launches) == 2


def test_fusion_does_not_lose_a_stray_index(device):
    t = temporary("t", 4)
    lookup = rs.Lookup(view("ids", 4, dtype="int32"), stride=1, extent=3)
    steps = [
        rs.Region(t, rs.View(view("x", 3).buffer, (4,), (0,), lookups=[lookup])),
        rs.Region(view("y", 2), t[:2]),
    ]
    with pytest.raises(IndexError, match=r"'ids'.*buffer 'x'"):
        rs.Executor(steps, device)(x=np.ones(3, "f"), ids=np.int32([0, 1, 2, 7]), y=np.ones(2, "f"))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_parallel_loop_keeps_the_order_of_folds_that_truncate(device, dtype):
    y, a, b = view("y", 3, dtype="int32"), view("a", 2), view("b", 2, dtype=dtype)
    folds = [rs.Region(row_of(y), row_of(a), "add"), rs.Region(row_of(y[1:]), row_of(b), "add")]
    arrays = {"y": np.zeros(3, "int32"), "a": np.float32([0, -0.5]), "b": np.array([2, 0], dtype)}
    assert check(rs.Loop(2, folds, parallel=True), arrays, device)["y"].tolist() == [0, 1, 0]


@every_target
def test_a_long_sum_of_products_does_not_keep_them_all(target):
    a, b = row_of(view("a", 20_000, 256, 2)), row_of(view("b", 20_000, 2, 256))
    loop = rs.Loop(20_000, [rs.MatMul(view("c", 256, 256), a, b, accumulate="add")])
    assert plan_of(loop, target).scratch_bytes <= 8 * 256 * 256 * 4  # a few partial sums, not 20,000


@every_target
def test_a_long_chain_is_cut_into_bounded_kernels(target):
    t = temporary("t", 16)
    steps = [rs.Region(t, view("x", 16)), *[rs.Unary("sin", t, t)] * 1000, rs.Region(view("y", 16), t)]
    assert 2 <= len(plan_of(steps, target).launches) <= 10


def test_a_plan_names_its_kernel_commands_tile_vector_and_bytes():
    copy = rs.Region(view("out", 2048, 1024), view("x", 1024, 2048).T, origin="model.py:7")
    assert str(plan_of(copy, Target("cuda"))).splitlines() == [
        "1 launch, no scratch",
        "1. map: reads 8.389 MB, writes 8.389 MB",
        "     'out' <- 'x' over [2048, 1024]: "
        "tile 64x64 in 16640 bytes of shared memory, vector 4 (16 bytes)",
        "       from Region (step 0 at model.py:7)",
    ]


def test_float64_is_copied_but_not_computed_where_a_device_lacks_it():
    target = replace(Target("vulkan"), features=frozenset())
    x, y = view("x", 8, dtype="float64"), view("y", 8, dtype="float64")
    (launch,) = plan_of(rs.Region(y, x[::-1]), target).launches
    assert "decode_f64" not in generate(launch, {}, target).source
    with pytest.raises(rs.UnsupportedError, match=r"add \(step 0\) computes in float64"):
        plan_of(rs.Binary("add", y, x, 1), target)
