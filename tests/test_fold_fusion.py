"""Fills, epilogues and copies join the fold or product beside them."""

import numpy as np
import pytest
from node_interpreter import check_plan

import raster as rs
from raster.plan.facts import Target


def twice(x, w):
    y = x @ w
    return y, rs.tanh(y)


def stepwise(x, w):
    y = rs.zeros(x.shape, x.dtype)
    for i in rs.loop(x.shape[0] - 1):
        y[i + 1] = rs.tanh(y[i] @ w + x[i])
    return y


def in_place(x, w):
    h = x + 1
    h[...] = rs.tanh(h @ w)
    return h


def onto_bias(x, w):
    y = x * 2
    y += x @ w
    return y


def summed_products(x, w):
    y = rs.zeros((6, 8), x.dtype)
    for i in rs.loop(4):
        y += x.reshape(6, 4, 2)[:, i] @ w.reshape(2, 4, 8)[:, i]
    return y


LAUNCHES = {
    "a loop's sum of products": (summed_products, 1),
    "sum": (lambda x, w: rs.sum(x, axis=0), 1),
    "maximum of all": (lambda x, w: rs.max(x), 1),
    "mean and cast": (lambda x, w: rs.mean(x * x, axis=1).astype("float16"), 1),
    "silu": (lambda x, w: rs.silu(x @ w), 1),
    "residual": (lambda x, w: x + rs.tanh(x @ w + w[0]), 1),
    "permuted copy": (lambda x, w: (x @ w).reshape(2, 3, 2, 4).transpose(2, 0, 3, 1).copy(), 1),
    "reversed": (lambda x, w: rs.sum(x, axis=1)[::-1] + 1, 1),
    "onto a bias": (onto_bias, 1),
    "two products": (lambda x, w: x @ w + x @ w.T, 2),
    "one term": (lambda x, w: (x[:, :1] @ w[:1]) @ w, 2),
    "read twice": (lambda x, w: (lambda y: y[:, :4] * y[:, 4:])(x @ w), 2),
    "kept": (twice, 2),
    "as an index": (lambda x, w: w[0][rs.max((x > 0).astype("int32"), axis=1)], 2),
    "in place": (in_place, 3),
    "in a loop": (stepwise, 1 + 5),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_launches(name):
    function, launches = LAUNCHES[name]
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(6, 8)).astype("float32"), rng.normal(size=(8, 8)).astype("float32")
    program = rs.jit(function).executor(x, w).program
    arrays = {b.name: rng.normal(size=b.count).astype(b.dtype) for b in program.arguments}
    plan = check_plan(program, arrays, Target("cpu"), tolerance=2e-3)
    assert len(plan.launches) <= launches, plan


def test_the_cpu_keeps_a_costly_epilogue_of_short_rows_in_vectors():
    x = np.random.default_rng(0).normal(size=(5000, 16)).astype("float32")
    program = rs.jit(lambda x: rs.tanh(rs.sum(x, 1))).executor(x).program
    arrays = {b.name: np.resize(x, b.count) for b in program.arguments}
    assert len(check_plan(program, arrays, Target("cpu"), tolerance=1e-5).launches) == 2
    assert len(check_plan(program, arrays, Target("cuda"), tolerance=1e-5).launches) == 1


def test_a_fill_and_an_accumulation_that_number_a_strided_array_differently():
    """The column lies at addresses 3 to 5. Elements 3 to 5 in C order, which straddle two rows, do not."""
    y, x = rs.Buffer("y", 12, "int32"), rs.Buffer("x", 3, "int32").view((3,))
    program = rs.Program([rs.Region(y.view((3, 4))[:, 1], x), rs.Region(y.view((12,))[3:6], x, "add")])
    check_plan(program, {"y": np.zeros((4, 3), np.int32).T, "x": np.int32([1, 2, 3])}, Target("cpu"))
