"""Sequential loops: what leaves them, and the rest as one launch or replayed."""

import corpus
import numpy as np
import pytest
import random_loops
from harness import FULL, check
from node_interpreter import check_plan

import raster as rs
from raster import reference
from raster.bench.recurrences import gru, leaky_rnn, lstm
from raster.codegen.generate import generate
from raster.plan.facts import Options, Target
from raster.plan.persistent.barriers import Scope
from raster.plan.persistent.choices import COOPERATIVE
from raster.plan.planner import make_plan
from raster.runtime.prepared import forced_choice

GRIDS = Target.features | {COOPERATIVE}
H100 = Target("cuda", features=GRIDS, processors=132, capability=90, most_shared_bytes=227 << 10)
A100 = Target("cuda", features=GRIDS, processors=108, capability=80, most_shared_bytes=163 << 10)
VULKAN = Target("vulkan", processors=132)
CPU = Target("cpu", processors=4)
CHOICES = 9  # the most that a loop has
TOLERANCE = 1e-4


def traced(function, *shapes, dtype="float32"):
    """The function's program, and random arrays for it."""
    program = rs.jit(function).executor(*(np.zeros(shape, dtype) for shape in shapes)).program
    rng = np.random.default_rng(0)
    return program, {x.name: rng.uniform(-0.2, 0.2, x.count).astype(x.dtype) for x in program.arguments}


def cell(function, steps, batch, hidden, dtype="float32"):
    rows = {lstm: 4, gru: 3, leaky_rnn: 1}[function] * hidden
    others = [] if function is leaky_rnn else [(rows, hidden), (rows,), (rows,)]
    return traced(function, (steps, batch, hidden), (rows, hidden), *others, dtype=dtype)


def loops_of(plan):
    return [launch for launch in plan.distinct_launches() if launch.count > 1]


def repeated_nodes(plan):
    launches = [x for stage in plan.stages for x in stage.launches if stage.count > 1 or x.count > 1]
    return [node for launch in launches for node, _ in launch.pieces]


def names_read(nodes):
    return {read.storage.name for node in nodes for read in node.reads}


@pytest.fixture
def gpu(device):
    if device in ("reference", "cpu"):
        pytest.skip("these are the GPUs' kernels")
    return device


@pytest.mark.parametrize("seed", range(300 if FULL else 40))
def test_plans_of_random_bodies(seed):
    program, arrays = random_loops.case(seed)
    target = (H100, H100, VULKAN, CPU)[seed % 4]
    for choice in range(CHOICES) if FULL else (0, 1 + seed // 4 % CHOICES):
        check_plan(program, arrays, target, tolerance=TOLERANCE, choice=choice)


@pytest.mark.parametrize("seed", range(24 if FULL else 6))
def test_random_bodies(gpu, seed):
    program, arrays = random_loops.case(seed)
    for choice in range(CHOICES) if gpu == "cuda" else (0, 1 + seed % (CHOICES - 1 if FULL else 3)):
        check(program, arrays, gpu, tolerance=TOLERANCE, choice=choice)


@pytest.mark.parametrize(
    ("function", "batch", "hidden"), [(gru, 3, 8), (leaky_rnn, 2, 7)] + FULL * [(lstm, 2, 24)]
)
def test_cells_with_every_candidate(gpu, function, batch, hidden):
    program, arrays = cell(function, 5, batch, hidden)
    for choice in range(CHOICES if FULL or gpu == "cuda" else 4):
        check(program, arrays, gpu, choice=choice)


def test_a_half_precision_cell(gpu):
    check(*cell(lstm, 4, 2, 16, "float16"), gpu)


@pytest.mark.parametrize("seed", range(8 if FULL else 2))
def test_clusters_and_grids_compile(nvrtc, seed):
    program, _ = random_loops.case(seed, widths=(8, 12))
    plans = [make_plan(program, H100, None, Options(choice=choice)) for choice in range(CHOICES)]
    for plan in plans:
        for launch in (x for x in loops_of(plan) if x.pieces[0].schedule.team.blocks > 1):
            assert nvrtc(generate(launch, plan.arena, H100).source, "sm_90").startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("target", "function", "batch", "hidden"),
    [(H100, lstm, 8, 256), (H100, gru, 8, 256)]
    + [(t, *sizes) for t in (H100, VULKAN) for sizes in ((lstm, 1, 64), (gru, 4, 64), (leaky_rnn, 16, 128))],
)
def test_a_cell_takes_three_launches_with_its_weights_on_chip(target, function, batch, hidden):
    plan = make_plan(cell(function, 1024, batch, hidden)[0], target)
    ((product, *others),) = (launch.pieces for launch in loops_of(plan))
    assert len(plan.launches) <= 3
    assert len(product.schedule.held) == 1
    assert sum(piece.schedule.barrier is not Scope.THREAD for piece in (product, *others)) == 2
    assert "loop of 1024 iterations" in str(plan)


@pytest.mark.parametrize("target", [H100, A100], ids=["sm_90", "sm_80"])
@pytest.mark.parametrize(
    ("function", "batch", "hidden"),
    [(lstm, 8, 127), (lstm, 8, 250), (gru, 8, 256), (gru, 7, 509), (lstm, 64, 512), (lstm, 8, 1024)],
)
def test_awkward_and_large_cells_keep_their_weights_in_registers(target, function, batch, hidden):
    for steps in (2, 64):
        plan = make_plan(cell(function, steps, batch, hidden)[0], target)
        (loop,) = loops_of(plan)
        assert len(plan.launches) <= 3
        assert loop.pieces[0].schedule.held


@pytest.mark.parametrize("choice", range(3))
def test_a_workgroup_takes_several_sequences_through_the_same_weights(gpu, choice):
    check(*cell(leaky_rnn, 3, 1001, 22), gpu, choice=choice)


@pytest.mark.parametrize(
    ("function", "batch", "hidden"),
    [(leaky_rnn, 5, 37), (lstm, 3, 127), (gru, 7, 250), (lstm, 8, 512), (leaky_rnn, 4, 3001)],
)
def test_awkward_and_large_cells(gpu, function, batch, hidden):
    if gpu != "cuda" and hidden > (127 if FULL else 37):
        pytest.skip("these sizes are for clusters and grids")
    program, arrays = cell(function, 4, batch, hidden)
    for choice in range(3):
        check(program, arrays, gpu, tolerance=TOLERANCE, choice=choice)


@pytest.mark.parametrize("target", [H100, VULKAN, CPU], ids=lambda target: target.kind)
def test_products_that_need_no_order_leave_the_loop(target):
    def layer(x, before, u, after):
        y, h = rs.empty((len(x), 4, 9), x.dtype), rs.zeros((4, 16), x.dtype)
        for t in rs.loop(len(x)):
            h[...] = rs.tanh(x[t] @ before + h @ (u @ u))
            y[t] = rs.exp(h @ after)
        return y

    plan = check_plan(*traced(layer, (6, 4, 5), (5, 16), (16, 16), (16, 9)), target, tolerance=TOLERANCE)
    assert names_read(repeated_nodes(plan)).isdisjoint({"x", "before", "u", "after"})


def from_the_previous_row(x, w):
    y = x.copy()
    for t in rs.loop(len(x) - 1):
        y[t + 1] = rs.tanh(x[t + 1] + y[t] @ w)
    return y


@pytest.mark.parametrize("target", [H100, VULKAN], ids=lambda target: target.kind)
def test_state_in_the_previous_row_is_kept_on_chip(target):
    plan = check_plan(*traced(from_the_previous_row, (50, 3, 16), (16, 16)), target, tolerance=TOLERANCE)
    (loop,) = loops_of(plan)
    assert not loop.pieces[0].schedule.chip.through_memory


def test_scratch_that_holds_two_products_in_turn():
    x, w, h = rs.Buffer("x", 4 * 6, "int32"), rs.Buffer("w", 2 * 9, "int32"), rs.Buffer("h", 6, "int32")
    state, product = h.view((2, 3)), rs.Buffer("product", 6, "int32", scratch=True).view((2, 3))
    body = []
    for weights in w.view((2, 3, 3))[0], w.view((2, 3, 3))[1]:
        body.append(rs.MatMul(product, rs.View(x, (2, 3), (3, 1), step=6), weights))
        body += [rs.Binary("multiply", state, state, product), rs.Binary("add", state, state, product[::-1])]
    arrays = {buffer.name: np.arange(1, 1 + buffer.count, dtype=np.int32) for buffer in (x, w, h)}
    plan = check_plan(rs.Program([rs.Loop(4, body)]), arrays, H100)
    assert "w" not in names_read(repeated_nodes(plan))


@corpus.needs_corpus
@pytest.mark.parametrize("target", [H100, VULKAN], ids=lambda target: target.kind)
@pytest.mark.parametrize("scratch", [False, True])
def test_each_recorded_serial_loop_is_one_launch(target, scratch):
    for name in (name for name in corpus.NAMES if name.startswith(("lstm", "rnn", "cum"))):
        plan = make_plan(corpus.load(name, scratch).program, target)
        assert len(plan.launches) == len(list(plan.distinct_launches())), name


def shuffle(x, w):
    h = x[0].copy()
    for t in rs.loop(len(x)):
        h[...] = h @ w + x[t]
    return h


def shuffled(steps):
    """In integers, so that a single iteration left out or run twice changes the result."""
    program, arrays = traced(shuffle, (steps, 1, 4), (4, 4), dtype="int32")
    arrays["x"] = np.arange(4 * steps, dtype=np.int32)
    arrays["w"] = np.array([1, 2, 0, 4, 0, 3, 6, 2, 0, 0, 5, 8, 2, 0, 0, 7], np.int32)
    return program, arrays


def test_a_loop_too_long_for_one_vulkan_dispatch(gpu):
    program, arrays = shuffled(12_001)
    (loop,) = loops_of(make_plan(program, VULKAN))
    assert loop.pieces[0].schedule.parts > 1
    check(program, arrays, gpu)


def test_replay_over_several_submissions_and_calls(gpu):
    program, arrays = shuffled(300)
    expected = {name: array.copy() for name, array in arrays.items()}
    reference.run(program, expected)
    tensors = {name: rs.to_device(array, gpu) for name, array in arrays.items()}
    replayed = 0
    for choice in range(CHOICES):
        with forced_choice(choice):
            executor = rs.Executor(program, device=gpu)
            if len(executor.plan.launches) < 300:
                continue
            replayed += 1
            for _ in range(4):  # CUDA records a graph once the same arguments have come back
                tensors["result"][...] = 0
                executor(**tensors)
                assert np.array_equal(tensors["result"].numpy(), expected["result"])
    assert replayed >= 2


def test_a_cell_too_large_for_a_workgroup_takes_one_launch_for_each_step():
    plan = check_plan(*cell(lstm, 3, 8, 256), VULKAN, tolerance=TOLERANCE)
    assert [len(stage.launches) for stage in plan.stages if stage.count == 3] == [1]


def limited(count, limit, body):
    h, w, n = rs.Buffer("h", 8, "int32"), rs.Buffer("w", 16, "int32"), rs.Buffer("n", 1, "int64")
    state = h.view((2, 4))
    commands = {
        "product": rs.MatMul(state, state, w.view((4, 4))),
        "elementwise": rs.Binary("multiply", state, state, w.view((4, 4))[:2]),
        "sum": rs.Region(state, rs.Iota((2, 4), (4, 1), step=1), accumulate="add"),
    }
    program = rs.Program([rs.Loop(count, [commands[body]], limit=n.view((1,)))])
    arrays = {
        "h": np.arange(8, dtype=np.int32),
        "w": np.arange(3, 19, dtype=np.int32),
        "n": np.int64([limit]),
    }
    return program, {buffer.name: arrays[buffer.name] for buffer in program.arguments}


@pytest.mark.parametrize("body", ["product", "elementwise", "sum"])
def test_a_limit_ends_a_loop_early(device, body):
    """Vulkan still dispatches every part of a long loop, though those past the limit do nothing."""
    count = 1 << 17 if device == "vulkan" else 1 << 50
    for limit in (5, 0, -3):
        check(*limited(count, limit, body), device)


@pytest.mark.parametrize("target", [H100, CPU], ids=lambda target: target.kind)
def test_nothing_is_batched_over_a_generous_bound(target):
    def ring(x, w, n):
        y, h = rs.zeros(x.shape, x.dtype), x[0].copy()
        for t in rs.loop(1 << 20, limit=n.astype("int64") + 7):
            h[...] = rs.tanh(x[t % 4] @ w + h @ w)
            y[t % 4] = h @ w
        return y

    program, arrays = traced(ring, (4, 2, 9), (9, 9), (1,))
    assert make_plan(program, target).scratch_bytes < 1 << 16
    check_plan(program, arrays, target, tolerance=TOLERANCE)
