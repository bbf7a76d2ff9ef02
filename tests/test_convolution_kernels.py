"""The kernels that keep a patch of the image in shared memory, under every shape, and the plans for them."""

import random
from dataclasses import replace

import numpy as np
import pytest
from convolution_cases import FLOATS, Layer, fused, random_layer, whole_numbers
from harness import FULL, assert_matches, check
from node_interpreter import check_plan

import raster as rs
from raster.bench.setting import is_gpu
from raster.codegen.generate import generate
from raster.codegen.gpu import launch as gpu_launch
from raster.devices.registry import open_device
from raster.plan.convolutions import choices, patches, tensor_cores, tiles
from raster.plan.facts import Fragment, Options, Target
from raster.plan.planner import make_plan
from raster.plan.products import choices as product_choices

AMPERE = Target("cuda", processors=108, capability=80, most_shared_bytes=163 << 10)
HOPPER = Target("cuda", processors=132, capability=90, most_shared_bytes=227 << 10)
VULKAN = Target("vulkan", processors=64, fragments=(Fragment("float16", 16, 8, 16),))
# A driver on the CPU is slow to compile many multiplications.
FEW_SUMS = (tiles.Shape((4, 4), (2, 2), 1), tiles.Shape((2, 16), (4, 1), 1))
FEW_FRAGMENTS = (tensor_cores.Shape((2, 2), (1, 1), 1, 2), tensor_cores.Shape((1, 3), (2, 1), 1, 3))


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(choices, "_WORTH_A_LAUNCH", 0)
    monkeypatch.setattr(product_choices, "_WORTH_COMPILING", 0)


def wide_layer(seed):
    """One whose windows overlap along its rows."""
    rng = random.Random(seed)
    while True:
        layer = random_layer(rng, (1, 3, 8, 19, 32, 64), (8, 9, 24, 70), most_pixels=rng.choice([9, 20]))
        if layer.stride[1] < layer.weight[3] and layer.dilation[1] < layer.result[3]:
            return layer


def kernels(plan):
    return [piece.schedule.kernel for launch in plan.distinct_launches() for piece in launch.pieces]


def force(monkeypatch, seed, shapes):
    """One shape, and by turns each kind of patch and a split of the channels."""
    for module, name in (tiles, "SHAPES"), (tensor_cores, "SHAPES"), (tensor_cores, "HOPPER_SHAPES"):
        mine = [shape for shape in shapes if isinstance(shape, module.Shape)]
        monkeypatch.setattr(module, name, [mine[seed % len(mine)]])
    if seed % 4 == 3:
        monkeypatch.setattr(choices, "patches", lambda convolution: list(patches.patches(convolution))[-1:])
    splits = choices._splits
    monkeypatch.setattr(choices, "_splits", lambda x: splits(x)[-1:] if seed % 5 < 2 else [1])


@pytest.mark.parametrize("turn", range(4))
def test_every_shape(turn, device, monkeypatch, at_any_size):
    if device in ("reference", "cpu"):
        pytest.skip("these kernels are for GPUs")
    target, shapes = open_device(device).target, FEW_SUMS + FEW_FRAGMENTS
    if is_gpu(device):
        shapes = tiles.SHAPES + tensor_cores.SHAPES + tensor_cores.HOPPER_SHAPES * (target.capability == 90)
    fragments = tuple(fragment._replace(emulated=False) for fragment in target.fragments)
    monkeypatch.setattr(open_device(device), "target", replace(target, fragments=fragments))
    for seed in range(turn, 36 if is_gpu(device) else 12 if FULL else 4, 4):
        with monkeypatch.context() as patch:
            force(patch, seed // 3, shapes)
            patch.setattr(gpu_launch, "_NARROW", 0 if seed % 7 == 3 else gpu_launch._NARROW)
            print(seed, layer := wide_layer(seed))
            check(*fused(layer, FLOATS[seed % 3], seed), device, tolerance=0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_candidate(dtype, device):
    """Of whatever family; a sample of them where compiling is slow."""
    layer = Layer((5, 10, 11, 13), (34, 5, 3, 3), padding=(1, 2), dilation=(1, 2), groups=2)
    for choice in range(dtype == "float16", 16, 1 if is_gpu(device) else 4 if FULL else 16):
        check(*fused(layer, dtype, choice), device, tolerance=0, choice=choice)


def test_a_loop_packs_each_iterations_weights(at_any_size):
    state, w = rs.Buffer("state", 200, "float16").view((1, 8, 5, 5)), rs.Buffer("w", 3 * 576, "float16")
    summed = rs.Buffer("summed", 200, "float16", scratch=True).view(state.size)
    weights = rs.View(w, (8, 8, 3, 3), (72, 9, 3, 1), step=576)
    loop = rs.Loop(3, [rs.Conv2d(summed, state, weights, padding=1), rs.Unary("sign", state, summed)])
    arrays = {"state": whole_numbers(0, 200, "float16"), "w": whole_numbers(1, (864, 2), "float16").T}
    plan = check_plan(rs.Program([loop]), arrays, VULKAN, tolerance=0, choice=-1)
    assert "packed weights" in str(plan)


@pytest.mark.parametrize("target", [AMPERE, HOPPER, VULKAN], ids=["ampere", "hopper", "vulkan"])
def test_packing_and_splitting_keep_the_result(target, monkeypatch, at_any_size):
    seen = set()
    for seed in range(20 if FULL else 6):
        with monkeypatch.context() as patch:
            force(patch, seed, tiles.SHAPES + tensor_cores.SHAPES)
            steps, arrays = fused(wide_layer(seed), FLOATS[seed % 2], seed)
            seen.update(kernels(check_plan(rs.Program(steps), arrays, target, tolerance=0)))
    assert {"tiled convolution", "tensor-core convolution"} <= seen


@pytest.mark.parametrize(
    ("target", "dtype"), [(AMPERE, "bfloat16"), (HOPPER, "float16"), (HOPPER, "float32")]
)
def test_cuda_compiles(target, dtype, nvrtc):
    layer = Layer((8, 40, 30, 30), (72, 40, 3, 3), padding=(1, 1))
    plan = make_plan(rs.Program(fused(layer, dtype)[0]), target)
    assert kernels(plan)[-1] == ("tiled convolution" if dtype == "float32" else "tensor-core convolution")
    source = generate(list(plan.launches)[-1], plan.arena, target).source
    assert nvrtc(source, f"sm_{target.capability}").startswith(b"\x7fELF")


@pytest.mark.parametrize("wide", [False, True])
def test_a_vulkan_kernel_has_no_64_bit_division(wide, monkeypatch):
    """NVIDIA's driver confuses their remainders, which a driver on the CPU cannot show."""
    monkeypatch.setattr(gpu_launch, "_NARROW", 0 if wide else gpu_launch._NARROW)
    plan = make_plan(rs.Program(fused(Layer((8, 3, 30, 30), (72, 3, 7, 7)), "float32")[0]), VULKAN)
    (launch,) = plan.launches
    assert ("/ Count(" in generate(launch, plan.arena, VULKAN).source) != wide


def test_constant_weights_are_packed_outside_the_call():
    program = rs.Program(fused(Layer((8, 40, 30, 30), (72, 40, 3, 3), padding=(1, 1)), "float16")[0])
    plan = make_plan(program, HOPPER, constants=["w"])
    assert (kernels(plan), plan.scratch_bytes) == (["tensor-core convolution"], 0)


def test_few_outputs_split_their_channels():
    program = rs.Program(fused(Layer((1, 512, 7, 7), (512, 512, 3, 3), padding=(1, 1)), "float32")[0])
    (summing,), _ = (launch.pieces for launch in make_plan(program, HOPPER).launches)
    assert summing.schedule.groups(summing.node) >= 0.9 * HOPPER.processors


def test_a_prologue_is_not_applied_past_the_last_channel(vulkan, monkeypatch, at_any_size):
    monkeypatch.setattr(tiles, "SHAPES", FEW_SUMS)
    convolved = rs.jit(lambda x, w: rs.conv2d(rs.reciprocal(x), w), device=vulkan)
    x, w = np.full((1, 5, 6, 6), 0.5, "float32"), np.ones((8, 5, 2, 2), "float32")
    assert (convolved(x, w) == 40).all() and kernels(convolved.executor(x, w).plan) == ["tiled convolution"]


def test_reduced_precision_rounds_the_patch_as_it_is_fetched():
    steps, _ = fused(Layer((8, 40, 30, 30), (72, 40, 3, 3), padding=(1, 1)), "float32")
    plan = make_plan(rs.Program(steps), HOPPER, options=Options(reduced_precision=True), constants=["w"])
    assert (kernels(plan), plan.scratch_bytes) == (["tensor-core convolution"], 0)


def test_a_product_of_sliding_windows_is_a_convolution(vulkan, monkeypatch):
    @rs.jit(device=vulkan)
    def filtered(x, w):
        return rs.sum(rs.sliding_window_view(x, 9, axis=2)[:, None] * w[:, :, None], axis=(2, 4))

    monkeypatch.setattr(tiles, "SHAPES", FEW_SUMS)
    x, w = whole_numbers(0, (5, 508), "float32")[None], whole_numbers(1, (16, 5, 9), "float32")
    expected = np.einsum("ncpt,oct->nop", np.lib.stride_tricks.sliding_window_view(x, 9, axis=2), w)
    assert_matches(filtered(x, w), expected, 0)
    assert kernels(filtered.executor(x, w).plan) == ["tiled convolution"]
