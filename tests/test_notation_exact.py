"""Where a trace could quietly differ from NumPy: precision, equal arguments, comparisons and masks."""

import dataclasses
import operator
from decimal import Decimal

import numpy as np
import pytest

import raster as rs
from raster.plan.facts import Target
from raster.plan.planner import make_plan

reference = rs.jit(device="reference")
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def test_results_are_in_c_order_so_reshaping_one_is_a_view():
    for compute in (lambda x: x.T * 2, lambda x: x.T.astype("int32"), lambda x: x[:, [0, 2]]):

        def f(x, compute):
            y = compute(x)
            y.reshape(-1)[1] = 99
            return y

        assert reference(f)(np.zeros((2, 3)), compute)[0, 1] == 99


@pytest.mark.parametrize(
    ("dtype", "formula"),
    [
        ("float64", lambda x, t, t0: t),
        ("float64", lambda x, t, t0: x + t),
        ("float64", lambda x, t, t0: x * np.sin(t)),
        ("float32", lambda x, t, t0: t - t0),
        ("float32", lambda x, t, t0: x * (t - t0)),
        ("float16", lambda x, t, t0: x + (t - t0)),
    ],
)
def test_floats_and_the_loop_variable_compute_in_float64(dtype, formula, device):
    def f(x, t0, dt):
        for i in rs.loop(len(x)):
            x[i] = formula(x[i], t0 + i * dt, t0)
        return x

    got = rs.jit(f, device=device)(np.ones(5, dtype), 1e9, 0.25)
    np.testing.assert_allclose(got, f(np.ones(5, dtype), 1e9, 0.25), rtol=1e-13)


def test_a_device_without_float64_gets_a_trace_without_it(monkeypatch):
    @rs.jit
    def f(x, a, b):
        for i in rs.loop(len(x)):
            x[i] = rs.where(a > b, x[i] * (1 - a**b), i * a)

    monkeypatch.setattr("raster.notation.jit._has_float64", lambda device: False)
    program = f.executor(np.ones((3, 4), np.float32), 0.5, 2.0).program
    assert all(buffer.dtype != np.float64 for buffer in program.buffers)
    assert make_plan(program, Target("vulkan", features=frozenset())).launches


@dataclasses.dataclass(frozen=True)
class Config:
    value: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


@pytest.mark.parametrize(
    "wrap",
    [
        Config,
        Slotted,
        lambda v: Config((Config(v),)),
        lambda v: frozenset([v]),
        lambda v: {v: None},
        lambda v: [{(v, "a"): None}],
    ],
)
def test_equal_arguments_that_can_be_told_apart_have_their_own_traces(wrap):
    traces = []
    f = rs.jit(lambda setting: (traces.append(1), repr(setting))[1], device="cpu")
    values = [1, 1.0, True, np.float32(1), Decimal("1"), Decimal("1.0"), 0.0, -0.0, 0]
    for value in values * 2:
        assert f(wrap(value)) == repr(wrap(value))
    assert len(traces) == len(values)


@pytest.mark.parametrize("signed", ["int8", "int64"])
def test_signed_integers_compare_exactly_with_uint64(signed, device):
    limits = np.iinfo(signed)
    a = np.array([limits.min, -1, 0, 1, limits.max - 1, limits.max], signed)[:, None]
    b = np.uint64([0, 1, 127, 2**63 - 1, 2**63, 2**64 - 1])

    def f(a, b):
        return [compare(*pair) for compare in COMPARISONS for pair in ((a, b), (b, a))]

    np.testing.assert_array_equal(rs.jit(f, device=device)(a, b), f(a, b), strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64", "uint64"])
def test_any_python_int_compares_with_any_integers(dtype):
    x = np.array([np.iinfo(dtype).min, 0, np.iinfo(dtype).max], dtype)

    def f(x):
        pairs = [pair for n in (-(2**70), -129, -1, 255, 300, 2**63, 2**64) for pair in ((x, n), (n, x))]
        return [compare(*pair) for compare in COMPARISONS for pair in pairs]

    def in_a_loop(x, y):
        for i in rs.loop(5):
            y[i, 0], y[i, 1] = x < 100 * i - 100, i % 4 * 128 > x
        return y

    np.testing.assert_array_equal(reference(f)(x), f(x), strict=True)
    y = np.zeros((5, 2, 3), bool)
    np.testing.assert_array_equal(reference(in_a_loop)(x, y.copy()), in_a_loop(x, y))
    assert rs.less(rs.to_device(x, "reference"), 2**64, out=y[0]).all()


@pytest.mark.parametrize(
    "view",
    [
        rs.flip,
        lambda a: rs.reshape(a, (2, 2)).T[0],
        lambda a: rs.split(a, 2)[0],
        lambda a: rs.broadcast_to(a, (2, 4)),
    ],
)
def test_a_view_of_an_untraced_array_cannot_go_stale(view):
    def f(x, use_later):
        a = np.zeros(4)
        b = view(a)
        before = x + b
        a[0] = 1
        return x + b if use_later else before

    assert (reference(f)(np.ones(()), False) == 1).all()
    with pytest.raises(rs.RasterError, match="has changed since"):
        reference(f)(np.ones(()), True)


@pytest.mark.parametrize("text", [lambda i: f"w{i}", lambda i: f"{i:02d}", str, "w{}".format, "w%s".__mod__])
def test_a_traced_number_does_not_become_text(text):
    def f(x, pick):
        for i in rs.loop(2):
            x[i] = {"w0": 1}.get(text(pick(x, i)), 0)

    for pick in (lambda x, i: i), (lambda x, i: x[i]):
        with pytest.raises(rs.RasterError, match="no digits"):
            reference(f)(np.int32([0, 1]), pick)


def test_traced_values_can_be_printed(capsys):
    def f(x, a):
        print(a, f"{x[0]} of {x}")

    reference(f)(np.zeros(2), 0.5)
    assert capsys.readouterr().out.startswith("<traced float> <traced float64 array of shape ()> of <traced")


ROWS, GRID = np.array([True, False, True]), np.arange(12).reshape(3, 4) % 5 == 0


@pytest.mark.parametrize(
    "key",
    [
        ROWS,
        ROWS & False,
        ([True, False],),
        (1, ROWS.tolist()),
        (..., GRID),
        (0, None, GRID),
        ([0, 1], ROWS, slice(1, 3)),
    ],
)
def test_known_masks(key, device):
    x = np.arange(24, dtype="int32").reshape((3, 2, 4) if isinstance(key, np.ndarray) else (2, 3, 4))

    def f(x):
        picked = x[key]
        x[key] = picked * 2
        x[key] += 1
        return picked

    theirs, ours, tensor = x.copy(), x.copy(), rs.to_device(x, device)
    expected = f(theirs)
    for got, written in (rs.jit(f, device=device)(ours), ours), (f(tensor), tensor):
        assert (got.shape, got.tolist(), written.tolist()) == (
            expected.shape,
            expected.tolist(),
            theirs.tolist(),
        )


def test_a_tensor_is_a_mask_for_a_tensor(device):
    x = rs.to_device(np.int32([[1, -2], [-3, 4]]), device)
    assert x[x > 0].tolist() == [1, 4]
    x[x < 0] = 0
    assert x.tolist() == [[1, 0], [0, 4]] and x[1, 1].item() == 4 and type(x[:1, :1].item()) is int
    with pytest.raises(ValueError, match="one element"):
        x.item()
    with pytest.raises(IndexError, match=r"mask of shape \(3,\) does not match"):
        x[:, ROWS]
    with pytest.raises(rs.RasterError, match=r"^x\[\.\.\.\]: .*0-d boolean mask"):
        x[True]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("ravel", r"reshape\(-1\)"),
        ("mT", "transpose"),
        ("itemsize", "dtype.itemsize"),
        ("abs", "rs.abs"),
        ("flags", "it has .shape"),
    ],
)
def test_a_missing_attribute_gets_its_own_hint(name, hint):
    with pytest.raises(AttributeError, match=hint):
        reference(lambda x: getattr(x, name))(np.zeros(2))


def test_every_part_of_a_broadcast_or_windowed_tensor_is_read_only(device):
    x = rs.to_device(np.float32([1, 2, 3]), device)
    write = rs.jit(lambda y: operator.setitem(y, ..., 0))
    write(x.copy())  # so that a call with the same shape is already known
    wide = rs.broadcast_to(x, (2, 3))
    for part in wide[0], wide.T[:, 1], rs.flip(wide)[0], rs.sliding_window_view(x, 3).reshape(3):
        for attempt in write, lambda y: operator.iadd(y, 1), lambda y: rs.negative(x, out=y):
            with pytest.raises(ValueError, match="read-only"):
                attempt(part)
        write(part.copy())
    if device in ("cpu", "reference"):
        assert not np.asarray(wide[0]).flags.writeable and not np.from_dlpack(wide[0]).flags.writeable
    assert x.tolist() == [1, 2, 3]
