"""The CPU's patch nest, with the vectors of any processor."""

from dataclasses import replace

import pytest
from harness import FULL, check
from product_cases import check_candidates, inputs, product
from window_cases import layer, random_layer

from raster.devices.registry import open_device
from raster.plan.nests.machine import WIDE_VECTORS
from raster.plan.nests.patches import PatchNest
from raster.plan.planner import make_plan

LAYERS = {
    "3x3": layer("float32", (2, 5, 9, 21), 13, 3, padding=1, groups=1, then="clamp"),
    "stem": layer("float16", (1, 3, 20, 38), 8, 7, stride=2, padding=3, groups=1),
    "depthwise in place": layer("float32", (2, 3, 7, 7), 3, 5, padding=2, then="accumulate"),
    "several runs of channels": layer("float32", (1, 700, 7, 9), 14, 3, padding=1, groups=1),
    "several blocks of columns": layer("float32", (1, 2, 3, 801), 5, 3, dilation=(1, 2), padding=3, groups=1),
    "strided pointwise": layer("float64", (2, 6, 13, 13), 16, 1, stride=2, groups=1),
    "patchify": layer("int32", (1, 3, 28, 32), 16, 4, stride=4, groups=1, last="x"),
    "product": product("float32", 17, 9, 67, transposed="b", bias=True),
}


@pytest.fixture(params=[False, True], ids=["narrow", "wide"])
def cpu(request, monkeypatch):
    """LLVM splits the vectors that this processor cannot hold."""
    device = open_device("cpu")
    features = device.target.features - {WIDE_VECTORS} | ({WIDE_VECTORS} if request.param else set())
    monkeypatch.setattr(device, "target", replace(device.target, features=features, processors=3))
    return device.target


@pytest.mark.parametrize("cpu, name", [(k % 2, name) for k, name in enumerate(LAYERS)], indirect=["cpu"])
def test_every_candidate(name, cpu):
    plan = make_plan(LAYERS[name], cpu) if name != "product" else None
    assert not plan or ("1 launch, no scratch" in str(plan) and "patch nest" in str(plan))
    check_candidates(LAYERS[name], "cpu", PatchNest, sample=len(name))


@pytest.mark.parametrize("cpu, seed", [(k % 2, k) for k in range(16 if FULL else 6)], indirect=["cpu"])
def test_random_layer(seed, cpu):
    program = random_layer(seed, depths=(1, 3, 8), multipliers=(1, 2, 5, 9))
    print(program)
    check(program, inputs(program), "cpu")
