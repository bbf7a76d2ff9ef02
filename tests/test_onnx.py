"""The ONNX backend as its users meet it: inputs, shapes, functions, errors and the command."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from conftest import require
from harness import FULL

import raster as rs
from raster.cli import main

onnx = pytest.importorskip("onnx")

import raster.onnx as backend  # noqa: E402

X = np.float32([[1, -2, 3], [4, 5, -6]])


def parsed(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "my": 1]>\n{text}')


LAYER = parsed("""g (float[n, 3] x, float[3] bias) => (float[n, 3] y, float[n, 3] same)
<float[3] bias = {1, 1, 1}> {
    total = Add(x, bias)
    y = Relu(total)
    same = Identity(x)
}""")
RESHAPE = parsed("""g (float[2, 3] x, int64[1] rows) => (float[a, b] y) <int64[1] rest = {-1}> {
    shape = Concat<axis = 0>(rows, rest)
    y = Reshape(x, shape)
}""")


def test_inputs_come_as_a_list_or_a_dict_of_any_kind(device):
    model = backend.prepare(LAYER, device)
    for inputs in [X], {"x": X}, X, [X.T.copy().T]:
        outputs = model.run(inputs)
        assert outputs[0] is outputs["y"] and outputs.y.tolist() == [[2, 0, 4], [5, 6, 0]]
        assert outputs.same.tolist() == X.tolist() and not np.shares_memory(outputs.same, X)
    assert model.run({"bias": np.float32([0, 9, 0]), "x": X}).y.tolist() == [[1, 7, 3], [4, 14, 0]]
    y = model.run([rs.to_device(X, "cpu" if device == "reference" else device)]).y
    assert isinstance(y, rs.Tensor) and y.tolist() == [[2, 0, 4], [5, 6, 0]]


def test_each_set_of_shapes_is_planned_once():
    model = backend.prepare(LAYER)
    first = model.executor([X])
    assert model.executor([X[:1]]) is not first and model.executor([X + 1]) is first


def test_integers_that_decide_a_shape_are_part_of_the_key():
    model = backend.prepare(RESHAPE, "reference")
    with ThreadPoolExecutor(3) as pool:
        shapes = list(pool.map(lambda n: model.run([X, np.int64([n])]).y.shape, [3, 6, 3, 1]))
    assert shapes == [(3, 2), (6, 1), (3, 2), (1, 6)]
    assert model.executor([X, np.int64([3])]) is model.executor([X + 1, np.int64([3])])


def test_an_integer_may_decide_when_a_loop_ends():
    model = parsed("""g (float[2, 3] x, int64 n) => (float[2, 3] y) <int64 zero = {0}, int64 one = {1}> {
        start = Less(zero, n)
        y = Loop("", start, x) <body = b (int64 i, bool go, float[2, 3] v) => (bool again, float[2, 3] w) {
            w = Add(v, x)
            done = Add(i, one)
            again = Less(done, n)
        }>
    }""")
    prepared = backend.prepare(model, "reference")
    for n in 3, 0:
        assert prepared.run([X, np.int64(n)]).y.tolist() == (X * (n + 1)).tolist()
    with pytest.raises(rs.RasterError, match="'n' must be an array"):
        prepared.run([X, [[1], []]])


def test_other_integers_are_data():
    model = backend.prepare(parsed("g (float[2, 3] x, int64[1] i) => (float[1, 3] y) { y = Gather(x, i) }"))
    assert model.executor([X, np.int64([0])]) is model.executor([X, np.int64([1])])
    with pytest.raises(IndexError, match=r"y \(Gather\)"):
        model.run([X, np.int64([2])])


def test_shape_arithmetic_folds_and_the_plan_names_the_nodes():
    model = parsed("""g (float[n, 3] x) => (float[m] y) <int64 zero = {0}, int64[1] three = {3}> {
        shape = Shape(x)
        rows = Gather(shape, zero)
        count = Mul(rows, three)
        flat = Reshape(x, count)
        squashed = Tanh(flat)
        y = Neg(squashed)
    }""")
    model.graph.node[4].name = "/block/tanh"
    executor = backend.prepare(model).executor([X])
    assert len(executor.plan.launches) == 1 and len(executor.program.arguments) == 2
    assert "/block/tanh (Tanh)" in str(executor.plan) and "y (Neg)" in str(executor.plan)
    assert "/block/tanh" in str(backend.prepare(model).profile([X]))


def test_a_models_own_functions_are_expanded_with_their_attributes():
    model = parsed("""g (float[2, 3] x) => (float[2, 3] y) {
            half = my.Leak<slope = 0.5>(x)
            y = my.Leak(half)
        }
        <domain: "my", opset_import: ["": 18]>
        Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    assert backend.run_model(model, [X], "reference")[0].tolist() == [[1, -0.25, 3], [4, 5, -0.75]]


def test_all_that_is_missing_is_listed_at_once():
    model = parsed("""g (float[2, 3] x) => (float[2, 3] y) {
        a = NonZero(x)
        b = my.Mystery(a)
        c = Relu<colour = 1>(b)
        y = Det(c)
    }""")
    with pytest.raises(rs.UnsupportedError, match=r"NonZero; my\.Mystery; attribute 'colour' of Relu; Det"):
        backend.prepare(model)
    assert not backend.is_compatible(model) and backend.is_compatible(LAYER)


def test_what_a_body_that_depends_on_types_lacks_is_listed_too():
    with pytest.raises(rs.UnsupportedError, match="RandomUniformLike; Det"):
        backend.prepare(parsed("g (float[2, 3] x) => (float y) { a = Bernoulli(x)\n y = Det(a) }"))


def test_a_newer_opset_is_refused_for_function_bodies_too():
    with pytest.raises(rs.UnsupportedError, match="opset 99"):
        backend.prepare(parsed("g (float[2, 3] x) => (float[2, 3] y) { y = Elu(x) }", 99))


def test_an_input_that_a_function_is_not_given_is_absent_in_its_branches():
    text = """g (float[2, 3] x) => (float[2, 3] y) { y = my.Bound(x) }
        <domain: "my", opset_import: ["": 18]>
        Bound (a, low) => (b) {
            yes = Constant<value = bool {1}>()
            b = If(yes) <then_branch = t () => (float[2, 3] c) { c = Clip(a, low) },
                         else_branch = e () => (float[2, 3] c) { c = Neg(a) }>
        }"""
    assert backend.run_model(parsed(text), [X], "reference").y.tolist() == X.tolist()
    with pytest.raises(ValueError, match="takes 2 inputs, but is given 3"):
        backend.run_model(parsed(text.replace("Bound(x)", "Bound(x, x, x)")), [X], "reference")


def test_a_file_that_is_not_the_whole_model_says_so(tmp_path):
    path, whole = tmp_path / "model.onnx", LAYER.SerializeToString()
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        backend.prepare(path)
    path.write_bytes(whole[: -onnx.ModelProto(opset_import=LAYER.opset_import).ByteSize()])
    with pytest.raises(ValueError, match="cut short"):
        backend.prepare(path)


def test_a_shape_that_depends_on_data_is_refused():
    model = parsed("""g (float[2, 3] x) => (float[n] y) {
        largest = ArgMax<axis = 1, keepdims = 0>(x)
        y = ConstantOfShape(largest)
    }""")
    with pytest.raises(rs.UnsupportedError, match=r"y \(ConstantOfShape\).*depends on the data in input 'x'"):
        backend.run_model(model, [X])


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([], TypeError, r"takes the inputs \['x'\]"),
        ({}, TypeError, r"needs the inputs \['x'\]"),
        ({"x": X, "z": X}, TypeError, "no input 'z'"),
        ([X.astype("float64")], TypeError, "'x' must be float32, not float64"),
        ([X.T], ValueError, r"'x' must have shape \('n', 3\), not \(3, 2\)"),
        ([X.tolist()], TypeError, "'x' must be an array"),
        ([1.0], TypeError, "'x' must be an array"),
        ("x", TypeError, "a list or a dict"),
    ],
)
def test_bad_inputs_are_refused(inputs, error, message):
    with pytest.raises(error, match=message) as raised:
        backend.prepare(LAYER).run(inputs)
    assert isinstance(raised.value, rs.RasterError)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(z)", "'z' is used before"),
        ("y = Add(x, x, x)", r"y \(Add\) does not fit"),
        ("y = MatMul(x, x)", r"y \(MatMul\): cannot multiply"),
        ("y = Transpose<perm = [0, 2]>(x)", r"y \(Transpose\)"),
        ("y = Flatten<axis = 5>(x)", r"y \(Flatten\)"),
        ("y = Softmax<axis = 1.0>(x)", r"'axis' of y \(Softmax\) must be of type INT"),
        ('y = Add("", x)', r"y \(Add\) lacks its input A"),
        ("s = Shape(x)\n y = Concat<axis = 0>(x, s)", "must have one dtype"),
        ("s = Shape<end = 1>(x)\n y = Tile(x, s)", "repeats .* do not fit"),
        ("i = ArgMax(x)\n y = ScatterElements(x, i, x)", "updates of shape"),
        ("i = ArgMax<axis = 1>(x)\n r = ReduceMax(x)\n y = ScatterND(x, i, r)", "updates of shape"),
        ("i = ArgMax(x)\n y = GatherND<batch_dims = 1>(x, i)", "do not have the batches"),
        ("z = Relu(x)", "no node computes the output 'y'"),
    ],
)
def test_a_bad_model_is_refused_by_the_name_of_its_node(body, message):
    with pytest.raises(rs.RasterError, match=message):
        backend.run_model(parsed(f"g (float[2, 3] x) => (float[2, 3] y) {{ {body} }}"), [X])


def test_a_damaged_file_runs_or_gets_one_of_our_errors(tmp_path):
    whole = parsed("""g (float[2, 3] x) => (float[a, b] y) {
        two = Constant<value = float {2}>()
        a = Mul(x, two)
        b = LeakyRelu<alpha = 0.5>(a)
        y = Einsum<equation = "ij->ji">(b)
    }""").SerializeToString()
    refused = 0
    for k, byte in product(range(len(whole)), (b"\x01", b"\xe8")):
        (tmp_path / "model.onnx").write_bytes(whole[:k] + byte + whole[k + 1 :])
        try:
            backend.run_model(tmp_path / "model.onnx", [X], "reference")
        except rs.RasterError:
            refused += 1
    assert refused > len(whole)
    with pytest.raises(ValueError, match="no graph"):
        backend.prepare(onnx.ModelProto())


def test_weights_may_lie_in_a_file_of_their_own(tmp_path):
    model, path = parsed("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }"), tmp_path / "model.onnx"
    model.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert backend.run_model(path, [X], "reference").y.tolist() == (X + X).tolist()
    with pytest.raises(ValueError, match="give the model's path"):
        backend.prepare(onnx.load(path, load_external_data=False))
    (tmp_path / "weights").write_bytes(b"cut")
    with pytest.raises(ValueError, match="not a usable ONNX model"):
        backend.prepare(path)


def test_options_reach_the_executor():
    with pytest.raises(ValueError, match="precision must be"):
        backend.prepare(LAYER, precision="low")
    with pytest.raises(TypeError, match="no option 'precison'"):
        backend.prepare(LAYER, precison="reduced")
    options = backend.prepare(LAYER, deterministic=True, precision="reduced").executor([X])._runner.options
    assert options.deterministic and options.reduced_precision


def test_it_is_an_onnx_backend():
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(node, [X, np.float32(2)], "CPU")[0].tolist() == [[1, -2, 2], [2, 2, -6]]
    constant = onnx.helper.make_node("Constant", [], ["y"], value_ints=[1, 2])
    assert type(backend.run_node(constant, [])[0]) is np.ndarray


def test_the_command_runs_and_explains_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(LAYER, "layer.onnx")
    np.savez("in.npz", x=X)
    assert main(["run", "layer.onnx", "--inputs", "in.npz", "--out", "out.npz"]) == 0
    assert np.load("out.npz")["y"].tolist() == [[2, 0, 4], [5, 6, 0]]
    assert main(["explain", "layer.onnx"]) == main(["explain", "layer.onnx", "--inputs", "in.npz"]) == 0
    shown = capsys.readouterr().out
    assert "'x' (1, 3)" in shown and "'x' (2, 3)" in shown and "y (Relu)" in shown

    Path("damaged.onnx").write_bytes(Path("layer.onnx").read_bytes()[:-30])
    assert main(["explain", "damaged.onnx"]) == main(["run", "layer.onnx", "--out", "none.npz"]) == 1
    errors = capsys.readouterr().err
    assert "damaged.onnx is not" in errors and "needs the inputs ['x']" in errors
    assert not Path("none.npz").exists()


@pytest.mark.skipif(not FULL, reason="it downloads a model")
@pytest.mark.parametrize("name", ["sentence_embeddings", "resnet18"])
def test_a_real_model_matches_onnx_runtime(name, monkeypatch, capsys):
    for package in "onnxruntime", "huggingface_hub", "tokenizers", "safetensors", "torch":
        pytest.importorskip(package)
    monkeypatch.setattr("sys.argv", [name, "--device", require("cpu")])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "models" / f"{name}.py"), run_name="__main__")
    assert "matches ONNX Runtime" in capsys.readouterr().out


def test_the_plans_of_a_model_share_its_weights(device):
    weights = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    model = parsed("g (float[n, 256] x) => (float[n, 256] y) { u = Tanh(w)\n y = MatMul(x, u) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    prepared, runners = backend.prepare(model, device), []
    for rows in 32, 64:
        x = np.eye(rows, 256, dtype=np.float32)
        np.testing.assert_allclose(prepared.run([x]).y, np.tanh(weights[:rows]), atol=1e-6)
        runners.append(prepared.executor([x])._runner)
    first, second = ([*x.constants.values(), *x._kept._made.values()] for x in runners)
    assert len(first) > (device != "reference") and list(map(id, first)) == list(map(id, second))


def test_outputs_are_dense_and_apart_at_no_extra_launch():
    graph = "g (float[2, 3] x) => (float[4, 3] y{}) {{ y = Concat<axis = 0>(x, x)\n {} }}"
    assert len(backend.prepare(parsed(graph.format("", ""))).executor([X]).plan.launches) == 1
    more = graph.format(
        ", float[4, 3] same, float[3, 4] turned", "same = Identity(y)\n turned = Transpose(y)"
    )
    y, same, turned = backend.run_model(parsed(more), [X])
    assert y.tolist() == same.tolist() == turned.T.tolist() and turned.flags.c_contiguous
    assert not np.shares_memory(y, same) and not np.shares_memory(y, turned)
