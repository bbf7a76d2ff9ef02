"""rs.jit and rs.loop: views and copies, numbers, arguments and results, caches and plans."""

import collections
import copy
import dataclasses
import inspect
import itertools
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import raster as rs

reference = rs.jit(device="reference")


def agree(function, *arguments, device="reference"):
    """The function gives the same under rs.jit as on NumPy arrays, where rs.loop is a range."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    got, expected = rs.jit(function, device=device)(*ours), function(*theirs)
    for a, b in zip([got, *ours], [expected, *theirs], strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def counting(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def test_a_gathered_value_is_a_copy(device):
    def f(x, ids):
        rows, element = x[ids], x[0, 1]
        x[...], ids[...] = -1, 0
        rows[0] += element
        return rows

    agree(f, counting(4, 3), np.int32([3, 1, -1]), device=device)


def test_a_row_picked_by_one_index_is_a_view_that_stays_where_it_was(device):
    def f(x, ids):
        row = x[ids[0]]
        ids[0] = 0
        x[2, 1] = 50
        row += 100
        x[0, 0], x[0, 1] = x[0, 1], x[0, 0]

    agree(f, counting(4, 3), np.int32([2]), device=device)


def test_scalars_are_values_and_0d_arrays_are_memory():
    def f(x, k):
        scalar, cell = x[0], x[1, ...]
        same = scalar
        scalar += 10
        cell += 20
        x[2] = same
        picked = x.reshape(2, 2)[k]  # a 0-d array as an index makes a copy
        picked += 1
        duplicate = copy.copy(x)
        duplicate += 1
        return scalar + picked

    agree(f, counting(4), np.array(1))


def test_every_mix_of_indices_reads_and_assigns_as_in_numpy():
    items = [1, slice(None, None, -1), None, ..., [1, 0], np.int64([[0], [-1]])]
    x = counting(2, 3, 2, 4)
    for key in itertools.chain(*(itertools.product(items, repeat=n) for n in (1, 2, 3))):
        if sum(item is ... for item in key) < 2:

            def f(x, key=key):
                x[key] = x[key] * 2 + np.arange(x[key].size).reshape(x[key].shape)
                return x[key]

            agree(f, x)


@pytest.mark.parametrize("key", [[], (slice(None), []), (), range(2), ((0, 1), (1, 1)), np.uint8(1)])
def test_unusual_keys(key):
    agree(lambda x: x[key], counting(3, 2))


def test_augmented_assignment_folds_duplicates_and_nothing_else_does(device):
    @rs.jit(device=device)
    def f(y, ids, v):
        y[0][ids] += v
        y[1, ids] -= v
        y[2, ids] *= v
        y[3, ids] //= v
        gathered = {"rows": y[4, ids]}
        gathered["rows"] += v
        y[4, ids] = gathered["rows"]

    y = np.full((5, 3), 100)
    f(y, np.int32([1, 1, 1]), np.int64([5, 6, 7]))
    assert y[:, 1].tolist() == [118, 82, 21000, 14, 107]
    assert (y[:, ::2] == 100).all()


def test_updating_one_element_casts_as_assignment_does():
    def f(x):
        x[0] += 1.5
        x[1] /= 2
        x[2:] = [7.9, -7.9]

    agree(f, np.int32([1, 5, 0, 0]))


def test_overlapping_operands_are_read_first(device):
    def f(x):
        x += x.T
        x[1:] = x[:-1]
        x @= x

    agree(f, counting(40, 40, dtype="int64"), device=device)


def test_reshape_copies_where_the_arguments_own_strides_say_so():
    def f(x):
        x.reshape(-1)[0] = -1
        return x.T.reshape(-1) + 0

    for view in (
        lambda x: x,
        lambda x: x.T,
        lambda x: x[:, :3],
        lambda x: x[:, ::2],
        lambda x: x[::-1, ::-1],
    ):
        ours, theirs = counting(3, 4), counting(3, 4)
        np.testing.assert_array_equal(reference(f)(view(ours)), f(view(theirs)))
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    "index",
    [
        lambda i: i - 1,
        lambda i: -1 - i,
        lambda i: ~i,
        lambda i: 5 - 3 * i,
        lambda i: i * i % 5,
        lambda i: i - i,
        lambda i: (i > 1) + 1,
        lambda i: slice(2 * i, 2 * i + 2),
        lambda i: slice(np.int64(2) * i, (i + 1) * np.int64(2)),
        lambda i: slice(-2 - i, -5 - i, -1),
        lambda i: slice(i, None, 4),
        lambda i: slice(2 * i + 1, 2 * i + 3, 2),
        lambda i: slice(None, 100 + i),
        lambda i: [i, -i],
    ],
)
def test_indices_that_move_with_the_loop(index):
    def f(x):
        for i in rs.loop(4):
            x[index(i)] = x[index(i)] * 2 + x[0]

    agree(f, counting(8, 2))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "float16", "float32", "float64"])
def test_the_loop_variable_is_a_python_int(dtype):
    def f(x):
        for i in rs.loop(len(x)):
            x[i] = x[i] * i + (i // 2) ** 2 + (i % 2 == 0) + abs(1 - i)
            assert (x[i] + i).dtype == dtype

    agree(f, counting(5, 2, dtype=dtype))


def test_the_loop_variable_with_floats_follows_python(device):
    def f(exact, whole, rate):
        for i in rs.loop(len(exact)):
            exact[i] = i * 0.1
            whole[i] = (i * rate * 10) // 1 + (i * 0.1 <= 0.3) + 2**-i

    agree(f, np.zeros(8), np.zeros(8, np.int32), 0.7, device=device)


@pytest.mark.parametrize("limit", [-1, 0, 2, 9])
def test_limit(limit, device):
    @rs.jit(device=device)
    def f(x, count):
        for i in rs.loop(4, limit=count):
            row = x[i]
            row += 1

    for count in (np.int32(limit), np.int32([limit]), limit):
        x = np.zeros((4, 2), np.int32)
        f(x, count)
        assert x[:, 0].tolist() == [i < limit for i in range(4)]


def test_a_limit_may_keep_a_long_loop_in_bounds():
    @reference
    def f(x, count):
        for i in rs.loop(100, limit=count):
            x[i] = i

    x = np.zeros(3, np.int64)
    f(x, np.int64(3))
    assert x.tolist() == [0, 1, 2]
    with pytest.raises(IndexError):
        f(x, np.int64(4))


def test_harmless_python_in_a_loop_is_left_alone(caplog):
    log, cache = logging.getLogger("user"), {}

    def f(x):
        state, unused = {"h": x[0] * 0}, (k for k in range(3))
        for i in rs.loop(3):
            log.warning("tracing %s", i)
            weights = cache.setdefault("weights", np.float32([1, 2]))
            parts = [x[i] * weight for weight in (1, 2)]
            for k, part in enumerate(parts):
                state["h"] += part * weights + np.arange(2, dtype=np.float32) * k
            [len(part) for part in parts]
        for i in rs.loop(0):
            x[i] = 0
        for k in range(2):
            for i in rs.loop(1):
                x[i + k] += 1
        return state["h"] + next(unused)

    agree(f, counting(3, 2))


def test_parallel_reaches_the_program():
    @reference
    def f(x):
        for i in rs.loop(3, parallel=True):
            x[i + 1] = x[i]

    with pytest.raises(ValueError, match="parallel"):
        f(np.zeros(4))


def test_a_bad_index_names_the_users_line(device):
    gather = rs.jit(lambda x, ids: x[ids], device=device)
    line = inspect.currentframe().f_lineno - 1
    with pytest.raises(IndexError, match=f"test_notation.py:{line}"):
        gather(counting(10, 2), np.int32([10]))


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "float64"])
def test_floats_are_weak_and_neither_retrace_nor_lose_bits(dtype):
    traces = []

    def formula(x, a, b):
        return x * a + (1 - a * b) / 3 + (a > b)

    f = reference(lambda *arguments: (traces.append(1), formula(*arguments))[1])
    x = counting(5, dtype=dtype)
    for a, b in (0.1, 1e-7), (1e-7, 0.1), (-0.0, 3.0):
        cast = np.dtype(dtype).type
        expected = x * cast(a) + cast((1 - a * b) / 3) + cast(a > b)
        np.testing.assert_array_equal(f(x, a, b), expected, strict=True)
    assert len(traces) == 1


def test_a_float_with_integers_gives_float32_and_numpy_scalars_keep_their_dtype():
    f = reference(lambda x, a: x * a)
    assert f(np.int32([3]), 0.5).dtype == f(np.int64([3]), 0.5).dtype == np.float32
    assert f(np.float32([3]), np.float64(0.5)).dtype == np.float64
    assert f(np.int8([3]), np.int16(100)).tolist() == [300]
    agree(lambda x, a: x / np.sqrt(a), np.float32([1, 2]), 2.0)


def test_ints_bools_and_strings_are_part_of_the_trace():
    f = reference(lambda x, k: x * len(k) if isinstance(k, str) else x + k)
    x = np.array([True])
    assert [f(x, k).tolist() for k in (1, True, 2, "abc")] == [[2], [True], [3], [3]]


def test_captured_values_are_frozen_when_traced(device):
    weights, tensor = np.float32([1, 2]), rs.to_device(np.float32([[10, 20], [30, 40]]), device)

    @rs.jit(device=device)
    def f(x, ids):
        first = x * weights
        weights[0] += 1
        return first + weights + tensor[ids] + rs.copy(weights)[ids]

    assert f(np.float32([1, 1]), np.int32(1)).tolist() == [35, 46]
    weights[...], tensor[...] = 0, 0
    assert f(np.ones(4, np.float32)[:2], np.int32(1)).tolist() == [35, 46]


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_a_captured_pytorch_tensor_may_stand_on_the_left():
    torch = pytest.importorskip("torch")
    w, ids = torch.ones(2, 2), np.int32([1, 0])
    assert reference(lambda x: w @ x + (w * x)[0])(np.float32([1, 2])).tolist() == [4, 5]
    for mistake in (lambda ids: w[ids], torch.tanh):
        with pytest.raises(rs.RasterError, match="PyTorch cannot take a traced value"):
            reference(mistake)(ids)


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "first second")

    @reference
    def f(layers, *rest, options):
        total = layers[0]["w"] + layers[1].first * layers[1].second + rest[0]
        return {"pair": Pair(total, options["name"]), "numbers": [layers[1].second * 2, 3, None]}

    x = np.float32([1, 2])
    for scale in (0.5, 4.0):
        result = f([{"w": x}, Pair(x, scale)], x, options=collections.OrderedDict(name="a"))
        assert result["pair"].first.tolist() == (x * (2 + scale)).tolist()
        assert (result["pair"].second, result["numbers"]) == ("a", [scale * 2, 3, None])


def test_methods_and_frozen_settings():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        power: int

    class Layer:
        def __init__(self, bias):
            self.bias = np.float32([bias])

        @reference
        def __call__(self, x, settings, finish):
            return finish(x**settings.power + self.bias)

    x = np.float32([3])
    assert Layer(1)(x, Settings(2), rs.negative) == -10
    assert Layer(2)(x, Settings(1), abs) == 5


def test_results_share_memory_as_in_numpy():
    @reference
    def f(x):
        y = x + 1
        return x, x[::-1, 1], y, y, y.T, y[1:].reshape(-1), x[0, 0], rs.sum(y), x.copy()

    x = counting(4, 6)[1:, ::2]
    same, column, y, again, transposed, tail, element, total, duplicate = f(x)
    assert same is x and again is y and y.flags.c_contiguous
    assert np.shares_memory(column, x) and column.tolist() == x[::-1, 1].tolist()
    assert np.shares_memory(transposed, y) and transposed.tolist() == y.T.tolist()
    assert np.shares_memory(tail, y) and tail.tolist() == y[1:].ravel().tolist()
    assert not np.shares_memory(element, x) and not np.shares_memory(duplicate, x)
    assert (element.shape, element, total.shape, total) == ((), 6, (), y.sum())
    assert not np.shares_memory(f(x)[2], y)


def test_results_are_of_the_callers_kind(device):
    torch = pytest.importorskip("torch")
    f = rs.jit(lambda a, b: (a + b, a[::-1], (a * 2)[::-1]))
    total, flipped, doubled = f(torch.arange(3.0), np.ones(3, np.float32))
    assert isinstance(total, torch.Tensor) and (flipped.tolist(), doubled.tolist()) == ([2, 1, 0], [4, 2, 0])
    assert f(np.ones(3, np.float32), rs.ones(3, device=device))[0].device == device
    assert rs.jit(lambda: rs.arange(3), device=device)().numpy().tolist() == [0, 1, 2]


def test_aliased_arguments_see_each_others_writes(device):
    def f(a, b):
        a += 1
        b *= a
        return a + b

    ours, theirs = counting(9), counting(9)
    jitted = rs.jit(f, device=device)
    for a, b in (slice(0, 4), slice(4, 8)), (slice(0, 4), slice(2, 6)), (slice(0, 4), slice(0, 4)):
        assert jitted(ours[a], ours[b]).tolist() == f(theirs[a], theirs[b]).tolist()
    assert ours.tolist() == theirs.tolist()


def test_numpy_ufuncs_trace():
    agree(lambda x: np.maximum(np.float32(2), np.abs(-x)) + np.ones(3, np.float32) @ x, counting(3, 3))
    agree(lambda x: np.add(x, np.shape(x)[0], out=x), counting(3))


def test_a_jit_function_inside_another_is_inlined():
    inner = rs.jit(lambda x, k: x * k, deterministic=True)
    outer = rs.jit(lambda x: inner(inner(x, 2), 0.25) + 1)
    assert outer(np.float32([4])) == 3
    executor = outer.executor(np.float32([4, 8]))
    assert len(executor.plan.launches) == 1 and executor._runner.options.deterministic


def test_a_trace_is_an_ordinary_program():
    @rs.jit
    def f(table, ids, scale):
        return table[ids] * scale

    table, ids, result = counting(4, 2), np.int32([3, 0]), np.empty((2, 2), np.float32)
    program = f.executor(table, ids, 0.5).program
    assert pickle.loads(pickle.dumps(program)) == rs.Program.from_json(program.to_json()) == program
    rs.Executor(program, "reference")(table=table, ids=ids, scale=0.5, result=result)
    assert result.tolist() == [[3, 3.5], [0, 0.5]]


def test_a_plan_names_the_users_lines():
    @rs.jit
    def f(x):
        y = rs.softmax(x)
        return rs.pad(y, 1)

    line = inspect.currentframe().f_lineno
    executor = f.executor(counting(3, 4))
    origins = {step.origin for step in executor.program.steps}
    assert origins == {f"test_notation.py:{line - 3}", f"test_notation.py:{line - 2}"}
    assert all(origin in str(executor.plan) for origin in origins)


def test_a_new_shape_is_traced_and_old_traces_are_dropped():
    traced = []
    f = reference(lambda x: (traced.append(len(x)), x + 1)[1])
    for size in (4, 6, 4):
        assert f(np.zeros(size)).tolist() == [1] * size
    assert traced == [4, 6]
    for size in [*range(7, 400), 4]:
        f(np.zeros(size))
    assert traced[-1] == 4


def test_threads_trace_and_call_at_once():
    @reference
    def f(x, k):
        for i in rs.loop(len(x)):
            x[i] += k
        return x * 2

    def work(k):
        size, step = 3 + k % 4, k % 3
        return f(np.zeros(size), step).tolist() == [2 * step] * size

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(64)))


def test_the_wrapper_looks_like_the_function():
    assert experts.__name__ == "experts" and list(inspect.signature(experts).parameters) == ["x", "w", "ids"]
    assert pickle.loads(pickle.dumps([experts, rs.tanh, rs.sum])) == [experts, rs.tanh, rs.sum]


@rs.jit
def experts(x, w, ids):
    y = rs.empty((len(x), x.shape[1], w.shape[2]), x.dtype)
    for i in rs.loop(len(x)):
        y[i] = rs.silu(x[i] @ w[ids[i]])
    return y


def preprocess(image, scale):
    planes = rs.flip(image[3:27, 5:37], axis=2).transpose(2, 0, 1)
    return rs.pad(planes.astype("float16") * scale, ((0, 0), (2, 2), (1, 3)))


def indexed_copies(x, ids):
    y = rs.empty((len(ids), x.shape[1]), x.dtype)
    for i in rs.loop(len(ids)):
        y[i] = x[ids[i]]
    return y


IDS = np.int32([3, 1, 4, 1, 5])
FUSED = {
    "chain": (lambda a, b, c: rs.silu(a) * b + c, [counting(9, 7)] * 3),
    "image": (preprocess, [counting(30, 40, 3, dtype="uint8"), 1 / 256]),
    "concat": (lambda parts: rs.concat(parts, axis=1), [[counting(5, 1 + k % 3) + k for k in range(64)]]),
    "embedding": (lambda table, ids, s, at: table[ids] * s + at, [counting(6, 8), IDS, 0.5, counting(5, 8)]),
    "indexed loop": (indexed_copies, [counting(6, 8), IDS]),
    "reflect": (lambda x: rs.pad(x * 2, 3, mode="reflect"), [counting(5, 6)]),
    "concat into out": (lambda a, b, y: rs.concat([a, b], out=y), [counting(2), counting(3), counting(5)]),
    "roll": (lambda x: rs.roll(x, (1, 2), (0, 1)), [counting(5, 6)]),
    "upsample": (lambda x: rs.upsample_nearest2d(x, size=(7, 11)), [counting(2, 3, 5, 6)]),
    "pack": (lambda x: rs.pack_nc4hw4(x + 1), [counting(2, 5, 3, 3)]),
    "alpha": (lambda a, b, alpha: rs.add(a, b, alpha), [counting(9, dtype="float16")] * 2 + [0.5]),
    "crop of a result": (lambda x: rs.relu(x)[::-1, 1:3], [counting(5, 6)]),
}


@pytest.mark.parametrize("name", FUSED)
def test_one_launch_and_no_scratch(name, device):
    function, arguments = FUSED[name]
    jitted = rs.jit(function, device=device)
    np.testing.assert_allclose(jitted(*arguments), reference(function)(*arguments), rtol=1e-6)
    if device != "reference":
        plan = jitted.executor(*arguments).plan
        assert (len(plan.launches), plan.scratch_bytes) == (1, 0), str(plan)


def test_a_scalar_stays_one_when_transposed_or_reshaped():
    def f(x):
        a = b = x[1].T.reshape(())
        a += 1
        return b

    agree(f, counting(3))


def test_a_power_is_a_float_if_any_iteration_has_a_negative_exponent():
    def f(x, n):
        for i in rs.loop(4):
            x[i] = 2 ** -(i % 3)
            n[2 ** (i % 2)] += 1

    agree(f, counting(4), counting(3, dtype="int32"))
