"""Other frameworks' arrays on the host, and DLPack in both directions. test_cuda.py has those on a GPU."""

import gc
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import raster as rs
from raster.ir.dtypes import BFLOAT16, DTYPES
from raster.runtime import dlpack
from raster.runtime.binding import Recipe
from raster.runtime.calls import Calls
from raster.runtime.kinds import describe
from raster.runtime.views import view_of


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    with module.default_device(module.devices("cpu")[0]):
        yield module


def copier(count, dtype="float32", device="auto"):
    x, y = rs.Buffer("x", count, dtype), rs.Buffer("y", count, dtype)
    return rs.Executor(rs.Region(y.view(), x.view()), device)


def copy_of(*arrays, device="auto"):
    """A new copy of the first array, of the kind that a call with all of them returns."""

    def build(args, kwargs):
        x = describe(args[0])
        return Recipe(copier(x.size, x.dtype, device), {"x": (0,)}, {"y": (x.shape, x.dtype)})

    return Calls(build).enter(arrays, {})


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


class Stranger:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldStranger(Stranger):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def test_no_framework_is_imported():
    script = """
import sys, numpy as np, raster as rs
x = rs.Buffer("x", 4, "int32")
rs.Executor(rs.Region(x.view(), 1), "reference")(x=np.zeros(4, "int32"))
print(*{"torch", "jax", "cupy", "numba", "vulkan"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_torch_tensors_are_read_and_written_where_they_lie(torch, dtype, device):
    x = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype)).T
    whole = torch.zeros(4, 6, dtype=x.dtype)
    copier(12, dtype, device)(x=x, y=whole[:, 1::2])
    assert torch.equal(whole[:, 1::2], x) and not whole[:, ::2].any()
    result = copy_of(x, device=device)
    assert torch.equal(result, x) and result.is_contiguous()


def test_autograd_notices_a_written_tensor(torch, device):
    run, weight, y = copier(3, device=device), torch.ones(3, requires_grad=True), torch.ones(3)
    for _ in range(2):
        loss = (weight * y).sum()
        run(x=floats(3), y=y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_tensors_that_need_gradients_pass_only_while_autograd_is_off(torch):
    run, x, y = copier(3), torch.nn.Parameter(torch.ones(3)), torch.zeros(3)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            run(x=x, y=y)
        with pytest.raises(ValueError, match=r"'x' requires gradients"):
            run(x=x, y=y)
    assert y.tolist() == [1, 1, 1]


def without_storage(torch):
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda torch: torch._neg_view(torch.ones(4)), "negative bit"),
        (lambda torch: torch.ones(4).to_sparse(), "sparse"),
        (lambda torch: torch.ones(2, 2).to_sparse_csr(), "sparse"),
        (lambda torch: torch.ones(4, device="meta"), "meta"),
        (lambda torch: torch.ones(4, dtype=torch.complex64), "complex64"),
        (lambda torch: torch.nested.nested_tensor([torch.ones(1), torch.ones(3)]), "nested"),
        (lambda torch: torch.ones(4).to_mkldnn(), "mkldnn"),
        (without_storage, "no memory"),
    ],
)
def test_tensors_whose_memory_is_not_their_values_are_refused(torch, make, message):
    run, y = copier(4), torch.zeros(4)
    run(x=torch.zeros(4), y=y)
    with warnings.catch_warnings(action="ignore"):
        x = make(torch)
    with pytest.raises(rs.RasterError, match=f"'x'.*{message}"):
        run(x=x, y=y)
    assert not y.any()


def test_too_large_a_result_is_a_memory_error(torch):
    for huge in torch.ones(1).expand(2**50), np.broadcast_to(floats(1), 2**50):
        with pytest.raises(MemoryError) as caught:
            copy_of(huge)
        assert isinstance(caught.value, rs.RasterError)


def test_a_repeated_call_notices_every_change_in_a_tensor(torch):
    def build(args, kwargs):
        x = describe(args[0])
        return Recipe(copier(x.size, x.dtype), {"x": (0,)}, {"y": (x.shape, x.dtype)})

    calls, base = Calls(build), torch.arange(9.0)
    square = base[:4].view(2, 2)
    for other in (
        square.T,
        square.int(),
        base[:4],
        base[1:5].view(2, 2),
        base[:6].view(3, 2),
        base[3],
        base[:0],
    ):
        for x in square, square, other, other:
            result = calls.enter((x,), {})
            assert result.dtype == x.dtype and torch.equal(result, x)


def test_tensors_inside_torch_transforms_are_refused(torch):
    run, y = copier(4), torch.zeros(4)
    run(x=torch.zeros(4), y=y)
    for transformed, x in (torch.vmap, torch.ones(3, 4)), (torch.func.functionalize, torch.ones(4)):
        with pytest.raises(rs.RasterError, match="no memory"):
            transformed(lambda x: run(x=x, y=y))(x)


def test_an_expanded_tensor_is_read_but_not_written(torch):
    run, expanded = copier(4), torch.ones(1).expand(4)
    assert copy_of(expanded).tolist() == [1] * 4
    with pytest.raises(ValueError, match="overlaps itself"):
        run(x=floats(4), y=expanded)


def test_a_tensor_and_its_numpy_view_overlap(torch, device):
    memory = torch.arange(41.0)
    copier(40, device=device)(x=memory[:40], y=memory.numpy()[1:])
    assert memory.tolist() == [0, *range(40)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays_come_and_go(jax, dtype, device):
    x = jax.numpy.arange(6, dtype=dtype).reshape(2, 3)
    result = copy_of(x, device=device)
    assert isinstance(result, jax.Array) and result.dtype == x.dtype and result.tolist() == x.tolist()
    with pytest.raises(ValueError, match=r"'y'.*immutable"):
        copier(6, dtype, device)(x=x, y=result)


def test_jax_without_x64_loses_no_value(jax):
    total, x = rs.jit(rs.sum, device="reference"), jax.numpy.int32([1, 5, 2])
    assert total(x).tolist() == 8 and rs.jit(rs.argmax, device="reference")(x).tolist() == 1
    for large in jax.numpy.full(4, 2**30), jax.numpy.full(4, -(2**30)), jax.numpy.full(4, 2**30, "uint32"):
        with pytest.raises(ValueError, match=r"4294967296.*does not fit.*jax_enable_x64"):
            total(large)
    with pytest.raises(TypeError, match=r"float64.*jax_enable_x64"):
        total(x, dtype="float64")
    with jax.enable_x64(True):
        assert total(jax.numpy.full(4, 2**30, "int32")).tolist() == 2**32
        assert total(x, dtype="float64").dtype == np.float64


def test_jax_arrays_without_data_are_refused(jax):
    with pytest.raises(rs.RasterError, match="traced by JAX"):
        jax.jit(copy_of)(jax.numpy.ones(3))
    deleted = jax.numpy.ones(3)
    deleted.delete()
    with pytest.raises(rs.RasterError, match="deleted"):
        copy_of(deleted)


def test_results_take_the_first_device_arrays_kind(torch, device):
    assert type(copy_of(floats(3), torch.ones(1))) is np.ndarray
    assert type(copy_of(torch.ones(3), floats(1))) is torch.Tensor
    result = copy_of(torch.ones(3), rs.to_device(floats(1), device))
    assert (type(result), result.device, result.numpy().tolist()) == (rs.Tensor, device, [1, 1, 1])


def test_views_share_memory_where_their_kind_can(torch, jax, device):
    for array in floats(6), torch.arange(6.0), jax.numpy.arange(6.0), rs.to_device(floats(6), device):
        for strides, offset, expected in ((1, 3), 1, [[1, 4], [2, 5]]), ((-1, -2), 5, [[5, 3], [4, 2]]):
            view = view_of(array, (2, 2), strides, offset)
            assert type(view) is type(array) and rs.to_device(view, "cpu").numpy().tolist() == expected
            copied = isinstance(array, jax.Array) or (isinstance(array, torch.Tensor) and offset == 5)
            assert (describe(view).address != describe(array).address + 4 * offset) == copied
    assert not view_of(np.broadcast_to(floats(1), 3), (1,), (1,), 0).flags.writeable


@pytest.mark.parametrize("wrap", [Stranger, OldStranger])
def test_anything_with_dlpack_works_in_place(wrap, device):
    x, y = np.arange(6, dtype=np.int32).reshape(2, 3)[:, ::-1].T, np.zeros(12, np.int32)
    copier(6, "int32", device)(x=wrap(x), y=wrap(y[::2]))
    assert y.tolist() == [2, 0, 5, 0, 1, 0, 4, 0, 0, 0, 3, 0]
    assert copy_of(wrap(x), device=device).numpy().tolist() == [[2, 5], [1, 4], [0, 3]]


def test_dlpacks_read_only_flag_is_respected():
    with pytest.raises(ValueError, match="read-only"):
        copier(1)(x=floats(1), y=Stranger(np.broadcast_to(floats(1), 1)))


def test_a_read_only_tensor_is_copied_for_a_consumer_that_cannot_be_told():
    tensor = rs.to_device(floats(3), "cpu")
    frozen = view_of(tensor, (3,), (1,), 0, read_only=True)
    shared = np.from_dlpack(frozen)
    assert shared.ctypes.data == tensor.address and not shared.flags.writeable
    copy = np.from_dlpack(OldStranger(frozen))
    assert copy.ctypes.data != tensor.address and copy.tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="read-only"):
        frozen.__dlpack__(max_version=(0, 8), copy=False)


def used_capsule():
    capsule = floats(1).__dlpack__()
    np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))
    return capsule


@pytest.mark.parametrize(
    "methods",
    [
        {"__dlpack__": lambda self, **options: used_capsule()},
        {"__dlpack__": lambda self, **options: None},
        {"__dlpack_device__": lambda self: self.absent},
        {"__dlpack_device__": lambda self: np.zeros(1, "U1").__dlpack__()},
    ],
)
def test_a_producer_that_fails_is_named(methods):
    with pytest.raises(rs.RasterError, match="'x' could not be read through DLPack"):
        copier(1)(x=type("Failing", (Stranger,), methods)(floats(1)), y=floats(1))


def test_negative_strides_sent_as_huge_positive_ones():
    class Careless(Stranger):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            dlpack._contents(capsule)[0].strides[0] = (2**64 - 4) // 4
            return capsule

    assert copy_of(Careless(floats(3)[::-1])).numpy().tolist() == [2, 1, 0]


def test_an_export_has_signed_strides_and_outlives_its_tensor(device):
    tensor = view_of(rs.to_device(floats(6), device), (3, 2), (-1, 3), 2)
    exported = np.from_dlpack(tensor, device="cpu")
    del tensor
    gc.collect()
    others = [rs.to_device(-floats(6), device) for _ in range(8)]
    assert exported.tolist() == [[2, 5], [1, 4], [0, 3]] and len(others) == 8


def test_only_host_tensors_reach_the_host_without_a_copy(device):
    tensor = rs.to_device(floats(3), device)
    np.from_dlpack(tensor, device="cpu", copy=True)[0] = 9
    assert np.asarray(tensor).tolist() == [0, 1, 2]
    if device in ("cpu", "reference"):
        assert np.from_dlpack(tensor, copy=False).ctypes.data == tensor.address
    else:
        with pytest.raises(BufferError):
            np.from_dlpack(tensor, device="cpu", copy=False)
    with pytest.raises(BufferError):
        tensor.__dlpack__(dl_device=(dlpack.CUDA, 99))


def test_every_dtype_is_exported(torch, jax, device):
    for dtype in DTYPES:
        exported = torch.from_dlpack(rs.to_device(floats(2).astype(dtype), device))
        assert (str(exported.dtype), exported.tolist()) == (f"torch.{dtype}", [0, 1])
    assert jax.numpy.from_dlpack(rs.to_device(floats(2).astype(BFLOAT16), "cpu")).tolist() == [0, 1]
    assert torch.from_dlpack(rs.empty((0, 2), "int8", device=device)).shape == (0, 2)
