"""Products: how they are recognised and staged, and the direct and the tiled kernel around their edges."""

import random
from dataclasses import replace

import numpy as np
import pytest
from harness import FULL, check
from node_interpreter import check_plan
from product_cases import (
    around,
    check_candidates,
    choices_of,
    gathered,
    inputs,
    leave_to_real_gpus,
    matrices,
    product,
    view,
)

import raster as rs
from raster.codegen.generate import generate
from raster.codegen.gpu import launch as gpu_launch
from raster.ir.program import as_program
from raster.plan.facts import Options, Placement, Target
from raster.plan.planner import make_plan
from raster.plan.products import order as product_order
from raster.plan.products import tiles as product_tiles
from raster.plan.products.direct import DirectProduct
from raster.plan.products.recognise import as_product
from raster.plan.products.tiles import TiledProduct

CUDA, VULKAN = Target("cuda", processors=132), Target("vulkan", processors=132)
DTYPES = "float32", "float64", "float16", "bfloat16", "int8", "uint16", "int32", "int64"


@pytest.fixture
def gpu(device):
    if device in ("reference", "cpu"):
        pytest.skip("these schedules are for GPUs")
    return device


def pieces(program, target=CUDA):
    return [piece for launch in make_plan(as_program(program), target).launches for piece in launch.pieces]


def contraction(m, n):
    """Two axes in each of m and k, which no stride can merge."""
    a = view("a", (m, 3, 5, 1, 6), "float32").transpose((2, 0, 3, 1, 4))
    b = view("b", (n, 3, 6), "float32")
    y = rs.View(rs.Buffer("y", 5 * m * n, "float32"), (5, m, n, 3, 6), (m * n, n, 1, 0, 0))
    return rs.Binary("multiply", y, a, b, accumulate="add")


def fused(m, k, n):
    """A prologue on each side, and an epilogue with a source of its own."""
    a, b = view("a", (m, k), "int8"), view("b", (k, n), "float16")
    left, right = view("left", (m, k), "float32", True), view("right", (k, n), "float16", True)
    sums = view("sums", (m, n), "float32", True)
    return [
        rs.Binary("add", left, a, 1),
        rs.Unary("abs", right, b),
        rs.MatMul(sums, left, right),
        rs.Binary("maximum", view("y", (m, n), "float16"), sums, matrices("c", (m, n), "float32", True)),
    ]


def picked_rows(m, k, n):
    """Rows of `a` are gathered, some from outside it, and so are the terms of `b`."""
    rows = rs.Lookup(view("rows", (m, 1), "int8"), stride=k, extent=3, bounds="skip")
    terms = rs.Lookup(view("terms", (k, 1), "int64"), stride=n, extent=4)
    a = rs.View(rs.Buffer("a", 3 * k, "float32"), (m, k), (0, 1), lookups=[rows])
    b = rs.View(rs.Buffer("b", 4 * n, "float32"), (k, n), (0, 1), lookups=[terms])
    return rs.MatMul(view("y", (m, n), "float32"), a, b)


def backwards(m, k, n):
    a, b = view("a", (m, k + 1), "float32")[::-1, :0:-1], view("b", (k, 2 * n), "float32")[:, ::-2]
    return rs.MatMul(view("y", (m, n + 3), "float32")[:, 1:-2], a, b)


def limited(m, k, n):
    y, a, b = (
        view(name, (3, *shape), "int32") for name, shape in zip("yab", [(m, n), (m, k), (k, n)], strict=True)
    )
    step = rs.MatMul(*(replace(x[0], step=x.strides[0]) for x in (y, a, b)), accumulate="subtract")
    return rs.Loop(3, [step], limit=view("limit", (), "int32"))


def test_axes_are_sorted_into_their_roles():
    (piece,) = pieces(product("float16", 5, 7, 9, batch=(3,), into="float32"))
    found = as_product(piece.node)
    assert [axes.sizes for axes in (found.batch, found.m, found.n, found.k)] == [(3,), (5,), (9,), (7,)]
    assert (found.a.access.storage.name, found.a.dtype, found.fold.dtype) == ("a", "float16", "float32")

    found = as_product(pieces(contraction(4, 8))[0].node)
    assert (found.batch.sizes, found.m.sizes, found.n.sizes, found.k.size) == ((), (5, 4), (8,), 18)


def test_the_store_runs_fastest_along_n():
    found = as_product(pieces(product("float32", 5, 7, 9, transposed="y"))[0].node)
    assert (found.a.access.storage.name, found.m.size, found.n.size) == ("b", 9, 5)


def test_dot_products_and_terms_that_round_are_left_to_the_folds():
    assert as_product(pieces(product("float32", 1, 7, 1, batch=(3,)))[0].node) is None
    y = rs.View(rs.Buffer("y", 20, "float32"), (4, 5, 6), (5, 1, 0))
    a, b = view("a", (4, 1, 6), "float16"), view("b", (5, 6), "float16")
    assert as_product(pieces(rs.Binary("multiply", y, a, b, accumulate="add"))[0].node) is None


@pytest.mark.parametrize(
    ("program", "kind"),
    [
        (product("float32", 3, 5, 3, batch=(1 << 20,)), DirectProduct),
        (product("float16", 2, 1000, 1 << 16), DirectProduct),
        (product("float32", 200, 300, 7, batch=(500,)), TiledProduct),
        (product("float32", 512, 28, 7, batch=(3500,)), TiledProduct),
        (product("int32", 500, 500, 500, batch=(50,)), TiledProduct),
        (fused(2000, 300, 2000), TiledProduct),
    ],
)
@pytest.mark.parametrize("target", [CUDA, VULKAN], ids=["cuda", "vulkan"])
def test_a_large_product_is_one_launch_of_the_kernel_that_suits_it(program, kind, target):
    assert [type(piece.schedule) for piece in pieces(program, target)] == [kind]


@pytest.mark.parametrize(
    ("program", "launches"),
    [
        (product("int32", 9, 4096, 17, bias=True, accumulate="add"), 2),
        (product("float32", 20, 1031, 20, transposed="a"), 3),
        (product("int8", 2, 70_001, 3, into="int32"), 3),
        (gathered("float32", 2, 20, 2048, 20, 4), 2),
        (gathered("float32", 2, 20, 2051, 20, 4), 1),
        (gathered("float32", 2, 3, 16_411, 5, 4), 2),
        (gathered("float32", 2, 3, 33_004, 2, 4, "skip"), 2),
    ],
)
def test_a_long_k_with_few_outputs_is_split(program, launches):
    assert len(check_plan(as_program(program), inputs(program), CUDA).launches) == launches


@pytest.mark.parametrize(
    "program", [product("float32", 8192, 28_672, 8192), gathered("float16", 512, 1, 20_001, 4096, 1024)]
)
def test_on_cuda_a_long_k_with_many_outputs_stays_whole(program):
    assert len(pieces(program)) == 1


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(product_order, "_CACHED_BYTES", 0)


def sorted_experts(bounds):
    """The epilogue uses the batch's own number, which must follow it through the sort."""
    multiply = gathered("int32", 37, 4, 40, 48, 5, bounds)
    sums = view("sums", multiply.dst.size, "int32", True)
    return [replace(multiply, dst=sums), rs.Binary("add", multiply.dst, sums, rs.Iota((37, 1, 1), (3, 0, 0)))]


@pytest.mark.parametrize(("bounds", "low", "high"), [("raise", -5, 5), ("raise", 0, 6), ("skip", -2, 7)])
def test_batches_are_visited_in_the_order_of_their_weights(bounds, low, high, small_cache):
    program, ids = sorted_experts(bounds), np.random.default_rng(0).integers(low, high, 37, np.int32)
    sorting, _ = check_plan(as_program(program), inputs(program, ids=ids), CUDA).launches
    assert sorting.pieces[0].node.store.storage.name == "order of lookups"


def test_sorted_batches_on_a_device(gpu, small_cache):
    program = sorted_experts("raise")
    check(program, inputs(program), gpu)


@pytest.mark.parametrize("target", [CUDA, VULKAN], ids=["cuda", "vulkan"])
@pytest.mark.parametrize(
    "sizes", [(1024, 16, 512, 512), (8, 1, 4096, 64), (4000, 3, 2000, 1000), (4, 5, 6, 7)]
)
def test_experts_takes_two_launches_and_copies_no_weights(sizes, target):
    count, m, k, n = sizes
    multiply = gathered("float16", count, m, k, n, 256)
    sums = view("sums", (count, m, n), "float16", True)
    plan = make_plan(as_program([replace(multiply, dst=sums), rs.Unary("silu", multiply.dst, sums)]), target)
    assert len(plan.launches) <= 2
    assert plan.scratch_bytes < k * n * 2


@pytest.mark.parametrize("target", [CUDA, VULKAN], ids=["cuda", "vulkan"])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 1, 3), (8, 1, 64), (3, 20, 20), (64, 200, 512)])
def test_experts_takes_two_launches_at_any_k(sizes, target):
    count, m, n = sizes
    for k in 2051, 16_385, 20_001, 32_776, 49_152, 70_001, 300_007:
        plan = make_plan(as_program(gathered("float16", count, m, k, n, 4)), target)
        assert len(plan.launches) <= 2, k


def test_the_terms_left_over_from_a_long_k(gpu):
    program = gathered("float32", 2, 3, 16_411, 5, 4)
    check(program, inputs(program), gpu)


def test_a_new_batch_size_compiles_nothing():
    def source(program):
        plan = make_plan(as_program(program), VULKAN)
        return [generate(launch, plan.arena, VULKAN).source for launch in plan.launches]

    for m in 4, 256:
        assert source(product("int32", m, 8, m, (9000,))) == source(product("int32", m, 8, m, (9001,)))


def ragged(seed, rows, terms, columns):
    """A product with sizes drawn from these, in any dtype and with any operands transposed."""
    rng = random.Random(seed)
    return product(
        DTYPES[seed % len(DTYPES)],
        *map(rng.choice, (rows, terms, columns)),
        batch=rng.choice([(), (3,)]),
        transposed=[name for name in "aby" if rng.random() < 0.4],
        bias=rng.random() < 0.3,
        accumulate=rng.choice([None, None, "add", "maximum"]),
    )


@pytest.mark.parametrize("seed", range(40 if FULL else 2))
def test_direct_products_around_their_edges(seed, gpu):
    if seed >= 2 * len(DTYPES):
        leave_to_real_gpus(gpu)
    program = ragged(seed, around(1, 4, 8), around(4, 16, 128), around(4, 8, 16, 256))
    check_candidates(program, gpu, DirectProduct, sample=seed)


SHAPES = product_tiles._SHAPES


@pytest.mark.parametrize("seed", range(4 * len(SHAPES)) if FULL else [0, 6])
def test_each_tile_around_its_edges(seed, gpu, monkeypatch):
    if seed >= 2 * len(SHAPES):
        leave_to_real_gpus(gpu)
    shape = SHAPES[seed % len(SHAPES)]
    monkeypatch.setattr(product_tiles, "_SHAPES", [shape])
    rows, columns = (4 * threads * chunks for threads, chunks in zip(shape.threads, shape.block, strict=True))
    terms = around(shape.depth, 2 * shape.depth, 5 * shape.depth)
    program = ragged(seed, [*around(rows), rows + 8], terms, [*around(columns), 2 * columns - 8])
    check_candidates(program, gpu, TiledProduct)


@pytest.mark.parametrize(("k", "n"), [(3, 131), (19, 130)])
def test_a_short_k_stores_unaligned_rows_in_long_stretches(k, n, gpu, monkeypatch):
    (piece,) = pieces(product("float32", 200, k, 3 * n, batch=(500,)))
    assert piece.schedule.weave == (32, 1 if n % 2 else 2)
    monkeypatch.setattr(product_tiles, "_SHAPES", [shape for shape in SHAPES if shape.threads[1] == 32])
    check_candidates(product("float32", 33, k, n, batch=(2,)), gpu, TiledProduct, sample=k)


VARIED = {
    "contraction": lambda m, k, n: contraction(m, n),
    "fused": fused,
    "picked rows": picked_rows,
    "backwards": backwards,
    "limited": limited,
    "gathered": lambda m, k, n: gathered("float16", 5, m, k, n, 3),  # an index of 3 strays
}
KINDS = {"direct": (DirectProduct, (3, 36, 20)), "tiled": (TiledProduct, (12, 20, 36))}
SAMPLED = [("fused", "tiled"), ("picked rows", "direct"), ("limited", "direct")]


@pytest.mark.parametrize(("name", "kind"), [(x, y) for x in VARIED for y in KINDS] if FULL else SAMPLED)
def test_any_operands(name, kind, gpu):
    schedule, sizes = KINDS[kind]
    program = VARIED[name](*sizes)
    given = {"limit": np.array([2], np.int32)} if name == "limited" else {}
    check_candidates(program, gpu, schedule, inputs(program, **given))


@pytest.mark.parametrize("k", [0, 1])
def test_k_of_0_and_1(k, gpu):
    program = product("float32", 9, k, 33, batch=(2,), bias=True)
    arrays = inputs(program)
    for choice in range(6 if FULL else 1):
        check(program, arrays, gpu, choice=choice)


@pytest.mark.skipif(not FULL, reason="slow to compile on a CPU driver")
@pytest.mark.parametrize("kind", KINDS)
class TestExtremes:
    def test_a_term_past_the_end_of_k_adds_nothing(self, kind, gpu):
        program = product("float32", 9, 37, 9)
        arrays = inputs(program, b=np.ones(37 * 9, np.float32))
        arrays["a"][36::37] = np.inf
        check_candidates(program, gpu, KINDS[kind][0], arrays)

    def test_the_longest_k_stays_within_a_drivers_loop_limit(self, kind, gpu):
        check_candidates(product("int32", 8, 16_384, 8, batch=(4,)), gpu, KINDS[kind][0])

    def test_64_bit_indices(self, kind, gpu, monkeypatch):
        monkeypatch.setattr(gpu_launch, "_NARROW", 0)
        schedule, (m, k, n) = KINDS[kind]
        check_candidates(gathered("float32", 5, m, k, n, 4), gpu, schedule)


@pytest.mark.parametrize("seed", range(2 * len(DTYPES) if FULL else 4))
def test_cuda_compiles(seed, nvrtc):
    program = as_program(ragged(seed, around(8, 32), around(16, 128), around(16, 64)))
    placements = [Placement(misalignment=seed % 3 * b.dtype.itemsize % 16) for b in program.arguments]
    choice = choices_of(program, CUDA, (TiledProduct if seed % 2 else DirectProduct))[0]
    plan = make_plan(program, CUDA, placements, Options(choice=choice))
    for launch in plan.launches:
        assert nvrtc(generate(launch, plan.arena, CUDA).source, "sm_80").startswith(b"\x7fELF")
