"""Ten times the work costs no more than about ten times as much, and length alone breaks nothing.

Python calls stand in for time, which a test cannot judge.
"""

import itertools
import sys

import numpy as np
import pytest

import raster as rs
from raster.runtime.operands import host_operand, placements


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
