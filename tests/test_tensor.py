"""rs.Tensor: NumPy's indexing and operators on device memory."""

import copy
import itertools
import operator
import pickle

import numpy as np
import pytest
from harness import FULL
from random_functions import RandomFunction, make_arguments, make_memory

import raster as rs

PLAIN = (operator.add, operator.sub, operator.mul, operator.truediv)
IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv)


def halves(shape, seed):
    rng = np.random.default_rng(seed)
    return (rng.uniform(0.5, 4, shape) * rng.choice([-1, 1], shape)).astype(np.float16)


def check_arithmetic(left, right, device, ops=range(4)):
    a, b = halves(left, 1), halves(right, 2)
    on_device = rs.to_device(b, device)
    for k in ops:
        expected, x = PLAIN[k](a, b), rs.to_device(a, device)
        results = [PLAIN[k](x, on_device)]
        if expected.shape == left:
            results.append(IN_PLACE[k](x, on_device))
            assert results[-1] is x
        for result in results:
            assert (result.device, result.dtype, result.shape) == (device, np.float16, expected.shape)
            # A GPU's float32 quotient may be a bit off, which can move the rounding by one place.
            np.testing.assert_allclose(result.numpy(), expected, rtol=2**-10 if k == 3 else 0)


def test_float16_with_every_pattern_of_length_1_axes(device):
    shapes = list(itertools.product((1, 2), (1, 3), (1, 5), (1, 8)))
    pairs = list(itertools.product(shapes, shapes))
    for k, (left, right) in list(enumerate(pairs))[:: 1 if FULL or device == "reference" else 51]:
        check_arithmetic(left, right, device, range(4) if FULL and device == "reference" else [k % 4])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 17, 1, 67), (2, 17, 58, 67)),
        ((2, 17, 58, 67), (2, 17, 1, 67)),
        ((5, 3, 167, 222), (5, 3, 167, 222)),
        ((3, 3, 192, 192), (1, 3, 1, 1)),
    ],
)
def test_float16_on_large_shapes(left, right, device):
    check_arithmetic(left, right, device, range(4) if FULL or device != "cpu" else [left[2] % 4])


def test_alpha_rounds_once(device):
    a, b = halves((2, 3, 17), 1), halves((3, 1), 2)
    x, y = rs.to_device(a, device), rs.to_device(b, device)
    for function, sign, alpha in (rs.add, 1, 0.1), (rs.add, 1, -2.5), (rs.subtract, -1, 3):
        exact = a.astype(np.float64) + sign * alpha * b.astype(np.float64)
        np.testing.assert_allclose(function(x, y, alpha=alpha).numpy(), exact, rtol=2**-11 + 1e-6, atol=1e-6)
    rs.add(x, y, alpha=-2.5, out=x)
    np.testing.assert_array_equal(x.numpy(), (a + -2.5 * b.astype(np.float32)).astype(np.float16))


@pytest.mark.parametrize("size", [(14, 10), (9, 23), (3, 15)])
def test_nearest_upsampling_to_any_size(size, device):
    x = halves((2, 3, 7, 5), 1)
    rows, columns = np.arange(size[0]) * 7 // size[0], np.arange(size[1]) * 5 // size[1]
    got = rs.upsample_nearest2d(rs.to_device(x, device), size)
    np.testing.assert_array_equal(got.numpy(), x[:, :, rows[:, None], columns])


def test_views_and_assignment(device):
    def f(x):
        x.T[::-1][1, 1:] = x[0, :2]
        x[[0, 2], -1] = [7, 8]
        x[0, 0], x[1, 1] = x[1, 1], x[0, 0]
        x.reshape(-1)[5:7] *= 2
        x[:, ::2].reshape(-1)[...] = -1 + x[:, 1::2].reshape(-1)
        x[:, :3].reshape(-1)[...] = 0  # a copy
        return x[None, ..., 1]

    expected = np.arange(12, dtype=np.int32).reshape(3, 4)
    x = rs.to_device(expected, device)
    assert f(x).numpy().tolist() == f(expected).tolist()
    assert x.numpy().tolist() == expected.tolist()


def test_repeated_indices(device):
    x, ids = rs.zeros(3, "int32", device=device), rs.to_device([1, 1, 1], device)
    x[ids] += np.int32([5, 6, 7])
    assert x.numpy().tolist() == [0, 18, 0]
    x[ids] = [5, 6, 7]
    assert x.numpy().tolist() == [0, 7, 0]


@pytest.mark.parametrize("seed", range(20_000, 20_600 if FULL else 20_060))
def test_random_functions_mean_the_same_without_jit(seed):
    function, expected_memory = RandomFunction(seed), make_memory(seed)
    expected = function.numpy(*make_arguments(seed, expected_memory))
    memory = [rs.to_device(x, "reference") for x in make_memory(seed)]
    results = function.raster(*make_arguments(seed, memory))
    for got, wanted in zip([*results, *memory], [*expected, *expected_memory], strict=True):
        np.testing.assert_allclose(np.asarray(got), wanted, rtol=1e-6, strict=True, err_msg=function.source)


def test_every_operator():
    a, b = np.int32([[7, -3], [2, 5]]), np.int32([[2, 3], [1, 4]])
    names = "add sub mul floordiv mod pow matmul and_ or_ xor lshift rshift lt le gt ge eq ne"
    for name in names.split():
        function, x, y = getattr(operator, name), rs.to_device(a, "reference"), rs.to_device(b, "reference")
        for got in function(x, y), function(x, b), function(a, y):
            assert isinstance(got, rs.Tensor) and got.numpy().tolist() == function(a, b).tolist()
        if update := getattr(operator, "i" + name.rstrip("_"), None):
            assert update(x, y) is x and x.numpy().tolist() == function(a, b).tolist()
    x = rs.to_device(a, "reference")
    for got, expected in zip(
        [-x, +x, ~x, abs(x), 9 - x, *divmod(x, 2)], [-a, a, ~a, abs(a), 9 - a, *divmod(a, 2)], strict=True
    ):
        assert got.numpy().tolist() == expected.tolist()


def test_it_behaves_as_an_array():
    x = rs.to_device([[1, 2], [3, 4]], "reference")
    assert (x.ndim, x.size, len(x), x.storage, [row.shape for row in x]) == (2, 4, 2, "buffer", [(2,), (2,)])
    assert (bool(x[0, 0] == 1), int(x[1, 0]), float(x[1:, 1]), "abcd"[x[0, 1]]) == (True, 3, 4.0, "c")
    assert 4 in x and operator.ne(x, None) and np.exp(x * 0).numpy().tolist() == [[1, 1], [1, 1]]
    for duplicate in (
        x.copy(),
        copy.copy(x),
        copy.deepcopy(x),
        pickle.loads(pickle.dumps(x)),
        x.astype("int8"),
    ):
        duplicate += 1
        assert duplicate.numpy().tolist() == [[2, 3], [4, 5]]
    assert x.numpy().tolist() == [[1, 2], [3, 4]]


def test_to(device):
    x = rs.to_device(np.float32([1, 2, 3]), "cpu")[::-1]
    there = x.to(device)
    assert (
        there.device == device and there.to(device) is there and there.to("cpu").numpy().tolist() == [3, 2, 1]
    )


def test_repr(device):
    assert repr(rs.to_device(np.int8([1, 2]), device)) == f"Tensor([1, 2], dtype=int8, device={device!r})"
    assert "shape=(0, 3)" in repr(rs.empty((0, 3), device=device))
    values = np.arange(2 * 7 * 300).reshape(2, 7, 300)
    shown = np.array2string(values.T, separator=", ", prefix="Tensor(")
    assert repr(rs.to_device(values, device).T).startswith(f"Tensor({shown}, shape=(300, 7, 2)")


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (ValueError, bool),
        (TypeError, float),
        (IndexError, lambda x: x[2]),
        (IndexError, lambda x: x[0, 0, 0]),
        (IndexError, lambda x: x[0.5]),
        (IndexError, lambda x: x[[0, 2]]),
        (TypeError, lambda x: x[True]),
        (TypeError, lambda x: x[True]),
        (TypeError, lambda x: x[:0.5]),
        (ValueError, lambda x: x.reshape(3)),
        (ValueError, lambda x: x.transpose(0, 0)),
        (TypeError, lambda x: operator.iadd(x, 0.5)),
        (ValueError, lambda x: operator.setitem(x, 0, [1, 2, 3])),
        (ValueError, lambda x: operator.setitem(x, 0, [1, 300])),
        (OverflowError, lambda x: operator.setitem(x, 0, 300)),
        (ValueError, lambda x: operator.iadd(rs.broadcast_to(x, (2, 2, 2)), 1)),
        (TypeError, np.add.reduce),
        (ValueError, lambda x: rs.to_device([[1], [1, 2]], "cpu")),
        (ValueError, lambda x: rs.to_device(x, "cpu", storage="texture")),
        (rs.UnsupportedError, lambda x: rs.to_device(x, "vulkan", storage="image")),
    ],
)
def test_mistakes(error, mistake):
    x = rs.ones((2, 2), "int8", device="reference")
    with pytest.raises(error) as raised:
        mistake(x)
    assert isinstance(raised.value, rs.RasterError) and (x.numpy() == 1).all()


@pytest.mark.parametrize("name", ["shape", "strides", "dtype", "device"])
def test_how_it_lies_in_memory_cannot_be_assigned(name):
    x = rs.zeros((2, 3))
    with pytest.raises(AttributeError):
        setattr(x, name, getattr(x.T, name))


def test_its_views_keep_to_the_limit_on_rank():
    x = rs.zeros((2000, *[1] * 63))
    assert "shape=(2000, 1, 1" in repr(x)
    for view in (lambda: x[None], lambda: x.reshape((2,) * 10**5)):
        with pytest.raises(ValueError, match="at most 64 axes"):
            view()


def test_the_class_says_where_tensors_come_from():
    with pytest.raises(TypeError, match=r"rs\.to_device"):
        rs.Tensor([1, 2, 3])


@pytest.mark.parametrize("call", [rs.matmul, lambda a, b, out: rs.sum(a, 0, out)])
def test_an_output_is_not_taken_for_a_dtype(call):
    with pytest.raises(TypeError, match="out="):
        rs.jit(call)(*np.ones((3, 2, 2), "f4"))


def test_a_reversed_tensor_reaches_pytorch_as_a_copy():
    torch = pytest.importorskip("torch")
    x = rs.to_device(np.float32([1, 2, 3]), "cpu")[::-1]
    assert torch.from_dlpack(x).tolist() == [3, 2, 1]
    assert np.shares_memory(np.from_dlpack(x, copy=False), np.asarray(x))


def test_pytorchs_dtypes_name_ours():
    torch = pytest.importorskip("torch")
    assert rs.astype(torch.ones(2), torch.bfloat16).dtype == torch.bfloat16
    assert rs.zeros(2, torch.bool).dtype == bool
