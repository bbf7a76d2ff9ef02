"""PyTorch, CuPy and JAX arrays on a GPU: in place, on their own streams and from their own allocators."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import raster as rs
from raster.devices.cuda.replay import REPEATS

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the card
pytestmark = pytest.mark.usefixtures("cuda")

BUSY = 50_000_000  # clock cycles: long enough for work on another stream to overtake


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    if module.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return module


def copier(count, dtype="float32"):
    x, y = rs.Buffer("x", count, dtype), rs.Buffer("y", count, dtype)
    return rs.Executor(rs.Region(y.view(), x.view()))


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_torch_tensors_at_any_strides(torch, dtype):
    x = torch.arange(13, device="cuda").to(getattr(torch, dtype))[1:].reshape(3, 4).T
    whole = torch.zeros(4, 6, dtype=x.dtype, device="cuda")
    version = whole._version
    copier(12, dtype)(x=x, y=whole[:, 1::2])
    assert whole._version > version and torch.equal(whole[:, 1::2], x) and not whole[:, ::2].any()
    total = rs.add(x, x[:1].expand(4, 3))
    assert total.is_cuda and total.is_contiguous() and torch.equal(total, x + x[:1])
    assert torch.equal(rs.flip(x, axis=0), x.flip(0))
    assert rs.add(x[:0], x[:0]).shape == (0, 3)


def test_cupy_arrays_at_any_strides(cupy):
    x, whole = cupy.asarray(floats(3, 4))[::-1].T, cupy.zeros((4, 6), "float32")
    copier(12)(x=x, y=whole[:, ::-2])
    assert whole.get()[:, ::-2].tolist() == x.tolist() and not whole.get()[:, ::2].any()
    assert isinstance(rs.add(x, x), cupy.ndarray) and rs.add(x, x).tolist() == (2 * x.get()).tolist()
    flipped = rs.flip(whole, axis=1)
    assert flipped.data.ptr == whole.data.ptr + 20 and flipped.tolist() == whole.get()[:, ::-1].tolist()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays(jax, dtype):
    x = jax.numpy.arange(6, dtype=dtype)
    total = rs.add(x, x)
    assert isinstance(total, jax.Array) and total.devices() == x.devices()
    assert total.tolist() == [0, 2, 4, 6, 8, 10] and rs.flip(x, axis=0).tolist() == [5, 4, 3, 2, 1, 0]
    with pytest.raises(ValueError, match="immutable"):
        copier(6, dtype)(x=x, y=total)


def test_the_cuda_array_interface(cupy):
    x, y = cupy.asarray(floats(8))[::-2], cupy.zeros(4, "float32")
    side = cupy.cuda.Stream()
    with side:
        bare = [SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__) for array in (x, y)]
    copier(4)(x=bare[0], y=bare[1])
    assert y.tolist() == [7, 5, 3, 1]


def test_tensors_leave_by_dlpack_without_a_copy(torch, cupy):
    tensor = rs.to_device(floats(2, 3), "cuda")
    assert cupy.from_dlpack(tensor).data.ptr == torch.from_dlpack(tensor).data_ptr() == tensor.address
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(tensor.T).tolist() == floats(2, 3).T.tolist()


def test_a_lent_tensor_outlives_the_work_that_its_borrower_has_queued(torch):
    for _ in range(2):  # the second time round, no loading of kernels makes the streams take turns
        with torch.cuda.stream(torch.cuda.Stream()):
            lent = torch.from_dlpack(rs.to_device(np.ones(1024, np.float32), "cuda"))
            total = lent.clone()
            torch.cuda._sleep(BUSY)
            total += lent
            del lent
            rs.to_device(np.zeros(1024, np.float32), "cuda")
            assert total.tolist() == [2] * 1024


def test_a_torch_side_stream_needs_no_synchronisation(torch):
    x = torch.zeros(1000, device="cuda")
    rs.add(x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY)
        x.fill_(2)
        assert (rs.add(x, x) + 1).tolist() == [5] * 1000
        torch.cuda._sleep(BUSY)
        assert rs.to_device(x.fill_(3), "cpu").numpy().tolist() == [3] * 1000


def test_streams_of_different_kinds_meet_in_one_call(torch, cupy):
    x, y, tensor = torch.zeros(8, device="cuda"), cupy.zeros(8, "float32"), rs.to_device(floats(8), "cuda")
    run, side = copier(8), cupy.cuda.Stream(non_blocking=True)
    for value in 1, 2:  # the second time round, no compiling gives the streams time to catch up
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), side:
            torch.cuda._sleep(BUSY)
            run(x=x.fill_(value), y=y)
            assert y.tolist() == [value] * 8
            torch.cuda._sleep(BUSY)
            run(x=x.fill_(-value), y=tensor)
            assert tensor.numpy().tolist() == [-value] * 8
        torch.cuda._sleep(BUSY)
        run(x=x.fill_(10 * value), y=tensor)
        with side:
            run(x=tensor, y=y)
            assert y.tolist() == [10 * value] * 8


def test_a_warm_call_is_captured_in_a_graph(torch):
    weights = floats(64)
    function = rs.jit(lambda x, k: rs.softmax(x * k, axis=-1) + weights)
    x = torch.rand(8, 64, device="cuda")
    function(x, 2.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(x, 2.0)
    x.copy_(torch.rand_like(x))
    graph.replay()
    torch.testing.assert_close(result, torch.softmax(2 * x, -1) + torch.from_numpy(weights).cuda())


def test_recurring_calls_stay_in_order_and_can_still_be_captured(torch):
    x, one = torch.zeros(256, device="cuda"), torch.ones(256, device="cuda")
    for _ in range(3 * REPEATS):
        rs.add(x, one, out=x)
        x += 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rs.add(x, one, out=x)
    graph.replay()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rs.add, x, one, out=x).result()
    assert x.tolist() == [9 * REPEATS + 2] * 256


def test_recorded_launches_are_dropped_for_new_ones(torch):
    rows = torch.zeros(140, 4, device="cuda")
    for row in rows:
        for _ in range(REPEATS + 2):
            rs.add(row, 1.0, out=row)
    assert rows.unique().tolist() == [REPEATS + 2]


def test_a_call_allocates_nothing_but_its_result(torch, cupy):
    x, pool = torch.ones(256, device="cuda"), cupy.get_default_memory_pool()
    rs.add(x, x)
    count, pooled = torch.cuda.memory_stats()["allocation.all.allocated"], pool.total_bytes()
    rs.add(x, x)
    assert (torch.cuda.memory_stats()["allocation.all.allocated"], pool.total_bytes()) == (count + 1, pooled)
    sizes, y = [], cupy.asarray(floats(256))
    rs.add(y, y)
    with cupy.cuda.using_allocator(lambda size: sizes.append(size) or pool.malloc(size)):
        rs.add(y, y)
    assert sizes == [1024]


def test_too_large_a_result_is_a_memory_error(torch, cupy):
    for huge in torch.ones(1, device="cuda").expand(2**40), cupy.broadcast_to(cupy.empty(1), (2**40,)):
        with pytest.raises(MemoryError) as caught:
            rs.add(huge, huge)
        assert isinstance(caught.value, rs.RasterError)


def test_a_stray_index_raises_at_the_next_wait_or_call(torch):
    table = torch.arange(5.0, device="cuda")
    good, bad = torch.tensor([[1, -1], [1, 9]], device="cuda")
    for next_step in rs.synchronize, lambda: rs.take(table, good):
        result = rs.take(table, bad)
        assert result.tolist() == [1, 0]
        with pytest.raises(IndexError, match=r"\b9\b"):
            next_step()
        assert rs.take(table, good).tolist() == [1, 4]
        rs.synchronize()


def test_new_threads_on_their_own_streams(torch):
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            total = x = torch.full((256,), float(number), device="cuda")
            for _ in range(200):
                total = rs.add(total, x)
            return total.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [[201.0 * number] * 256 for number in range(8)]


def test_a_thread_that_has_never_used_cuda():
    run, x, y = copier(4), rs.to_device(floats(4), "cuda"), rs.empty(4, device="cuda")
    run(x=y, y=rs.empty(4, device="cuda"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, x=x, y=y).result()
    assert y.numpy().tolist() == [0, 1, 2, 3]


def test_more_arguments_than_a_small_parameter_block_holds(torch):
    parts = [torch.full((3,), float(i), device="cuda") for i in range(600)]
    assert torch.equal(rs.concat(parts), torch.cat(parts))


def running_sum(x):
    """One launch a row."""
    y = rs.empty(x.shape, x.dtype)
    y[0] = x[0]
    for i in range(1, len(x)):
        y[i] = x[i] + y[i - 1]
    return y


def test_many_launches_replay_on_any_stream_and_enter_a_capture(torch):
    function, stream = rs.jit(running_sum), torch.cuda.Stream()

    def work(stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY)  # so that every replay is given new arrays while the last still waits
            inputs = [torch.randint(99, (20, 64), device="cuda") for _ in range(6)]
            results = [function(x) for x in inputs]
            return all(torch.equal(y, x.cumsum(0)) for x, y in zip(inputs, results, strict=True))

    assert work(stream)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [None, None, stream, stream, torch.cuda.Stream(), torch.cuda.Stream()]))
    x, graph = torch.zeros(20, 64, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        y = function(x)
    function = None
    rs.jit(lambda x: x * 77 - 5)(x)  # loading a kernel destroys what has been dropped
    x.random_(99)
    graph.replay()
    assert torch.equal(y, x.cumsum(0))


def test_replayed_products_follow_their_arrays(torch):
    @rs.jit
    def layers(x, w):
        for _ in range(10):
            x = rs.tanh(x @ w)
        return x

    pairs = [torch.randn(2, 1024, 1024, device="cuda").half() / 32 for _ in range(4)]
    for (x, w), result in zip(pairs, [layers(*pair) for pair in pairs], strict=True):
        for _ in range(10):
            x = torch.tanh(x.float() @ w.float()).half()
        torch.testing.assert_close(result, x, atol=2e-3, rtol=2e-2)
