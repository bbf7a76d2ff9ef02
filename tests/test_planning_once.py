"""Planning saves work by sharing expressions and answers. That must never show in a plan."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import prod
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
from node_interpreter import check_plan

import raster as rs
from raster.codegen.generate import generate
from raster.ir import bounds
from raster.plan import interning
from raster.plan.alike import OnceForAlike
from raster.plan.facts import Target
from raster.plan.loops import hoisting, liveness
from raster.plan.nodes import Expr, Index
from raster.plan.planner import make_plan
from raster.plan.products import choices

H100 = Target("cuda", processors=132, capability=90, most_shared_bytes=227 << 10)


def view(name, *shape, dtype="float32", scratch=False):
    return rs.Buffer(name, prod(shape), dtype, scratch).view(shape)


def convolution(k, dtype):
    y, x = view(f"y{k}", 4, 64, 28, 28, dtype=dtype), view(f"x{k}", 4, 38, 28, 28, dtype=dtype)
    return rs.Conv2d(y, x, view(f"w{k}", 64, 38, 3, 3, dtype=dtype), padding=(1, 1))


def product(k, dtype, m=256, n=256, terms=256):
    a, b = view(f"a{k}", m, terms, dtype=dtype), view(f"b{k}", terms, n, dtype=dtype)
    return rs.MatMul(view(f"y{k}", m, n, dtype=dtype), a, b)


def long_product(k, dtype):
    return product(k, dtype, m=2, n=2, terms=70_001)


def gathered_product(k, dtype):
    expert = rs.Lookup(view(f"ids{k}", 2, 1, 1, dtype="int32"), 256 * 256, 4)
    b = rs.View(rs.Buffer(f"b{k}", 4 * 256 * 256, dtype), (2, 256, 256), (0, 256, 1), lookups=[expert])
    return rs.MatMul(view(f"y{k}", 2, 256, 256, dtype=dtype), view(f"a{k}", 2, 256, 256, dtype=dtype), b)


def kernels(steps):
    plan = make_plan(rs.Program(steps), H100)
    return [generate(launch, plan.arena, H100) for launch in plan.distinct_launches()]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layer", [convolution, product, long_product, gathered_product])
def test_a_repeated_layer_gets_the_kernels_that_it_would_get_by_itself(layer, dtype, monkeypatch):
    steps = [layer(k, dtype) for k in range(3)]
    copied = kernels(steps)
    for module in "planner", "schedule":
        monkeypatch.setattr(f"raster.plan.{module}.OnceForAlike", lambda function: function)
    assert copied == kernels(steps)


def test_repeated_layers_are_staged_once_and_keep_their_own_arrays(monkeypatch):
    staged, stages = [], choices.stages
    monkeypatch.setattr(choices, "stages", lambda node, target: staged.append(node) or stages(node, target))
    program, rng = rs.Program([long_product(k, "float32") for k in range(3)]), np.random.default_rng(0)
    arrays = {x.name: rng.integers(-3, 4, x.count).astype(x.dtype) for x in program.arguments}
    assert "partial folds" in str(check_plan(program, arrays, H100))
    assert len(staged) == 1


def test_an_answer_that_cannot_be_taken_apart_is_not_shared():
    plan = make_plan(rs.Program([product(k, "float32") for k in range(2)]), H100)
    nodes = [piece.node for launch in plan.distinct_launches() for piece in launch.pieces]
    ask = OnceForAlike(lambda node: (1, SimpleNamespace(store=node.store)))
    assert [ask(node)[1].store.storage.name for node in nodes] == ["y0", "y1"]


def test_threads_that_build_an_expression_at_once_get_one_object():
    """Passes find a part of a node by identity, and would silently miss an equal copy."""
    both = Barrier(2)

    @dataclass(frozen=True, eq=False)
    class Slow(Expr):
        number: int

        def __post_init__(self):
            both.wait(30)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(Slow, [7, 7])
    assert first is second


def test_an_expression_is_forgotten_with_its_last_user():
    before = len(interning._instances)
    index = Index(-12345, (), 0)
    assert Index(-12345, (), 0) is index
    del index
    assert len(interning._instances) <= before


def test_scratch_is_proved_whole_once_for_all_its_readers(monkeypatch):
    proofs, covers = [], liveness.covers
    monkeypatch.setattr(liveness, "covers", lambda *asked: proofs.append(asked) or covers(*asked))
    rows = view("rows", 8, 4, scratch=True)
    writers = [rs.Region(rows[k], view("x", 4)) for k in range(8)]
    readers = [rs.Region(view(f"y{k}", 8, 4), rows) for k in range(50)]
    make_plan(rs.Program([rs.Loop(3, writers + readers)]), H100)
    assert 0 < len(proofs) <= 2


def test_planning_a_float16_product_does_not_import_bfloat16():
    script = """
import sys
import raster as rs
from raster.plan.facts import Target
from raster.plan.planner import make_plan
y, a, b = (rs.Buffer(name, 1001 * 1001, "float16").view(1001, 1001) for name in "yab")
plan = make_plan(rs.Program([rs.MatMul(y, a, b)]), Target("cuda", capability=80))
assert "aligned copy" in str(plan) and "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_hoisting_records_the_state_once_for_each_product(monkeypatch):
    spilt, spill = [], hoisting.spill
    monkeypatch.setattr(hoisting, "spill", lambda *arguments: spilt.append(arguments) or spill(*arguments))
    h, rng = view("h", 8, 8), np.random.default_rng(0)
    rows = [rs.View(rs.Buffer(f"y{k}", 3 * 64, "float32"), (8, 8), (8, 1), step=64) for k in range(12)]
    body = [rs.Binary("add", h, h.T, 1), *(rs.MatMul(row, h, view("w", 8, 8)) for row in rows)]
    program = rs.Program([rs.Loop(3, body)])
    arrays = {x.name: rng.integers(-3, 4, x.count).astype(x.dtype) for x in program.arguments}
    check_plan(program, arrays, H100)
    assert len(spilt) == len(rows)


def test_indices_that_nested_lookups_share_are_proved_once(monkeypatch):
    proved, reach = [], bounds.reach
    monkeypatch.setattr(bounds, "reach", lambda box, iterations: proved.append(box) or reach(box, iterations))
    table = rs.Buffer("table", 100, "int32")
    level = [rs.View(table, (), (), k) for k in range(8)]
    for _ in range(4):
        lookups = [rs.Lookup(indices, 1, 2) for indices in level]
        level = [rs.View(table, (), (), k, lookups=lookups) for k in range(8)]
    rs.Program([rs.Region(view("y", 1), level[0])])
    assert len(proved) == 2 + 4 * 8
