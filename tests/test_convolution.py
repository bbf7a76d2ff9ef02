"""What a convolution means, what it refuses, and what fuses into it."""

import pickle
import random
from math import prod

import numpy as np
import pytest
from convolution_cases import FLOATS, Layer, fused, random_layer, scattered, whole_numbers
from harness import FULL, TOLERANCE, assert_matches, check

import raster as rs
from raster.bench.setting import is_gpu


def view(name, *shape, dtype="float32"):
    return rs.Buffer(name, prod(shape), dtype).view(shape)


def with_pytorch(layer, x, w, b):
    torch = pytest.importorskip("torch")
    x, w, b = (torch.from_numpy(np.array(each, np.float64)) for each in (x, w, b))
    padded = torch.nn.functional.pad(x, [*layer.padding[1], *layer.padding[0]])
    return torch.conv2d(padded, w, b, layer.stride, 0, layer.dilation, layer.groups).clamp(-2, 1.5).numpy()


def test_random_convolutions_agree_with_pytorch(device):
    for seed in range(150 if device == "reference" else 30 if is_gpu(device) else 12 if FULL else 4):
        rng, dtype = random.Random(seed), FLOATS[seed % 3]
        layer = random_layer(rng, channels=(1, 2, 3, 5, 8, 19), filters=(1, 2, 3, 7, 18))
        normal, scale = np.random.default_rng(seed).standard_normal, prod(layer.weight[1:]) ** -0.5
        x = scattered(rng, normal(layer.image).astype(dtype))
        w = scattered(rng, (scale * normal(layer.weight)).astype(dtype))
        b = normal(layer.weight[0]).astype(dtype)
        got = rs.jit(lambda *x, layer=layer: rs.conv2d(*x, *layer[2:], (-2, 1.5)), device=device)(x, w, b)
        expected = with_pytorch(layer, x, w, b).astype(dtype)
        assert_matches(got, expected, TOLERANCE[dtype], f"{layer} in {dtype}")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", 2, (0, 1)], ids=str)
def test_pytorchs_spellings(padding):
    torch = pytest.importorskip("torch")
    x, w = whole_numbers(0, (3, 9, 8), "float32"), whole_numbers(1, (5, 3, 4, 2), "float32")
    got = rs.jit(lambda x, w: rs.conv2d(x, w, padding=padding, dilation=(1, 3)), device="reference")(x, w)
    assert np.array_equal(got, torch.conv2d(torch.tensor(x), torch.tensor(w), None, 1, padding, (1, 3)))


def test_the_operator_takes_out_and_run_time_bounds(device):
    x, w = (rs.to_device(np.ones(shape, "float32"), device) for shape in [(1, 1, 2, 3), (1, 1, 3, 3)])
    for high in 5.0, 4.5:
        assert rs.conv2d(x, w, padding=1, clamp=(None, high)).numpy().ravel().tolist() == [4, high, 4] * 2
    assert rs.conv2d(x, w, padding=1, out=x).numpy().ravel().tolist() == [4, 6, 4] * 2


def test_an_epilogue_takes_no_launch_and_no_memory(device):
    def block(x, w, b, skip):
        return rs.silu(rs.conv2d(x, w, b, padding=1, clamp=(0, 6)) + skip)

    arrays = [np.zeros(shape, "float16") for shape in [(2, 16, 14, 14), (24, 16, 3, 3), 24, (2, 24, 14, 14)]]
    if device != "reference":
        plan = rs.jit(block, device=device).executor(*arrays).plan
        assert (len(plan.launches), plan.scratch_bytes) == (1, 0)


def unusual():
    x, w, y = view("x", 2, 3, 5, 4), view("w", 2, 3, 3, 3), view("y", 2, 2, 5, 4)
    ids = view("ids", 5, 1, dtype="int32")
    rows = rs.View(x.buffer, x.size, (60, 20, 0, 1), lookups=[rs.Lookup(ids, 4, 5)])
    which = rs.Lookup(rs.View(ids.buffer, (), (), step=1), 60, 2, bounds="skip")
    picked = rs.View(x.buffer, (1, 3, 5, 4), x.strides, lookups=[which])
    state = view("y", 1, 3, 5, 4)
    return {
        "gathered rows": rs.Conv2d(y, rows, w, 0.5, padding=1),
        "gathered images": rs.Loop(
            2, [rs.Conv2d(rs.View(y.buffer, y[:1].size, y.strides, 0, 40), picked, w, padding=1)]
        ),
        "in place, twice": rs.Loop(2, [rs.Conv2d(state, state, view("w", 3, 3, 3, 3), padding=1)]),
        "integers": rs.Conv2d(
            view("y", *y.size, dtype="int32"),
            rs.Iota(x.size, x.strides),
            view("w", *w.size, dtype="int8"),
            padding=1,
        ),
        "no channels": rs.Conv2d(y, x[:, :0], w[:, :0], view("b", 2), padding=1),
        "no images": rs.Conv2d(y[:0], x[:0], w, padding=1),
        "one pixel": rs.Conv2d(
            view("y", 1, 1, 3, 3), view("x", 1, 1, 1, 1), view("w", 1, 1, 1, 1), padding=1
        ),
        "huge settings": rs.Conv2d(
            y[:, :, :3, :1], x, w[:, :, :1, :], None, (2**40, 2**50), (2**40, 2**41), (7, 2**41)
        ),
    }


@pytest.mark.parametrize("name", unusual())
def test_unusual_operands(name, device):
    program = rs.Program([unusual()[name]])
    arrays = {x.name: whole_numbers(k, x.count, x.dtype) for k, x in enumerate(program.arguments)}
    check(program, arrays, device, tolerance=0)


def test_json_and_pickles_keep_every_setting():
    programs = [rs.Program(fused(random_layer(random.Random(k)), "float16")[0]) for k in range(20)]
    for program in programs:
        assert rs.Program.from_json(program.to_json()) == program == pickle.loads(pickle.dumps(program))
    operands = view("y", 1, 1, 1, 1), view("x", 1, 1, 1, 1), view("w", 1, 1, 1, 1)
    assert len({rs.Conv2d(*operands, **x) for x in ({}, {"stride": 1}, {"stride": 2}, {"dilation": 2})}) == 3


GOOD = Layer((1, 4, 5, 5), (6, 4, 3, 3))
REFUSED = [
    ({"image": (5, 5)}, ValueError, r"must be \(N, C, H, W\)"),
    ({"weight": (6, 3, 3, 3)}, ValueError, "needs 4 of the image's 4 channels, but has 3"),
    ({"groups": 2}, ValueError, "groups=2, each filter needs 2 of the image's 4 channels, but has 4"),
    ({"groups": 3}, ValueError, "groups=3 does not divide the image's 4 channels"),
    ({"groups": 4}, ValueError, "groups=4 does not divide the 6 output channels"),
    ({"groups": 0}, ValueError, "groups must be at least 1, but is 0"),
    ({"dilation": (3, 1)}, ValueError, "spans 7 by 3 pixels, but the padded image has only 5 by 5"),
    ({"weight": (6, 4, 0, 3)}, ValueError, "the window is empty"),
    ({"image": (1, 4, 0, 5)}, ValueError, "no pixels"),
    ({"stride": (1, 0)}, ValueError, "stride must be at least 1, but is 0"),
    ({"stride": (1, 1, 1)}, ValueError, "stride must be one integer or two"),
    ({"padding": -1}, ValueError, "padding must be at least 0, but is -1"),
    ({"padding": 2**62}, ValueError, "must fit a signed 64-bit integer"),
    ({"dilation": 1.5}, TypeError, "dilation must be an integer, not 1.5"),
]


@pytest.mark.parametrize(("change", "kind", "message"), REFUSED)
def test_impossible_convolutions(change, kind, message):
    image, weight, *settings = GOOD._replace(**change)
    with pytest.raises(kind, match=f"Conv2d into 'y': .*{message}") as command:
        rs.Conv2d(view("y", *GOOD.result), view("x", *image), view("w", *weight), None, *settings)
    with pytest.raises(kind, match=message) as operator:
        rs.conv2d(np.zeros(image, "float32"), np.zeros(weight, "float32"), None, *settings)
    assert isinstance(command.value, rs.RasterError) and isinstance(operator.value, rs.RasterError)


def test_other_refusals():
    y, x, w = view("y", *GOOD.result), view("x", *GOOD.image), view("w", *GOOD.weight)
    image, weight = np.zeros(x.size, "float32"), np.zeros(w.size, "float32")
    for message, call in {
        r"gives \(1, 6, 5, 5\), but the destination has size": lambda: rs.Conv2d(y, x, w, padding=1),
        r"has size \(3,\), not \(6,\)": lambda: rs.Conv2d(y, x, w, view("b", 3)),
        "weight must be a View, not the Buffer 'w'": lambda: rs.Conv2d(y, x, w.buffer),
        r"bias must have shape \(6,\), not \(3,\)": lambda: rs.conv2d(image, weight, np.zeros(3, "float32")),
        r"clamp must be \(low, high\)": lambda: rs.conv2d(image, weight, clamp=6),
        "needs a stride of 1": lambda: rs.conv2d(image, weight, stride=2, padding="same"),
        "padding must be 'same', 'valid' or integers": lambda: rs.conv2d(image, weight, padding="full"),
    }.items():
        with pytest.raises(rs.RasterError, match=message):
            call()
