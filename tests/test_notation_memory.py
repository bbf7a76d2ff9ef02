"""Views that depend on an argument's true strides, results built in pieces, and captured arrays."""

import numpy as np
import pytest

import raster as rs
from raster.runtime.binding import Binding

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
calls = 0


def counting(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def agree(function, base, views, device="reference"):
    """As in NumPy, on arguments that are views of one array. The second call takes the fast path."""
    ours, theirs, traced = base.copy(), base.copy(), rs.jit(function, device=device)
    for _ in range(2):
        np.testing.assert_array_equal(traced(*views(ours)), function(*views(theirs)), strict=True)
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("take", "flatten"),
    [
        (lambda a: a.T, lambda x: x.T.reshape(-1)),
        (lambda a: a[::-1], lambda x: x[::-1].reshape(-1)),
        (lambda a: a[:, :3], lambda x: x[:, ::2].reshape(-1)),
    ],
)
def test_a_reshape_that_only_an_arguments_strides_allow_is_a_view(device, take, flatten):
    def f(x, whole):
        flat = flatten(x)
        whole += 100
        flat[1:3] = flat[4:6]
        x[0] *= 2
        return flat + 1

    agree(f, counting(3, 4), lambda a: (take(a), a), device)
    a = counting(3, 4)
    returned = rs.jit(flatten, device=device)(take(a))
    assert np.shares_memory(returned, a) and returned.tolist() == flatten(take(a)).tolist()


def test_such_a_reshape_moves_with_the_loop_and_with_an_index(device):
    def f(x, ids):
        for i in rs.loop(3):
            x[2 - i].T.reshape(-1)[1:] += x[ids[i]].T.reshape(-1)[:-1]

    agree(f, counting(3, 2, 4), lambda a: (a[::-1].transpose(0, 2, 1), np.int32([0, -1, 1])), device)


def test_such_a_reshape_takes_the_short_cut_wherever_the_array_lies(monkeypatch):
    def f(x, y):
        x[::-1].reshape(-1)[1:] += y[:-1]
        return x + 1

    monkeypatch.setattr(Binding, "run", None)
    traced, ours, theirs = rs.jit(f), counting(40), counting(40)
    for start in 0, 1, 20, 28, 0:
        found, expected = (
            call(a[start : start + 12].reshape(3, 4)[::-1], a[10:22])
            for call, a in ((traced, ours), (f, theirs))
        )
        assert np.array_equal(found, expected) and np.array_equal(ours, theirs)


def test_such_a_reshape_of_a_broadcast_argument_is_read_only():
    def f(x):
        x.T.reshape(-1)[0] = 1

    with pytest.raises(ValueError, match="read-only"):
        rs.jit(f, device="reference")(np.lib.stride_tricks.as_strided(counting(1), (2, 3), (0, 0)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "build",
    [
        lambda x: rs.pad(x * 2, ((2, 2), (0, 0))),
        lambda x: rs.pad(x, ((3, 1), (0, 0)), "reflect"),
        lambda x: rs.concat([x, x + 1]),
    ],
)
def test_pieces_go_straight_to_an_assigned_array(build, dtype):
    @rs.jit
    def f(y, x):
        y[...] = build(x)

    x, y = counting(4, 6), np.zeros((8, 6), dtype)
    assert f.executor(y, x).plan.scratch_bytes == 0
    f(y, x)
    np.testing.assert_array_equal(y, rs.jit(build, device="reference")(x))


def test_pieces_are_read_before_any_is_assigned(device):
    def f(y, x, ids):
        join = np.concatenate if isinstance(x, np.ndarray) else rs.concat
        y[...] = kept = join([x[2:], x[:2]])
        stale = join([x[1:], x[:1]])
        x += 1
        y[...] = stale
        for i in rs.loop(3):
            y[ids[i]] = join([x[i, 1:], x[i, :1]])
        return kept

    agree(f, counting(4, 3), lambda a: (a, a[::-1], np.int32([3, 0, 1])), device)


def test_pieces_pass_through_the_dtype_of_their_whole():
    @rs.jit(device="reference")
    def f(y, x):
        y[...] = rs.pad(x, 1, constant_values=1.5)

    f(y := np.zeros(3, np.float32), np.int8([7]))
    assert y.tolist() == [1, 7, 1]


@rs.jit
def row_of(i):
    return TABLE[i]


def test_captured_arrays_take_traced_indices(device):
    scales = np.float32([1, 2, 4, 8, 16])
    inner = rs.jit(lambda ids: scales[ids])

    def f(x, ids, shifts=scales):
        for i in rs.loop(3):
            x[i] += TABLE[i] * scales[ids[i]] + TABLE.T[:, i + 1] + row_of(3 - i) + shifts[i : i + 3]
        return (TABLE * 2)[ids, 1] + inner(ids) + TABLE.sum()

    agree(f, counting(3, 3), lambda a: (a, np.int32([3, 0, -1])), device)
    assert type(TABLE) is type(scales) is np.ndarray


def count_call():
    global calls
    calls += 1


def test_a_function_that_captures_an_array_still_sees_its_globals_change():
    def f(ids):
        before = calls
        count_call()
        return TABLE[ids, 0] + (calls - before)

    def looping(x):
        for i in rs.loop(3):
            count_call()
            x[i] = TABLE[i, 0]

    assert rs.jit(f, device="reference")(np.int32([1])).tolist() == [4]
    with pytest.raises(rs.RasterError, match="changes `count_call`"):
        rs.jit(looping)(counting(3))


def test_a_captured_array_that_a_helper_rebinds_is_never_stale():
    table = counting(3)

    def double():
        nonlocal table
        table = table * 2

    with pytest.raises(rs.RasterError, match="rebinds the captured `table`"):
        rs.jit(lambda x: double() or x + table)(counting(3))
