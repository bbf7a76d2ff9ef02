"""Input past a limit is refused before it costs much, and growth is no worse than linear."""

import itertools
import json
import sys
import tracemalloc

import numpy as np
import pytest

import raster as rs
from raster.ir.json_limits import check_counts
from raster.plan.facts import Target
from raster.plan.planner import make_plan
from raster.runtime.kinds import describe
from raster.runtime.staging import blocks_for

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


def listed(item, count):
    return "[" + ",".join([item] * count) + "]"


FLOODS = {
    "empty steps": ("limit of 100,000", lambda: listed("{}", 400_000)),
    "empty commands": ("100,000 commands", lambda: listed(f'{{"commands": {listed("{}", 1000)}}}', 400)),
    "lists": ("limit of 100,000", lambda: listed("[0]", 400_000)),
    "axes": ("limit of 64", lambda: f'[{{"dst": {{"size": {listed("1.5", 400_000)}}}}}]'),
    "lookups": ("limit of 100,000", lambda: f'[{{"dst": {{"lookups": {listed("{}", 400_000)}}}}}]'),
    "nesting": ("nested brackets", lambda: '[{"lookups": ' * 100_000),
    "registered ops": ("limit of 100,000", lambda: listed('{"dst": {}, "definition": {}}', 100_001)),
}


@pytest.mark.parametrize("name", FLOODS)
def test_a_flood_of_json_is_refused_unparsed(name, monkeypatch):
    message, steps = FLOODS[name]
    text = f'{{"format": "raster-program", "version": 1, "buffers": [], "steps": {steps()}}}'
    monkeypatch.delattr(json, "loads")
    with pytest.raises(ValueError, match=message):
        rs.Program.from_json(text)


def test_json_at_every_limit_is_not_taken_for_a_flood():
    odd = rs.Buffer('\\"' + "[{" * 40 + "," * 200_000 + "é\\", 1, "int8").view((1,) * 64)
    program = rs.Program([rs.Region(odd, 0)] * 6)
    assert rs.Program.from_json(program.to_json()) == program
    data = json.loads(rs.Program([CLEAR]).to_json())
    buffers = listed(json.dumps(data["buffers"][0]), 100_001)
    commands = listed(json.dumps(data["steps"][0]), 100_000)
    for steps in commands, f'[{{"commands": []}}, {{"commands": {commands}}}]':
        check_counts(f'{{"buffers": {buffers}, "steps": {steps}}}')


def test_long_json_may_nest_lookups_to_the_limit_and_no_further(monkeypatch):
    view, padding = X.view(), " " * (1 << 20)
    for _ in range(4):
        view = rs.View(X, (4,), (0,), lookups=[rs.Lookup(view, 1, 4)])
    program = rs.Program([rs.Loop(2, [rs.Region(view, 0)])])
    assert rs.Program.from_json(program.to_json() + padding) == program
    data = json.loads(rs.Program([rs.Region(view, 0)]).to_json())
    (step,) = data["steps"]
    step["dst"] = {**step["dst"], "lookups": [{"indices": step["dst"], "stride": 1, "extent": 4}]}
    monkeypatch.delattr(json, "loads")
    with pytest.raises(ValueError, match="lookups 4 deep"):
        rs.Program.from_json(json.dumps(data) + padding)


def test_a_trace_counts_the_commands_in_all_its_loops(monkeypatch):
    @rs.jit
    def endless(x):
        for _ in range(100):
            for i in rs.loop(4):
                x[i] = 0

    monkeypatch.setattr("raster.notation.trace.MAX_COMMANDS", 10)
    with pytest.raises(ValueError, match="past 10 commands"):
        endless.executor(rs.zeros(4))


def calls_in(function, *arguments):
    """Python calls stand in for time, which a test cannot judge."""
    calls = itertools.count()
    sys.setprofile(lambda *event: next(calls))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("entry", [lambda y, k: y, lambda y, k: (y, k / 2, str(k))])
def test_tracing_loops_beside_a_growing_list_grows_with_the_loops_alone(entry):
    def layers(x, count):
        kept = []
        for k in range(count):
            y = rs.empty(x.shape)
            for i in rs.loop(4):
                y[i] = x[i] * 2
            kept.append(entry(y, k))
        return y

    few, many = (calls_in(rs.jit(layers).executor, rs.zeros(4), count) for count in (40, 400))
    assert many < 11 * few


def test_returning_views_of_many_results_grows_with_their_number():
    def results(x, count):
        return [(y := x + k, y[1:]) for k in range(count)]

    few, many = (calls_in(rs.jit(results).executor, rs.zeros(4), count) for count in (40, 400))
    assert many < 11 * few


def test_staging_many_columns_grows_with_their_number():
    def stage(count):
        blocks_for([describe(x) for x in np.zeros((3, count)).T], [True] * count, gpu=True)

    assert calls_in(stage, 1000) < 11 * calls_in(stage, 100)


def test_many_columns_of_a_host_array_are_each_written(device):
    def add(columns):
        for k, column in enumerate(columns):
            column += k

    x = np.zeros((3, 240), np.int32)
    rs.jit(add, device=device)(list(x.T[::2]))
    assert (x[:, ::2] == np.arange(120)).all() and not x[:, 1::2].any()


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


def slices(commands, elements=4096, iterations=1):
    x, t, y = (
        rs.Buffer(n, commands * elements * iterations, "float32", n == "t").view(commands, -1) for n in "xty"
    )
    return [*(rs.Unary("tanh", t[k], x[k]) for k in range(commands)), rs.Region(y, t)]


def calls_to_plan(steps):
    return calls_in(make_plan, rs.Program(steps), Target("cuda", processors=132))


@pytest.mark.parametrize("build", [chain, layers, regions, slices])
def test_planning_grows_with_the_commands_alone(build):
    assert calls_to_plan(build(2000)) < 11 * calls_to_plan(build(200))
    assert calls_to_plan(build(3, 1 << 24, 10_000)) < 3 * calls_to_plan(build(3, 1 << 16))
