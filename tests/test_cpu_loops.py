"""On the CPU a sequential loop is one kernel, and products keep their sums in registers."""

from dataclasses import replace

import corpus
import numpy as np
import pytest
from harness import FULL, check
from node_interpreter import check_plan
from scan_cases import arrays_for, rows, view

import raster as rs
from raster.devices.registry import open_device
from raster.ir.program import as_program
from raster.plan.facts import Options, Target
from raster.plan.nests import loops, machine
from raster.plan.nests.products import BLAS
from raster.plan.planner import make_plan

CPU = Target("cpu", processors=3)


@pytest.fixture
def target(monkeypatch):
    """Three threads, which even a small loop is worth, and NumPy's library."""
    cpu = open_device("cpu")
    monkeypatch.setattr(cpu, "target", replace(cpu.target, processors=3, features=CPU.features | {BLAS}))
    monkeypatch.setattr(machine, "_WORK_A_THREAD", 1)
    monkeypatch.setattr(loops, "_SMALL", 1)
    return cpu.target


def recurrent(batch, mixing=False, limit=None, size=17):
    """h = x[t] + h @ w; with `mixing`, every sequence also reads the first."""
    h, w = view("h", (batch, size), "int32"), view("w", (size, size), "int32")
    x, y = (rows(view(name, (7, batch, size), "int32"), 0) for name in "xy")
    commands = [rs.MatMul(y, h, w, x), rs.Binary("subtract", h, y, y[:1] if mixing else 1)]
    return as_program(rs.Loop(7, commands, limit=limit))


@pytest.mark.parametrize(
    "program, slices",
    [
        (recurrent(5), 3),
        (recurrent(2), 2),
        (recurrent(50), 3),
        (recurrent(5, mixing=True), 1),
        (recurrent(5, limit=view("limit", (), "uint32")), 3),
    ],
)
def test_threads_take_slices_through_a_whole_loop(program, slices, target):
    arrays = arrays_for(program) | ({"limit": np.uint32([4])} if program.steps[0].limit else {})
    *_, loop = check_plan(program, arrays, target).distinct_launches()
    assert (loop.count, loop.rounds) == (7, slices)
    check(program, arrays, "cpu")


@pytest.mark.parametrize("batch", [2, 3, 8])
def test_the_rows_of_a_small_batch_share_each_load_of_the_weights(batch):
    assert "sums in registers" in str(make_plan(recurrent(batch, size=200), replace(CPU, processors=1)))


@corpus.needs_corpus
@pytest.mark.parametrize("name", [name for name in corpus.NAMES if name.startswith(("lstm", "rnn"))])
def test_each_of_mnn_s_serial_loops_is_one_launch(name):
    assert all(stage.count == 1 for stage in make_plan(corpus.load(name).program, CPU).stages)


def product(dtype, m, k, n, turned="", batch=(), gathers=False, **keywords):
    a, b = (
        view(name, (*batch, *shape[::-1]), dtype).transpose((*range(len(batch)), -1, -2))
        if name in turned
        else view(name, (*batch, *shape), dtype)
        for name, shape in (("a", (m, k)), ("b", (k, n)))
    )
    if gathers:
        lookup = rs.Lookup(view("ids", (*batch, 1, 1), "int8"), k * n, batch[0], bounds="raise")
        b = rs.View(b.buffer, b.size, (0, *b.strides[1:]), lookups=[lookup])
    return as_program(rs.MatMul(view("y", (*batch, m, n), dtype), a, b, **keywords))


PRODUCTS = [
    product("float32", 125, 9, 67),
    product("float32", 7, 33, 17, "ab", (3,)),
    product("float64", 23, 5, 9, "b"),
    product("float16", 19, 6, 35, batch=(4,), gathers=True, bias=view("bias", (35,), "float16")),
    product("int8", 4, 4, 4, "a", (5,), accumulate="subtract"),
    product("int64", 3, 2, 15, batch=(2,), gathers=True),
]


@pytest.mark.parametrize("program", PRODUCTS)
def test_every_candidate_of_a_product(program, target):
    plans = [make_plan(program, target, options=Options(choice=choice)) for choice in range(8)]
    kernels = [next(plan.distinct_launches()).pieces[0].schedule.kernel for plan in plans]
    assert "product nest" in kernels
    for choice in range(8) if FULL else {kernels.index(x) for x in kernels if x != "nest"}:
        check(program, arrays_for(program), "cpu", choice=choice)


BLOCKS = {
    "dots": ("dots nest", product("float32", 6, 77, 70, "b", bias=view("bias", (70,), "float32"))),
    "narrow dots": ("dots nest", product("int16", 3, 64, 3, "b", (2,), accumulate="add")),
    "dots with two columns": ("dots nest", product("float16", 35, 45, 2, batch=(2,), gathers=True)),
    "prefetched batches": ("product nest", product("float32", 5, 7, 131, batch=(3,))),
    "widened rows": ("product nest", product("float16", 13, 21, 83, batch=(2,))),
    "a strip of one column": ("product nest", product("float32", 6, 3, 65, accumulate="add")),
}


@pytest.mark.parametrize("features", [set(), {machine.WIDE_VECTORS}], ids=["narrow", "wide"])
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_of_sums_with_the_vectors_of_any_processor(name, features, target, monkeypatch):
    kernel, program = BLOCKS[name]
    target = replace(target, features=target.features | features)
    monkeypatch.setattr(open_device("cpu"), "target", target)
    assert kernel in str(make_plan(program, target))
    check(program, arrays_for(program), "cpu")


def test_an_infinite_term_that_the_last_vector_repeats_counts_once():
    a, b = np.ones((40, 37), np.float32), np.ones((37, 2), np.float32)
    a[0, 31] = b[30, 0] = np.inf
    np.testing.assert_array_equal(rs.matmul(a, b), a.sum(1)[:, None] + b.max(0) - 1)


def test_uneven_slices_of_a_fold_s_columns(target):
    h, x = view("h", (20,), "int32"), rows(view("x", (3, 70, 20), "int32"), 0)
    total = view("total", (20,), "int32")
    commands = [rs.Binary("bitwise_xor", total.broadcast_to((70, 20)), x, h, "add"), rs.Region(h, total)]
    program = as_program(rs.Loop(3, commands))
    *_, loop = make_plan(program, target).distinct_launches()
    assert loop.rounds == 3
    check(program, arrays_for(program), "cpu")


def test_only_large_plain_products_go_to_the_library(target):
    def kernel(program, **options):
        (launch,) = make_plan(program, target, options=Options(**options)).distinct_launches()
        return launch.pieces[0].schedule.kernel

    large = product("float32", 256, 256, 256)
    assert kernel(large) == "blas"
    wide = replace(target, features=target.features | {machine.WIDE_VECTORS})
    assert "blas" not in str(make_plan(large, wide))
    assert kernel(large, deterministic=True) == "patch nest"
    assert kernel(product("float32", 16, 16, 16, batch=(999,))) == "product nest"
    assert kernel(product("float32", 256, 256, 256, batch=(3,), gathers=True)) == "product nest"
