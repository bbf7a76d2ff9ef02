"""cuBLAS as a candidate: when it is one, what it is told, and on a GPU its results on any stream."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from matrix_cases import H100, Case, check_exactly, first_kernels, matrices, plain, plans_with

import raster as rs
from raster.bench import results
from raster.cli import main
from raster.devices.registry import open_device
from raster.ir.program import as_program
from raster.plan.facts import Options
from raster.plan.planner import make_plan

LARGE = plain("f4", (16,), 512, 512, 512)
CASES = {
    "float16": plain("f2", (3,), 130, 72, 90),
    "bfloat16": plain("bfloat16", (), 130, 72, 90, "a"),
    "float32": plain("f4", (2,), 67, 129, 75, "b"),
    "float64": plain("f8", (2,), 67, 129, 75, "abc"),
    "wide result": plain("f2", (), 130, 72, 90, result="f4"),
    "unaligned": rs.MatMul(
        matrices("c", "f4", 2, 67, 75, pad=1),
        matrices("a", "f4", 2, 67, 130, pad=1)[:, :, 1:],
        matrices("b", "f4", 129, 75, pad=1),
    ),
    "shared left": rs.MatMul(
        matrices("c", "f2", 3, 67, 75, pad=1),
        matrices("a", "f2", 67, 129, pad=1),
        matrices("b", "f2", 3, 129, 75, pad=1),
    ),
}


@pytest.fixture
def target(cuda):
    target = open_device(cuda).target
    if "cublas" not in target.features:
        pytest.skip("cuBLAS is not installed")
    return target


@pytest.fixture
def square(target):
    """A function that the library runs, and an argument whose products TF32 would round."""
    cupy = pytest.importorskip("cupy")
    function, x = rs.jit(lambda x: x @ x, deterministic=True), cupy.eye(2048, dtype="f4") * (1 + 2**-11)
    assert ". cublas:" in str(function.executor(x).plan)
    return cupy, function, x


def test_it_is_first_only_where_installed_and_wanted():
    assert first_kernels(LARGE) == ["cublas"]
    assert "cublas" not in first_kernels(LARGE, replace(H100, features=frozenset()))
    assert "cublas" not in str(make_plan(as_program(LARGE), H100, None, Options(libraries=False)))
    assert first_kernels(plain("f2", (16,), 512, 512, 512)) == ["wgmma"]
    assert first_kernels(plain("f2", (), 4096, 4096, 4096)) == ["cublas"]
    assert first_kernels(plain("f2", (), 4096, 4090, 4096)) == ["wgmma"]  # aligned, but its rows end raggedly
    assert "cublas" not in first_kernels(plain("f4", (), 32, 32, 32))


@pytest.mark.parametrize(
    "product",
    [
        plain("f4", (), 96, 96, 96, bias=1.0),
        plain("f4", (), 96, 96, 96, accumulate="add"),
        plain("f4", (), 96, 96, 96, result="f2"),
        plain("i4", (), 96, 96, 96),
        plain("f4", (70_000,), 8, 8, 8),
    ],
    ids=["bias", "accumulate", "narrow result", "integers", "too many"],
)
def test_it_takes_only_plain_products(product):
    assert not plans_with("cublas", product, H100)


@pytest.mark.parametrize("name", CASES)
def test_the_call_describes_the_product(name):
    """Its operands, read as the library documents them."""
    program, rng = as_program(CASES[name]), np.random.default_rng(0)
    arrays = {x.name: rng.integers(-1, 2, x.count).astype(x.dtype) for x in program.arguments}
    rs.Executor(program, "reference")(**arrays)
    ((_, plan),) = plans_with("cublas", program, H100)
    call = next(plan.distinct_launches()).pieces[0].schedule

    def read(operand, access):
        s, i, j = np.ogrid[: call.batches, : operand.rows, : operand.columns]
        found = arrays[access.storage.name][access.offset + s * operand.spacing + i + j * operand.pitch]
        return found.astype(float).swapaxes(1, 1 + operand.transposed)

    left, right, result = map(read, (call.left, call.right, call.result), call.accesses)
    assert np.array_equal(left @ right, result) and result.size == np.prod(CASES[name].dst.size)


def test_a_first_call_can_be_captured(square):
    cupy, function, x = square
    executor = function.executor(x)
    (source,) = (
        buffer.name for buffer in executor.program.arguments if buffer.name not in executor.program.written
    )
    (result,), y = executor.program.written, cupy.zeros_like(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        executor(**{source: x, result: y})
        graph = stream.end_capture()
        assert not y.any()
        graph.launch(stream)
        assert cupy.array_equal(y, x * x)


def test_threads_on_their_own_streams(square):
    cupy, function, x = square
    cupy.cuda.Device().synchronize()

    def work(scale):
        with cupy.cuda.Stream(non_blocking=True):
            own = x * scale
            return all(cupy.array_equal(function(own), own * own) for _ in range(8))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, (1, 2, 4, 8)))


@pytest.mark.parametrize("name", CASES)
def test_results(name, target):
    ((choice, _),) = plans_with("cublas", CASES[name], target)
    check_exactly(Case(CASES[name]), [choice], "cublas", deterministic=True)


def test_the_benchmark_times_our_own_kernel_beside_it(target, tmp_path):
    assert main(["bench", "--device", "cuda", "-b", "bmm_512_f32", "--json", str(tmp_path / "r.json")]) == 0
    (row,) = results.load([tmp_path / "r.json"]).rows
    assert row.seconds and row.own_seconds and row.peers == {}
