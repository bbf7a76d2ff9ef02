"""Programs of many launches, which a GPU records once and replays on each call's own arrays and scalars."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import raster as rs
from raster.codegen.kernel import ARENA, FIRST_ARGUMENT, Kernel, Span, Word
from raster.devices.registry import HOSTS, open_device
from raster.plan import planner

ROWS, WIDTH = 24, 40


def chain(x, k):
    y = rs.empty(x.shape, x.dtype)
    y[0] = x[0]
    for i in range(1, len(x)):
        y[i] = x[i] + k * y[i - 1, ::-1]
    return y


def expected_chain(x, k):
    y = x.copy()
    for i in range(1, len(x)):
        y[i] += k * y[i - 1, ::-1]
    return y


def numbers(seed, shape=(ROWS, WIDTH)):
    return np.random.default_rng(seed).integers(-99, 99, shape, np.int32)


def ping_pong(count, iterations):
    a, b = (rs.Buffer(name, count, "int32").view() for name in "ab")
    x = rs.View(rs.Buffer("x", iterations, "int32"), (), (), step=1)
    return rs.Loop(iterations, [rs.Binary("add", b, a[::-1], x), rs.Binary("subtract", a, b[::-1], b)])


@pytest.fixture
def gpu(device):
    if device in HOSTS:
        pytest.skip("only GPUs record")
    return device


def test_each_call_brings_new_arrays_and_scalars(gpu):
    function = rs.jit(chain)
    calls = [(rs.to_device(numbers(k), gpu), np.int32(k)) for k in (1, 2, 2, 5, 3, 0)]
    results = [function(*call) for call in calls]  # all queued before any is read
    assert len(function.executor(*calls[0]).plan.launches) == ROWS
    for (x, k), result in zip(calls, results, strict=True):
        assert np.array_equal(result.numpy(), expected_chain(x.numpy(), k))


def test_replays_stay_in_order_with_single_launches(gpu):
    function, x, expected = rs.jit(chain), rs.to_device(numbers(0), gpu), numbers(0)
    for _ in range(5):
        x, expected = function(x, np.int32(1)) + x, expected_chain(expected, 1) + expected
    assert np.array_equal(x.numpy(), expected)


def test_threads_share_a_recording(gpu):
    function = rs.jit(chain)

    def work(k):
        x = rs.to_device(numbers(k), gpu)
        results = [function(x, np.int32(k)) for _ in range(6)]
        return all(np.array_equal(result.numpy(), expected_chain(numbers(k), k)) for result in results)

    assert work(0)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 5)))


def test_a_replay_reports_a_stray_index(gpu):
    @rs.jit
    def hops(table):
        y = rs.empty((12, len(table)), table.dtype)
        y[0] = table
        for i in range(1, 12):
            y[i] = table[y[i - 1]]
        return y

    for _ in range(3):
        assert hops(rs.to_device(np.int32([1, 2, 0]), gpu)).numpy()[-1].tolist() == [0, 1, 2]
    with pytest.raises(IndexError, match="index 7"):
        hops(rs.to_device(np.int32([1, 7, 0]), gpu)).numpy()


def python_calls(call):
    events = []
    sys.setprofile(lambda frame, event, argument: event == "call" and events.append(frame))
    try:
        call()
    finally:
        sys.setprofile(None)
    return len(events)


def test_a_long_loop_runs_no_python_for_each_iteration(gpu, monkeypatch):

    monkeypatch.setattr(planner, "as_one_kernel", lambda *_: None)  # as for a large state
    iterations, count = 701, 6
    run, oracle = (rs.Executor(ping_pong(count, iterations), name) for name in (gpu, "reference"))
    for seed in range(3):
        arrays = {"a": numbers(seed, count), "b": numbers(0, count), "x": numbers(seed, iterations)}
        moved = {name: rs.to_device(array, gpu) for name, array in arrays.items()}
        calls = python_calls(partial(run, **moved))
        oracle(**arrays)
        assert np.array_equal(moved["b"].numpy(), arrays["b"])
    assert len(run.plan.launches) >= iterations and calls < iterations / 2


def test_a_grid_that_must_be_folded_is_launched_directly(vulkan, monkeypatch):
    monkeypatch.setattr(open_device(vulkan), "max_groups", (3, 100))
    x = numbers(0, (9, 50_000))
    assert np.array_equal(rs.jit(chain)(rs.to_device(x, vulkan), np.int32(2)).numpy(), expected_chain(x, 2))


def test_vulkan_calls_share_a_submission(vulkan, monkeypatch):
    from raster.devices.vulkan import queue

    function, x, device = rs.jit(chain), rs.to_device(numbers(0), vulkan), open_device(vulkan)
    function(x, np.int32(1)).numpy()
    monkeypatch.setattr(queue, "perf_counter", lambda: 1.0)  # all at the same moment
    before = device.queue.timeline.submitted
    for _ in range(8):
        function(x, np.int32(1))
    rs.synchronize(vulkan)
    # The first call, the rest, and perhaps once for the background thread that the warm-up woke.
    assert device.queue.timeline.submitted - before <= 3


def test_a_recording_has_barriers_wherever_any_call_could_need_them(vulkan):
    from raster.devices.vulkan.recordings import _needs_barriers

    a, b = Span(FIRST_ARGUMENT, 0, 16), Span(FIRST_ARGUMENT + 1, 64, 80)
    first, second = Span(ARENA, 0, 16), Span(ARENA, 16, 32)
    accesses = [
        ([a], [first]),
        ([b], [second]),
        ([second], [a]),
        ([b], [first]),
        ([b], [second]),
        ([], [first]),
    ]
    assert list(_needs_barriers(accesses)) == [False, False, True, True, False, True]


def test_a_recording_is_bounded_by_the_bytes_of_its_own_iterations(vulkan):
    share, whole = open_device(vulkan).share_of_recording, (Span(FIRST_ARGUMENT, 0, 1 << 31),)
    stepping, still = (Kernel("", (Word(FIRST_ARGUMENT, step=n),), 1, reads=whole) for n in (4096, 0))
    assert (share(stepping), share(still)) == (1 / 256, 1 / 8)
