"""Ten times the work costs no more than about ten times as much, and length alone breaks nothing.

Python calls stand in for time, which a test cannot judge.
"""

import itertools
import sys

import numpy as np
import pytest

import raster as rs
from raster.codegen.generate import generate
from raster.plan.facts import Target
from raster.plan.planner import make_plan
from raster.runtime.aliasing import placements
from raster.runtime.operands import host_operand


def calls_of(function, *arguments):
    calls = itertools.count()
    sys.setprofile(lambda *event: next(calls))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("writers", [0, 1, 1000])
def test_the_columns_of_one_array_as_separate_arguments(writers):
    def calls(count):
        columns = list(map(host_operand, np.zeros((4, count)).T))
        return calls_of(placements, columns, [k < writers for k in range(count)])

    assert calls(500) < 11 * calls(50)


def test_tracing_many_results_and_captured_arrays():
    def calls(count):
        tables = [np.full(2, k) for k in range(count)]
        function = rs.jit(lambda x: [x + table for table in tables], device="reference")
        return calls_of(function.executor, np.zeros(2))

    calls(2)  # the first call imports the planner
    assert calls(500) < 12 * calls(50)


@pytest.mark.parametrize("length", [390, 600])
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_loop_body_that_is_one_long_chain(kind, length):
    views = [rs.Buffer(f"t{k}", 4, "float32", scratch=k > 0).view() for k in range(length)]
    body = [rs.Unary("tanh", after, before) for before, after in itertools.pairwise([*views, views[0]])]
    target = Target(kind, max_words=1 << 16) if kind == "cpu" else Target(kind)
    plan = make_plan(rs.Program([rs.Loop(10, body)]), target)
    assert plan.launches and all(generate(x, plan.arena, target).source for x in plan.distinct_launches())
