"""What depends on constants alone is computed once, and kept."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import random_programs
from harness import FULL
from node_interpreter import check_plan

import raster as rs
from raster.plan.facts import Target
from raster.plan.planner import make_plan
from raster.runtime.kept import Kept

CUDA = Target("cuda", processors=132, capability=80)
TARGETS = [CUDA, Target("cpu", processors=4), Target("vulkan", max_threads=256, shared_bytes=16 << 10)]


def floats(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def traced_plan(function, *arguments, target=CUDA):
    program = rs.jit(function, device="reference").executor(*arguments).program
    names = [buffer.name for buffer in program.arguments if buffer.name.startswith("captured")]
    return make_plan(program, target, constants=names)


@pytest.fixture
def packed(monkeypatch):
    """The name of each storage that is packed."""
    names, make = [], Kept._make

    def noting(self, packing, *rest):
        names.append(packing.storage.name)
        return make(self, packing, *rest)

    monkeypatch.setattr(Kept, "_make", noting)
    return names


@pytest.mark.parametrize("seed", range(600 if FULL else 150), ids=random_programs.name)
def test_random_program_with_constants(seed):
    program, arrays, options = random_programs.case(seed)
    written = [array for name, array in arrays.items() if name in program.written]
    constants = [
        name
        for number, (name, array) in enumerate(arrays.items())
        if name not in program.written and (seed + number) % 5
        if not any(np.may_share_memory(array, other) for other in written)
    ]
    arrays |= {name: arrays[name].copy() for name in constants}
    check_plan(
        program, arrays, TARGETS[seed // len(random_programs.FAMILIES) % 2], constants=constants, **options
    )


def test_work_on_constants_runs_once_for_all_plans(device, packed):
    table, gain = floats(24, 40), floats(1)
    function = rs.jit(lambda x: x * rs.sum(rs.exp(rs.multiply(table, gain)), axis=0), device=device)
    weights = np.exp(table * gain).sum(0)
    for x in floats(8, 40), floats(8, 40) + 1, floats(321)[1:].reshape(8, 40):
        np.testing.assert_allclose(function(x), x * weights, rtol=1e-5)
    if device != "reference":
        assert len(packed) == 1
        assert len(function.executor(x).plan.launches) == 1
        assert "once, from constants, 160 bytes" in str(function.executor(x).plan)


def test_executors_that_differ_only_in_a_one_element_constant_share_nothing(device):
    table = np.frombuffer(floats(24, 40).tobytes(), "float32").reshape(24, 40)  # immutable, and so shared

    def scaled_by(gain):
        return rs.jit(lambda x: x * rs.sum(rs.multiply(table, gain), axis=0), device=device)

    functions = {gain: scaled_by(np.float32([gain])) for gain in (1, 2)}
    for gain, function in functions.items():
        np.testing.assert_allclose(function(np.ones((8, 40), "float32"))[3], gain * table.sum(0), atol=1e-5)


def test_threads_that_race_to_pack_agree(device):
    table = floats(24, 40)
    function = rs.jit(lambda x: x * rs.sum(table, axis=0), device=device)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(function, [np.ones((8, 40), "float32")] * 8):
            np.testing.assert_allclose(result[3], table.sum(0), atol=1e-5)


def test_a_stray_constant_index_is_reported_by_every_call(device):
    table, ids = floats(5, 8), np.int32([1, 7])
    function = rs.jit(lambda x: x + rs.sum(rs.take(table, ids), axis=0), device=device)
    for _ in range(2):
        with pytest.raises(IndexError):
            function(floats(3, 8))


def test_a_constant_limits_a_loop(device):
    h, n = rs.Buffer("h", 8, "int32"), rs.Buffer("n", 1, "int32")
    loop = rs.Loop(9, [rs.Binary("add", h.view(), h.view(), h.view()[::-1])], limit=n.view())
    values = np.ones(8, "int32")
    rs.Executor(loop, device, constants={"n": 3})(h=values)
    assert values.tolist() == [8] * 8


def test_scratch_that_is_written_again_is_not_kept():
    c, x, y = (rs.Buffer(name, 64, "float32") for name in "cxy")
    s = rs.Buffer("s", 8, "float32", scratch=True)
    square, eight = (8, 8), s.view().broadcast_to((8, 8))
    program = rs.Program([
        rs.MatMul(s.view(1, 8), c.view(square)[:1], c.view(square)),
        rs.Binary("add", y.view(square), x.view(square), eight),
        rs.MatMul(s.view(1, 8), c.view(square)[1:2], c.view(square)),
        rs.Binary("multiply", y.view(square), y.view(square), eight),
    ])  # fmt: skip
    arrays = {name: floats(64) for name in "cxy"}
    assert not check_plan(program, arrays, CUDA, tolerance=1e-5, constants=["c"]).packings


@pytest.mark.parametrize("dtype, width", [("float16", 301), ("float32", 300)])
def test_constant_weights_are_repacked_and_others_are_read_in_place(dtype, width):
    x, w, y = (rs.Buffer(*args, dtype) for args in (("x", 72 * 64), ("w", 64 * width), ("y", 72 * width)))
    b = w.view(64, width) if dtype == "float16" else w.view(width, 64).T
    program = rs.Program([rs.MatMul(y.view(72, width), x.view(72, 64), b)])
    arrays = {each.name: floats(each.count, dtype=dtype) for each in (x, w, y)}
    plans = [check_plan(program, arrays, CUDA, tolerance=2e-3, constants=names) for names in (["w"], [])]
    assert [(len(plan.launches), len(plan.packings), plan.scratch_bytes) for plan in plans] == [
        (1, 1, 0),
        (1, 0, 0),
    ]


def test_a_product_reads_its_repacked_weights(device, packed):
    w, x = floats(72, 64), floats(80, 64)
    function = rs.jit(lambda x: x @ rs.permute_dims(w, (1, 0)), device=device)
    for _ in range(3):
        np.testing.assert_allclose(function(x), x @ w.T, atol=1e-4)
    assert len(packed) == (device != "reference")


def test_arithmetic_on_weights_leaves_the_product():
    w, x = floats(256, 256), floats(128, 256, dtype="float16")
    plan = traced_plan(lambda x: x @ rs.astype(w, "float16"), x)
    (packing,), (launch,) = plan.packings, plan.launches
    assert (packing.storage.dtype, packing.storage.high) == (np.float16, w.size)
    assert all(read.storage.dtype == np.float16 for read in launch.pieces[0].node.reads)


def test_a_broadcast_of_constants_is_not_kept():
    row, column, x = floats(1, 2048), floats(2048, 1), np.empty((2048, 2048), "float32")
    plan = traced_plan(lambda x: x @ rs.tanh(rs.add(rs.exp(row), column)), x)
    assert sum(packing.storage.high for packing in plan.packings) <= 4096
