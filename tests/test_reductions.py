"""Folds, row chains and scatters under every candidate schedule, around the edges of their teams."""

import math

import numpy as np
import pytest
from harness import FULL, check
from node_interpreter import check_plan

import raster as rs
from raster.codegen.generate import generate
from raster.devices.registry import open_device
from raster.plan.facts import Options, Target
from raster.plan.folds import choices as folds
from raster.plan.planner import make_plan
from raster.plan.scatters import slabs
from raster.plan.schedule import candidates

HOPPER = Target("cuda", processors=132, capability=90, most_shared_bytes=227 << 10)
AMPERE = Target("cuda", processors=108, capability=80, most_shared_bytes=163 << 10)
VULKAN, CPU = Target("vulkan", processors=132), Target("cpu", processors=4)
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "float64": 1e-11}


def values(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    if dtype in TOLERANCE:
        return rng.uniform(-1, 1, shape).astype(dtype)
    return rng.integers(-100, 100, shape).astype(dtype)


def indices(count, extent, strays=0):
    return np.random.default_rng(1).integers(-extent, extent + strays, count).astype("int32")


def layer_norm(x, scale, shift):
    wide = x.astype("float32")
    centred = wide - rs.mean(wide, axis=-1, keepdims=True)
    variance = rs.mean(centred * centred, axis=-1, keepdims=True)
    return (centred * rs.rsqrt(variance + 1e-5) * scale + shift).astype(x.dtype)


def log_sum_exp(x):
    top = rs.max(x, axis=1, keepdims=True)
    return top + rs.log(rs.sum(rs.exp(x - top), axis=1, keepdims=True))


def folding(function, shape, dtype, axis):
    return lambda x: function(x, axis), [values(shape, dtype)]


def scattering(op, dtype, width, rows=9, count=150, **options):
    def function(y, ids, x):
        rs.scatter(y, ids, x, accumulate=op, **options)

    x = values((count, width), dtype)
    x = (1 + x / 8).astype(dtype) if op == "multiply" and dtype in TOLERANCE else x
    return function, [values((rows, width), dtype, 2), indices(count, rows), x]


FOLDS = {
    "rows": folding(rs.sum, (5, 4100), "float32", 1),
    "columns": folding(rs.sum, (131, 34), "float32", 0),
    "all, in stages": folding(rs.max, (70001,), "int16", None),
    "around a kept axis": folding(rs.sum, (9, 7, 72), "uint8", (0, 2)),
    "a gathered bag": (
        lambda x, ids: rs.mean(x[ids], 1),
        [values((50, 24), "float32"), indices((13, 21), 50, 1)],
    ),
}
MORE_FOLDS = {
    "narrow columns": folding(rs.sum, (1031, 40), "float16", 0),
    "odd rows": folding(rs.min, (33, 257), "bfloat16", 1),
    "short rows": folding(rs.sum, (2052, 3), "float32", 1),
    "few columns": folding(rs.sum, (6000, 3), "float64", 0),
    "odd columns": folding(rs.max, (300, 67), "int64", 0),
    "columns, in stages": folding(rs.sum, (9001, 32), "int32", 0),
    "between kept axes": folding(rs.prod, (5, 130, 12), "uint32", 1),
    "truths": folding(rs.min, (40, 272), "bool", 1),
    "backwards": (lambda x: rs.sum(x[::-1, 1:][:, ::-1], 1), [values((7, 1025), "float32")]),
    "two operands": (
        lambda x, y: rs.sum(x * y.T, 1),
        [values((70, 96), "float32"), values((96, 70), "int8")],
    ),
}
CHAINS = {
    "softmax": (rs.softmax, [values((11, 1000), "float16")]),
    "layer norm": (layer_norm, [values(s, "float16", k) for k, s in enumerate([(3, 5, 264), 264, 264])]),
    "softmax of columns": (lambda x: rs.softmax(x, 0), [values((37, 44), "float32")]),
    "rows past the registers": (rs.softmax, [values((3, 36_004), "float32")]),
    "argmax": (lambda x: rs.argmax(x, 1), [values((19, 301), "int32")]),
}
MORE_CHAINS = {
    "long rows": (rs.softmax, [values((2, 20000), "float32")]),
    "long odd rows": (
        layer_norm,
        [values(s, "float16", k) for k, s in enumerate([(2, 33_001), 33_001, 33_001])],
    ),
    "long log-sum-exp": (log_sum_exp, [values((2, 35_000), "float64")]),
    "short rows": (rs.softmax, [values((600, 3), "float64")]),
    "short odd rows": (rs.softmax, [values((9000, 49), "float16")]),
    "short odd positions": (lambda x: rs.argmin(x, 1), [values((9000, 21), "float16")]),
    "two axes": (lambda x: rs.softmax(x, (0, 2)), [values((6, 5, 28), "float32")]),
    "all axes": (lambda x: x - rs.mean(x), [values((9, 31), "float32")]),
    "log-sum-exp": (log_sum_exp, [values((70, 129), "float32")]),
    "transposed result": (lambda x: rs.softmax(x).T.copy(), [values((24, 40), "float32")]),
    "gathered rows": (lambda x, ids: rs.softmax(x[ids]), [values((9, 72), "float32"), indices(20, 9, 1)]),
}
SCATTERS = {
    "add": scattering("add", "float32", 36),
    "signed minimum": scattering("minimum", "int64", 6, bounds="skip"),
}
MORE_SCATTERS = {
    f"{op} of {dtype}": scattering(op, dtype, 30)
    for op in (None, "add", "subtract", "multiply", "minimum", "maximum")
    for dtype in ("int8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64")
}
QUICK = FOLDS | CHAINS | SCATTERS
CASES = QUICK | MORE_FOLDS | {f"chain of {k}": v for k, v in MORE_CHAINS.items()} | MORE_SCATTERS


def traced(function, inputs):
    """The program of a call, arrays for it, and a tolerance."""
    program = rs.jit(lambda *arrays: function(*arrays)).executor(*inputs).program
    given = {f"args[{number}]": x.flatten() for number, x in enumerate(inputs)}
    arrays = {b.name: given.get(b.name, np.zeros(b.count, b.dtype)) for b in program.arguments}
    assert given.keys() & arrays.keys()
    return program, arrays, max(TOLERANCE.get(x.dtype.name, 0) for x in arrays.values())


def choices(program, target):
    nodes = (node for launch in make_plan(program, target).distinct_launches() for node, _ in launch.pieces)
    return range(max(len(set(candidates(node, target))) for node in nodes))


@pytest.mark.parametrize("name", CASES)
def test_plan(name):
    program, arrays, tolerance = traced(*CASES[name])
    check_plan(program, arrays, HOPPER, tolerance=tolerance)


@pytest.mark.parametrize("name", CASES if FULL else QUICK)
def test_every_candidate(name, device):
    if device == "reference":
        pytest.skip("it has no schedules")
    program, arrays, tolerance = traced(*CASES[name])
    target = open_device(device).target
    for choice in choices(program, target) if FULL or device != "cpu" else [0]:
        check(program, arrays, device, tolerance=tolerance, choice=choice)


@pytest.mark.parametrize("name", CASES if FULL else QUICK)
def test_compiles_for_cuda(name):
    nvrtc = pytest.importorskip("raster.devices.cuda.nvrtc")
    plan = make_plan(traced(*CASES[name])[0], HOPPER, options=Options(choice=name in SCATTERS))
    for launch in plan.distinct_launches():
        assert nvrtc.compile_cubin(generate(launch, plan.arena, HOPPER).source, 90)


@pytest.mark.parametrize("target", [HOPPER, AMPERE, CPU], ids=["sm_90", "sm_80", "cpu"])
@pytest.mark.parametrize("name", CHAINS | MORE_CHAINS)
def test_a_chain_is_one_launch_that_reads_once(name, target):
    program, _, _ = traced(*(CHAINS | MORE_CHAINS)[name])
    plan = make_plan(program, target)
    ((node, schedule),) = (piece for launch in plan.launches for piece in launch.pieces)
    assert schedule.kernel == "rows" and plan.scratch_bytes == 0
    assert len(node.reads) == len({read.storage for read in node.reads})


@pytest.mark.parametrize(
    ("target", "longest"), [(HOPPER, 720_896), (AMPERE, 73_728), (VULKAN, 40_960), (CPU, 262_144)]
)
def test_the_longest_float32_row_that_is_read_once(target, longest):
    plans = (
        make_plan(traced(rs.softmax, [np.zeros((2, n), "float32")])[0], target)
        for n in (longest, longest + 4)
    )
    assert [len(plan.launches) == 1 for plan in plans] == [True, False]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("length", [9, 21, 49, 197, 577])
def test_many_odd_rows_give_each_thread_several_terms(length, dtype):
    program = rs.jit(rs.softmax).executor(np.zeros((1 << 18, length), dtype)).program
    ((_, schedule),) = next(make_plan(program, HOPPER).distinct_launches()).pieces
    assert schedule.unroll >= 3


def test_the_longest_rows_of_a_cluster(device):
    if device != "cuda":
        pytest.skip("only CUDA has clusters")
    for length in (131_072, 200_001, 400_000):
        program, arrays, tolerance = traced(
            lambda x: x.shape[1] * rs.softmax(x), [values((3, length), "float32")]
        )
        check(program, arrays, device, tolerance=tolerance)


def test_a_rows_divisor_may_be_any_number():
    extremes = np.array([0, -0.0, 1e-39, 1e-30, 7, -3e38, np.inf, np.nan], "bfloat16")
    with np.errstate(invalid="ignore"):
        x = extremes[:, None] * np.array([1, 0.5, 0, -0.25, 0.75], "bfloat16")
    program, arrays, _ = traced(lambda x: x / rs.max(abs(x), 1, keepdims=True), [x])
    assert len(check_plan(program, arrays, HOPPER, tolerance=0).launches) == 1


def awkward_terms(dtype, rows):
    """Sizes over many binades; and rows that get only zeros of either sign, infinities or a NaN."""
    function, (y, ids, x) = scattering("add", dtype, 4, rows, count=3000)
    x *= (2.0 ** np.random.default_rng(3).integers(-12, 1, x.shape)).astype(dtype)
    ids = 3 + ids % 5
    ids[:6], y[:2] = [0, 0, 1, 1, 2, 2], -0.0
    x[:4] = [[-0.0, 0, 1, 3], [-0.0, -0.0, -1, 5], [np.inf, np.inf, np.nan, -np.inf], [1, -np.inf, 1, 1]]
    return traced(function, [y, ids, x])


@pytest.mark.parametrize(("dtype", "rows"), [("float32", 9), ("float64", 9), ("bfloat16", 300_000)])
def test_a_deterministic_sum_is_parallel_and_ignores_order(dtype, rows, device):
    program, arrays, tolerance = awkward_terms(dtype, rows)
    plan = check_plan(program, arrays, HOPPER, tolerance=tolerance, deterministic=True)
    assert all(node.is_map for launch in plan.launches for node, _ in launch.pieces)
    if device in ("reference", "cpu") or (rows > 9 and not FULL):
        return
    forwards = check(program, arrays, device, tolerance=tolerance, deterministic=True)["args[0]"]
    assert np.signbit(forwards[:4]).tolist() == [True, False, False, False]
    arrays["args[1]"] = arrays["args[1]"][::-1].copy()
    arrays["args[2]"] = arrays["args[2]"].reshape(-1, 4)[::-1].ravel()
    backwards = check(program, arrays, device, tolerance=tolerance, deterministic=True)["args[0]"]
    assert forwards.tobytes() == backwards.tobytes()


def test_a_deterministic_float64_sum_is_accurate_at_any_size(device):
    if device in ("reference", "cpu"):
        pytest.skip("they add in order")
    function, (y, _, x) = scattering("add", "float64", 4, rows=2, count=3000)
    sizes = np.array([1e-290, 1e-8, 1e200, 1e305])
    program, arrays, _ = traced(function, [0 * y, np.zeros(len(x), "int32"), x * sizes])
    got = check(program, arrays, device, tolerance=1e-11, deterministic=True)["args[0]"][:4]
    assert np.allclose(got, [math.fsum(column) for column in (x * sizes).T], rtol=3e-16, atol=0)


@pytest.mark.parametrize("bounds", ["raise", "skip"])
def test_a_narrow_scatter_into_a_large_table_needs_little_scratch(bounds, device):
    function, (y, _, x) = scattering("add", "float16", 64, rows=20_000, bounds=bounds)
    program, arrays, tolerance = traced(function, [y, 500 * indices(len(x), 40, strays=3), x])
    assert check_plan(program, arrays, HOPPER, tolerance=tolerance).scratch_bytes < y.nbytes // 10
    if FULL or bounds == "raise":
        check(program, arrays, device, tolerance=tolerance)


@pytest.mark.parametrize("accumulate", [None, "add"])
def test_a_few_writes_need_little_scratch_however_large_the_buffer(accumulate, device):
    function, (y, ids, x) = scattering(accumulate, "uint8", 1, rows=5_000_000)
    ids[::3], ids[1:20:3], ids[2] = ids[0], ids[0] % len(y) - len(y), len(y)
    program, arrays, _ = traced(function, [y, ids, x])
    assert check_plan(program, arrays, HOPPER).scratch_bytes < 4096
    if FULL:
        check(program, arrays, device)


def test_a_lookup_of_no_extent_needs_no_scratch():
    lookup = rs.Lookup(rs.Buffer("ids", 3, "int32").view((3,)), 1, 0, bounds="skip")
    nowhere = rs.View(rs.Buffer("y", 1, "uint8"), (2, 3), (10**12, 0), lookups=[lookup])
    for accumulate in (None, "add"):
        assert make_plan(rs.Program([rs.Region(nowhere, 1, accumulate)]), HOPPER).scratch_bytes == 0


def test_a_scatter_that_outgrows_the_cache_runs_in_slabs(device, monkeypatch):
    monkeypatch.setattr(slabs, "_CACHE_BYTES", 9 * 64 * 4)
    program, arrays, tolerance = traced(*scattering("add", "float32", 192))
    (launch,) = check_plan(program, arrays, HOPPER, tolerance=tolerance).launches
    assert launch.pieces[0].node.sizes == (3, 150, 64)
    check(program, arrays, device, tolerance=tolerance)


def kept_sum(x):
    total = rs.sum(x, 1, keepdims=True)
    return x / total, total


def changed_source(x):
    total = rs.sum(x, 1, keepdims=True)
    x[0] = 1
    return x / total


def in_place(x):
    x[...] = x - rs.sum(x[::-1], 1, keepdims=True)


@pytest.mark.parametrize(
    "function",
    [
        kept_sum,
        changed_source,
        in_place,
        lambda x: x - rs.sum(x, 1),
        lambda x: x[:, :5] - rs.max(x, 1, keepdims=True),
        lambda x: rs.sum(x - rs.max(x, 1, keepdims=True), 0),
        lambda x: x - rs.max(x, 1, keepdims=True) - rs.max(x, 0, keepdims=True),
        lambda x: rs.take_along_axis(x, rs.argmax(x, 1, keepdims=True)) + x,
    ],
)
def test_what_only_looks_like_a_chain(function):
    program, arrays, tolerance = traced(function, [2 + values((12, 12), "float32")])
    check_plan(program, arrays, HOPPER, tolerance=tolerance)


@pytest.mark.parametrize("shape", [(1, 1 << 27), (1, 10**8 + 1), (3, 50_000_001), (1 << 24, 4), (1 << 33, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_fold_fills_the_device(shape, axis):
    x = rs.Buffer("x", shape[0] * shape[1], "float32").view(shape)
    kept = (1, shape[1]) if axis == 0 else (shape[0], 1)
    y = rs.Buffer("y", max(kept), "float32").view(kept).broadcast_to(shape)
    plan = make_plan(rs.Program([rs.Region(y, x, accumulate="add")]), HOPPER)
    pieces = [piece for launch in plan.launches for piece in launch.pieces]
    assert len(pieces) <= 3, plan
    assert pieces[0].schedule.groups(pieces[0].node) >= HOPPER.processors, plan


@pytest.mark.parametrize("steps", [2, 3, 5, 40])
def test_stages_keep_every_thread_within_its_limit(steps, monkeypatch):
    monkeypatch.setattr(folds, "MAX_STEPS", steps)
    for name in FOLDS:
        program, arrays, tolerance = traced(*FOLDS[name])
        for target in (Target("vulkan", max_threads=128), Target("cpu")):
            check_plan(program, arrays, target, tolerance=tolerance)


def random_chain(seed):
    """Integer folds, views and arithmetic at random, on axes whose sizes are easy to mistake for another."""
    shape = np.random.default_rng(seed).choice([1, 2, 4, 4, 6, 6], 3).tolist()

    def function(x, y):
        rng = np.random.default_rng(seed)
        usual, made = (2,) if seed % 2 else (int(rng.integers(2)), 2)[: seed % 3 + 1], [x, y]
        for _ in range(rng.integers(1, 5)):
            a, b = made[-1], made[rng.integers(len(made))]
            axes = usual if rng.random() < 0.8 else (int(rng.integers(3)),)
            folded = [rs.sum, rs.max, rs.min][rng.integers(3)](a * b, axes, keepdims=True)
            if rng.random() < 0.3:
                folded = folded[::-1, :, ::-1] // 3 % 1009
            if rng.random() < 0.2:
                b = b.transpose(rng.permutation(3).tolist()).reshape(shape)
            made.append(b - folded)
            if rng.random() < 0.15:
                made[rng.integers(len(made))][0] += 1
        result = rs.sum(made[-1], usual) if rng.random() < 0.3 else made[-1]
        return (result, folded) if rng.random() < 0.15 else result

    return traced(function, [values(shape, "int64"), values(shape, "int64", 1)])


@pytest.mark.parametrize("seed", range(600 if FULL else 40))
def test_random_chain(seed):
    program, arrays, _ = random_chain(seed)
    check_plan(program, arrays, HOPPER)
