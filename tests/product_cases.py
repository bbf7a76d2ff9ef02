"""Products for the tests of every product kernel, and a check that forces each schedule of a kind."""

from math import prod

import numpy as np
import pytest
from harness import FULL, check

import raster as rs
from raster.bench.setting import is_gpu
from raster.devices.registry import open_device
from raster.ir.program import as_program
from raster.plan.facts import Options
from raster.plan.planner import make_plan

_MOST_CHOICES = 16


def view(name, shape, dtype, scratch=False):
    return rs.Buffer(name, max(prod(shape), 1), dtype, scratch).view(shape)


def matrices(name, shape, dtype, transposed=False):
    """A batch of matrices that lie by rows, or by columns."""
    if not transposed:
        return view(name, shape, dtype)
    *batch, rows, columns = shape
    return view(name, (*batch, columns, rows), dtype).transpose((*range(len(batch)), -1, -2))


def product(dtype, m, k, n, batch=(), transposed="", into=None, bias=False, accumulate=None):
    """`transposed` names those of "a", "b" and "y" that lie by columns."""
    a = matrices("a", (*batch, m, k), dtype, "a" in transposed)
    b = matrices("b", (*batch, k, n), dtype, "b" in transposed)
    y = matrices("y", (*batch, m, n), into or dtype, "y" in transposed)
    return rs.MatMul(y, a, b, bias=view("bias", (n,), dtype) if bias else None, accumulate=accumulate)


def gathered(dtype, count, m, k, n, choices, bounds="raise"):
    """`y[i] = a[i] @ b[ids[i]]`."""
    lookup = rs.Lookup(view("ids", (count, 1, 1), "int32"), stride=k * n, extent=choices, bounds=bounds)
    b = rs.View(rs.Buffer("b", choices * k * n, dtype), (count, k, n), (0, n, 1), lookups=[lookup])
    return rs.MatMul(view("y", (count, m, n), dtype), view("a", (count, m, k), dtype), b)


def around(*edges):
    """The sizes at and next to each edge."""
    return sorted({size for edge in edges for size in (edge - 1, edge, edge + 1) if size > 0})


def leave_to_real_gpus(device):
    """Skip on a driver that runs on the CPU, which takes about a second to compile each product kernel."""
    if not is_gpu(device):
        pytest.skip("only a real GPU takes the whole sweep")


def inputs(program, **given):
    """Small whole numbers, whose sums are exact in any order, so that one lost term shows."""
    rng, arguments = np.random.default_rng(1), as_program(program).arguments
    return {b.name: rng.integers(-3, 4, b.count).astype(b.dtype) for b in arguments} | given


def choices_of(program, target, kind):
    """One forced choice for each distinct plan that has a schedule of `kind`, a class or a tuple of them."""
    found = {}
    for choice in range(_MOST_CHOICES):
        plan = make_plan(as_program(program), target, options=Options(choice=choice))
        schedules = (piece.schedule for launch in plan.distinct_launches() for piece in launch.pieces)
        found.setdefault(tuple(schedule for schedule in schedules if isinstance(schedule, kind)), choice)
    return [choice for schedules, choice in found.items() if schedules]


def check_candidates(program, device, kind, arrays=None, sample=0, **options):
    """Check each candidate of `kind` against the reference: in the default suite, only number `sample`."""
    choices = choices_of(program, open_device(device).target, kind)
    assert choices, f"no candidate is a {kind}"
    for choice in choices if FULL else [choices[sample % len(choices)]]:
        check(program, arrays or inputs(program), device, choice=choice, **options)
