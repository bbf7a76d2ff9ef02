"""The Kompute device: the corpus, an application's own tensors, and what kp cannot do."""

import os
import subprocess
import sys

import corpus
import numpy as np
import pytest
import random_programs
from harness import FULL, assert_matches, check
from op_programs import ops_on
from test_ops import check_ops

import raster as rs
from raster.devices.registry import open_device, resolve
from raster.devices.vulkan.validation import validation_requested
from raster.ir.dtypes import FLOAT32

pytestmark = pytest.mark.usefixtures("kompute")


@pytest.fixture(scope="module")
def kp():
    return pytest.importorskip("kp")


@pytest.fixture(scope="module")
def manager(kp):
    return kp.Manager()


def uploaded(manager, array):
    tensor = manager.tensor_t(array)
    manager.sequence().eval(sys.modules["kp"].OpTensorSyncDevice([tensor]))
    return tensor


def downloaded(manager, tensor):
    manager.sequence().eval(sys.modules["kp"].OpTensorSyncLocal([tensor]))
    return tensor.data().copy()


def has_only_32_bits(program):
    return all(buffer.dtype.itemsize == 4 for buffer in program.arguments)


@corpus.needs_corpus
@pytest.mark.parametrize("name", corpus.NAMES[:: 1 if FULL else 4])
def test_matches_mnn_or_refuses_its_types(name):
    case = corpus.load(name)
    if not has_only_32_bits(case.program):
        with pytest.raises(rs.UnsupportedError, match="only 32-bit types"):
            rs.Executor(case.program, "kompute")(**case.arrays)
        return
    rs.Executor(case.program, "kompute")(**case.arrays)
    for tensor, recorded in case.recorded.items():
        assert_matches(case.arrays[tensor], recorded, case.tolerance, tensor)


@pytest.mark.parametrize("family", random_programs.FAMILIES[:: 1 if FULL else 3], ids=lambda x: x.__name__)
def test_random_program(family):
    first, count = random_programs.FAMILIES.index(family), len(random_programs.FAMILIES)
    cases = map(random_programs.case, range(first, first + 200 * count, count))
    program, arrays, options = next(case for case in cases if rs.supports(case.program, "kompute"))
    check(program, arrays, "kompute", **options)


def test_64_bit_integers_inside_a_kernel_are_exact():
    def arithmetic(xp, high, low, divisor):
        a, b = (high.astype("int64") << 32) | low.astype("int64"), divisor.astype("int64") * 4099
        b, count = xp.where(b == 0, 1, b), b & 63
        parts = [a + b, a - b, a * b, a // b, a % b, a << count, a >> count, xp.minimum(a, b), abs(a), -a]
        parts += [(a.astype("uint64") >> count.astype("uint64")).astype("int64"), xp.where(a < b, a, ~a)]
        parts += [(a >> count).astype("float32").astype("int64")]
        return [(part ^ (part >> 32) * 31).astype("int32") for part in parts]

    generator = np.random.default_rng(0)
    high, divisor = (
        generator.integers(-(2**30), 2**30, 512) >> generator.integers(32, size=512) for _ in "ab"
    )
    arguments = (
        high.astype("int32"),
        generator.integers(2**32, size=512, dtype="uint32"),
        divisor.astype("int32"),
    )
    got = rs.jit(lambda *arguments: arithmetic(rs, *arguments), device="kompute")(*arguments)
    for number, pair in enumerate(zip(got, arithmetic(np, *arguments), strict=True)):
        assert_matches(*pair, label=f"part {number}")


def test_scratch_may_be_narrower_than_a_word():
    x, y = rs.Buffer("x", 999, "int32").view(27, 37), rs.Buffer("y", 999, "int32").view(37, 27)
    held = rs.Buffer("held", 999, "int8", scratch=True).view(27, 37)
    steps = [rs.Region(held, x), rs.Region(held[1::2, ::3], 5, "add"), rs.Region(y, held.T)]
    check(steps, {"x": np.arange(999, dtype="int32"), "y": np.zeros(999, "int32")}, "kompute")


def test_constants_are_packed_and_kept():
    generator = np.random.default_rng(0)
    x, w = (generator.integers(-3, 4, shape).astype("float32") for shape in ((1, 5, 9, 9), (6, 5, 3, 3)))

    def layer(x):
        return rs.conv2d(x, rs.flip(w, 0) * 2, padding=1)

    assert_matches(rs.jit(layer, device="kompute")(x), rs.jit(layer, device="reference")(x))


@pytest.mark.parametrize("memory", ["device", "host"])
def test_an_applications_tensors_are_used_in_place(kp, manager, memory):
    values = np.arange(12, dtype="float32")
    tensor = manager.tensor(values, getattr(kp.TensorTypes, memory))
    manager.sequence().eval(kp.OpTensorSyncDevice([tensor]))
    x, y = (rs.Buffer(name, 12, "float32") for name in "xy")
    add = rs.Executor(rs.Region(y.view(4, 3), x.view(3, 4).T, "add"), device=manager)
    add(x=tensor, y=tensor)
    assert memory == "host" or (tensor.data() == values).all()  # the copy on the host is the application's
    add(x=values, y=tensor)
    assert_matches(downloaded(manager, tensor), values + 2 * values.reshape(3, 4).T.ravel())


def test_results_are_kp_tensors_on_the_same_manager(kp, manager):
    values = np.arange(6, dtype="int32")
    tensor = uploaded(manager, values)
    doubled, backwards = rs.jit(lambda x: (x.reshape(2, 3).T * 2, x[::-1]), device=manager)(tensor)
    total = rs.add(doubled, backwards)  # their manager is known by now
    assert isinstance(total, kp.Tensor)
    assert_matches(downloaded(manager, total), values.reshape(2, 3).T.ravel() * 2 + values[::-1])
    assert_matches(rs.to_device(uploaded(manager, values), manager)[1:].numpy(), values[1:])


def test_a_function_may_capture_tensors_that_raster_has_not_seen(manager):
    gain, shift, h = (uploaded(manager, np.float32(values)) for values in ([2, 3], [1], [1, 1]))
    bystanders = [uploaded(manager, np.float32([0]))]

    def grow(h):
        for _ in rs.loop(3):
            h[...] = h * gain + shift
            assert bystanders

    with pytest.raises(ValueError, match="pass device=manager"):
        rs.jit(grow)(np.float32([1, 1]))
    rs.jit(grow, device=manager)(h)
    assert downloaded(manager, h).tolist() == [15, 40]


def test_listing_devices_leaves_logging_alone():
    code = "import logging, raster; assert 'kompute' in raster.devices() and not logging.root.handlers"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_profile_runs_the_call_once(manager):
    tensor, x = uploaded(manager, np.float32([1, 2])), rs.Buffer("x", 2, "float32").view()
    assert len(rs.Executor(rs.Binary("add", x, x, x), manager).profile(x=tensor).launches) == 1
    assert downloaded(manager, tensor).tolist() == [2, 4]


def test_a_stray_index_raises(manager):
    take = rs.jit(lambda x, ids: x[ids], device=manager)
    with pytest.raises(IndexError, match="index -4 is out of bounds"):
        take(np.float32([1, 2, 3]), np.int32([0, -4]))
    take(uploaded(manager, np.float32([1, 2, 3])), np.int32([3, 0]))
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        rs.synchronize(manager)


def test_a_tensor_needs_its_own_manager(kp, manager):
    tensor = uploaded(manager, np.float32([1, 2]))
    for device in ("auto", "kompute", "cpu"):
        with pytest.raises(ValueError, match="pass device=manager"):
            rs.jit(lambda x: x + x, device=device)(tensor)
    rs.jit(lambda x: x + x, device=manager)(tensor)
    with pytest.raises(ValueError, match=f"is on '{resolve(manager)}', but the program runs on 'kompute'"):
        rs.jit(lambda x: x + x, device="kompute")(tensor)


def test_what_has_been_destroyed_is_refused(kp):
    manager = kp.Manager()
    double, tensor = rs.jit(lambda x: x + x, device=manager), uploaded(manager, np.float32([1, 2]))
    double(tensor), double(np.float32([1, 2]))
    tensor.destroy()
    with pytest.raises(ValueError, match="has been destroyed"):
        double(tensor)
    manager.destroy()
    with pytest.raises(rs.RasterError, match="has been destroyed"):
        double(np.float32([1, 2]))
    rs.synchronize(), rs.release_memory()


def test_what_kp_cannot_do_is_unsupported(manager):
    for dtype in ("float16", "int64", "float64", "uint8", "bool"):
        x = rs.Buffer("x", 4, dtype).view()
        assert not rs.supports(rs.Region(x, x[::-1]), manager)
        with pytest.raises(rs.UnsupportedError, match=f"'x' is {dtype}, but 'kompute' has only 32-bit types"):
            rs.Executor(rs.Region(x, x[::-1]), "kompute")(x=np.zeros(4, dtype))
    tensor = uploaded(manager, np.float32([1, 2]))
    for function, argument, reason in [
        (lambda x: x > 0, tensor, "a result is bool"),
        (lambda x: x + 1, manager.tensor_t(np.float64([1])), "is float64"),
        (lambda x: x[:0] + 1, tensor, "cannot be empty"),
        (lambda x: (x.astype("float64") / 3).astype("float32"), tensor, "computes in float64"),
    ]:
        with pytest.raises(rs.UnsupportedError, match=reason):
            rs.jit(function, device=manager)(argument)
    with pytest.raises(rs.UnsupportedError, match="only 'vulkan' has storage='image'"):
        rs.to_device(np.zeros((1, 1, 1, 1), "float32"), "kompute", storage="image")


def test_a_build_that_garbles_arrays_is_refused(kp, manager):
    class Broken:
        """As kp is under NumPy 2 with an old pybind11, where every element reads as the first."""

        get_device_properties, tensor_t = manager.get_device_properties, manager.tensor_t

        def tensor(self, values):
            return manager.tensor(np.full_like(values, values[0]))

    with pytest.raises(rs.UnsupportedError, match="garbles"):
        type(open_device("kompute"))(Broken(), "kompute")


@pytest.mark.parametrize("part", range(8 if FULL else 1))
def test_ops_at_their_edge_values(part):
    ops = [name for name, result in ops_on(FLOAT32).items() if result == FLOAT32][part::8]
    check_ops(dict.fromkeys(ops, FLOAT32), FLOAT32, "kompute")


def test_a_literal_zero_keeps_nans_and_signs():
    def with_zeros(x):
        return 0.0 / x, x / 0.0, 0.0 * x, x + 0.0, 0.0 - x, rs.zeros(x.shape) / 0.0

    x = np.float32([0, -0.0, 2, -2, np.inf, np.nan])
    got, expected = (np.stack(rs.jit(with_zeros, device=name)(x)) for name in ("kompute", "reference"))
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


def test_dropped_memory_is_released():
    rs.release_memory("kompute")
    before, x = rs.memory("kompute").used, rs.to_device(np.zeros(1000, "float32"), "kompute")
    assert rs.memory("kompute").used == before + 4000
    del x
    assert (rs.memory("kompute").used, rs.memory("kompute").pooled) == (before, 4000)
    rs.release_memory("kompute")
    assert rs.memory("kompute").pooled == 0


def test_the_example_runs_with_the_validation_layer_silent():
    """kp makes its own instance, so only the loader can add the layer, which then prints what it finds."""
    layer = {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation"} if validation_requested() else {}
    script = os.path.join(os.path.dirname(__file__), "..", "examples", "kompute", "own_shader.py")
    run = subprocess.run([sys.executable, script], env=os.environ | layer, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.startswith("mean brightness") and run.stdout.count("\n") == 1


def test_a_device_from_before_vulkan_1_3_works(kp, monkeypatch):
    from raster.devices.kompute import device
    from raster.devices.vulkan import adapter, instance

    monkeypatch.setattr(adapter, "VERSION", 2 << 22)
    monkeypatch.setattr(device, "all_adapters", instance.all_adapters.__wrapped__)
    manager = kp.Manager()
    assert open_device(resolve(manager)).total_memory() > 0
    assert rs.jit(lambda x: x + 1, device=manager)(np.float32([1, 2])).tolist() == [2, 3]
