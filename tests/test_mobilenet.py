"""A MobileNet block is three launches, and packs nothing after its first call."""

from dataclasses import replace

import numpy as np
import pytest
from harness import FULL, assert_matches
from matrix_cases import H100

import raster as rs
from raster.plan.facts import Fragment
from raster.plan.planner import make_plan
from raster.runtime.kept import Kept

VULKAN_GPU = replace(H100, kind="vulkan", capability=0, fragments=(Fragment("float16", 16, 16, 16),))


def block(x, widening, depthwise, narrowing):
    wide = rs.conv2d(x, *widening, clamp=(0, 6))
    wide = rs.conv2d(wide, *depthwise, padding=1, groups=wide.shape[1], clamp=(0, 6))
    return x + rs.conv2d(wide, *narrowing)


def operands(count, channels, side, dtype):
    rng, wide = np.random.default_rng(0), 6 * channels

    def layer(*shape):
        weight = rng.standard_normal(shape, np.float32) / np.prod(shape[1:]) ** 0.5
        return weight.astype(dtype), rng.standard_normal(shape[0]).astype(dtype)

    x = rng.standard_normal((count, channels, side, side), np.float32).astype(dtype)
    return x, (layer(wide, channels, 1, 1), layer(wide, 1, 3, 3), layer(channels, wide, 1, 1))


@pytest.mark.parametrize("dtype, tolerance", [("float16", 4e-3), ("float32", 1e-5)][: 1 + FULL])
def test_a_block_on_every_device(dtype, tolerance, device, monkeypatch):
    x, weights = operands(2, 20, 14, dtype)
    function = rs.jit(lambda x: block(x, *weights), device=device)
    function(rs.to_device(x, device))
    monkeypatch.setattr(Kept, "_make", lambda *args: pytest.fail("a later call packed its weights"))

    x = x[::-1].copy()
    expected = rs.jit(block, device="reference")(x, *weights)
    assert_matches(function(rs.to_device(x, device)).numpy(), expected, tolerance)
    if device != "reference":
        assert len(function.executor(x).plan.launches) == 3


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("count", [1, 32])
@pytest.mark.parametrize("channels, side", [(24, 56), (32, 28), (96, 14), (160, 7)])
def test_the_blocks_of_a_real_network(channels, side, count, dtype):
    x, weights = operands(count, channels, side, dtype)
    program = rs.jit(lambda x: block(x, *weights), device="reference").executor(x).program
    constants = {buffer.name for buffer in program.arguments} - {"x", *program.written}
    for target in H100, VULKAN_GPU, replace(H100, kind="cpu", processors=8, features=frozenset()):
        plan = make_plan(program, target, constants=constants)
        assert len(plan.launches) == 3, plan
