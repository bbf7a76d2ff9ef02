"""Input past a limit is refused before it costs much, and growth is no worse than linear."""

import itertools
import json
import sys
import tracemalloc

import pytest

import raster as rs
from raster.plan.facts import Target
from raster.plan.planner import make_plan

X = rs.Buffer("x", 4, "int32")
CLEAR = rs.Region(X.view(), 0)


def nested_lookups():
    view = X.view()
    while True:
        view = rs.View(X, (4,), (0,), lookups=[rs.Lookup(view, 1, 4)])


def json_of(commands):
    head, step = rs.Program([CLEAR]).to_json().split('"steps"')[0], json.loads(rs.Program([CLEAR]).to_json())
    return head + '"steps": [' + ",".join([json.dumps(step["steps"][0])] * commands) + "]}"


PAST_A_LIMIT = {
    "limit of 64": lambda: (rs.View, X, itertools.repeat(1), itertools.repeat(1)),
    "nest 5 deep": lambda: (nested_lookups,),
    "limit of 100,000": lambda: (rs.Program, itertools.repeat(CLEAR)),
    "100,000,000 commands": lambda: (rs.Program, [rs.Loop(1, [CLEAR] * 1000)] * 100_000),
    "400,000 commands": lambda: (rs.Program.from_json, json_of(400_000)),
    "64 MiB": lambda: (rs.Program.from_json, " " * (65 << 20)),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_a_refusal_takes_little_memory(message):
    function, *arguments = PAST_A_LIMIT[message]()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            function(*arguments)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def chain(commands, elements=4096, iterations=10):
    def view(k):
        count = elements * (iterations if k in (0, commands) else 1)
        buffer = rs.Buffer(f"t{k}", count, "float32", scratch=0 < k < commands)
        return rs.View(buffer, (elements,), (1,), step=0 if buffer.scratch else elements)

    return [rs.Loop(iterations, [rs.Unary("tanh", view(k + 1), view(k)) for k in range(commands)])]


def layers(commands, elements=4096, iterations=1):
    rows = elements // 64 * iterations
    views = [
        rs.Buffer(f"t{k}", rows * 64, "float32", 0 < k < commands).view(rows, 64) for k in range(commands + 1)
    ]
    weights = rs.Buffer("w", 64 * 64, "float32").view(64, 64)
    return [rs.MatMul(after, before, weights) for before, after in itertools.pairwise(views)]


def regions(commands, elements=4096, iterations=1):
    x, y = (rs.Buffer(name, commands * elements * iterations, "float32").view(commands, -1) for name in "xy")
    return [rs.Region(y[k], x[k * 7 % commands]) for k in range(commands)]


def calls_to_plan(steps):
    """Python calls stand in for time, which a test cannot judge."""
    program, calls = rs.Program(steps), itertools.count()
    sys.setprofile(lambda *event: next(calls))
    try:
        make_plan(program, Target("cuda", processors=132))
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("build", [chain, layers, regions])
def test_planning_grows_with_the_commands_alone(build):
    assert calls_to_plan(build(2000)) < 11 * calls_to_plan(build(200))
    assert calls_to_plan(build(3, 1 << 24, 10_000)) < 3 * calls_to_plan(build(3, 1 << 16))
