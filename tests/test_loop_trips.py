"""Some Vulkan drivers silently end a thread's loops after 65,535 trips, and those inside an op count too."""

import re

import numpy as np
import pytest

from raster.codegen import scalars
from raster.ir.dtypes import FLOAT32, FLOAT64, INT32, UINT64
from raster.ir.ops import OPS, signature
from raster.plan.exprs import apply, constant, loop_trips
from raster.plan.facts import Target


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, INT32, UINT64], ids=str)
def test_the_planner_knows_which_ops_hold_a_loop(dtype):
    def loops(code):
        return len(re.findall(r"\b(?:for|while) *\(", scalars.library(Target("vulkan"), code)))

    for name, op in OPS.items():
        try:
            is_primitive = not op.define and signature(name, (dtype,) * op.arity, dtype)[0] == dtype
        except TypeError:
            continue
        if is_primitive:
            counted = loop_trips([apply(name, *[constant(1, dtype)] * op.arity)])
            assert loops(scalars.apply(name, dtype, ["a"] * op.arity)) - loops("") == bool(counted), name


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("op", ["fmod", "remainder", "floor_divide"])
def test_the_longest_division_is_within_its_bound(op, dtype):
    """A trip takes as many bits of the exponents' gap as the significand leaves spare."""
    limits, one = np.finfo(dtype), constant(1, dtype)
    gap = np.frexp(limits.max)[1] - np.frexp(limits.smallest_subnormal)[1]
    assert gap / (limits.bits - 1 - limits.nmant) < loop_trips([apply(op, one, one)])
