"""Products on `mma.sync` and on cooperative matrices, under every tile shape."""

from dataclasses import replace
from math import prod

import ml_dtypes
import numpy as np
import product_cases
import pytest
from harness import FULL, check

import raster as rs
from raster.bench.setting import is_gpu
from raster.codegen.generate import generate
from raster.codegen.gpu import launch as gpu_launch
from raster.devices.registry import open_device
from raster.devices.vulkan.glslang import compile_spirv
from raster.ir.program import as_program
from raster.plan.facts import Fragment, Target
from raster.plan.planner import make_plan
from raster.plan.products import choices as product_choices
from raster.plan.products import packing as product_packing
from raster.plan.products import tensor_cores
from raster.plan.products.tensor_cores import Shape

AMPERE = Target("cuda", processors=108, capability=80, most_shared_bytes=163 << 10)
# A driver on the CPU takes a third of a second to compile each multiplication of fragments.
FEW_FRAGMENTS = (
    Shape((1, 2, 2), (1, 1, 2), 2),
    Shape((2, 1, 1), (2, 1, 1), 1),
    Shape((1, 1, 3), (1, 2, 1), 2),
)


def view(name, shape, dtype="float16", scratch=False):
    return rs.Buffer(name, prod(shape), dtype, scratch=scratch).view(shape)


def matrices(name, count, rows, columns, dtype, transposed):
    if transposed:
        return view(name, (count, columns, rows), dtype).transpose((0, 2, 1))
    return view(name, (count, rows, columns), dtype)


def dense(count, m, k, n, transposed="", dtype="float16"):
    return rs.MatMul(
        matrices("y", count, m, n, dtype, "y" in transposed),
        matrices("a", count, m, k, dtype, "a" in transposed),
        matrices("b", count, k, n, dtype, "b" in transposed),
    )


def sliced():
    """Aligned rows that end inside a chunk, with NaN beyond them."""
    a, b = view("a", (2, 40, 120))[:, :37, :109], view("b", (2, 112, 48))[:, :109, :43]
    return rs.MatMul(view("y", (2, 37, 48))[..., :43], a, b)


def reversed_and_strided():
    a, b = view("a", (35, 107))[::-1, ::-1], view("b", (107, 82))[:, ::2]
    return rs.MatMul(view("y", (35, 123))[:, ::3], a, b)


def broadcast_with_bias():
    a, b, y = view("a", (3, 1, 20, 48)), view("b", (2, 48, 24)), view("y", (3, 2, 20, 24), "float32")
    return rs.MatMul(y, a, b, bias=view("bias", (24,)), accumulate="add")


def gathered(bounds):
    ids, places = view("ids", (5, 1, 1), "int64"), view("order", (5, 1, 1), "int32")
    w = rs.View(
        rs.Buffer("b", 3 * 96 * 40, "float16"),
        (5, 96, 40),
        (0, 40, 1),
        lookups=[rs.Lookup(ids, 96 * 40, 3, bounds=bounds)],
    )
    y = rs.View(
        rs.Buffer("y", 5 * 16 * 40, "float16"),
        (5, 16, 40),
        (0, 40, 1),
        lookups=[rs.Lookup(places, 16 * 40, 5, unique=True)],
    )
    return rs.MatMul(y, view("a", (5, 16, 96)), w)


def gathered_rows_and_columns():
    rows, columns = view("ids", (21, 1), "int32"), view("ids2", (1, 19), "int8")
    a = rs.View(rs.Buffer("a", 3 * 88, "float16"), (21, 88), (0, 1), lookups=[rs.Lookup(rows, 88, 3)])
    b = rs.View(
        rs.Buffer("b", 88 * 3, "float16"), (88, 19), (3, 0), lookups=[rs.Lookup(columns, 1, 3, bounds="skip")]
    )
    return rs.MatMul(view("y", (21, 19)), a, b)


def fused():
    """A prologue that is not zero at zero, and an epilogue with an operand of its own."""
    a, t = view("shifted", (33, 75), scratch=True), view("t", (33, 40), scratch=True)
    return [
        rs.Binary("add", a, view("a", (33, 75)), 1.0),
        rs.MatMul(t, a, view("b", (75, 40))),
        rs.Binary("maximum", view("y", (33, 40)), t, view("floor", (33, 1))),
    ]


def split_axes():
    """The store's order splits both m and n into two axes."""
    t = rs.Buffer("t", 30 * 36, "float16", scratch=True)
    return [
        rs.MatMul(t.view((30, 36)), view("a", (24, 30)).T, view("b", (24, 36))),
        rs.Region(view("y", (5, 3, 6, 12)), t.view((5, 6, 3, 12)).transpose((0, 2, 1, 3))),
    ]


CASES = {
    "whole tiles": dense(2, 128, 192, 128),
    "one step": dense(7, 32, 16, 32),
    "odd": dense(2, 65, 161, 67),
    "odd and transposed": dense(2, 31, 127, 129, "ab"),
    "transposed": dense(3, 40, 136, 72, "ab"),
    "short loads": dense(2, 21, 76, 42),
    "short loads, transposed": dense(2, 20, 46, 35, "ab"),
    "transposed result": dense(5, 17, 33, 15, "y"),
    "bfloat16": dense(2, 48, 104, 34, "b", "bfloat16"),
    "sliced": sliced(),
    "reversed and strided": reversed_and_strided(),
    "broadcast with bias": broadcast_with_bias(),
    "gathered, skipping": gathered("skip"),
    "gathered, raising": gathered("raise"),
    "gathered rows and columns": gathered_rows_and_columns(),
    "fused": fused(),
    "split axes": split_axes(),
}
QUICK = {
    "transposed",
    "odd and transposed",
    "short loads",
    "sliced",
    "broadcast with bias",
    "gathered, raising",
}


def inputs(name):
    """Small integers, whose sums are exact in any order."""
    rng, arrays = np.random.default_rng(len(name)), {}
    for buffer in as_program(CASES[name]).arguments:
        numbers = rng.integers(-2, 3, buffer.count)
        if buffer.name == "order":
            numbers = rng.permutation(buffer.count)
        if buffer.name == "ids" and name == "gathered, raising":
            numbers[2] = 3
        arrays[buffer.name] = numbers.astype(buffer.dtype)
    if name == "sliced":
        arrays["a"].reshape(2, 40, 120)[..., 109:] = arrays["b"].reshape(2, 112, 48)[:, 109:] = np.nan
    return arrays


def schedules(program, target, monkeypatch):
    """Makes each tensor-core schedule of the program's product the planner's choice in turn."""
    offered = []

    def only(product, target):
        offered[:] = tensor_cores.candidates(product, target)
        return offered[number : number + 1]

    monkeypatch.setattr(product_choices, "_FAMILIES", (only,))
    monkeypatch.setattr(product_choices, "_WORTH_COMPILING", 0)
    number = 0
    while not number or number < len(offered):
        plan = make_plan(as_program(program), target)
        assert "tensor-core product" in str(plan)
        yield plan
        number += 1


def sampled(name, target, monkeypatch, every=False):
    """Every schedule of a case, or one, which differs from case to case."""
    count = len(list(schedules(CASES[name], target, monkeypatch)))
    for number, plan in enumerate(schedules(CASES[name], target, monkeypatch)):
        if every or number == list(CASES).index(name) % count:
            yield plan


def target_with_tensor_cores(device, monkeypatch, dtype="float16"):
    target = None if device in ("reference", "cpu") else open_device(device).target
    if not target or not (target.capability >= 80 or dtype in [x.dtype for x in target.fragments]):
        pytest.skip(f"{device} has no tensor cores for {dtype}")
    if any(fragment.emulated for fragment in target.fragments):
        target = replace(target, fragments=tuple(x._replace(emulated=False) for x in target.fragments))
        monkeypatch.setattr(open_device(device), "target", target)
        monkeypatch.setattr(tensor_cores, "_SHAPES", FEW_FRAGMENTS)
    return target


@pytest.mark.parametrize("name", CASES)
def test_every_shape(name, device, monkeypatch):
    target = target_with_tensor_cores(device, monkeypatch, "bfloat16" if name == "bfloat16" else "float16")
    if not is_gpu(device) and not FULL and name not in QUICK:
        pytest.skip("slow to compile for the CPU: set RASTER_TEST_FULL=1")
    for _ in sampled(name, target, monkeypatch, every=FULL and (is_gpu(device) or name in QUICK)):
        check(CASES[name], inputs(name), device, tolerance=0)


@pytest.mark.skipif(not FULL, reason="slow to compile for the CPU")
@pytest.mark.parametrize("shape", tensor_cores._SHAPES)
def test_each_shape_just_past_its_edges(shape, device, monkeypatch):
    target = target_with_tensor_cores(device, monkeypatch)
    if shape.stages == 1 and target.kind == "cuda":
        pytest.skip("this shape is for Vulkan")
    monkeypatch.setattr(tensor_cores, "_SHAPES", [shape])
    side = target.fragments[0].m if target.fragments else 16
    batches, rows, columns, depth = tensor_cores._tile(shape, Fragment("float16", side, side, side))
    if not is_gpu(device):  # the loops of thin edges would double the time to compile
        monkeypatch.setattr(tensor_cores, "_MANY_FRAGMENTS", 99)
    k = (5 if is_gpu(device) else 2) * depth - (0 if shape.overlapped else depth - 1)
    monkeypatch.setattr(tensor_cores, "_FEW_STEPS", 0)
    a = view("a", (batches + 1, rows + 1, 5 * depth))[..., :k]
    b = view("b", (batches + 1, k, columns + 8))[..., : columns + 1]
    program = rs.MatMul(view("y", (batches + 1, rows + 1, columns + 1)), a, b)
    monkeypatch.setattr(tensor_cores, "_LEAST_WORK", 0)
    next(schedules(program, target, monkeypatch))
    check(program, product_cases.inputs(program), device, tolerance=0)


@pytest.mark.parametrize(
    "name", ["sliced", "gathered, raising", "short loads", "one step", "whole tiles"][: 5 if FULL else 2]
)
def test_workgroups_that_stay_for_more_tiles(name, vulkan, monkeypatch):
    target = replace(target_with_tensor_cores(vulkan, monkeypatch), processors=1)
    monkeypatch.setattr(open_device(vulkan), "target", target)
    monkeypatch.setattr(tensor_cores, "_SHAPES", [Shape((1, 1, 1), (2, 1, 2), 1)])
    monkeypatch.setattr(tensor_cores, "_MANY_FRAGMENTS", 0)
    monkeypatch.setattr(tensor_cores, "_RESIDENT_THREADS", 4 * target.subgroup)
    assert "workgroups stay" in str(next(schedules(CASES[name], target, monkeypatch)))
    check(CASES[name], inputs(name), vulkan, tolerance=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sums_round_to_nearest_even(dtype, device, monkeypatch):
    """Ties either way, overflow, subnormals and NaN, in both halves of the words that pair them."""
    target, program = target_with_tensor_cores(device, monkeypatch, dtype), dense(1, 32, 16, 32, dtype=dtype)
    monkeypatch.setattr(tensor_cores, "_SHAPES", [Shape((1, 1, 1), (2, 1, 1), 1)])
    next(schedules(program, target, monkeypatch))
    limits, a, b = ml_dtypes.finfo(dtype), np.zeros((32, 16)), np.zeros((16, 32))
    a[:, :2] = np.resize([1, -1, 0, 2**-14, 65280, np.inf, np.nan], (32, 1))
    b[0], b[1] = np.resize([1, 2**-4, 2], 32), np.arange(32) * float(limits.eps) / 4
    check(
        program, {"a": a.astype(dtype), "b": b.astype(dtype), "y": np.zeros(1024, dtype)}, device, tolerance=0
    )


@pytest.mark.parametrize(
    ("shape", "k"),
    [(Shape((1, 1, 2), (3, 2, 1), 1), 77), (Shape((1, 2, 1), (2, 1, 2), 1, overlapped=True), 96)],
)
def test_the_loops_of_long_sums(shape, k, vulkan, monkeypatch):
    """The last tile each way holds one row or column."""
    target = target_with_tensor_cores(vulkan, monkeypatch)
    for name, value in ("_SHAPES", [shape]), ("_MANY_FRAGMENTS", 0), ("_FEW_STEPS", 0):
        monkeypatch.setattr(tensor_cores, name, value)
    a, b = view("a", (2, 193, 96))[..., :k], view("b", (2, k, 72))[..., :65]
    program = rs.MatMul(view("y", (2, 193, 65)), a, b)
    next(schedules(program, target, monkeypatch))
    check(program, product_cases.inputs(program), vulkan, tolerance=0)


def test_large_tiles_take_their_steps_in_orders_of_their_own(vulkan, monkeypatch):
    """Each workgroup stays for several tiles, and two steps follow the last whole round."""
    target = replace(target_with_tensor_cores(vulkan, monkeypatch), processors=2)
    monkeypatch.setattr(open_device(vulkan), "target", target)
    shapes = [Shape((1, 2, 1), (2, 1, 2), 1, overlapped=True)]
    for name, value in (
        ("_SHAPES", shapes),
        ("_MANY_FRAGMENTS", 0),
        ("_FEW_STEPS", 0),
        ("_RESIDENT_THREADS", 1),
    ):
        monkeypatch.setattr(tensor_cores, name, value)
    program = dense(1, 130, 20 * target.fragments[0].k, 72)
    assert "workgroups stay" in str(next(schedules(program, target, monkeypatch)))
    check(program, product_cases.inputs(program), vulkan, tolerance=0)


def test_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(gpu_launch, "_NARROW", 0)
    next(schedules(CASES["transposed result"], target_with_tensor_cores(device, monkeypatch), monkeypatch))
    check(CASES["transposed result"], inputs("transposed result"), device, tolerance=0)


def test_shared_memory_without_explicit_layout(vulkan, monkeypatch):
    target = target_with_tensor_cores(vulkan, monkeypatch)
    plain = replace(target, features=target.features - {"explicit_layout"})
    monkeypatch.setattr(open_device(vulkan), "target", plain)
    next(schedules(CASES["transposed result"], plain, monkeypatch))
    check(CASES["transposed result"], inputs("transposed result"), vulkan, tolerance=0)


@pytest.mark.parametrize("name", ["odd", "odd and transposed", "reversed and strided"][: 3 if FULL else 1])
def test_sides_that_are_copied_first(name, device, monkeypatch):
    monkeypatch.setattr(product_packing, "_WORTH_A_LAUNCH", 0)
    monkeypatch.setattr(product_packing, "_MANY_USES", 0)
    monkeypatch.setattr(product_packing, "_WORTH_COMPILING", 0)
    plan = next(schedules(CASES[name], target_with_tensor_cores(device, monkeypatch), monkeypatch))
    assert "aligned copy" in str(plan)
    check(CASES[name], inputs(name), device, tolerance=0)


def test_only_sides_that_many_tiles_use_are_copied():
    def copied(program):
        *copies, _ = make_plan(as_program(program), AMPERE).distinct_launches()
        return {read.storage.name for launch in copies for node, _ in launch.pieces for read in node.reads}

    assert copied(dense(9, 601, 203, 405)) == {"a", "b"}
    assert copied(dense(9, 601, 208, 405)) == {"b"}
    assert copied(dense(90, 601, 203, 45)) == {"b"}
    assert copied(dense(9, 601, 208, 400)) == set()


def source(plan, target):
    (launch,) = plan.distinct_launches()
    return generate(launch, plan.arena, target).source


@pytest.mark.parametrize(
    "name", CASES if FULL else ["bfloat16", "short loads", "sliced", "gathered, raising"]
)
def test_cuda_compiles(name, nvrtc, monkeypatch):
    for plan in sampled(name, AMPERE, monkeypatch, every=FULL and name == "odd"):
        assert nvrtc(source(plan, AMPERE), "sm_80")


def test_bfloat16_shaders_compile(vulkan, monkeypatch):
    target = Target("vulkan", fragments=(Fragment("bfloat16", 16, 16, 16),))
    for plan in sampled("bfloat16", target, monkeypatch, every=True):
        assert compile_spirv(source(plan, target))


@pytest.mark.parametrize("target", [Target("cuda", capability=75), Target("vulkan")], ids=["sm_75", "vulkan"])
def test_a_device_without_tensor_cores_takes_another_kernel(target):
    assert "tensor-core" not in str(make_plan(as_program(dense(1, 512, 512, 512)), target))


def test_odd_sizes_stay_on_tensor_cores():
    assert "tensor-core product" in str(make_plan(as_program(dense(9, 301, 203, 405)), AMPERE))
