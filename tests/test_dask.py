"""Parallel loops on a Dask cluster of two workers."""

import os
import random
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import random_programs
from harness import FULL, Guarded, assert_matches, compare, default_tolerance, raises_index_error

import raster as rs
import raster.dask
from raster import reference

distributed = pytest.importorskip("distributed")


def local_client():
    return distributed.Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", protocol="tcp", dashboard_address="127.0.0.1:0"
    )


@pytest.fixture(scope="module")
def client():
    with local_client() as client:
        yield client


class InlineClient:
    """Runs each task at once, so that many loops can be tried on any number of workers."""

    asynchronous, status = False, "running"

    def __init__(self, workers):
        self.workers = workers

    def nthreads(self):
        return {f"worker {k}": 1 for k in range(self.workers)}

    def scatter(self, arrays, **options):
        return list(map(finished, arrays))

    def submit(self, task, *futures, **options):
        return finished(task(*(future.result() for future in futures)))


def finished(value):
    return SimpleNamespace(result=lambda: value, release=lambda: None)


def stepped(name, count, shape, dtype="float32"):
    size = int(np.prod(shape))
    dense = rs.Buffer(name, count * size, dtype).view(shape)
    return rs.View(dense.buffer, shape, dense.strides, step=size)


def picked(name, rows, width, count, dtype="float32"):
    row = rs.Lookup(stepped("ids", count, (), "int32"), stride=width, extent=rows)
    return rs.View(rs.Buffer(name, rows * width, dtype), (width,), (1,), lookups=[row])


def product(count=64):
    x, y = stepped("x", count, (32, 128)), stepped("y", count, (32, 64))
    return rs.Loop(count, [rs.MatMul(y, x, rs.Buffer("w", 128 * 64, "float32").view(128, 64))], parallel=True)


def gather(count=2048):
    return rs.Loop(count, [rs.Region(stepped("y", count, (128,)), picked("w", 500, 128, count))], True)


def scatter_add(count=2048):
    add = rs.Region(picked("y", 500, 128, count), stepped("x", count, (128,)), "add")
    return rs.Loop(count, [add], parallel=True)


def arrays_for(loop):
    rng = np.random.default_rng(0)
    return {
        x.name: rng.integers(*((-500, 500) if x.name == "ids" else (0, 5)), x.count).astype(x.dtype)
        for x in rs.Program([loop]).arguments
    }


def check(loop, client, arrays, device="reference"):
    program, expected, got = rs.Program([loop]), Guarded(arrays), Guarded(arrays)
    reference.run(program, expected.arrays)
    raster.dask.run(loop, client, device, **got.arrays)
    compare(got, expected, program.written, default_tolerance(program), "dask")


@pytest.mark.parametrize("build", [product, gather, scatter_add])
def test_a_loop_matches_the_reference(client, build):
    check(build(), client, arrays_for(build()), "auto")


class Counter(distributed.WorkerPlugin):
    """Counts the bytes of the arrays that reach a worker, from the scheduler or from another worker."""

    name = "counter"

    def setup(self, worker):
        self.worker, worker.array_bytes = worker, 0

    def transition(self, key, start, finish, **details):
        if finish == "memory" and isinstance(self.worker.data[key], np.ndarray):
            self.worker.array_bytes += self.worker.data[key].nbytes


def columns(count=256):
    x, y = (rs.View(rs.Buffer(name, 512 * count, "float32"), (512,), (count,), step=1) for name in "xy")
    return rs.Loop(count, [rs.Unary("negative", y, x)], parallel=True)


@pytest.mark.parametrize("build", [product, gather, scatter_add, columns])
def test_a_worker_gets_its_slices_and_each_shared_operand_once(client, build):
    arrays = arrays_for(build())
    client.register_plugin(Counter())
    check(build(), client, arrays)
    received = client.run(lambda dask_worker: dask_worker.array_bytes)
    sliced = sum(arrays[name].nbytes for name in ("x", "ids") if name in arrays)
    assert list(received.values()) == [sliced // 2 + arrays.get("w", np.zeros(0)).nbytes] * 2


class Killer(distributed.WorkerPlugin):
    """The first worker to reach a moment that has a file in `folder` removes that and dies."""

    def __init__(self, folder):
        self.folder = folder

    def transition(self, key, start, finish, **details):
        if finish in ("executing", "memory"):
            moment = (
                "starting" if finish == "executing" else "ending" if start == "executing" else "receiving"
            )
            try:
                (self.folder / moment).unlink()
            except FileNotFoundError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_may_be_killed_part_way(tmp_path):
    with local_client() as client:
        client.register_plugin(Killer(tmp_path))
        for build, moment in (product, "starting"), (gather, "receiving"), (scatter_add, "ending"):
            client.wait_for_workers(2, timeout=120)
            trigger = tmp_path / moment
            trigger.touch()
            check(build(), client, arrays_for(build()))
            assert not trigger.exists()


def test_a_failed_shard_leaves_every_array_as_it_was(client):
    arrays = arrays_for(gather())
    arrays["ids"][-1] = 500
    before = arrays["y"].copy()
    with pytest.raises(IndexError, match="index 500 from 'ids'") as raised:
        raster.dask.run(gather(), client, "reference", **arrays)
    assert_matches(arrays["y"], before)
    client.nthreads()  # a round trip, after which the client has dealt with each release
    assert raised.tb and not client.futures


def test_a_client_that_cannot_be_used_is_refused(client):
    with distributed.Client(client.cluster, set_as_default=False) as closed:
        pass
    with pytest.raises(ValueError, match="client is closed"):
        raster.dask.run(gather(), closed, **arrays_for(gather()))
    awaited = InlineClient(2)
    awaited.asynchronous = True
    with pytest.raises(TypeError, match="asynchronous"):
        raster.dask.run(gather(), awaited, **arrays_for(gather()))


def test_bfloat16_travels_and_sums_stay_wide(client):
    total = rs.Buffer("total", 1, "bfloat16").view(())
    loop = rs.Loop(1028, [rs.Region(total, stepped("x", 1028, (), "bfloat16"), "add")], parallel=True)
    result = np.full(1, -1024, total.dtype)
    raster.dask.run(loop, client, "reference", total=result, x=np.ones(1028, total.dtype))
    assert result[0] == 4


def parallel_loops(seeds):
    """Each loop of the random programs that keeps the promise of `parallel`, with arrays that lie apart."""
    for seed in seeds:
        case = random_programs.case(seed)
        for step in case.program.steps:
            if isinstance(step, rs.Loop):
                loop = rs.Loop(step.count, step.commands, True, step.limit)
                program = rs.Program([loop])
                if program.buffers != program.arguments and len(case.program.steps) > 1:
                    continue  # another step may fill its scratch
                arrays = {x.name: np.array(case.arrays[x.name]) for x in program.arguments}
                try:
                    if not raises_index_error(lambda: reference.run(program, Guarded(arrays).arrays)):  # noqa: B023
                        yield seed, loop, arrays
                except ValueError:
                    continue


def test_random_loops_match_the_reference():
    sharded = 0
    for seed, loop, arrays in parallel_loops(range(4000 if FULL else 600)):
        try:
            check(loop, InlineClient(random.Random(seed).randint(1, 5)), arrays)
            sharded += 1
        except ValueError as error:
            assert "depends on their order" in str(error), seed
    assert sharded > 40


@pytest.mark.parametrize("fold", ["add", "subtract", "multiply", "minimum", "maximum"])
@pytest.mark.parametrize("dtype", ["int8", "uint64", "float32"])
def test_every_fold_joins(fold, dtype):
    loop = rs.Loop(12, [rs.Region(picked("y", 500, 3, 12, dtype), stepped("x", 12, (3,), dtype), fold)], True)
    arrays = arrays_for(loop) | {"ids": np.int32([0, 499, 7] * 4)}
    check(loop, InlineClient(3), arrays)


def test_results_land_in_strided_arrays_and_tensors():
    loop, x = columns(4), np.arange(2048, dtype="float32")
    for y in np.zeros((4, 512), "float32").T, rs.zeros((512, 4)):
        raster.dask.run(loop, InlineClient(2), "reference", x=x, y=y)
        assert_matches(np.asarray(y).ravel(), -x)


def refused_loops():
    x, one = stepped("x", 4, ()), rs.Buffer("y", 1, "float32").view(())
    yield rs.Loop(4, [rs.Binary("add", one, one, x)]), "run in order"
    yield rs.Loop(4, [rs.Region(one, x)], True), "every iteration writes the same elements of 'y'"
    yield rs.Loop(4, [rs.Region(rs.Buffer("y", 1, "int32").view(()), x, "add")], True), "their order"
    yield rs.Loop(4, [rs.Region(one, 2.0, "add"), rs.Region(one, 3.0, "multiply")], True), "same element"
    yield rs.Loop(4, [rs.Region(stepped("y", 4, ()), stepped("device", 4, ()))], True), "own parameters"


@pytest.mark.parametrize(("loop", "reason"), list(refused_loops()))
def test_a_loop_that_cannot_be_sharded_says_why(loop, reason):
    arrays = {name: array for name, array in arrays_for(loop).items() if name != "device"}
    before = arrays["y"].copy()
    with pytest.raises(ValueError, match=f"cannot be sharded: .*{reason}"):
        raster.dask.run(loop, InlineClient(4), "reference", **arrays)
    assert_matches(arrays["y"], before)


def test_arguments_are_checked_as_an_executor_checks_them():
    x = np.zeros(2048, "float32")
    with pytest.raises(ValueError, match="'y' and 'x' share memory"):
        raster.dask.run(columns(4), InlineClient(2), x=x, y=x)
    with pytest.raises(TypeError, match="no array was given for buffer 'y'"):
        raster.dask.run(columns(4), InlineClient(2), x=x)
    with pytest.raises(TypeError, match="shards one Loop"):
        raster.dask.run(rs.Program([columns(4)]), InlineClient(2))
