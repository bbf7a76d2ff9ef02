"""What is particular to the CPU device: its loop nests, its threads and its memory."""

import ctypes
import mmap
import multiprocessing
import os
import subprocess
import sys
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import random_layouts
from harness import FULL, check

import raster as rs
from raster.codegen.numba import generate
from raster.devices import cpu
from raster.devices.cpu import device as cpu_device
from raster.devices.cpu import memory
from raster.devices.cpu.crew import Step, crew
from raster.devices.cpu.objects import Code
from raster.devices.registry import open_device
from raster.devices.vulkan import threads
from raster.ir.program import as_program
from raster.plan.facts import Options, Target
from raster.plan.nests import loops, vectors
from raster.plan.nests.accesses import SHORT
from raster.plan.planner import make_plan
from raster.runtime.binding import Binding


def dense(name, shape, dtype="float32"):
    return rs.Buffer(name, int(np.prod(shape)), dtype).view(shape)


def copy_of(source):
    return rs.Region(dense("y", source.size, source.dtype), source)


def arrays_for(program):
    """Small whole numbers, so that sums are exact; among the `ids`, -1 to -3 and 9 to 11 are strays."""
    rng = np.random.default_rng(0)
    ranges = {"ids": (-3, 12), "limit": (4, 5)}
    return {
        buffer.name: rng.integers(*ranges.get(buffer.name, (0, 100)), buffer.count).astype(buffer.dtype)
        for buffer in as_program(program).arguments
    }


def kernels(program, choice=0, processors=2):
    target = Target("cpu", processors)
    plan = make_plan(as_program(program), target, options=Options(choice=choice))
    return [generate(launch, plan.arena, target) for launch in plan.distinct_launches()]


def nine_of(name, size, strides, stride, ids, bounds="skip"):
    """A view whose lookup picks among nine places, `stride` apart."""
    count = 8 * stride + sum((n - 1) * s for n, s in zip(size, strides, strict=True)) + 1
    return rs.View(
        rs.Buffer(name, count, "float32"), size, strides, lookups=[rs.Lookup(ids, stride, 9, bounds)]
    )


def folded(shape, strides, op="add"):
    count = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return rs.Region(rs.View(rs.Buffer("y", count, "float32"), shape, strides), dense("x", shape), op)


def pieces(widths):
    y, ends = dense("y", (37, sum(widths)), "float16"), np.cumsum(widths).tolist()
    return [
        rs.Region(y[:, end - width : end], dense(f"x{end}", (37, width), "float16"))
        for width, end in zip(widths, ends, strict=True)
    ]


def limited_rows():
    y, x = (rs.View(rs.Buffer(name, 7 * 19, "int32"), (19,), (1,), step=19) for name in "yx")
    return rs.Loop(7, [rs.Unary("negative", y, x)], limit=dense("limit", (), "int32"))


ROW_IDS = dense("ids", (23, 1), "int32")
RAGGED = {
    "transpose of bytes": copy_of(dense("x", (83, 101), "uint8").T),
    "transpose of halves, backwards": copy_of(
        dense("x", (3, 70, 73), "float16")[:, ::-1, ::-1].transpose(0, 2, 1)
    ),
    "transpose of doubles": copy_of(dense("x", (67, 65), "float64").T),
    "two transposes and a cast": rs.Binary(
        "add", dense("y", (69, 75)), dense("a", (75, 69), "int16").T, dense("b", (75, 69)).T
    ),
    "reversed axes": copy_of(dense("x", (9, 3, 5, 11)).T),
    "swapped rows": copy_of(dense("x", (19, 5, 21), "int16").transpose(1, 0, 2)),
    "three channels apart": copy_of(dense("x", (2, 131, 3), "uint8").transpose(0, 2, 1)),
    "three channels together": copy_of(dense("x", (2, 3, 131), "uint8").transpose(0, 2, 1)),
    "seven channels apart": copy_of(dense("x", (2, 131, 7), "uint8").transpose(0, 2, 1)),
    "six channels together": copy_of(dense("x", (2, 6, 144), "float16").transpose(0, 2, 1)),
    "pairs in whole lines": copy_of(dense("x", (3, 2, 96), "float16").transpose(0, 2, 1)),
    "strided both sides": rs.Region(dense("y", (5, 135))[:, ::3], dense("x", (5, 90))[:, ::-2]),
    "in place": rs.Binary("add", dense("y", (5, 77)), dense("y", (5, 77)), dense("x", (77, 5)).T),
    "gathered rows": copy_of(nine_of("x", (23, 41), (0, 1), 41, ROW_IDS, "raise")),
    "gathered transposes": copy_of(
        nine_of("x", (7, 13, 17), (0, 1, 13), 13 * 17, dense("ids", (7, 1, 1), "int64"))
    ),
    "gathered elements": rs.Unary(
        "tanh", dense("y", (77,)), nine_of("x", (77,), (0,), 1, dense("ids", (77,), "int8"), "raise")
    ),
    "scattered rows": rs.Region(nine_of("y", (23, 141), (0, 1), 141, ROW_IDS), dense("x", (23, 141))),
    "scattered sums": rs.Region(nine_of("y", (23, 141), (0, 1), 141, ROW_IDS), dense("x", (23, 141)), "add"),
    "scattered columns": rs.Region(
        nine_of("y", (5, 23), (9, 0), 1, dense("ids", (5, 23), "int32")), dense("x", (5, 23)), "add"
    ),
    "sums of rows": folded((7, 101), (1, 0)),
    "maxima of columns": folded((7, 149), (0, 1), "maximum"),
    "short rows": rs.Binary(
        "add",
        dense("y", (9, 7), "float16"),
        dense("a", (9, 7), "float16")[:, ::-1],
        dense("b", (9, 1), "int8"),
    ),
    "short rows in place": rs.Binary("add", dense("y", (5, 27)), dense("y", (5, 27)), dense("x", (27,))),
    "gathered short rows": copy_of(nine_of("x", (23, 3), (0, 1), 3, ROW_IDS, "raise")),
    "sums of short rows": folded((7, 13), (1, 0)),
    "sums of a few long columns": folded((131, 19), (0, 1)),
    "minima of bytes": rs.Region(
        dense("y", (3, 1), "int8").broadcast_to((3, 141)), dense("x", (3, 141), "int8"), "minimum"
    ),
    "product": rs.MatMul(dense("y", (2, 5, 37)), dense("a", (2, 5, 43)), dense("b", (43, 37))),
    "pieces": pieces([3, 50, 1, 50, 17, 50]),
    "limit": limited_rows(),
}


@pytest.fixture
def three_threads(monkeypatch):
    """Small arrays are then cut, shared and stored as large ones are."""
    device = open_device("cpu")
    monkeypatch.setattr(device, "target", replace(device.target, processors=3))
    with random_layouts.small_units():
        yield


@pytest.mark.parametrize("name", RAGGED)
def test_every_candidate_on_ragged_sizes(three_threads, name):
    program = RAGGED[name]
    choices = {tuple(kernel.source for kernel in kernels(program, n)): n for n in range(6)}
    for choice in choices.values():
        check(program, arrays_for(program), "cpu", choice=choice)


@pytest.mark.parametrize("seed", range(300 if FULL else 20))
def test_random_layouts(three_threads, seed):
    check(*random_layouts.case(seed), "cpu", choice=seed % 4 // 3)


def permuted(shape, order, dtype):
    return copy_of(dense("x", shape, dtype).transpose(tuple(map(int, order))))


SHORT_AXES = {
    "both sides of several axes": ("box nest", permuted((5, 7, 3, 6, 11, 4), "421503", "uint8")),
    "reversed": ("box nest", permuted((3, 7, 5, 13, 3), "43210", "float16")),
    "few rows": ("box nest", permuted((23, 5, 7, 3), "1032", "float32")),
    "columns that are not one run": ("box nest", permuted((7, 16, 19, 6), "2031", "uint8")),
    "a shared inner axis": ("box nest", permuted((9, 4, 7, 3, 11), "32014", "uint8")),
    "small matrices": ("box nest", permuted((9, 50, 5, 7), "1032", "int16")),
    "a batch of them": ("box nest", permuted((50, 3, 5), "021", "float32")),
    "with a cast, backwards": (
        "box nest",
        rs.Unary("negative", dense("y", (5, 9, 7, 6)), dense("x", (6, 7, 9, 5), "int8")[::-1].T),
    ),
    "rows of five with a bias": (
        "cells of",
        rs.Binary(
            "add", dense("y", (211, 5), "float16"), dense("x", (211, 5), "float16"), dense("b", (5,), "int8")
        ),
    ),
    "two short axes, broadcast": (
        "cells of",
        rs.Binary(
            "add",
            dense("y", (3, 47, 3, 5), "uint8"),
            dense("a", (47, 1, 5), "uint8"),
            dense("b", (3, 1, 3, 1), "uint8"),
        ),
    ),
    "short rows, backwards and apart": (
        "cells of",
        copy_of(dense("x", (7, 67, 5), "int16")[:, ::-1, 3:0:-1]),
    ),
    "three columns": ("rows at a time", folded((2, 131, 3), (3, 0, 1), "maximum")),
    "four columns, twice over": ("rows at a time", folded((3, 5, 67, 4), (0, 4, 0, 1))),
    "bands of rows": ("3 launches", folded((263, 37), (0, 1))),
    "short runs": ("2 launches", folded((70, 101, 5), (0, 1, 0))),
    "short runs of columns": ("2 launches", folded((40, 31, 9, 3), (0, 3, 0, 1), "minimum")),
    "dealt sums": ("scatter nest", RAGGED["scattered sums"]),
    "dealt rows": ("scatter nest", RAGGED["scattered rows"]),
    "dealt strays": (
        "scatter nest",
        rs.Region(
            nine_of("y", (5000, 17), (0, 1), 17, dense("ids", (5000, 1), "int8"), "raise"),
            dense("x", (5000, 17)),
        ),
    ),
}


@pytest.mark.parametrize("name", SHORT_AXES)
def test_short_axes_get_a_nest_of_their_own(three_threads, name):
    words, program = SHORT_AXES[name]
    with patch.object(vectors, "_BLOCK", 4096):
        assert words in str(make_plan(as_program(program), open_device("cpu").target))
        check(program, arrays_for(program), "cpu")


@pytest.mark.parametrize("length", [5, 25, 77])
def test_a_nan_in_any_lane_passes_through_an_extreme(length):
    x = np.ones((length + 1, length), np.float32)
    np.fill_diagonal(x, np.nan)
    np.testing.assert_array_equal(rs.max(x, axis=1), x.max(1))


@pytest.mark.parametrize("dtype", ["int8", "int64", "float32"])
def test_running_folds_take_vectors_along_time(dtype):
    @rs.jit
    def scans(x):
        before, after, total = rs.empty(x.shape, dtype), rs.empty(x.shape, dtype), rs.ones(len(x), dtype)
        for t in rs.loop(x.shape[1]):
            before[:, t] = total
            total += x[:, t]
            after[:, -1 - t] = total
        return before, after, total

    x = np.random.default_rng(0).integers(-99, 99, (3, 75)).astype(dtype)
    sums = 1 + x.cumsum(1, dtype)
    assert "lanes along axis 1" in str(scans.executor(x).plan)
    for found, expected in zip(scans(x), (sums - x, sums[:, ::-1], sums[:, -1]), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_more_ordered_axes_than_python_nests_blocks():
    size = (2,) * 19
    program = rs.Region(rs.View(rs.Buffer("y", 20, "int8"), size, (1,) * 19), dense("x", size, "int8"))
    check(program, arrays_for(program), "cpu")


@pytest.mark.parametrize(
    "build",
    [
        lambda n: rs.Unary("exp", dense("y", (n,)), dense("x", (n,))),
        lambda n: copy_of(dense("x", (64, SHORT + n)).T),  # a short row's length is compiled in
        lambda n: copy_of(dense("x", (n, 3, 50), "uint8").transpose(0, 2, 1)),
        lambda n: folded((n, 100), (1, 0)),
    ],
)
def test_a_new_outer_size_compiles_nothing(build):
    assert len({kernel.source for n in (5, 8, 33, 1000, 10_001) for kernel in kernels(build(n))}) == 1


def test_an_op_named_by_a_numpy_string_prints_as_any_other():
    def sources(spell):
        y = rs.View(rs.Buffer("y", 3, "float32"), (3, 9), (1, 0))
        return [
            kernel.source for kernel in kernels(rs.Unary(spell("cosh"), y, dense("x", (3, 9)), spell("add")))
        ]

    assert sources(np.str_) == sources(str)


def test_pieces_of_one_structure_share_their_code():
    (few,), (many,) = kernels(pieces([50] * 2)), kernels(pieces([50] * 100))
    assert few.source == many.source


@pytest.mark.parametrize("columns", [5, 64])
def test_the_parts_of_a_long_fold_take_vectors_along_memory(columns):
    plan = make_plan(as_program(folded((1 << 18, columns), (0, 1))), Target("cpu"))
    node, nest = next(plan.distinct_launches()).pieces[0]
    assert node.sizes[nest.inner] == columns and nest.lanes >= 5


def test_only_large_launches_wake_threads():
    (small,), (large,) = (kernels(copy_of(dense("x", (n,))), processors=4) for n in (1000, 1 << 22))
    assert (small.threads, large.threads) == (1, 4)


@pytest.mark.parametrize("strides", [(1, 0), (0, 1), (0, 0)])
def test_float_sums_do_not_depend_on_the_thread_count(three_threads, monkeypatch, strides):
    program, device = folded((301, 203), strides), open_device("cpu")
    x = np.random.default_rng(0).standard_normal(301 * 203, np.float32)
    results = set()
    for processors in (1, 2, 7):
        monkeypatch.setattr(device, "target", replace(device.target, processors=processors))
        y = np.zeros(program.dst.buffer.count, np.float32)
        rs.Executor(program, device="cpu")(x=x, y=y)
        results.add(y.tobytes())
    assert len(results) == 1


def transposes_rightly(seed):
    x, y = np.random.default_rng(seed).random((300, 200), np.float32), np.empty((200, 300), np.float32)
    rs.Executor(copy_of(dense("x", x.shape).T), device="cpu")(x=x, y=y)
    return np.array_equal(y, x.T)


def test_many_callers_at_once(three_threads):
    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(transposes_rightly, range(60)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_and_compiles(three_threads):
    def child():
        program = rs.Unary("sign", dense("y", (300,), "int16"), dense("x", (300,), "uint16"))
        check(program, arrays_for(program), "cpu")
        assert transposes_rightly(1)
        assert any(thread.name == "raster-cpu" for thread in threading.enumerate())

    assert transposes_rightly(0)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0


def test_an_interrupted_copy_waits_for_its_helpers():
    begun, interrupted, finished = threading.Event(), threading.Event(), []

    def work(first, last):
        if threading.current_thread().name != "raster-copy":
            begun.wait(60)
            interrupted.set()
            raise KeyboardInterrupt
        begun.set()
        interrupted.wait(60)
        finished.append(first)

    with pytest.raises(KeyboardInterrupt):
        threads.share(work, groups=2, threads=2)
    assert len(finished) == 1


def test_the_caller_takes_over_from_a_slow_helper_and_then_waits_for_it():
    begun, others_done, done = threading.Event(), threading.Event(), []

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
    def kernel(table, slots, later, first, last):
        if threading.current_thread().name == "raster-cpu":
            begun.set()
            others_done.wait(60)
        else:
            begun.wait(0.1)
        done.append(first)
        if len(done) == 7:
            others_done.set()

    code = Code(ctypes.cast(kernel, ctypes.c_void_p).value, kernel)
    launch = crew.launcher([Step(code, array("Q"), later=0, first=2, last=10, threads=2)])
    for _ in range(20):  # a helper that is just falling asleep may miss one
        done.clear()
        others_done.clear()
        launch([0], 0)
        assert sorted(done) == list(range(2, 10))
        if begun.is_set():
            return
    pytest.fail("no helper came")


ENDLESS = """
import os, signal, threading
import numpy as np, raster as rs

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs

def whole_loop(h, steps):
    for _ in rs.loop(steps):
        h[...] = h[:, ::-1] + 1

def scan(h, steps):
    for _ in rs.loop(steps):
        h[...] = rs.maximum(h, -h) + 1

def interrupt_once_begun():
    while not any(thread.name == "raster-call" for thread in threading.enumerate()):
        pass
    os.kill(os.getpid(), signal.SIGINT)

for function in map(rs.jit, (whole_loop, scan)):
    h = np.zeros((4, 64), np.int32)
    assert all(stage.count == 1 for stage in function.executor(h, 1 << 44).plan.stages)
    threading.Thread(target=interrupt_once_begun, daemon=True).start()
    try:
        function(h, 1 << 44)
    except KeyboardInterrupt:
        h[:] = 0
        function(h, 300)
        print((h == 300).all())
    for thread in threading.enumerate():
        if thread.name == "raster-call":
            thread.join()
"""


@pytest.mark.skipif(os.name != "posix", reason="sends itself a signal")
def test_ctrl_c_stops_a_loop_that_is_one_launch():
    run = subprocess.run([sys.executable, "-c", ENDLESS], capture_output=True, text=True, timeout=300)
    assert run.stdout == "True\nTrue\n", run.stderr


def test_only_a_long_call_takes_a_thread_to_watch_it(three_threads, monkeypatch):
    watched, run = [], crew.run_interruptibly
    monkeypatch.setattr(crew, "run_interruptibly", lambda *arguments: watched.append(run(*arguments)))
    monkeypatch.setattr(cpu_device, "_UNINTERRUPTED_WORK", 10_000)
    h = dense("h", (8,), "int32")
    loop = rs.Loop(1 << 40, [rs.Binary("add", h, h[::-1], 1)], limit=dense("limit", (), "int64"))
    executor = rs.Executor(loop, "cpu")
    for limit in (3, 100_000):
        found = np.zeros(8, np.int32)
        executor(h=found, limit=limit)
        assert (found == limit).all() and len(watched) == (limit > 3)
    assert transposes_rightly(0) and len(watched) == 2


def test_a_long_call_runs_while_python_exits():
    script = """
import numpy as np, raster as rs
from raster.devices.cpu import device
device._UNINTERRUPTED_WORK = 1

class Last:
    def __del__(self, add=rs.add, x=np.ones(4), print=print):
        print(add(x, x).tolist())

rs.add(np.ones(4), np.ones(4))
last = Last()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert run.stdout == "[2.0, 2.0, 2.0, 2.0]\n", run.stderr


def test_many_launches_are_one_call(three_threads, monkeypatch):
    monkeypatch.setattr(loops, "_MAX_NODES", 0)
    calls, launcher = [], crew.launcher

    def counting(steps):
        launch = launcher(steps)
        return lambda *arguments: calls.append(launch(*arguments))

    monkeypatch.setattr(crew, "launcher", counting)
    y = rs.View(rs.Buffer("y", 21 * 300, "int32"), (300,), (1,), step=300)
    program = rs.Loop(20, [rs.Binary("add", replace(y, offset=300), y[::-1], y)])
    found = arrays_for(program)["y"].reshape(21, 300)
    expected = found.copy()
    for i in range(20):
        expected[i + 1] = expected[i, ::-1] + expected[i]
    rs.Executor(program, "cpu")(y=found)
    assert np.array_equal(found, expected) and len(calls) == 1


@pytest.mark.parametrize("convert", [np.asarray, lambda x: rs.to_device(x, "cpu")], ids=["numpy", "tensor"])
def test_a_repeated_call_takes_the_short_cut(convert, monkeypatch):
    monkeypatch.setattr(Binding, "run", None)
    x, twice = np.arange(9, dtype=np.float32), rs.jit(lambda x: x + x)
    for start in range(3):
        assert np.array_equal(twice(convert(x)[start : start + 6]), 2 * x[start : start + 6])


def guarded_page():
    """Bytes with an unreadable page on either side."""
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for start in (0, 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + start), page, 0) == 0
    return pages[page : 2 * page]


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
def test_prefetching_reads_no_index_past_the_last():
    ids, table = guarded_page().view(np.int32)[-40:], guarded_page().reshape(-1, 16)[:, 3:]
    ids[:] = np.arange(-20, 20)
    gather = rs.jit(lambda table, ids: table[ids])
    assert "prefetched rows" in str(gather.executor(table, ids).plan)
    table[:] = np.arange(len(table))[:, None]
    np.testing.assert_array_equal(gather(table, ids), table[ids])


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("step", [2, 3, -3, 7, -8])
def test_wide_loads_stay_inside_the_array(step):
    x = guarded_page()
    x[:] = np.arange(len(x)) % 251
    for edge in (x[: 127 * abs(step) + 1], x[-127 * abs(step) - 1 :]):
        y = np.empty(128, np.uint8)
        rs.Executor(copy_of(dense("x", edge.shape, "uint8")[::step]), device="cpu")(x=edge, y=y)
        np.testing.assert_array_equal(y, edge[::step])


def test_a_processor_without_float16_or_fma():
    script = """
import test_ops
from raster.ir.dtypes import FLOAT16, FLOAT32, FLOAT64
test_ops.check_casts(FLOAT16, "cpu", [FLOAT32])
test_ops.check_casts(FLOAT32, "cpu", [FLOAT16])
test_ops.check_casts(FLOAT64, "cpu", [FLOAT16])
test_ops.check_ops(dict.fromkeys(("exp", "log", "sin", "erfc", "round"), FLOAT32), FLOAT32, "cpu")
"""
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such a long double")
def test_a_long_double_in_software_as_on_arm(tmp_path):
    script = """
import numpy as np, raster as rs
from raster.codegen.numba.emit import functions
functions._LONG_DOUBLES[63] = "fp128"
x = np.arange(4.0)
np.testing.assert_allclose(rs.sin(x), np.sin(x), rtol=1e-15)
"""
    settings = {"RASTER_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)


def test_large_blocks_are_reused_once_nothing_refers_to_them():
    blocks, size = memory.Blocks(limit=4 * memory.LARGE), 2 * memory.LARGE
    view = np.asarray(blocks.allocate(size))[5:]
    address = view.ctypes.data - 5
    other = blocks.allocate(size)
    assert other.address != address
    del view
    assert blocks.allocate(size - 100).address == address


def test_small_blocks_are_reused_and_counted():
    blocks = memory.Blocks(limit=0)
    held = [blocks.allocate(1000) for _ in range(10)]
    addresses = {block.address for block in held}
    assert (len(addresses), blocks.usage().used) == (10, 10_000)
    held.clear()
    assert astuple(blocks.usage())[:3] == (0, 4 * 1024, 10_000)
    assert blocks.allocate(600).address in addresses


def test_kept_blocks_are_bounded():
    blocks = memory.Blocks(limit=4 * memory.LARGE)
    held = [blocks.allocate(memory.LARGE) for _ in range(10)]
    held.clear()
    assert len(blocks._large) == 4


def test_allocations_are_aligned_or_refused():
    device = open_device("cpu")
    assert all(device.allocate(size).address % 64 == 0 for size in (0, 1, 100, 1 << 20))
    for size in (1 << 60, 1 << 70):
        with pytest.raises(MemoryError, match=f"{size:,}"):
            device.allocate(size)


def test_the_thread_count_can_be_set(monkeypatch):
    monkeypatch.setenv("RASTER_NUM_THREADS", "5")
    assert cpu.open(0).target.processors == 5
    for bad in ("0", "-1", "many", "2.5"):
        monkeypatch.setenv("RASTER_NUM_THREADS", bad)
        with pytest.raises(rs.RasterError, match=f"RASTER_NUM_THREADS.*{bad}"):
            cpu.open(0)


def test_a_large_scan_stores_around_the_cache(three_threads):
    x = np.arange(9 * 192, dtype=np.int32).reshape(9, 192)
    scan = rs.jit(lambda x: rs.cumulative_sum(x, axis=0, dtype="int32"))
    assert "uncached" in str(scan.executor(x).plan)
    np.testing.assert_array_equal(scan(x), x.cumsum(0))
