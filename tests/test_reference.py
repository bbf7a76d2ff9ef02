"""The reference against NumPy, SciPy and exact arithmetic. Every other device is judged by it."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import special

import raster as rs
from raster import reference
from raster.ir.dtypes import BFLOAT16
from raster.ir.ops import FOLDS, OPS
from raster.ir.program import as_program
from raster.reference_math import FUNCTIONS

FLOATS = np.r_[np.linspace(-6, 6, 49), 1e-300, -1e-9, 0.999999, 0.49999999999999994, 30, -30, np.nan]
DEFINITIONS = {
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "sigmoid": special.expit,
    "silu": lambda x: x * special.expit(x),
    "softplus": lambda x: -special.log_expit(-x),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * special.expit(np.sqrt(8 / np.pi) * x * (1 + 0.044715 * x * x)),
    "hardswish": lambda x: np.select([x <= -3, x >= 3], [0, x], x * (x + 3) / 6),
    "relu": lambda x: np.where(x < 0, 0, x),
    "rsqrt": lambda x: x**-0.5,
    "round_half_away": lambda x: np.where(abs(x) % 1 == 0.5, np.sign(x) * np.ceil(abs(x)), np.rint(x)),
    "trunc_divide": lambda a, b: np.trunc(a / b),
    "squared_difference": lambda a, b: (a - b) ** 2,
}


def run(steps, **arrays):
    reference.run(as_program(steps), arrays)


def evaluate(op, dtype, *sources):
    """An op (None: a cast) on arrays and Python scalars."""
    arrays = {f"x{k}": x for k, x in enumerate(sources) if isinstance(x, np.ndarray)}
    views = [
        rs.Buffer(f"x{k}", x.size, x.dtype).view(x.shape) if f"x{k}" in arrays else x
        for k, x in enumerate(sources)
    ]
    out = np.zeros(np.broadcast_shapes(*map(np.shape, sources)), dtype)
    dst = rs.Buffer("out", out.size, dtype).view(out.shape)
    run(
        (rs.Binary if views[1:] else rs.Unary)(op, dst, *views) if op else rs.Region(dst, *views),
        out=out,
        **arrays,
    )
    return out


def test_every_op_has_its_own_definition():
    assert set(FUNCTIONS) == set(OPS)


@pytest.mark.parametrize("op", sorted(FUNCTIONS))
def test_op_agrees_with_numpy_or_scipy(op):
    values = np.int16([0, 1, -1, 5, 15, 16, 99, -32768]) if op.startswith("bitwise") else FLOATS
    sources = [values[:, None], values][: OPS[op].arity]
    with np.errstate(all="ignore"):
        expected = (DEFINITIONS.get(op) or getattr(np, op))(*sources)
    got = evaluate(op, expected.dtype, *sources)
    np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=1e-12)


@pytest.mark.parametrize(
    ("op", "a", "b", "expected"),
    [
        ("floor_divide", [7, -7, 7, -128], [2, 2, 0, -1], [3, -4, 0, -128]),
        ("trunc_divide", [7, -7, 7, -128], [2, 2, 0, -1], [3, -3, 0, -128]),
        ("remainder", [7, -7, 7, -128], [-2, 2, 0, -1], [-1, 1, 0, 0]),
        ("fmod", [7, -7, 7, -128], [-2, 2, 0, -1], [1, -1, 0, 0]),
        ("pow", [2, 1, -1, -1, 0, 3, 0], [-1, -5, -3, -128, -1, 5, 0], [0, 1, -1, 1, 0, -13, 1]),
        ("add", [127], [1], [-128]),
        ("squared_difference", [100], [-100], [64]),
    ],
)
def test_integers_wrap_in_their_own_dtype_before_the_cast(op, a, b, expected):
    assert evaluate(op, "int32", np.int8(a), np.int8(b)).tolist() == expected


def test_promotion():
    assert evaluate("divide", "float64", np.int64([1]), 3)[0] == np.float32(1 / 3)
    assert evaluate("add", "float64", np.float16([0]), 0.1)[0] == np.float16(0.1)
    assert evaluate("less", "bool", np.int64([-1]), np.uint64([0]))[0]
    assert evaluate("add", "int8", np.uint8([2, 0]).view(bool), np.array([True, False])).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_floats_truncate_and_saturate(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [1.9, -1.9, 2.0**31, -(2.0**63), 2.0**63, 2.0**63 - 1024, 2.0**64, 1e300]
    expected = [min(max(int(x), low), high) for x in values] + [high, low, 0]
    assert evaluate(None, dtype, np.array([*values, np.inf, -np.inf, np.nan])).tolist() == expected


def nearest_bfloat16(value):
    spacing = Fraction(2) ** (abs(int(value)).bit_length() - 8)
    return round(Fraction(value) / spacing) * spacing  # Python rounds ties to even


@pytest.mark.parametrize(("dtype", "power"), [("float64", 40), ("int32", 30), ("int64", 62), ("uint64", 63)])
def test_bfloat16_is_rounded_once(dtype, power):
    ties = [2**power + odd * 2 ** (power - 8) for odd in (1, 3)]
    signs = (1,) if dtype == "uint64" else (1, -1)
    values = [sign * (tie + nudge) for tie in ties for nudge in (-1, 0, 1) for sign in signs]
    got = evaluate(None, BFLOAT16, np.array(values, dtype))
    assert got.astype(float).tolist() == [nearest_bfloat16(value) for value in values]


def test_bfloat16_at_the_ends_of_its_range():
    got = evaluate(None, BFLOAT16, np.array([1e300, -np.inf, np.nan, -1e-300, 2.0**-134 * (1 + 2.0**-40)]))
    np.testing.assert_array_equal(got.astype(float), [np.inf, -np.inf, np.nan, -0.0, 2.0**-133])


X, Y, IDS = rs.Buffer("x", 8, "int32"), rs.Buffer("y", 8, "int32"), rs.Buffer("ids", 4, "int64")
T = rs.Buffer("t", 8, "int32", scratch=True)


def each(buffer, offset=0, step=1):
    return rs.View(buffer, (), (), offset, step)


def indexed(buffer, **options):
    return rs.View(buffer, (), (), lookups=[rs.Lookup(each(IDS), 1, 8, **options)])


@pytest.mark.parametrize("fold", FOLDS)
def test_accumulate_is_ufunc_at(fold):
    x, y, ids = np.arange(-3, 5, dtype="int32"), np.full(8, 2, "int32"), np.int64([1, -1, 1, 7])
    expected = y.copy()
    getattr(np, fold).at(expected, ids, x[:4])
    run(rs.Loop(4, [rs.Region(indexed(Y), each(X), fold)], parallel=True), x=x, y=y, ids=ids)
    assert y.tolist() == expected.tolist()


def test_a_batched_product_with_a_bias():
    random = np.random.default_rng(0)
    shapes = {"y": (2, 3, 4, 6), "a": (2, 1, 4, 5), "b": (3, 5, 6), "bias": (6,)}
    arrays = {name: random.normal(size=shape) for name, shape in shapes.items()}
    expected = arrays["y"] - (arrays["a"] @ arrays["b"] + arrays["bias"])
    views = [rs.Buffer(name, x.size, x.dtype).view(x.shape) for name, x in arrays.items()]
    run(rs.MatMul(*views, accumulate="subtract"), **arrays)
    np.testing.assert_allclose(arrays["y"], expected, rtol=1e-13, atol=1e-13)


def test_a_stray_index_is_raised_after_every_valid_write():
    x, y = np.arange(8, dtype="int32"), np.full(8, 9, "int32")
    steps = [rs.Loop(4, [rs.Region(each(Y), indexed(X))]), rs.Region(each(Y, 7), 70)]
    with pytest.raises(IndexError, match=r"step 0, command 0: index -9 from 'ids' .* extent 8 of buffer 'x'"):
        run(steps, x=x, y=y, ids=np.int64([3, -9, -8, -1]))
    assert y.tolist() == [3, 0, 0, 7, 9, 9, 9, 70]


def test_a_long_loop():
    ids, out = np.arange(30_000) % 8, np.zeros(30_000, "int32")
    element = rs.View(X, (), (), lookups=[rs.Lookup(each(rs.Buffer("ids", 30_000, "int64")), 1, 8)])
    loop = rs.Loop(30_000, [rs.Region(each(rs.Buffer("out", 30_000, "int32")), element)], parallel=True)
    run(loop, x=np.arange(8, dtype="int32"), ids=ids, out=out)
    assert np.array_equal(out, ids)


ONE, SHARED = each(Y, step=0), each(T, step=0)
KEPT = {
    "own elements": [rs.Region(each(Y), each(X, step=0)), rs.Binary("add", each(Y), each(Y), 1)],
    "one fold": [rs.Region(ONE, each(X), "add"), rs.Region(ONE, 1, "add")],
    "scratch written first": [rs.Region(SHARED, 0), rs.Region(SHARED, 1, "add"), rs.Region(each(Y), SHARED)],
    "dropped writes": [rs.Region(indexed(Y, bounds="skip", unique=True), 1)],
}
BROKEN = {
    "iteration 0 writes element 0 of 'y' and iteration 1 writes": [rs.Region(ONE, 1)],
    "iteration 0 writes element 1 of 'y' and iteration 1 reads": [rs.Region(each(Y, 1), each(Y))],
    "iteration 0 reads element 1 of 'y' and iteration 1 writes": [rs.Region(each(Y), each(Y, 1))],
    r"\(add\) .* \(subtract\)": [rs.Region(ONE, 1, "add"), rs.Region(ONE, 1, "subtract")],
    r"\(add\) .* reads": [rs.Region(ONE, 1, "add"), rs.Region(each(X), ONE)],
    "element 0 of 't'": [rs.Region(each(Y), SHARED), rs.Region(SHARED, 1)],
    "element 1 of 'ids'": [rs.Region(each(IDS, 1), indexed(X, bounds="skip"))],
}


def run_parallel(commands, **arrays):
    arrays = {"x": np.zeros(8, "int32"), "y": np.zeros(8, "int32"), "ids": np.int64([9, 2, 9, 0]), **arrays}
    run(rs.Loop(3, commands, parallel=True), **arrays)
    return arrays["y"]


@pytest.mark.parametrize("name", KEPT)
def test_a_kept_promise_passes(name):
    assert run_parallel(KEPT[name]).sum() == (1 if name == "dropped writes" else 3)


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_parallel_names_the_clash(message):
    with pytest.raises(ValueError, match=f"step 0: parallel=True.*{message}"):
        run_parallel(BROKEN[message])


def test_parallel_goes_by_memory_address():
    memory, copy = np.arange(17, dtype="int32"), [rs.Region(each(Y), each(X))]
    run_parallel(copy, x=memory[:8], y=memory[:8])
    run_parallel(copy, x=memory[0:16:2], y=memory[1:16:2])
    with pytest.raises(ValueError, match="the same memory"):
        run_parallel(copy, x=memory[:8], y=memory[1:9])
    third_byte_of_y1 = rs.View(rs.Buffer("bytes", 68, "uint8"), (), (), offset=6)
    with pytest.raises(ValueError, match=r"element 6 of 'bytes' .* element 1 of 'y'"):
        run_parallel([rs.Region(each(Y), third_byte_of_y1)], y=memory[:8], bytes=memory.view("uint8"))


@pytest.mark.parametrize("accumulate", [None, "add"])
def test_unique_holds_across_iterations(accumulate):
    loop = rs.Loop(4, [rs.Region(indexed(Y, unique=True), 1, accumulate)])
    with pytest.raises(ValueError, match=r"command 0: unique=True .* element 7 of 'y' is written 2 times"):
        run(loop, y=np.zeros(8, "int32"), ids=np.int64([7, 0, 1, -1]))
