"""The operator library against NumPy and PyTorch. tests/test_ops.py measures each op's accuracy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from harness import FULL

import raster as rs
from raster.ir.ops import LATER, OPS

windows = np.lib.stride_tricks.sliding_window_view


def sample(*shape, dtype="float32", seed=0):
    """Small whole numbers, so that sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


X, EMPTY, POINT = sample(3, 4, 5), sample(2, 0, 3), sample()
INTS, BYTES, FLAGS = (sample(3, 4, 5, dtype=dtype) for dtype in ("int32", "uint8", "bool"))
NANS = np.float32([[1, np.nan, 3, np.nan], [-np.inf, 2, 2, -np.inf]])
IDS = np.int16([[2, -1], [0, 2]])


def call(*args, **kwargs):
    return args, kwargs


# Each of these means the same in raster and in NumPy.
LIKE_NUMPY = {
    "astype": [call(X, "int8"), call(INTS, "float16"), call(X.T, ml_dtypes.bfloat16), call(X, "bool")],
    "copy": [call(X[::-1].T), call(EMPTY), call(POINT)],
    "permute_dims": [call(X, (2, 0, -2)), call(POINT, ())],
    "reshape": [
        call(X.T, (6, -1)),
        call(X, -1),
        call(EMPTY, (0, 7)),
        call(POINT, (1, 1)),
        call(X, 60, copy=True),
    ],
    "broadcast_to": [call(X[:, :1], (2, 3, 4, 5)), call(POINT, 3), call(X[:1], (0, 4, 5))],
    "flip": [call(X), call(X, axis=-1), call(X, (0, 2)), call(EMPTY, 1), call(POINT)],
    "split": [
        call(X, 2, axis=1),
        call(X, [1, 9], -1),
        call(X, np.int64([2, 1])),
        call(X, []),
        call(EMPTY, 3, 1),
    ],
    "sliding_window_view": [
        call(X, (2, 3), (0, 2)),
        call(X, (3, 1, 2)),
        call(X, (2, 2), (1, 1)),
        call(X, 0, 0),
    ],
    "concat": [
        call([X, INTS[:, :2], BYTES], axis=1),
        call([X, POINT, EMPTY], axis=None),
        call((EMPTY, sample(2, 1, 3)), -2),
        call(X),
        call([[1, 2], np.int8([3])]),
    ],
    "stack": [call([X, BYTES], axis=-1), call([POINT, POINT]), call([EMPTY], 1)],
    "roll": [
        call(X, (1, -7), (0, 2)),
        call(X.T, 13),
        call(X, 2, (0, 1)),
        call(X, (1, 2), 1),
        call(X, np.int64(5), np.int64(2)),
        call(EMPTY, 1, 1),
        call(POINT, 1),
    ],
    "tile": [call(X, (2, 1)), call(X[0, 0], (2, 1, 3)), call(X, 0), call(POINT, 3), call(X, ())],
    "repeat": [
        call(X, 2, axis=1),
        call(X.T, 2),
        call(X, [2, 0, 1], 0),
        call(X, np.int32([1, 0, 0, 3]), 1),
        call(X, 0, -1),
        call(POINT, 2),
        call(EMPTY, np.int32([]), 1),
    ],
    "pad": [
        call(X, ((1, 0), (0, 2), (2, 3)), constant_values=((1, 2), (3, 4), (5, 6))),
        call(X, (1, 2), mode="reflect"),
        call(X, 1, constant_values=0.5),
        call(INTS, [[2]], constant_values=(7, -7)),
        call(X, np.int64([[0, 1], [2, 0], [1, 1]]), "edge"),
        call(EMPTY, 1),
        call(EMPTY, ((1, 1), (0, 0), (1, 1)), "wrap"),
        call(sample(2, 2, 2, 2, 2, 2), 1, "reflect"),
        call(sample(2, 2, 2, 2, 2), 1, "edge"),
    ],
    "where": [call(X > 0, X, INTS[0]), call(INTS, 0.5, X), call(FLAGS, 1, 2), call(True, BYTES, 7)],
    "clip": [
        call(NANS, -100, 2),
        call(NANS, max=2),
        call(X, min=X[0]),
        call(X, 2, -2),
        call(BYTES, -5, 300),
        call(INTS, None, None),
    ],
    "take": [call(X, IDS, axis=1), call(X, [59, -60], axis=None), call(X, -1, 2), call(X, np.int64([]), 0)],
    "take_along_axis": [
        call(X, INTS[:, :, :2], axis=2),
        call(X[:1], np.uint8([[[1]], [[3]]]), axis=1),
        call(X, IDS[0], axis=None),
    ],
    "matmul": [
        call(sample(2, 1, 3, 4), X),
        call(X, X[0, 0]),
        call(X[0, :, 0], X),
        call(X[0, 0], X[0, 1]),
        call(INTS, BYTES[0].T),
        call(FLAGS, FLAGS[0].T),
        call(sample(2, 0), sample(0, 3)),
    ],
    "sum": [
        call(X, axis=(0, 2), keepdims=True),
        *map(call, (X, INTS, BYTES, FLAGS, EMPTY, POINT)),
        call(X / 2, 1, "int8"),
        call(X, ()),
        call(EMPTY, axis=1),
    ],
    "prod": [call(X, axis=-1), call(BYTES, 0), call(EMPTY, 1), call(INTS, 1, "float64", keepdims=True)],
    "mean": [call(X, axis=1), call(X, (0, 1), keepdims=True), call(X.astype("float16"), 1), call(POINT)],
    **{
        name: [call(NANS, axis=1), call(X), call(BYTES, 0), call(FLAGS, -1, keepdims=True), call(EMPTY, 0)]
        for name in ("max", "min", "argmax", "argmin")
    },
    **{
        name: [
            call(X, axis=1),
            call(BYTES[0, 0]),
            call(FLAGS, axis=0),
            call(INTS, axis=-1, dtype="int8", include_initial=True),
            call(EMPTY, axis=1, include_initial=True),
            call(POINT),
        ]
        for name in ("cumulative_sum", "cumulative_prod")
    },
}
VIEWS = ("permute_dims", "reshape", "broadcast_to", "flip", "split", "sliding_window_view")


def in_numpy(name, args, kwargs):
    return (windows if name == "sliding_window_view" else getattr(np, name))(*args, **kwargs)


def moved(value, device):
    if isinstance(value, list | tuple):
        return type(value)(moved(item, device) for item in value)
    return rs.to_device(value, device) if isinstance(value, np.ndarray) else value


def assert_same(got, expected):
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
        return
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), rtol=1e-6)


def on(device, name, *args, **kwargs):
    """The operator inside a jit function, whose first argument is its first."""
    return rs.jit(lambda first: getattr(rs, name)(first, *args[1:], **kwargs), device=device)(args[0])


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_called_directly_on_tensors(name, device):
    for args, kwargs in LIKE_NUMPY[name][: None if FULL or device == "reference" else 1]:
        assert_same(getattr(rs, name)(*moved(args, device), **kwargs), in_numpy(name, args, kwargs))


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_inside_jit(name):
    for args, kwargs in LIKE_NUMPY[name]:
        got = on("reference", name, *args, **kwargs)
        assert_same(got, in_numpy(name, args, kwargs))
        assert name in VIEWS or np.asarray(got).flags.c_contiguous


@pytest.mark.parametrize("name", [name for name in LIKE_NUMPY if name not in VIEWS])
def test_out_may_be_strided_and_wider(name):
    for (args, kwargs), wider in itertools.product(LIKE_NUMPY[name], (False, True)):
        expected = np.asarray(in_numpy(name, args, kwargs))
        expected = expected.astype(np.float64 if wider else expected.dtype)
        block = rs.to_device(np.ones((*expected.shape[::-1], 2), expected.dtype), "reference")
        out = block[..., 0].T
        if not (wider and name == "matmul"):  # which would then also compute wider
            assert getattr(rs, name)(*args, **kwargs, out=out) is out
            assert_same(out, expected)
            assert (block.numpy()[..., 1] == 1).all()


@pytest.mark.parametrize("name", [name for name in LIKE_NUMPY if name != "split"])
def test_inside_a_loop(name):
    (first, *rest), kwargs = LIKE_NUMPY[name][0]
    several = isinstance(first, list)
    batch = np.stack([x := first[0] if several else first, x[::-1]])
    expected = np.stack([in_numpy(name, ([x, *first[1:]] if several else x, *rest), kwargs) for x in batch])

    @rs.jit(device="reference")
    def f(batch):
        y = rs.empty(expected.shape, expected.dtype)
        for i in rs.loop(2, parallel=True):
            y[i] = getattr(rs, name)([batch[i], *first[1:]] if several else batch[i], *rest, **kwargs)
        return y

    assert_same(f(batch), expected)


@pytest.mark.parametrize(
    "operate",
    [
        lambda xp, x, **out: xp.roll(x, 1, 0, **out),
        lambda xp, x, **out: xp.concat([x[2:], x[:2]], **out),
        lambda xp, x, **out: xp.pad(x[:2, :2], 1, **out),
        lambda xp, x, **out: xp.cumulative_sum(x.T, axis=0, **out),
        lambda xp, x, **out: xp.sum(xp.broadcast_to(x.T, (2, 4, 4)), axis=0, **out),
        lambda xp, x, **out: xp.matmul(x, x, **out),
        lambda xp, x, **out: xp.subtract(x.T, x, **out),
        lambda xp, x, **out: xp.take(x, [3, 2, 1, 0], axis=1, **out),
    ],
)
def test_out_may_be_an_input(operate):
    original = sample(4, 4)
    direct, jitted = rs.to_device(original, "reference"), original.copy()
    operate(rs, direct, out=direct)
    rs.jit(lambda x: operate(rs, x, out=x), device="reference")(jitted)
    assert_same([direct, jitted], [operate(np, original)] * 2)


def test_views_share_memory_with_numpy_arrays():
    for name in VIEWS:
        (x, *rest), kwargs = LIKE_NUMPY[name][1 if name == "reshape" else 0]
        view, expected = getattr(rs, name)(x, *rest, **kwargs), in_numpy(name, (x, *rest), kwargs)
        view, expected = (view[0], expected[0]) if name == "split" else (view, expected)
        assert np.shares_memory(view, x) and view.flags.writeable == expected.flags.writeable
    assert not np.shares_memory(rs.reshape(X, -1, copy=True), X)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_by_any_width(mode):
    for size, before, after in itertools.product((1, 2, 4), (0, 1, 3, 4, 11), (0, 3, 5)):
        x = np.arange(1, size + 1)
        assert_same(on("reference", "pad", x, (before, after), mode), np.pad(x, (before, after), mode))


def test_pad_wider_than_one_axis_only(device):
    widths = ((0, 0), (9, 2), (1, 4))
    assert_same(on(device, "pad", X, widths, "reflect"), np.pad(X, widths, "reflect"))


@pytest.mark.parametrize("op", OPS)
def test_each_op_is_an_operator(op):
    dtype = "int16" if "bitwise" in op else "float32"
    operands = [np.abs(sample(3, 1, dtype=dtype)) + 1, np.abs(sample(4, dtype=dtype)) + 1][: OPS[op].arity]
    got = on("reference", op.removeprefix(LATER), *operands)
    views = [rs.Buffer(f"x{k}", x.size, dtype).view(x.shape) for k, x in enumerate(operands)]
    command = (rs.Unary, rs.Binary)[len(views) - 1](
        op, rs.Buffer("y", got.size, got.dtype).view(got.shape), *views
    )
    expected = np.empty_like(got)
    rs.Executor(command, "reference")(y=expected, **{f"x{k}": x for k, x in enumerate(operands)})
    assert_same(got, expected)
    if isinstance(getattr(np, op, None), np.ufunc):
        with np.errstate(all="ignore"):
            assert_same(got, getattr(np, op)(*operands))


def test_promotion_is_numpys_but_for_rule_5():
    dtypes = ["bool", "int8", "uint8", "int32", "uint64", "float16", "float32", "float64"]
    for a, b in itertools.combinations_with_replacement(dtypes, 2):
        x, y = np.ones(2, a), np.ones(2, b)
        assert_same(on("reference", "multiply", x, y), x * y)
    assert on("reference", "divide", INTS, INTS).dtype == on("reference", "exp", BYTES).dtype == np.float32
    assert on("reference", "mean", INTS).dtype == on("reference", "softmax", INTS).dtype == np.float32
    assert on("reference", "mean", np.full(3, 2**62)) == 2.0**62


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_16_bit_sums_stay_wide(dtype, device):
    ones = np.ones(2304, dtype)

    @rs.jit(device=device)
    def f(x):
        nested = rs.empty(len(x), x.dtype)
        for _ in rs.loop(1):
            nested[...] = rs.cumulative_sum(x)
        return rs.sum(x), rs.mean(x * 256), rs.cumulative_sum(x)[-1], nested[-1], x @ x

    assert [float(x) for x in f(ones)] == [2304, 256, 2304, 2304, 2304]


def test_softmax(device):
    torch = pytest.importorskip("torch")
    x = np.float32([[1000, 1001, -np.inf], [0, 1, 2]])
    np.testing.assert_allclose(on(device, "softmax", x), torch.softmax(torch.tensor(x), -1), rtol=1e-5)
    assert on("reference", "softmax", EMPTY, 1).shape == EMPTY.shape
    half = on("reference", "softmax", X.astype("float16"), axis=0)
    assert_same(half, torch.softmax(torch.tensor(X), 0).half())


def test_take_and_scatter_bounds(device):
    x, ids = rs.to_device(np.int32([10, 20, 30]), device), np.int32([2, -1, 3])
    assert rs.take(x, ids, bounds="skip").numpy().tolist() == [30, 0, 0]
    assert rs.scatter(x, ids, np.int32([1, 2, 3]), bounds="skip") is x and x.numpy().tolist() == [10, 20, 1]
    with pytest.raises(IndexError):
        rs.scatter(x, np.int32([-3, 3, 1]), np.int32([4, 5, 6]))
        rs.synchronize()
    assert x.numpy().tolist() == [4, 6, 1]


@pytest.mark.parametrize("accumulate", [None, "add", "subtract", "multiply", "minimum", "maximum"])
def test_scatter(accumulate):
    got, expected, src = rs.to_device(X, "reference"), X.copy(), sample(3, 2, 2, 5, seed=1)
    rs.scatter(got, IDS, src, axis=-2, accumulate=accumulate)
    if accumulate is None:
        expected[:, IDS] = src
    else:
        getattr(np, accumulate).at(expected, (slice(None), IDS), src)
    assert_same(got, expected)


def test_scatters_promise_is_checked_by_the_reference():
    with pytest.raises(ValueError, match="unique"):
        rs.scatter(rs.zeros(3, device="reference"), np.int32([1, 1]), 1, unique=True)


@pytest.mark.parametrize("channels", [0, 1, 4, 5, 11])
def test_nc4hw4(channels):
    x = sample(2, channels, 2, 3)
    padded = np.pad(x, ((0, 0), (0, -channels % 4), (0, 0), (0, 0)))
    packed = on("reference", "pack_nc4hw4", x)
    assert_same(packed, padded.reshape(2, (channels + 3) // 4, 4, 2, 3).transpose(0, 1, 3, 4, 2))
    assert_same(on("reference", "unpack_nc4hw4", packed, channels), x)


def test_depth_to_space_is_in_dcr_order():
    x = np.arange(2 * 18 * 2 * 4).reshape(2, 18, 2, 4)
    y = on("reference", "depth_to_space", x, 3)
    for c, i, j in np.ndindex(2, 6, 12):
        assert y[1, c, i, j] == x[1, (i % 3 * 3 + j % 3) * 2 + c, i // 3, j // 3]
    assert_same(on("reference", "space_to_depth", y, 3), x)


def test_upsample_sizes_and_scales():
    torch = pytest.importorskip("torch")
    x = rs.to_device(sample(2, 3, 4, 5), "reference")
    for options, size in [
        ({"scale": 2}, (8, 10)),
        ({"scale": 1.5}, (6, 7)),
        ({"scale": (0.5, np.float32(3))}, (2, 15)),
        ({"scale": 1.00001}, (4, 5)),
        ({"size": 3}, (3, 3)),
        ({"size": (1, 16)}, (1, 16)),
    ]:
        expected = torch.nn.functional.interpolate(torch.tensor(x.numpy()), size)
        assert_same(rs.upsample_nearest2d(x, **options), expected)


@pytest.mark.parametrize(
    ("name", "args", "dtype"),
    [
        ("zeros", [(2, 0)], "float32"),
        ("ones", [np.int64(3), "bool"], "bool"),
        ("full", [(2, 2), 0.25], "float32"),
        ("full", [(), True], "bool"),
        ("full", [(2, 2), np.int8([1, 2])], "int8"),
        ("full", [2, np.float16(3)], "float16"),
        ("full", [2, 2.9, "int32"], "int32"),
        ("arange", [5], "int64"),
        ("arange", [5, -4, -3], "int64"),
        ("arange", [3, 3], "int64"),
        ("arange", [2**60, 2**60 + 2], "int64"),
        ("arange", [0, 1, 0.1], "float32"),
        ("arange", [1, 2, 0.1, "float64"], "float64"),
        ("arange", [0.5, 5, 1.5, "int8"], "int8"),
    ],
)
def test_creation(name, args, dtype):
    expected = getattr(np, name)(*args).astype(dtype)
    made = getattr(rs, name)(*args, device="reference")
    assert isinstance(made, rs.Tensor) and made.device == "reference"
    assert_same([made, rs.jit(lambda: getattr(rs, name)(*args), device="reference")()], [expected] * 2)


def test_arange_may_start_at_the_loop_variable():
    @rs.jit(device="reference")
    def f(y):
        for i in rs.loop(3):
            y[i] = rs.arange(2 * i, 2 * i + 2)
        return y

    assert f(np.zeros((3, 2))).ravel().tolist() == list(range(6))


IMAGE = sample(1, 6, 4, 4)


@pytest.mark.parametrize(
    ("error", "name", "args", "kwargs"),
    [
        (np.exceptions.AxisError, "sum", *call(X, 3)),
        (np.exceptions.AxisError, "stack", *call([X], -5)),
        (np.exceptions.AxisError, "take", *call(X, IDS, 3)),
        (TypeError, "sum", *call(X, 1.0)),
        (TypeError, "argmax", *call(X, (0, 1))),
        (ValueError, "flip", *call(X, (0, -3))),
        (ValueError, "permute_dims", *call(X, (0, 1))),
        (ValueError, "reshape", *call(X, (7, 9))),
        (ValueError, "reshape", *call(X.T, -1, copy=False)),
        (ValueError, "broadcast_to", *call(X, (4, 5))),
        (ValueError, "split", *call(X, 2)),
        (ValueError, "split", *call(X, 0)),
        (ValueError, "sliding_window_view", *call(X, 4, 0)),
        (ValueError, "sliding_window_view", *call(X, 2)),
        (ValueError, "concat", *call([])),
        (ValueError, "concat", *call([X, X.T])),
        (ValueError, "concat", *call([POINT])),
        (TypeError, "concat", *call(3)),
        (ValueError, "stack", *call([X, X[1:]])),
        (ValueError, "roll", *call(X, (1, 2), (0, 1, 2))),
        (ValueError, "tile", *call(X, -1)),
        (ValueError, "repeat", *call(X, [1, 2], 0)),
        (ValueError, "repeat", *call(X, -1)),
        (ValueError, "pad", *call(X, -1)),
        (ValueError, "pad", *call(X, (1, 2, 3))),
        (TypeError, "pad", *call(X, 1.5)),
        (ValueError, "pad", *call(X, 1, "mirror")),
        (ValueError, "pad", *call(X, 1, "edge", 2)),
        (ValueError, "pad", *call(EMPTY, 1, "edge")),
        (ValueError, "max", *call(EMPTY, 1)),
        (ValueError, "argmin", *call(EMPTY)),
        (ValueError, "cumulative_sum", *call(X)),
        (ValueError, "matmul", *call(X, X)),
        (ValueError, "matmul", *call(X, POINT)),
        (ValueError, "where", *call(FLAGS, X, X.T)),
        (IndexError, "take", *call(X, [3])),
        (IndexError, "take", *call(X, X)),
        (ValueError, "take", *call(X, IDS, bounds="clip")),
        (ValueError, "take_along_axis", *call(X, IDS)),
        (IndexError, "take_along_axis", *call(X, INTS[:2])),
        (ValueError, "scatter", *call(X.copy(), IDS, X)),
        (ValueError, "scatter", *call(X.copy(), IDS, 1, accumulate="divide")),
        (TypeError, "add", *call(X, X, out=INTS.copy())),
        (ValueError, "add", *call(X, X, out=X[0].copy())),
        (ValueError, "sum", *call(X, 0, out=X.copy())),
        (TypeError, "tanh", *call(X, out=[0])),
        (ValueError, "tanh", *call(X, out=np.broadcast_to(POINT, X.shape))),
        (OverflowError, "add", *call(BYTES, -1)),
        (TypeError, "subtract", *call(FLAGS, FLAGS)),
        (TypeError, "bitwise_and", *call(X, 1)),
        (TypeError, "abs", *call(np.ones(2, complex))),
        (TypeError, "astype", *call(X, "float128ish")),
        (ValueError, "pack_nc4hw4", *call(X)),
        (ValueError, "unpack_nc4hw4", *call(sample(1, 2, 3, 3, 4), 4)),
        (ValueError, "depth_to_space", *call(IMAGE, 2)),
        (ValueError, "space_to_depth", *call(IMAGE, 3)),
        (ValueError, "upsample_nearest2d", *call(IMAGE)),
        (ValueError, "upsample_nearest2d", *call(IMAGE, 2, 2)),
        (ValueError, "upsample_nearest2d", *call(IMAGE, scale=0.1)),
        (ValueError, "upsample_nearest2d", *call(IMAGE, scale=np.nan)),
        (TypeError, "upsample_nearest2d", *call(IMAGE, scale="2")),
        (ValueError, "zeros", *call((2, -1))),
        (TypeError, "empty", *call(2.0)),
        (MemoryError, "empty", *call(2**60)),
        (ValueError, "arange", *call(0, 5, 0)),
        (OverflowError, "arange", *call(300, dtype="int8")),
    ],
)
def test_bad_arguments(error, name, args, kwargs):
    with pytest.raises(error) as raised:
        getattr(rs, name)(*args, **kwargs)
    assert isinstance(raised.value, rs.RasterError)


@pytest.mark.parametrize("name", ["add", "subtract"])
def test_a_destination_in_the_place_of_alpha_is_refused(name):
    x = np.ones(3, np.float32)
    with pytest.raises(TypeError, match="out="):
        getattr(rs, name)(x, x, x)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "cumulative_sum", "cumulative_prod"])
@pytest.mark.parametrize(
    ("x", "dtype"), [(np.float16([60000, 50016, 3]), "float32"), (np.int32([2**24 + 1, 4, 2]), "float64")]
)
def test_a_fold_into_a_wider_float_keeps_that_width(name, x, dtype):
    x = rs.to_device(x, "reference")
    expected = getattr(np, name)(x.numpy().astype(dtype))
    got = getattr(rs, name)(x, out=np.zeros(expected.shape, dtype))
    np.testing.assert_allclose(got, expected, rtol=2 * np.finfo(dtype).eps)
