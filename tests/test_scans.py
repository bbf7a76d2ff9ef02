"""Elementwise recurrences become scans, and every way to run one gives what the reference gives."""

from dataclasses import replace

import corpus
import numpy as np
import pytest
from harness import FULL, check
from node_interpreter import check_plan
from scan_cases import FORMS, arrays_for, random_loop, rows, running, view

import raster as rs
from raster.codegen.gpu import launch as gpu_launch
from raster.devices.registry import open_device
from raster.ir.program import as_program
from raster.plan.facts import Options, Target
from raster.plan.planner import make_plan
from raster.plan.scans import choices, schedules
from raster.plan.scans.node import Scan

CUDA = Target("cuda", processors=132, subgroup=32)
TARGETS = [CUDA, replace(CUDA, kind="vulkan", subgroup=8), Target("cpu", processors=4)]
SHAPES = [((37, 12), 0), ((5, 143), 1), ((3, 40, 6), 1), ((288,), 0), ((9, 64), 1), ((131, 7), 0)]


def pieces(plan):
    return [piece for launch in plan.distinct_launches() for piece in launch.pieces]


def distinct_choices(program, target):
    plans = {str(make_plan(program, target, options=Options(choice=n))): n for n in reversed(range(10))}
    return sorted(plans.values())


@pytest.fixture
def target(device, monkeypatch):
    """With small tiles and blocks, so that small loops have several."""
    if device == "reference":
        pytest.skip("it has no schedules")
    monkeypatch.setattr(schedules, "_THREADS", 2 * open_device(device).target.subgroup)
    monkeypatch.setattr(schedules, "_SWEPT", 32)
    monkeypatch.setattr(schedules, "_MOST_HELD", 32)
    monkeypatch.setattr(choices, "_CPU_BLOCK", 8)
    return open_device(device).target


@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_plan_a_scan_keeps_its_meaning(form):
    for number, (shape, axis) in list(enumerate(SHAPES))[:: 1 if FULL else 2]:
        program, target = as_program(FORMS[form](shape, axis)), TARGETS[number % 3]
        assert len(make_plan(program, target).launches) == 1
        for choice in distinct_choices(program, target)[:: 1 if FULL else 2]:
            check_plan(program, arrays_for(program), target, choice=choice)


def test_random_elementwise_loops_keep_their_meaning():
    scans, total = 0, 2000 if FULL else 150
    for seed in range(total):
        program = random_loop(np.random.default_rng(seed))
        plan = check_plan(program, arrays_for(program, seed), TARGETS[seed % 3], choice=seed % 5)
        scans += any(isinstance(node, Scan) for node, _ in pieces(plan))
    assert scans > total // 4


@pytest.mark.parametrize("form", FORMS)
def test_every_candidate_on_ragged_sizes(form, device, target):
    number = list(FORMS).index(form)
    for shape, axis in SHAPES[number % 2 :: 2] if FULL else [SHAPES[number % len(SHAPES)]]:
        program = as_program(FORMS[form](shape, axis))
        every = distinct_choices(program, target)
        for choice in every if FULL else every[number % 2 :: 2] or every:
            check(program, arrays_for(program), device, choice=choice)


@pytest.mark.parametrize(
    "form, patience", [("sum", 256), ("exclusive", 256), ("backwards", 1), ("in_place", 1)]
)
def test_tiles_of_long_lines_run_side_by_side(form, patience, device, target, monkeypatch):
    """With a patience of 1, most tiles give up waiting and are repaired."""
    if device == "cpu":
        pytest.skip("this schedule is for GPUs")
    monkeypatch.setattr(schedules, "_PATIENCE", patience)
    monkeypatch.setattr(choices, "_blocks", lambda *arguments, needed: [])
    program = as_program(FORMS[form]((2, 18 * target.subgroup**2 + 1001), 1))
    deterministic = patience == 1
    scan, sweep = pieces(make_plan(program, target, options=Options(deterministic)))[1]
    assert sweep.tiles(scan) > sweep.link.band
    check(program, arrays_for(program), device, deterministic=deterministic)


@pytest.mark.parametrize("shape, axis", [((2, 301), 1), ((9, 8), 0)])
def test_with_64_bit_indices(shape, axis, device, target, monkeypatch):
    monkeypatch.setattr(gpu_launch, "_NARROW", 0)
    program = as_program(running(shape, axis, "int32"))
    check(program, arrays_for(program), device)


def test_a_crowd_of_walking_threads(device, target, monkeypatch):
    monkeypatch.setattr(schedules, "_CROWD", 64)
    program = as_program(running((5, 37, 41), 1, "int16"))
    check(program, arrays_for(program), device)


def test_a_long_sum_gives_the_same_bits_on_every_run(device):
    x = np.random.default_rng(0).standard_normal(300_001 if device != "reference" else 301).astype("f")
    executor = rs.Executor(running(x.shape, 0), device=device, deterministic=True)
    results = [np.empty_like(x) for _ in range(3)]
    for y in results:
        executor(x=x, y=y, h=np.zeros(1, "f"))
    assert len({y.tobytes() for y in results}) == 1
    np.testing.assert_allclose(results[0], np.cumsum(x, dtype="d"), atol=2e-2)


def test_a_state_that_is_only_handed_on_keeps_its_bits(device):
    x, y = (rows(view(name, (9, 4), "float16"), 0) for name in "xy")
    h = view("h", (4,), "float16")
    program = as_program(rs.Loop(9, [rs.Region(y, h), rs.Region(h, x)]))
    arrays = arrays_for(program) | {"x": np.arange(0x7C01, 0x7C25, dtype="u2").view("e")}
    check(program, arrays, device)


@pytest.mark.parametrize("shift", [0, 1, 4, 5, -4])
def test_arguments_that_share_memory_still_see_each_other(shift):
    memory = np.arange(64, dtype="i4")
    arrays = {"x": memory[8:48], "y": memory[8 + shift : 48 + shift], "h": np.zeros(4, "i4")}
    for target in TARGETS:
        plan = check_plan(as_program(running((10, 4), 0, "int32")), arrays, target)
        assert isinstance(pieces(plan)[0].node, Scan) == (shift % 4 == 0 and shift >= 0)


def test_points_that_read_their_neighbours_are_no_scan():
    y = view("y", (9, 12), "int32")
    step = rs.Binary("add", rows(y[:, 1:], 0, 1), rows(y[:, 1:], 0), rows(y[:, :-1], 0))
    program = as_program(rs.Loop(8, [step]))
    assert not any(
        isinstance(node, Scan) for node, _ in pieces(check_plan(program, arrays_for(program), CUDA))
    )


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.kind)
@pytest.mark.parametrize("shape, axis", [((1024, 65536), 0), ((8192, 8192), 1)])
def test_a_cumulative_sum_is_one_launch_with_no_scratch(shape, axis, target):
    x = np.broadcast_to(np.float16(0), shape)
    program = rs.jit(lambda x: rs.cumulative_sum(x, axis=axis)).executor(x).program
    plan = make_plan(program, target)
    assert (len(plan.launches), plan.scratch_bytes) == (1, 0)


def overwriting_its_terms(x, w):
    terms = x[:, ::-1] * w
    rs.cumulative_sum(terms, axis=1, dtype=x.dtype, out=x)


def changing_a_factor_first(x, w):
    terms = x * w
    w[...] = 7
    return rs.cumulative_sum(terms, axis=1)


def reading_its_terms_again(x, w):
    terms = x * w
    return rs.cumulative_sum(terms, axis=1), rs.cumulative_prod(terms, axis=0)


PROLOGUES = {  # and whether the terms go through scratch
    "along rows": (lambda x, w: rs.cumulative_sum(x * w, axis=1), False),
    "down columns": (lambda x, w: rs.cumulative_prod(x - w, axis=0), False),
    "of a mask": (lambda x, w: rs.cumulative_sum(x > w, axis=1), False),
    "backwards": (lambda x, w: rs.cumulative_sum((x + w)[::-1, ::-1], axis=1), False),
    "with positions": (lambda x, w: rs.cumulative_sum((x + rs.arange(40)).reshape(3, 4, 40), axis=1), False),
    "after an initial": (lambda x, w: rs.cumulative_sum(x * w, axis=1, include_initial=True), False),
    "across the rows of a broadcast": (lambda x, w: rs.cumulative_sum((x * w).reshape(-1)), True),
    "of some terms": (lambda x, w: rs.cumulative_sum((x * w)[:, 1:], axis=1), True),
    "in place": (overwriting_its_terms, True),
    "of a factor since changed": (changing_a_factor_first, True),
    "read twice": (reading_its_terms_again, True),
}


@pytest.mark.parametrize("name", PROLOGUES)
def test_a_running_fold_computes_its_own_terms_where_that_is_safe(name, device):
    function, through_scratch = PROLOGUES[name]
    program = rs.jit(function).executor(np.zeros((12, 40), "i4"), np.zeros(40, "i4")).program
    assert bool(make_plan(program, CUDA).scratch_bytes) == through_scratch
    for target in TARGETS if device == "reference" else ():
        for choice in distinct_choices(program, target):
            check_plan(program, arrays_for(program), target, choice=choice)
    check(program, arrays_for(program), device)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.kind)
def test_one_long_line_is_shared_out(target):
    plan = make_plan(as_program(running((1 << 27,), 0)), target)
    share = [s.units(node) if target.kind == "cpu" else s.groups(node) for node, s in pieces(plan)]
    assert len(plan.launches) <= 4 and max(share) > 1000


@corpus.needs_corpus
@pytest.mark.parametrize("name", [name for name in corpus.NAMES if name.startswith("cum")])
def test_mnn_s_running_folds_are_scans(name):
    for target in TARGETS:
        plan = make_plan(corpus.load(name).program, target)
        assert all(stage.count == 1 for stage in plan.stages)
        assert sum(isinstance(node, Scan) for node, _ in pieces(plan)) == 1
