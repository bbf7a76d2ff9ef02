"""The GPU's window kernel: depthwise convolutions, those with few filters to a group, and pooling."""

import numpy as np
import pytest
from harness import FULL, check
from product_cases import check_candidates, inputs, view
from window_cases import layer, random_layer

import raster as rs
from raster.codegen.generate import generate
from raster.plan.facts import Target
from raster.plan.planner import make_plan
from raster.plan.windows.blocks import WindowBlocks

H100 = Target("cuda", processors=132, capability=90)

LAYERS = {
    "3x3": layer("float16", (2, 3, 12, 24), 3, 3, padding=1, then="clamp"),
    "stride 2": layer("float16", (2, 3, 14, 32), 3, 3, stride=2, padding=1),
    "5x5 in place": layer("float32", (1, 2, 11, 12), 2, 5, padding=2, then="accumulate"),
    "7x7 on 7x7": layer("bfloat16", (2, 5, 7, 7), 5, 7, padding=3),
    "whole rows": layer("float16", (2, 3, 5, 14), 3, 3, padding=1),
    "multiplier": layer("float32", (2, 3, 9, 10), 9, 3, dilation=2),
    "channels last": layer("float16", (2, 16, 9, 10), 16, 3, padding=1, last="xy"),
    "from channels last": layer("float16", (1, 24, 5, 16), 24, 3, padding=1, last="x"),
    "groups of three": layer("float32", (1, 6, 8, 8), 4, 3, padding=1, groups=2),
    "long window": layer("float32", (1, 2, 3, 150), 2, (1, 61), padding=(0, 30)),
}


@pytest.fixture
def gpu(device):
    if device in ("reference", "cpu"):
        pytest.skip("this is a GPU's kernel")
    return device


@pytest.mark.parametrize("name", LAYERS)
def test_every_candidate(name, gpu):
    check_candidates(LAYERS[name], gpu, WindowBlocks, sample=len(name))


@pytest.mark.parametrize("seed", range(16 if FULL else 6))
def test_random_layer(seed, gpu):
    program = random_layer(seed, depths=(1, 1, 1, 2), multipliers=(1, 1, 2, 3))
    print(program)
    check(program, inputs(program), gpu, choice=seed % 4)


def test_stride_and_dilation_are_told_apart(device):
    x, ones = np.arange(50, dtype="float32").reshape(1, 2, 5, 5), np.ones((2, 1, 3, 3), "float32")
    strided, dilated = rs.jit(
        lambda x, w: [rs.conv2d(x, w, groups=2, **{name: 2}) for name in ("stride", "dilation")],
        device=device,
    )(x, ones)
    assert strided.tolist() == [[[[54, 72], [144, 162]], [[279, 297], [369, 387]]]]
    assert dilated.ravel().tolist() == [108, 333]


def test_a_pixel_reaches_only_the_windows_over_it(device):
    """Masking a neighbouring row's pixel by a zero weight, or by multiplying, would spread its NaN."""
    program = LAYERS["3x3"]
    arrays = inputs(program)
    arrays["x"][[23, 24, 12 * 24]] = np.nan
    assert np.isnan(check(program, arrays, device)["y"]).sum() == 4 + 6 + 4


def test_padding_beyond_32_bits(device):
    program = layer("float32", (1, 2, 4, 4), 2, 2, stride=(2**32, 1), padding=(2**32, 0))
    check(program, inputs(program), device)


def test_pooling(gpu):
    x, y = rs.Buffer("x", 6 * 17 * 17, "float32"), view("y", (6, 8, 8, 1, 1), "float32")
    windows = rs.View(x, (6, 8, 8, 3, 3), (17 * 17, 34, 2, 17, 1))
    program = rs.Region(y.broadcast_to(windows.size), windows, accumulate="maximum")
    check_candidates(program, gpu, WindowBlocks)


def test_an_image_is_loaded_in_whole_chunks_at_any_batch_size(nvrtc):
    sources = set()
    for count in 32, 40:
        plan = make_plan(layer("float16", (count, 256, 56, 56), 256, 3, padding=1, then="clamp"), H100)
        (launch,) = plan.launches
        sources.add(generate(launch, plan.arena, H100).source)
    (source,) = sources
    rows = launch.pieces[0].schedule.sides[2]
    assert source.partition("OWN(add_taps)")[2].count("load128(") == rows + 2
    assert nvrtc(source, "sm_90")
