"""Every device agrees with the reference on random programs. RASTER_TEST_SEEDS=500:600 picks the seeds."""

import os
from collections import Counter
from math import prod

import numpy as np
import pytest
import random_programs
from harness import FULL, check

import raster as rs
from raster.ir.dtypes import DTYPES
from raster.ir.program import commands_of, views_of

ROUND = len(random_programs.FAMILIES)
START, STOP = map(int, os.environ.get("RASTER_TEST_SEEDS", f"0:{ROUND * (15 if FULL else 2)}").split(":"))


@pytest.mark.parametrize("seed", range(START, STOP), ids=random_programs.name)
def test_random_program(seed, device):
    program, arrays, options = random_programs.case(seed)
    print(program, options)
    check(program, arrays, device, **options)


@pytest.mark.parametrize("seed", range(20 if FULL else 2))
def test_random_chain_of_smooth_ops(seed, device):
    """The other programs keep to whole numbers. Here results round, and fusion may round them less."""
    random = np.random.default_rng(seed)
    shape = (33, 2 + seed, 17)
    x, y = (rs.Buffer(name, prod(shape), "float32") for name in "xy")
    value, steps = x.view(shape), []
    for k in range(5):
        value = value.transpose(random.permutation(3))
        dst = (y if k == 4 else rs.Buffer(f"t{k}", x.count, "float32", scratch=True)).view(value.size)
        if k % 2:
            op = str(random.choice(["add", "multiply", "hypot", "logaddexp"]))
            steps.append(rs.Binary(op, dst, value, x.view(value.size)[::-1]))
        else:
            op = str(random.choice(["tanh", "sin", "sigmoid", "silu", "erf", "softplus", "gelu"]))
            steps.append(rs.Unary(op, dst, value))
        value = dst
    arrays = {"x": random.uniform(-2, 2, shape).astype("float32"), "y": np.zeros(shape, "float32")}
    check(steps, arrays, device)


def features(program, arrays):
    yield from (buffer.dtype.name for buffer in program.buffers)
    yield from ("strided" for array in arrays.values() if not array.flags.c_contiguous)
    pairs = ((x, y) for x in arrays.values() for y in arrays.values() if x is not y)
    yield from ("aliased" for x, y in pairs if np.may_share_memory(x, y))
    for step in program.steps:
        if isinstance(step, rs.Loop):
            yield "parallel" if step.parallel and step.count > 1 else "serial"
            yield "no limit" if step.limit is None else "limit"
        for command in commands_of(step):
            yield from (type(command).__name__, command.accumulate, f"rank {len(command.dst.size)}")
            yield from (type(source).__name__ for source in command.sources)
            yield from ("unique" for lookup in command.dst.lookups if lookup.unique)
        for view in views_of(step):
            yield from (f"nesting {view.nesting}", "empty" if 0 in view.size else "not empty")
            yield from ("backwards" for stride in view.strides if stride < 0)


def test_the_generator_reaches_every_feature():
    seen = Counter(x for seed in range(ROUND * 15) for x in features(*random_programs.case(seed)[:2]))
    wanted = [
        *(dtype.name for dtype in DTYPES),
        *(f"rank {rank}" for rank in range(9)),
        *("Region", "Unary", "Binary", "Select", "MatMul", "Conv2d", "Iota", "float", "int"),
        *("add", "subtract", "multiply", "minimum", "maximum", "unique", "nesting 1", "nesting 2"),
        *("parallel", "serial", "limit", "strided", "aliased", "empty", "backwards"),
    ]
    assert [feature for feature in wanted if not seen[feature]] == []


def test_a_seed_always_gives_the_same_case():
    for seed in range(ROUND):
        first, second = random_programs.case(seed), random_programs.case(seed)
        assert (first.program, first.options) == (second.program, second.options)
        assert all(first.arrays[name].tobytes() == second.arrays[name].tobytes() for name in first.arrays)
