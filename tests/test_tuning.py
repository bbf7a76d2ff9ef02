"""The tuner and the profiler. Where a test needs a winner, a made-up clock names it."""

import io
import json
from collections import Counter

import numpy as np
import pytest
from harness import assert_matches, check

import raster as rs
from raster import cli
from raster.devices import disk
from raster.plan.decisions import Picks
from raster.plan.facts import Options, Target
from raster.plan.planner import make_plan
from raster.runtime import progress, rehearsal, tuner

GPU = Target("cuda", processors=132, capability=90, most_shared_bytes=227 << 10)


@pytest.fixture
def device(device):
    if device == "reference":
        pytest.skip("the reference has no schedules")
    return device


@pytest.fixture(autouse=True)
def choices_of_its_own(monkeypatch, tmp_path):
    """Each test starts with no tuning choices, and shares the other tests' kernels."""
    usual = disk._path

    def path(kind, key, precompiled):
        found = usual(kind, key, precompiled)
        return tmp_path / found.name if kind == "tuning" else found

    monkeypatch.setattr(disk, "_path", path)


@pytest.fixture
def last_wins(monkeypatch):
    """Every trial still runs, but those further down the lists seem faster. Counts the trials."""
    seconds, counts = rehearsal.Timed.seconds, Counter()

    def rigged(timed, budget):
        counts["timed"] += 1
        picks = timed.prepared.options.picks
        share = 0.5 ** sum(picks.taken.values()) if picks else 1
        return [share / len(times) for times in [seconds(timed, 0)] for _ in times]

    monkeypatch.setattr(rehearsal.Timed, "seconds", rigged)
    monkeypatch.setattr(tuner, "_beats", lambda *_: True)
    monkeypatch.setattr(tuner, "NORMAL_CANDIDATES", 2)
    return counts


def taken(executor):
    return dict(executor._runner.latest.options.picks.taken)


def transposing(dtype="float32", accumulate=None):
    x, y = rs.Buffer("x", 96 * 80, dtype), rs.Buffer("y", 96 * 80, dtype)
    arrays = {name: (np.arange(96 * 80) % 251).astype(dtype) for name in "xy"}
    return rs.Program([rs.Region(y.view(80, 96), x.view(96, 80).T, accumulate)]), arrays


def summing():
    x, y = rs.Buffer("x", 64 * 512, "float32"), rs.Buffer("y", 64, "float32")
    arrays = {"x": np.random.default_rng(0).normal(size=x.count).astype("f4"), "y": np.zeros(64, "f4")}
    return rs.Program([rs.Region(rs.View(y, (64, 512), (1, 0)), x.view(64, 512), "add")]), arrays


def test_a_tuned_call_updates_its_arrays_once(device):
    check(*transposing("int32", "add"), device, tune="wide")


def test_trials_write_nothing_that_overlaps_an_output(device, last_wins):
    program, _ = transposing("int32", "add")
    memory = np.arange(96 * 80 + 7, dtype=np.int32)
    check(program, {"x": memory[7:], "y": memory[:-7]}, device, tune="normal")
    assert last_wins["timed"]


def test_trials_report_no_stray_index(device, last_wins):
    """The program moves its own indices on, so every run but the first finds them out of bounds."""
    table, out = rs.Buffer("table", 64 * 128, "float32"), rs.Buffer("out", 64 * 128, "float32")
    ids = rs.Buffer("ids", 64, "int32")
    row = rs.Lookup(rs.View(ids, (64, 1), (1, 0)), stride=128, extent=64)
    gather = rs.Region(out.view(64, 128), rs.View(table, (64, 128), (0, 1), lookups=[row]))
    program = [gather, rs.Binary("add", ids.view(), ids.view(), 64)]
    arrays = {"table": np.arange(table.count, dtype="f4"), "out": np.zeros(out.count, "f4")}
    check(program, {**arrays, "ids": np.arange(64, dtype="i4")[::-1].copy()}, device, tune="normal")
    assert last_wins["timed"]
    check(program, {**arrays, "ids": np.arange(1, 65, dtype="i4")}, device, tune="normal")


def test_the_winner_is_used_and_remembered(device, last_wins):
    program, arrays = transposing()
    first = rs.Executor(program, device, tune="normal")
    first(**arrays)
    assert set(taken(first).values()) == {1} and str(first.plan) != str(rs.Executor(program, device).plan)
    assert_matches(arrays["y"], arrays["x"].reshape(96, 80).T.ravel())
    last_wins.clear()
    second = rs.Executor(program, device, tune="normal")
    assert str(second.plan) == str(first.plan)
    for executor in (first, second, second):
        executor(**arrays)
    assert not last_wins and taken(second) == taken(first)


def test_wide_goes_further_than_normal_and_then_serves_it(device, last_wins, monkeypatch):
    monkeypatch.setattr(tuner, "NORMAL_CANDIDATES", 1)
    program, arrays = transposing("int32", "add")
    found = []
    for level in ("normal", "wide", "normal"):
        (executor := rs.Executor(program, device, tune=level))(**arrays)
        found.append(taken(executor))
    assert not found[0] and found[1] and found[2] == found[1]


def test_a_winner_that_loses_as_a_whole_is_dropped(device, last_wins, monkeypatch):
    monkeypatch.setattr(tuner, "_beats", lambda *_: False)
    program, arrays = transposing()
    (executor := rs.Executor(program, device, tune="normal"))(**arrays)
    assert str(executor.plan) == str(rs.Executor(program, device).plan)


def test_deterministic_bits_do_not_depend_on_the_clock(device, last_wins):
    program, arrays = summing()
    results = [
        check(program, arrays, device, deterministic=True, tune=x, tolerance=1e-4) for x in ("none", "wide")
    ]
    assert_matches(results[0]["y"], results[1]["y"])
    assert not last_wins
    check(*transposing(), device, deterministic=True, tune="normal")
    assert last_wins["timed"]  # a copy has only one result


def test_a_jit_function_with_constants_a_loop_and_a_scan(device, last_wins):
    rng = np.random.default_rng(1)
    w, x = rng.normal(size=(16, 16)).astype("f4") / 4, rng.normal(size=(40, 16)).astype("f4")

    def cell(x):
        y, h = rs.empty(x.shape, x.dtype), rs.zeros((16,), x.dtype)
        for t in rs.loop(len(x)):
            h[...] = rs.tanh(x[t] + h @ (2 * rs.copy(w)))
            y[t] = h
        return rs.cumulative_sum(y, axis=0)

    expected = rs.jit(cell, device="reference")(x)
    assert_matches(rs.jit(cell, device=device, tune="normal")(x), expected, 1e-3)
    assert last_wins["timed"]


@pytest.mark.usefixtures("vulkan_images")
def test_images_are_rehearsed_on_copies(vulkan, last_wins):
    x = np.arange(2 * 6 * 32 * 32, dtype=np.float32).reshape(2, 6, 32, 32)
    image, buffer = rs.to_device(x, vulkan, storage="image"), rs.Buffer("x", x.size, "float32")
    rs.Executor(rs.Binary("add", buffer.view(), buffer.view(), 1), tune="normal").profile(x=image)
    assert_matches(image.numpy(), x + 1)


def test_kompute_tunes(kompute, last_wins):
    check(*transposing("int32", "add"), kompute, tune="normal")
    assert last_wins["timed"]


def test_each_launch_takes_its_own_candidate():
    x, y, z = (rs.Buffer(name, 1 << 20, "float32") for name in "xyz")
    steps = [
        rs.Region(y.view(512, 2048), x.view(2048, 512).T),
        rs.Region(z.view(256, 4096), y.view(4096, 256).T),
    ]

    def schedules(picks):
        plan = make_plan(rs.Program(steps), GPU, None, Options(picks=picks))
        return [x.describe(node) for launch in plan.launches for node, x in launch.pieces], list(
            plan.launches
        )

    (a, b), launches = schedules(listing := Picks({}, listing=True))
    first, second = listing.decisions
    assert [x.names for x in tuner._contests(listing.decisions, launches)] == [(first,), (second,)]
    (c, d), _ = schedules(Picks({second: 1}))
    assert c == a and d != b


def test_a_hopeless_candidate_is_not_run(vulkan, last_wins, monkeypatch):
    monkeypatch.setattr(tuner, "_LONG_THREAD", 0)
    monkeypatch.setattr(tuner, "_HOPELESS", 0)
    program, arrays = transposing()
    (executor := rs.Executor(program, vulkan, tune="normal"))(**arrays)
    assert last_wins["timed"] == 1 and not taken(executor)


def test_without_room_for_copies_the_call_runs_untuned(device, monkeypatch):
    def refuse(*_):
        raise rs.errors.RasterMemoryError("no room")

    monkeypatch.setattr(rehearsal, "_copied", refuse)
    with pytest.warns(RuntimeWarning, match="untuned: no room"):
        check(*transposing(), device, tune="wide")


def test_an_output_that_spans_much_of_the_hosts_memory_is_not_copied(monkeypatch):
    program, arrays = transposing()
    arrays["y"] = np.zeros((96 * 80, 64), "f4")[:, 0]
    monkeypatch.setattr(rehearsal.open_device("cpu"), "total_memory", lambda: 4 << 20)
    with pytest.warns(RuntimeWarning, match="untuned: there is no room"):
        check(program, arrays, "cpu", tune="wide")
    with pytest.raises(MemoryError, match="no room"):
        rs.Executor(program, "cpu").profile(**arrays)
    assert not arrays["y"].any()


def test_only_slow_tuning_shows_progress(last_wins, monkeypatch, capsys):
    for quiet, dtype in (1e9, "float32"), (0, "int32"):
        monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
        check(*transposing(dtype), "cpu", tune="normal")
        out, err = capsys.readouterr()
        assert not out and ("Tuning on cpu" in err) == (not quiet)


def test_a_capture_postpones_tuning(cuda, last_wins):
    cupy = pytest.importorskip("cupy")
    program, arrays = transposing()
    arrays = {name: cupy.asarray(array) for name, array in arrays.items()}
    rs.Executor(program)(**arrays)
    executor = rs.Executor(program, tune="normal")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        executor(**arrays)
        stream.end_capture()
        assert not last_wins
        executor(**arrays)
    assert last_wins["timed"]


# The profiler


def test_a_profile_is_one_call_and_names_its_lines(device, capsys):
    @rs.jit(device=device)
    def step(total, x):
        total += rs.tanh(x)
        return rs.sum(total, axis=1)

    total, x = np.ones((64, 512), "f4"), np.ones((64, 512), "f4")
    profile = step.profile(total, x)
    assert_matches(total, 1 + np.tanh(x), 1e-6)
    assert len(profile.launches) == len(step.executor(total, x).plan.launches)
    assert all(launch.seconds > 0 for launch in profile.launches)
    assert sum(launch.nbytes for launch in profile.launches) >= 3 * x.nbytes
    text = capsys.readouterr().out
    line = step.__wrapped__.__code__.co_firstlineno + 2
    assert text == f"{profile}\n"
    assert all(part in text for part in ("GB/s", "share", "tanh", "add fold", f"test_tuning.py:{line}"))


def test_a_profile_names_a_registered_op_on_any_terminal(monkeypatch):
    rs.register_op(name := "l'été (1)", lambda a: a * a + 1)
    x = rs.Buffer("x", 8, "float32")
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    profile = rs.Executor(rs.Unary(name, x.view(), x.view()), "cpu").profile(x=np.ones(8, "f4"))
    assert [launch.ops for launch in profile.launches] == [name]
    assert terminal.buffer.getvalue().splitlines()[-1].startswith(rb"l'\xe9t\xe9 (1)")


def test_every_pass_of_a_profile_starts_from_the_callers_loop_limit(device, monkeypatch):
    @rs.jit(device=device)
    def countdown(x, steps):
        for _ in rs.loop(10, limit=steps):
            x[...] = x.T + 1
        steps[...] -= 1

    made, plain = [], rehearsal.Rehearsal
    monkeypatch.setattr(rehearsal, "Rehearsal", lambda *args: made.append(plain(*args)) or made[0])
    x, steps = np.zeros((8, 8), "f4"), np.int32([7])
    countdown.profile(x, steps)
    assert (x[0, 0], steps[0]) == (7, 6)
    ((copy, _),) = made[0].counters
    left = rs.Tensor(copy.device, copy.owner, copy.address, (1,), (1,), copy.dtype)
    assert left.item() == 6


def test_a_long_loop_is_sampled_and_scaled(device, monkeypatch):
    """With a clock that counts dispatches."""
    dispatched = []
    monkeypatch.setattr(rehearsal.Timed, "_load", lambda *_: (lambda *_: dispatched.append(1), 1))

    def time(steps):
        return [(dispatched.clear(), step(0), len(dispatched))[-1] for step in steps]

    monkeypatch.setattr(rehearsal.open_device(device), "time", time)
    monkeypatch.setattr("raster.plan.planner.as_one_kernel", lambda *_: None)
    monkeypatch.setattr("raster.plan.planner.in_one_kernel", lambda *_: None)
    x = rs.Buffer("x", 16, "int32")
    loop = rs.Loop(300, [rs.Binary("add", x.view(4, 4), x.view(4, 4), x.view(4, 4).T)])
    executor = rs.Executor(loop, device)
    profile = executor.profile(x=np.zeros(16, "i4"))
    assert [(launch.count, launch.seconds) for launch in profile.launches] == [(300, 300)] * 2


def test_an_empty_program_and_the_reference(capsys):
    x = rs.Buffer("x", 0, "float32")
    nothing = rs.Unary("tanh", x.view(), x.view())
    assert not rs.Executor(nothing, "cpu", tune="wide").profile(x=np.zeros(0, "f4")).launches
    assert capsys.readouterr().out == "0 launches on cpu, 0.0 us\n"
    rs.Executor(nothing, "reference", tune="wide")(x=np.zeros(0, "f4"))
    with pytest.raises(rs.UnsupportedError, match="reference"):
        rs.Executor(nothing, "reference").profile(x=np.zeros(0, "f4"))


def test_run_writes_a_trace(device, last_wins, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, y = rs.Buffer("x", 96 * 80, "int32"), rs.Buffer("y", 96 * 80, "int32")
    program, arrays = transposing("int32", "add")
    program = rs.Program([*program.steps, rs.Unary("negative", x.view(), y.view())])
    (tmp_path / "p.json").write_text(program.to_json())
    np.savez("in.npz", **arrays)
    command = ["run", "p.json", "--inputs", "in.npz", "--out", "out.npz", "--device", device, "--tune"]
    assert cli.main([*command, "--profile", "trace.json"]) == 0
    assert last_wins["timed"] and "negative" in capsys.readouterr().out
    assert_matches(np.load("out.npz")["y"], arrays["y"] + arrays["x"].reshape(96, 80).T.ravel())
    a, b = (x for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if x["ph"] == "X")
    assert 0 == a["ts"] < a["ts"] + a["dur"] < b["ts"] and b["args"]["from"] == ["negative (step 1)"]
    for clash in ("out.npz", "in.npz", "p.json"):
        assert cli.main([*command, "--profile", clash]) == 1


def test_bench_tunes(last_wins):
    assert cli.main(["bench", "--device", "cpu", "--quick", "-b", "transpose_f32", "--tune", "normal"]) == 0
    assert last_wins["timed"]
