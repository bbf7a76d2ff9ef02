"""Seeded random nodes against ONNX Runtime, where ONNX's own cases are thin: old opsets, odd attributes."""

import random

import numpy as np
import pytest
from harness import FULL

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

from onnx import helper  # noqa: E402
from onnx_cases import assert_same  # noqa: E402

import raster.onnx  # noqa: E402


class Draw(random.Random):
    def floats(self, *shape):
        return np.random.default_rng(self.getrandbits(32)).standard_normal(shape, np.float32)

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def maybe(self, value):
        return self.choice([value, None])

    def padding(self, kernel):
        auto_pad = self.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
        return (
            {"pads": [self.randrange(n) for n in kernel * 2]}
            if auto_pad == "NOTSET"
            else {"auto_pad": auto_pad}
        )


# Each gives an op, its opset, its inputs, its attributes and its number of outputs.


def convolution(r):
    rank, group, name = r.randint(1, 2), r.randint(1, 2), r.choice(["Conv", "ConvTranspose"])
    kernel, strides = r.ints(rank, 2, 3), r.ints(rank, 1, 2)
    attributes = {"group": group, "strides": strides, **r.padding(kernel)}
    if "pads" in attributes:
        attributes["dilations"] = r.ints(rank, 1, 2)
        attributes["output_padding"] = [r.randrange(n) for n in strides] if name != "Conv" else None
    weight = r.floats(3 * group, 2, *kernel) if name == "Conv" else r.floats(2 * group, 3, *kernel)
    inputs = [r.floats(2, 2 * group, *r.ints(rank, 5, 8)), weight, r.maybe(r.floats(3 * group))]
    return name, 11, inputs, attributes, 1


def pooling(r):
    rank, name = r.randint(1, 3), r.choice(["MaxPool", "AveragePool", "LpPool"])
    kernel = r.ints(rank, 2, 3)
    attributes = {"kernel_shape": kernel, "strides": r.ints(rank, 1, 2), **r.padding(kernel)}
    if "pads" in attributes:
        attributes |= {"ceil_mode": r.randint(0, 1), "dilations": r.ints(rank, 1, 2)}
    flag = {"MaxPool": "storage_order", "AveragePool": "count_include_pad", "LpPool": "p"}[name]
    attributes[flag] = r.randint(0, 1) + (name == "LpPool")
    return name, 19, [r.floats(2, 2, *r.ints(rank, 5, 8))], attributes, 1 + (name == "MaxPool")


def recurrence(r):
    name, gates, functions = r.choice([("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)])
    direction, steps = r.choice(["forward", "reverse", "bidirectional"]), r.randint(1, 5)
    ways, lengths = 1 + (direction == "bidirectional"), np.int32(r.ints(3, 1, steps))
    optional = [r.floats(ways, 8 * gates), lengths, r.floats(ways, 3, 4)]
    optional += [r.floats(ways, 3, 4), r.floats(ways, 12)] if name == "LSTM" else []
    weights = r.floats(ways, 4 * gates, 5) / 2, r.floats(ways, 4 * gates, 4) / 2
    attributes = {"direction": direction, "hidden_size": 4, "clip": r.maybe(0.7)}
    attributes["activations"] = r.maybe(r.choices(["Sigmoid", "Tanh", "Softsign"], k=ways * functions))
    if name != "RNN":
        attributes["linear_before_reset" if name == "GRU" else "input_forget"] = r.randint(0, 1)
    return name, 11, [r.floats(steps, 3, 5), *weights, *map(r.maybe, optional)], attributes, 2 + (gates == 4)


def resize(r):
    places = r.choice(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
    attributes = {"mode": r.choice(["nearest", "linear", "cubic"]), "coordinate_transformation_mode": places}
    attributes["nearest_mode"] = r.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    x, nothing = r.floats(1, 2, *r.choices([4, 8], k=2)), np.float32([])
    if r.random() < 0.5:
        return (
            "Resize",
            11,
            [x, nothing, np.float32([1, 1, *r.choices([0.5, 0.7, 2, 2.5], k=2)])],
            attributes,
            1,
        )
    return "Resize", 13, [x, None, None, np.int64([1, 2, *r.choices([2, 3, 5, 16], k=2)])], attributes, 1


def slice_(r):
    bounds = [np.int64(r.choices([-(2**63), -9, -3, -1, 0, 2, 4, 9], k=2)) for _ in range(2)]
    steps = np.int64(r.choices([-2, -1, 1, 3], k=2))
    return "Slice", 11, [r.floats(5, 2, 4), *bounds, np.int64([-1, 0]), steps], {}, 1


def pad(r):
    mode = r.choice(["constant", "edge", "reflect", "wrap"])
    return "Pad", 19, [r.floats(5, 6), np.int64(r.ints(4, -1, 2)), r.maybe(r.floats())], {"mode": mode}, 1


def einsum(r):
    sizes = {"a": 2, "b": 3, "c": 4, "D": 2}
    terms = [r.choices(list(sizes), k=r.randint(1, 3)) for _ in range(r.randint(1, 3))]
    labels = sorted({c for term in terms for c in term})
    result = "".join(r.sample(labels, r.randint(0, len(labels))))
    equation = ",".join("..." + "".join(term) for term in terms) + "->..." + result
    inputs = [r.floats(r.choice([1, 2]), *map(sizes.get, term)) for term in terms]
    return "Einsum", 12, inputs, {"equation": equation}, 1


def scatter(r):
    attributes = {"reduction": r.choice(["add", "mul", "max", "min"])}
    indices = np.int64(r.ints(6, -3, 2)).reshape(3, 2)
    if r.random() < 0.5:
        return "ScatterND", 18, [r.floats(3, 4, 2), indices, r.floats(3, 2)], attributes, 1
    return (
        "ScatterElements",
        18,
        [r.floats(4, 3), indices, r.floats(3, 2)],
        {"axis": r.randint(-1, 1), **attributes},
        1,
    )


def old_opset(r):
    axis = r.randint(-3, 2)
    reduction = "Reduce" + r.choice(
        ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
    )
    name, attributes, outputs = r.choice(
        [
            (reduction, {"axes": r.maybe([axis]), "keepdims": r.randint(0, 1)}, 1),
            (r.choice(["Softmax", "LogSoftmax", "Hardmax"]), {"axis": r.maybe(axis)}, 1),
            (
                r.choice(["Elu", "Selu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu"]),
                {"alpha": r.maybe(0.3)},
                1,
            ),
            ("Split", {"axis": axis, "split": r.maybe([1, 3])}, 2),
            ("Unsqueeze", {"axes": [axis]}, 1),
        ]
    )
    return name, r.choice([11, 12]), [r.floats(4, 4, 4)], attributes, outputs


FAMILIES = convolution, pooling, recurrence, resize, slice_, pad, einsum, scatter, old_opset


def model_of(name, opset, inputs, attributes, outputs):
    """The first input is the model's, and the others are initialisers."""
    names = ["" if x is None else f"x{k}" for k, x in enumerate(inputs)]
    results = [f"y{k}" for k in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, **attributes)],
        name,
        [
            helper.make_tensor_value_info(
                "x0", helper.np_dtype_to_tensor_dtype(inputs[0].dtype), inputs[0].shape
            )
        ],
        [helper.make_empty_tensor_value_info(result) for result in results],
        [
            onnx.numpy_helper.from_array(np.asarray(x), n)
            for n, x in zip(names, inputs, strict=True)
            if n > "x0"
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def assert_matches_onnx_runtime(drawn, device):
    model, inputs = model_of(*drawn), {"x0": drawn[2][0]}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    print(onnx.printer.to_text(model.graph.node[0]))  # shown if it fails
    for actual, wanted in zip(raster.onnx.run_model(model, inputs, device), expected, strict=True):
        assert_same(actual, wanted, 1e-4, 1e-5)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_nodes_match_onnx_runtime(family, device):
    for seed in range((60 if device == "reference" else 2) * (1 + FULL)):
        assert_matches_onnx_runtime(family(Draw(seed)), device)


@pytest.mark.parametrize("scale", [1 / 3, 2 / 3, 4 / 3, 0.1, 0.7, 1.1])
@pytest.mark.parametrize(
    ("places", "rounding"), [("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")]
)
def test_a_scale_that_float32_only_comes_near_picks_the_right_pixels(scale, places, rounding):
    attributes = {"coordinate_transformation_mode": places, "nearest_mode": rounding}
    inputs = [np.arange(60, dtype=np.float32), None, np.float32([scale])]
    assert_matches_onnx_runtime(("Resize", 13, inputs, attributes, 1), "reference")


def run_node(name, *inputs, **attributes):
    node = helper.make_node(name, [f"x{k}" for k in range(len(inputs))], ["y"], **attributes)
    return raster.onnx.run_node(node, inputs, "reference")[0]


def test_a_float16_softmax_may_sum_to_more_than_a_float16_holds():
    assert (run_node("Softmax", np.zeros(1 << 17, np.float16)) == 2**-17).all()


@pytest.mark.parametrize(("dtype", "mean"), [("float16", 1000), ("float32", 1e6)])
def test_a_large_mean_does_not_cancel_the_variance(dtype, mean):
    x = np.array([mean - 2, mean + 2], dtype)
    assert run_node("MeanVarianceNormalization", x, axes=[0]).tolist() == [-1, 1]


def test_the_bounds_of_a_clip_add_no_axis():
    assert run_node("Clip", np.float32(3), np.float32([0]), np.float32([1])).tolist() == 1


@pytest.mark.parametrize("attributes", [{"nearest_mode": "ceil"}, {"mode": "linear"}])
def test_tensorflows_half_pixel_leaves_the_channels_alone(attributes):
    inputs = [Draw(0).floats(2, 3, 4, 4), np.float32([]), np.float32([1, 1, 2, 2])]
    attributes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", **attributes}
    assert_matches_onnx_runtime(("Resize", 11, inputs, attributes, 1), "reference")


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"auto_pad": "SAME_UPPER"}, [0, 0, 1, 0, 0, 0, 2, 0]),
        ({"auto_pad": "SAME_LOWER"}, [0, 1, 0, 0, 0, 2, 0, 0]),
        ({"output_shape": [8]}, [1, 0, 0, 0, 2, 0, 0, 0]),
    ],
)
def test_a_transposed_kernel_that_is_shorter_than_its_stride(attributes, expected):
    y = run_node("ConvTranspose", np.float32([[[1, 2]]]), np.float32([[[1]]]), strides=[4], **attributes)
    assert y.ravel().tolist() == expected


def test_what_onnxs_own_function_bodies_get_wrong():
    assert run_node("Celu", np.float32(2)).tolist() == 2
    assert run_node("Shrink", np.int8([-4, 0, 1, 4]), bias=1.5).tolist() == [-2, 0, 0, 2]
    cropped = run_node("CenterCropPad", np.float32([[1, 2, 3, 4]]), np.int32([2, 1]))
    assert cropped.tolist() == [[2], [0]]


def test_the_norm_of_integers_keeps_their_digits():
    assert run_node("ReduceL2", np.int32([2**24 + 1, 0])).tolist() == [2**24 + 1]


def test_a_range_of_floats_stops_short_of_its_limit():
    assert len(run_node("Range", *np.float32([0, 1, 0.04]))) == 25


def test_an_empty_list_of_axes_squeezes_none():
    assert run_node("Squeeze", np.float32([[1]]), np.int64([])).shape == (1, 1)


def test_a_sequence_of_no_steps_keeps_its_initial_state():
    x, w = np.ones((1, 2, 1), np.float32), np.zeros((1, 1, 1), np.float32)
    model = model_of("RNN", 14, [x, w, w, None, np.int32([0, 1]), x * 5], {"hidden_size": 1}, 2)
    y, last = raster.onnx.run_model(model, [x], "reference")
    assert (y.ravel().tolist(), last.ravel().tolist()) == ([0, 0], [5, 0])


POWERS = [
    (
        np.float32([-1, -1, -0.0, -np.inf, -2, 3]),
        np.int32([2**24 + 1, -(2**31), 2**30 + 1, 2**25 + 1, -3, 0]),
    ),
    (np.float32([-1 - 2**-23, 1 - 2**-24, -2]), np.int64([2**29 + 31, -(2**30) - 63, 2**62 + 1])),
    (np.float16([-1, -0.5]), np.uint64([2**64 - 1, 2**63 + 1])),
    (np.float64([-1, -1 + 2**-53]), np.int64([2**53 + 1, 2**60 + 1])),
    (np.float32([-1, -2]), np.float64([2**24 + 1, 3])),
    (np.int32([0, 2, -1]), np.int64([2**32, 2**32 + 1, 2**40 + 1])),
    (np.int64([3, 2]), np.uint64([2**63 + 1, 2**63])),
]


def exact_power(x, exponent):
    if x.dtype.kind == "i":
        wrapped = [pow(a, e, 2**64) for a, e in zip(x.tolist(), exponent.tolist(), strict=True)]
        return np.uint64(wrapped).astype(x.dtype)
    with np.errstate(over="ignore"):
        size = abs(x.astype(np.float64)) ** exponent.astype(np.float64)
        return np.where(np.signbit(x) & (exponent % 2 == 1), -size, size).astype(x.dtype)


@pytest.mark.parametrize(("x", "exponent"), POWERS)
@pytest.mark.parametrize("is_constant", [False, True])
def test_an_exponent_that_the_bases_dtype_cannot_hold_is_not_rounded(x, exponent, is_constant, device):
    if is_constant:
        actual = raster.onnx.run_model(model_of("Pow", 15, [x, exponent], {}, 1), {"x0": x}, device)[0]
    else:
        actual = raster.onnx.run_node(helper.make_node("Pow", ["x", "e"], ["y"]), [x, exponent], device)[0]
    expected = exact_power(x, exponent)
    np.testing.assert_allclose(actual, expected, 1e-6 * (x.dtype.kind == "f"), strict=True)
    assert np.array_equal(np.signbit(actual), np.signbit(expected))
