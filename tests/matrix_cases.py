"""Products of aligned matrices, for the kernels that need them. Small whole numbers keep every sum exact."""

from typing import NamedTuple

import numpy as np
from harness import assert_matches, raises_index_error

import raster as rs
from raster import reference
from raster.ir.program import as_program
from raster.plan.facts import Options, Target
from raster.plan.planner import make_plan
from raster.runtime.prepared import forced_choice

H100 = Target(
    "cuda",
    processors=132,
    features=Target.features | {"cublas"},
    capability=90,
    most_shared_bytes=227 << 10,
)
MOST_CANDIDATES = 40


class Case(NamedTuple):
    steps: object
    given: dict = {}  # noqa: RUF012 - the arrays that are not random


def matrices(name, dtype, *shape, transposed=False, pad=8):
    """A view whose lines are padded to a multiple of `pad` elements, with a margin around it all."""
    *batch, rows, columns = shape
    lines, line = (columns, rows) if transposed else (rows, columns)
    pitch = -(-line // pad) * pad
    apart = [(lines + 1) * pitch * int(np.prod(batch[k + 1 :])) for k in range(len(batch))]
    buffer = rs.Buffer(name, int(np.prod(batch)) * (lines + 1) * pitch + 128, dtype)
    return rs.View(buffer, shape, (*apart, *((1, pitch) if transposed else (pitch, 1))), 64)


def plain(dtype, batch, m, k, n, turned="", result=None, **options):
    """`turned` names those of a, b and c that are column-major."""
    a = matrices("a", dtype, *batch, m, k, transposed="a" in turned)
    b = matrices("b", dtype, *batch, k, n, transposed="b" in turned)
    c = matrices("c", result or dtype, *batch, m, n, transposed="c" in turned)
    return rs.MatMul(c, a, b, **options)


def first_kernels(steps, target=H100):
    plan = make_plan(as_program(steps), target)
    return [launch.pieces[0].schedule.kernel for launch in plan.distinct_launches()]


def plans_with(kernel, steps, target):
    """For each distinct schedule of that kernel, the forced choice that reaches it and the plan."""
    found = {}
    for choice in range(MOST_CANDIDATES):
        plan = make_plan(as_program(steps), target, None, Options(choice=choice))
        pieces = [launch.pieces[0] for launch in plan.distinct_launches()]
        described = tuple(schedule.describe(node) for node, schedule in pieces if schedule.kernel == kernel)
        if described:
            found.setdefault(described, (choice, plan))
    return list(found.values())


def check_exactly(case, choices, kernel, **options):
    """Run on the GPU under each forced choice, and compare whole buffers with the reference."""
    program, rng = as_program(case.steps), np.random.default_rng(0)
    arrays = {x.name: rng.integers(-3, 4, x.count).astype(x.dtype) for x in program.arguments} | case.given
    expected = {name: array.copy() for name, array in arrays.items()}
    faults = raises_index_error(lambda: reference.run(program, expected))
    for choice in choices:
        tensors = {name: rs.to_device(array, "cuda") for name, array in arrays.items()}
        with forced_choice(choice):
            executor = rs.Executor(program, "cuda", **options)
            assert raises_index_error(lambda: (executor(**tensors), rs.synchronize())) == faults  # noqa: B023
        assert f". {kernel}:" in str(executor.plan)
        for name, tensor in tensors.items():
            assert_matches(tensor.numpy(), expected[name], 0, f"{name!r} after {executor.plan}")
