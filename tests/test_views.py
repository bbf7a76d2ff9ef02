"""A View rearranges as a NumPy array does, and its lookups follow."""

import random
from math import prod

import numpy as np
import pytest

import raster as rs
from raster import reference

X = rs.Buffer("x", 720, "int64")


def read(view, **arrays):
    """With no arrays, `x` holds its own addresses."""
    out, result = rs.Buffer("out", prod(view.size), "int64"), np.zeros(view.size, np.int64)
    reference.run(
        rs.Program([rs.Region(out.view(view.size), view)]), {"x": np.arange(720), "out": result, **arrays}
    )
    return result


def random_key(generator, shape):
    def item(n):
        bound = [None, None, *range(-n - 2, n + 3)]
        part = slice(generator.choice(bound), generator.choice(bound), generator.choice([None, 1, 2, -1, -3]))
        return generator.choice([slice(None), slice(None), part, generator.randrange(-n, n) if n else part])

    key = [item(n) for n in shape]
    cut = generator.randint(0, len(key))
    key[cut : cut + generator.randint(0, 2)] = [...]
    key.insert(generator.randint(0, len(key)), None)
    return tuple(key)


@pytest.mark.parametrize("seed", range(10))
def test_rearranging_agrees_with_numpy(seed):
    generator = random.Random(seed)
    for _ in range(30):
        shape = (2, 3, 4, 5, 6)
        view, iota = X.view(shape), rs.Iota(shape, X.view(shape).strides)
        array = np.arange(720).reshape(shape)
        for _ in range(3):
            key = random_key(generator, array.shape)
            axes = generator.sample(range(array[key].ndim), array[key].ndim) if seed % 2 else None
            view, iota, array = (x[key].transpose(axes) for x in (view, iota, array))
            assert view.size == iota.size == array.shape
            assert np.array_equal(read(view), array) and np.array_equal(read(iota), array)


@pytest.mark.parametrize(
    "target", [(-1,), (4, -1), (-1, 3), (2, 2, -1), (1, -1, 1, 2), (2, 3, -1), (6, -1, 2)]
)
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[::-1, ::-1, ::-1],
        lambda x: x[:, :, ::2],
        lambda x: x[:, :3],
        lambda x: x[::2, None],
        lambda x: x[:, :0],
    ],
)
def test_reshape_raises_just_where_numpy_would_copy(change, target):
    view, array = change(X.view(4, 6, 4)), change(np.arange(96).reshape(4, 6, 4))
    try:
        expected = array.reshape(target, copy=False)
    except ValueError:
        with pytest.raises(ValueError, match="needs a copy"):
            view.reshape(target)
    else:
        assert np.array_equal(read(view.reshape(target)), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.T,
        lambda x: x[::-1, 1:, 2:7:2],
        lambda x: x[1, None, ..., -1],
        lambda x: x.reshape(6, 2, 4),
        lambda x: x.transpose(2, 0, -2),
    ],
)
def test_lookups_follow_their_elements(change):
    ids, pages = np.int32([[3, 1, 4], [1, 0, 2]]), np.int8([9, 7, 5, 3, 1])
    inner = rs.Lookup(rs.Buffer("ids", 6, "int32").view(2, 3, 1), stride=1, extent=5)
    page = rs.View(rs.Buffer("pages", 5, "int8"), (2, 3, 1), (0, 0, 0), lookups=[inner])
    rows = rs.View(X, (2, 3, 8), (0, 0, 1), lookups=[rs.Lookup(page, stride=8, extent=90)])
    expected = np.arange(720).reshape(90, 8)[pages[ids]]
    assert np.array_equal(read(change(rows), ids=ids, pages=pages), change(expected))


def test_reshape_refuses_to_merge_a_looked_up_axis_with_another():
    row = rs.Lookup(rs.Buffer("ids", 3, "int32").view(3, 1), stride=24, extent=2)
    with pytest.raises(ValueError, match="needs a copy"):
        rs.View(X, (3, 8), (8, 1), lookups=[row]).reshape(24)


def test_broadcasting_repeats_with_stride_zero_and_keeps_the_step():
    view = rs.View(X, (3, 1), (2, 7), offset=5, step=9).broadcast_to((2, 3, 4))
    assert view == rs.View(X, (2, 3, 4), (0, 2, 0), offset=5, step=9)


def test_dense_views():
    assert X.view((6, 120)) == X.view(6, -1) == X.view([np.int32(6), 120]) == rs.View(X, (6, 120), (120, 1))
    assert X.view() == X.view(720) == rs.View(X, [720], np.array([1]))
    assert X.view(()) == rs.View(X, (), ())


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: X.view(8, 91), ValueError, "728 elements, but buffer 'x' has 720"),
        (lambda: X.view(7, -1), ValueError, "720 elements"),
        (lambda: X.view(4, 5)[4], IndexError, r"index 4 .* \(4, 5\)"),
        (lambda: X.view(4, 5)[0, 0, 0], IndexError, "3 indices"),
        (lambda: X.view(4, 5)[..., ...], IndexError, "only one"),
        (lambda: X.view(4, 5)[[0, 1]], TypeError, "use a Lookup"),
        (lambda: X.view(4, 5)[True], TypeError, "True"),
        (lambda: X.view(4, 5)[::0], ValueError, "zero"),
        (lambda: X.view(4, 5)[1.5:], TypeError, "integers"),
        (lambda: X.view(4, 5).transpose(0, 0), ValueError, r"\(0, 0\)"),
        (lambda: X.view(4, 5).reshape(21), ValueError, r"\(4, 5\) to \(21,\)"),
        (lambda: X.view(4, 5).reshape(-4, -5), ValueError, "cannot reshape"),
        (lambda: X.view(4, 5).broadcast_to(4, 10), ValueError, r"\(4, 5\) .* \(4, 10\)"),
    ],
)
def test_errors(build, error, message):
    with pytest.raises(error, match=message) as caught:
        build()
    assert isinstance(caught.value, rs.RasterError)
