"""Executors: what a call accepts and refuses, host arrays on every device, stray indices, threads, fork."""

import copy
import gc
import itertools
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import raster as rs
from raster.devices.registry import open_device
from raster.runtime.aliasing import overlaps_itself
from raster.runtime.binding import Recipe
from raster.runtime.calls import Calls
from raster.runtime.operands import host_operand
from raster.runtime.overwritten import overwritten
from raster.runtime.staging import blocks_for


def copier(count, dtype="int32", device="auto", **options):
    x, y = rs.Buffer("x", count, dtype), rs.Buffer("y", count, dtype)
    return rs.Executor(rs.Region(y.view(), x.view()), device, **options)


def scaler(count, dtype, device="auto", **options):
    x, y, k = rs.Buffer("x", count, dtype), rs.Buffer("y", count, dtype), rs.Buffer("k", 1, dtype)
    return rs.Executor(rs.Binary("multiply", y.view(), x.view(), k.view(())), device, **options)


def gatherer(device):
    table, ids, out = (
        rs.Buffer("table", 5, "int32"),
        rs.Buffer("ids", 3, "int32"),
        rs.Buffer("out", 3, "int32"),
    )
    picked = rs.View(table, (3,), (0,), lookups=[rs.Lookup(ids.view(), 1, 5)])
    return rs.Executor(rs.Region(out.view(), picked), device)


def ints(*shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


@pytest.fixture
def gpu(device):
    if device in ("cpu", "reference"):
        pytest.skip("only a GPU queues work and has memory of its own")
    return device


@pytest.fixture
def uploads(gpu, monkeypatch):
    """The size of each upload."""
    sizes, backend = [], open_device(gpu)
    upload = backend.upload
    monkeypatch.setattr(backend, "upload", lambda *a: (sizes.append(a[1].nbytes), upload(*a)))
    return sizes


def read_only(array):
    array.flags.writeable = False
    return array


REFUSALS = {
    "missing": ({"x": None}, TypeError, "'x'"),
    "unknown": ({"z": ints(4)}, TypeError, "'z'"),
    "dtype": ({"x": np.arange(4.0)}, TypeError, "'x'.*int32.*float64"),
    "unsupported dtype": ({"x": np.zeros(4, complex)}, TypeError, "'x'.*complex128"),
    "count": ({"x": ints(5)}, ValueError, "'x'.*4.*5"),
    "list": ({"x": [1, 2, 3, 4]}, TypeError, "'x'.*list"),
    "set": ({"x": {1, 2, 3, 4}}, TypeError, "'x'.*set"),
    "scalar": ({"x": 3}, ValueError, "'x'.*4.*1"),
    "byte order": ({"x": ints(4).astype(">i4")}, TypeError, "'x'.*byte order"),
    "masked": ({"x": np.ma.array(ints(4))}, TypeError, "'x'.*masked"),
    "read-only": ({"y": read_only(ints(4))}, ValueError, "'y'.*read-only"),
    "overlapping": ({"y": as_strided(ints(3), (2, 2), (4, 4))}, ValueError, "'y'.*overlaps itself"),
    "scalar output": ({"y": 3}, TypeError, "'y'.*scalar"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refused_call_names_the_buffer_and_writes_nothing(case, device):
    change, error, message = REFUSALS[case]
    run, y = copier(4, device=device), np.zeros(4, np.int32)
    for _ in range(2):  # cold, and after a good call
        arrays = {
            name: value for name, value in ({"x": ints(4), "y": y} | change).items() if value is not None
        }
        with pytest.raises(error, match=message) as caught:
            run(**arrays)
        assert isinstance(caught.value, rs.RasterError)
        assert not y.any()
        run(x=ints(4), y=ints(4))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": "gpu"}, ValueError),
        ({"device": "cuda:x"}, ValueError),
        ({"device": 0}, TypeError),
        ({"device": "cpu:1"}, rs.UnsupportedError),
        ({"device": "vulkan:99"}, rs.UnsupportedError),
        ({"device": "cuda:99"}, rs.UnsupportedError),
        ({"tune": "fast"}, ValueError),
        ({"precision": "half"}, ValueError),
        ({"deterministic": "yes"}, TypeError),
        ({"constants": {"y": ints(4)}}, ValueError),
        ({"constants": {"z": ints(4)}}, TypeError),
        ({"constants": {"x": ints(5)}}, ValueError),
        ({"constants": [ints(4)]}, TypeError),
    ],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(error) as caught:
        copier(4, **options)
    assert isinstance(caught.value, rs.RasterError)


def test_devices_and_supports(device):
    program = copier(4).program
    assert device in rs.devices()
    assert rs.supports(program, device) and rs.supports(program, f"{device.split(':')[0]}:0")
    assert not rs.supports(program, "cuda:99")


def test_buffers_may_have_any_name(device):
    a, b = rs.Buffer("self", 2, "int32"), rs.Buffer("a b'\n{0}", 2, "int32")
    result = np.zeros(2, np.int32)
    rs.Executor(rs.Region(b.view(), a.view()), device)(**{a.name: ints(2), b.name: result})
    assert result.tolist() == [0, 1]


def test_self_overlap_is_decided_exactly():
    rng = np.random.default_rng(0)
    memory = np.zeros(4096, np.int16)
    for _ in range(1500):
        rank = rng.integers(1, 4)
        shape, strides = rng.integers(0, 5, rank), rng.integers(-14, 15, rank)
        starts = sorted(int(np.dot(at, strides)) for at in np.ndindex(*shape))
        expected = any(b - a < 2 for a, b in itertools.pairwise(starts))
        assert overlaps_itself(host_operand(as_strided(memory[2048:], shape, strides))) == expected


VIEWS = {
    "dense": lambda a: a[:12],
    "shifted": lambda a: a[1:13],
    "backwards": lambda a: a[11::-1],
    "transposed": lambda a: a[:12].reshape(3, 4).T,
    "gaps": lambda a: a.reshape(6, 10)[::2, 1:9:2],
    "interleaved": lambda a: as_strided(a, (3, 4), (16, 12)),
    "unaligned": lambda a: a.view(np.uint8)[1:49].view(np.int32),
    "odd strides": lambda a: np.ndarray(12, np.int32, a, 0, (5,)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_host_arrays_of_any_strides(name, device):
    run, view = copier(12, device=device), VIEWS[name]
    for _ in range(2):
        result = np.zeros(12, np.int32)
        run(x=view(ints(60)), y=result)
        assert result.tolist() == view(ints(60)).ravel().tolist()
        got, expected = ints(60), ints(60)
        run(x=-ints(12), y=view(got))
        view(expected)[...] = -ints(12).reshape(view(expected).shape)
        assert got.tolist() == expected.tolist()


def test_each_call_sees_how_its_arrays_overlap(device):
    run = copier(40, device=device)
    for source, destination in (0, 48), (0, 4), (4, 0), (0, 48), (4, 4), (0, 36):
        got, expected = ints(96), ints(96)
        run(x=got[source:][:40], y=got[destination:][:40])
        expected[destination:][:40] = ints(96)[source:][:40]
        assert got.tolist() == expected.tolist()


def test_overlapping_arguments_see_each_others_writes(device):
    a, b, out = rs.Buffer("a", 4, "int32"), rs.Buffer("b", 1, "int32"), rs.Buffer("out", 4, "int32")
    run = rs.Executor([rs.Region(a.view(), 7), rs.Region(out.view(), b.view())], device)
    memory, result = ints(9), ints(4)
    for start, expected in (8, 8), (2, 7), (1, 1):
        run(a=memory[:8:2], b=memory[start : start + 1], out=result)
        assert result.tolist() == [expected] * 4


def test_unaligned_arrays_that_overlap(device):
    got = ints(9).view(np.uint8)[1:33].view(np.int32)
    expected = [got[0], *got[:7]]
    copier(7, device=device)(x=got[:7], y=got[1:])
    assert got.tolist() == expected


def test_unwritten_elements_keep_their_values(device):
    y, result = rs.Buffer("y", 6, "int32"), ints(6)
    rs.Executor(rs.Region(y.view()[1::2], -1), device)(y=result)
    assert result.tolist() == [0, -1, 2, -1, 4, -1]


def test_gaps_and_overwritten_outputs_are_not_uploaded(gpu, uploads):
    run, wide = copier(9, device=gpu), ints(10, 50_000)
    run(x=wide[:9, 0], y=wide[:9, 1])
    assert uploads == [36]
    run(x=wide[:9, 1], y=wide[1:, 1])
    assert uploads == [36, 40]
    assert wide[:, 1].tolist() == [0, *range(0, 450_000, 50_000)]


def test_staging_keeps_exactly_the_same_bytes_shared():
    rng = np.random.default_rng(1)

    def view(memory, dtype, shape, strides, start):
        return np.ndarray(shape, dtype, memory, 8000 + start, strides)

    for _ in range(400):
        period, layouts = rng.choice([8, 40, 400]), []
        for dtype in map(np.dtype, rng.choice(["u1", "u2", "u8"], 3)):
            strides = (int(rng.choice([-2, -1, 1, 2]) * period), int(rng.integers(-2, 3) * dtype.itemsize))
            start = rng.integers(3) * period + rng.integers(3) * dtype.itemsize
            layouts.append((dtype, tuple(rng.integers(1, 4, 2)), strides, int(start)))
        got = rng.integers(0, 256, 16000, np.uint8)
        expected, operands = got.copy(), [host_operand(view(got, *layout)) for layout in layouts]
        written = [not overlaps_itself(operand) for operand in operands]
        images = [(block, block.pack().copy()) for block in blocks_for(operands, written, gpu=True)]
        staged = {
            i: x for block, image in images for i, x in block.at("cpu", image.ctypes.data, image).items()
        }
        for i, layout in enumerate(layouts):
            assert staged[i].values().ravel().tolist() == view(expected, *layout).ravel().tolist()
            if written[i]:
                staged[i].values()[...] += 1 + i
                view(expected, *layout)[...] += 1 + i
        for block, image in images:
            if any(written[i] for i in block.sources):
                back = block.image()
                back[:] = image
                block.unpack(back, written)
        assert np.array_equal(got, expected)


def test_what_counts_as_overwritten():
    x, y, n = rs.Buffer("x", 6, "int32"), rs.Buffer("y", 6, "int32"), rs.Buffer("n", 1, "int32")
    row = rs.Region(rs.View(y, (3,), (1,), step=3), 1)
    fill = rs.Region(y.view(), 1)
    for steps in [fill], [rs.Loop(2, [row])], [rs.Region(y.view(2, 3).T[::-1], 1)]:
        assert overwritten(rs.Program(steps)) == {"y"}
    for steps in (
        [rs.Loop(1, [row])],
        [rs.Loop(0, [fill])],
        [rs.Loop(2, [row], limit=n.view())],
        [rs.Region(y.view(), 1, accumulate="add")],
        [rs.Region(y.view(), y.view()[::-1])],
        [rs.Region(x.view(), y.view()), fill],
        [rs.Region(rs.View(y, (2, 3), (0, 1)), 1)],
        [rs.Region(rs.View(y, (2, 2), (4, 1)), 1)],
    ):
        assert "y" not in overwritten(rs.Program(steps))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_one_element_buffer_takes_a_scalar(dtype, device):
    run, x, y = scaler(3, dtype, device), ints(3).astype(dtype), np.zeros(3, dtype)
    floats = [] if dtype == "int8" else [0.5, -2.0, np.float64(3)]
    for k in [2, -3, True, x[2], x[1:2], np.array(5, dtype), *floats]:
        run(x=x, y=y, k=k)
        assert y.tolist() == (x * k).tolist()


@pytest.mark.parametrize(("k", "error"), [(128, ValueError), (1.5, TypeError), (np.int16(1), TypeError)])
def test_a_scalar_that_does_not_fit_is_refused(k, error):
    run, y = scaler(3, "int8"), np.zeros(3, np.int8)
    run(x=y, y=y, k=1)
    with pytest.raises(error, match="'k'"):
        run(x=np.ones(3, np.int8), y=y, k=k)
    assert not y.any()


def test_constants_are_copied_once(device):
    x, y = ints(3), ints(3)
    run = scaler(3, "int32", device, constants={"x": x[::-1], "k": 2})
    x[:] = 0
    run(y=y)
    assert y.tolist() == [4, 2, 0]
    with pytest.raises(TypeError, match="'x' is a constant"):
        run(x=x, y=y)


def test_auto_is_where_the_arrays_are(device):
    run, y = copier(4, constants={"x": ints(4)}), rs.empty(4, "int32", device=device)
    run(y=y)
    assert (y.device, y.numpy().tolist()) == (device, [0, 1, 2, 3])


def test_gpu_arrays_do_not_move_by_themselves(gpu):
    with pytest.raises(ValueError, match=f"'x' is on '{gpu}'.*'cpu'"):
        copier(4, device="cpu")(x=rs.to_device(ints(4), gpu), y=ints(4))


def test_empty_arrays(device):
    run = copier(0, device=device)
    run(x=ints(0), y=rs.empty((2, 0), "int32", device=device))
    assert len(run.plan.launches) == 0


def test_the_plan_is_that_of_the_latest_call(device):
    run, memory = copier(40, device=device), ints(44)
    assert len(run.plan.launches) == 1
    run(x=memory[:40], y=memory[4:])
    assert run.plan.scratch_bytes
    run(x=memory[:40], y=ints(40))
    assert not run.plan.scratch_bytes


def test_a_call_keeps_no_array_alive(device):
    run, x = copier(4, device=device), ints(4).copy()
    run(x=x, y=ints(4))
    x = weakref.ref(x)
    gc.collect()
    assert x() is None


def test_a_stray_index_raises_from_a_call_that_waits(device):
    run = gatherer(device)
    for _ in range(2):
        out = np.full(3, -1, np.int32)
        with pytest.raises(IndexError, match=r"step 0.*\b77\b"):
            run(table=ints(5) + 1, ids=np.int32([4, 77, -5]), out=out)
        assert out.tolist() == [5, 0, 1]
    run(table=ints(5), ids=ints(3), out=out)
    rs.synchronize()


@pytest.mark.parametrize("next_step", ["synchronize", "download", "call"])
def test_a_stray_index_in_queued_work_raises_once(gpu, next_step):
    run, table, out = gatherer(gpu), rs.to_device(ints(5), gpu), rs.empty(3, "int32", device=gpu)
    good, bad = rs.to_device(ints(3), gpu), rs.to_device(np.int32([4, -6, 1]), gpu)
    run(table=table, ids=bad, out=out)
    open_device(gpu).synchronize()
    steps = {
        "synchronize": rs.synchronize,
        "download": out.numpy,
        "call": lambda: run(table=table, ids=good, out=out),
    }
    with pytest.raises(IndexError, match=r"step 0.*-6\b"):
        steps[next_step]()
    assert out.numpy().tolist() == [4, 0, 1]


def test_threads_share_an_executor_and_get_their_own_errors(device):
    run = gatherer(device)

    def work(number):
        out = ints(3)
        for _ in range(20):
            if number % 2:
                with pytest.raises(IndexError, match=rf"\b{100 + number}\b"):
                    run(table=ints(5), ids=np.int32([0, 100 + number, 0]), out=out)
            else:
                run(table=ints(5) + number, ids=ints(3), out=out)
                assert out.tolist() == [number, number + 1, number + 2]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_fork_only_the_host_works(device):
    script = f"""
import os, numpy as np, raster as rs
x = rs.Buffer("x", 4, "int32")
run, array = rs.Executor(rs.Region(x.view(), 1), {device!r}), rs.empty(4, "int32", device={device!r})
run(x=array)
if os.fork() == 0:
    for use in lambda: run(x=array), array.numpy, lambda: run(x=np.zeros(4, "int32")):
        try:
            use()
            print("works", flush=True)
        except rs.RasterError as error:
            print("refused" if "fork" in str(error) else error, flush=True)
    os._exit(0)
os.wait()
print(array.numpy().sum())
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    expected = "works" if device in ("cpu", "reference") else "refused"
    assert output.stdout.split() == [expected] * 3 + ["4"], output.stderr


def test_too_large_an_array_is_a_memory_error(device):
    for count in 2**50, 2**70:
        with pytest.raises(MemoryError) as caught:
            rs.empty(count, "float32", device=device)
        assert isinstance(caught.value, rs.RasterError)


def test_arrays_move_between_devices_as_copies(device):
    source = ints(3, 4)[::-1].T
    there = rs.to_device(source, device)
    copies = [rs.to_device(there, other) for other in rs.devices()]
    copies += [copy.deepcopy(there), pickle.loads(pickle.dumps(there))]
    copier(12)(x=-ints(12), y=there)
    assert all(moved.numpy().tolist() == source.tolist() for moved in copies)


def test_calls_with_one_key_are_built_once():
    built = []

    def build(args, kwargs):
        built.append(kwargs["tag"])
        x = args[0]["x"][0]
        return Recipe(scaler(x.size, "float32"), {"x": (0, "x", 0), "k": (1,)}, {"y": (x.shape, x.dtype)})

    calls, x = Calls(build), np.float32([1, 2, 3])
    for tag, k in (
        (1, 2.0),
        (1, 3.0),
        (True, 3.0),
        (1, 1e300),
        ((1, slice(2)), 0.5),
        ((1, slice(3)), 0.5),
        (1, 4.0),
    ):
        expected = x * np.float32(np.inf if k > 1e38 else k)
        assert calls.enter(({"x": [x]}, k), {"tag": tag}).tolist() == expected.tolist()
    assert list(map(repr, built)) == list(map(repr, [1, True, (1, slice(2)), (1, slice(3))]))
    with pytest.raises(TypeError, match="hashable"):
        calls.enter(({"x": [x]}, 1.0), {"tag": set()})
