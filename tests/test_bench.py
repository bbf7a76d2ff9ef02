import csv
import dataclasses
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import raster as rs
from raster.bench import ours, results, setting, table, timing
from raster.bench.case import Workload, cut, sample_positions
from raster.bench.contender import WrongResultError
from raster.bench.inputs import PERIOD, random_inputs
from raster.bench.ours import Ours, OursOnPeerArrays
from raster.bench.peers import PEERS, NumPy
from raster.bench.results import Report, Row
from raster.bench.runner import Runner
from raster.bench.setting import Setting, setting_for
from raster.bench.timing import Timing
from raster.bench.workloads import WORKLOADS
from raster.cli import main

ROOT = Path(__file__).parent.parent
SMALL = 12  # halvings


@pytest.fixture(autouse=True)
def short_batches(monkeypatch):
    monkeypatch.setattr(timing, "BATCH_SECONDS", 1e-5)
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 1e-5)


def check(contender, case):
    contender.check(case, contender.bind(case, contender.inputs(case))())


def open_peer(name):
    peer = PEERS[name]
    pytest.importorskip(peer.package)
    device = "cuda" if "cuda" in peer.kinds and "cuda" in rs.devices() else "cpu"
    if device not in peer.kinds:
        pytest.skip(f"{name} needs CUDA")
    return peer(device, threads=2)


def bench(*flags):
    return main(["bench", "--quick", "--device", "reference", *map(str, flags)])


@pytest.mark.parametrize("name", WORKLOADS)
def test_our_version_is_right(name, device):
    check(Ours(device), WORKLOADS[name].case(SMALL))


@pytest.mark.parametrize("name", ["copy_f32", "add_channel_f16", "conv_depthwise_f16"])
@pytest.mark.usefixtures("vulkan_images")
def test_images_are_reported_beside_buffers(name, vulkan):
    runner = Runner(
        [dataclasses.replace(setting_for(vulkan, quick=True), halvings=SMALL)], None, print, print
    )
    (row,) = runner.rows(WORKLOADS[name])
    (stored,) = results.from_json(results.to_json(Report({}, [row]))).rows
    header, line, _ = table.cells([stored])
    assert not row.failures and line[header.index("image µs")] == table.figure(row.image_seconds * 1e6)


@pytest.mark.parametrize("name", ["numpy", "torch", "torch-graph", "cupy", "jax"])
def test_the_peers_versions_are_right(name):
    peer = open_peer(name)
    for workload in WORKLOADS.values():
        check(peer, workload.case(SMALL))


@pytest.mark.parametrize("kind", ["numpy", "torch", "cupy", "jax"])
def test_ours_on_a_peers_arrays(kind):
    peer = open_peer(kind)
    case = WORKLOADS["transpose_f32"].case(SMALL)
    assert OursOnPeerArrays(peer).measure(case).calls >= 7


def test_rows_take_few_launches(device):
    contender = Ours(device)
    for name, workload in WORKLOADS.items():
        case = workload.case(SMALL)
        assert len(case.ours.executor(*contender.inputs(case)).plan.launches) <= workload.most_launches, name


def test_only_the_rows_that_time_calls_have_goals_in_seconds():
    assert all(x.measures_call for x in WORKLOADS.values() if x.cuda_seconds or x.vulkan_seconds)
    assert [WORKLOADS[name].vulkan_share for name in ("bmm_512_f32", "conv3x3_f16")] == [0.8, 0.55]


def test_rows_have_the_specified_floors_and_goals():
    path = ROOT.parent / "shared" / "workloads.md"
    if not path.exists():
        pytest.skip("the table of workloads is not beside this checkout")
    specified = re.findall(r"^\| `(\w+)` \|.*?\| (\S+) \|.*\| ([\d.]+)x \|$", path.read_text(), re.MULTILINE)
    found = {name: (floor, float(goal)) for name, floor, goal in specified}
    for name in WORKLOADS.keys() & found.keys():
        (floor, goal), case = found[name], WORKLOADS[name].case(0)
        arithmetic = case.operations / (67e6 if case.dtype == "float32" else 798e6)
        assert floor in ("-", str(round(max(case.least_bytes / 3e6, arithmetic)))), name
        assert WORKLOADS[name].goal == goal, name


@pytest.mark.parametrize("halvings", [4, 7, 11])
def test_rows_shrink_in_proportion(halvings):
    for name, workload in WORKLOADS.items():
        # A cell's weights do not shrink with its steps, so there only the sequence counts.
        small, full = (
            case.inputs[0].nbytes if workload.recurrent else case.least_bytes
            for case in (workload.case(halvings), workload.case(0))
        )
        share = small / full
        assert share == 1 if workload.measures_call else 0.3 < share * 2**halvings < 1.1, name


def test_shrinking_keeps_parity_and_takes_groups_in_order():
    assert cut((8191, 8193), 4, (0, 1)) == (2047, 2049)
    assert cut((22, 21), 2, (0, 1)) == (10, 11)
    assert cut((8, 3, 16, 16), 3, (0,), (2, 3)) == (2, 3, 8, 16)
    assert cut((8, 3), 50, (0, 1)) == (2, 3)


def test_an_input_looks_up_what_its_array_holds():
    a, b = random_inputs("float32", (700, 800), (700, 800))
    i, j = np.indices(a.shape)
    np.testing.assert_array_equal(a[i, j], a.numpy())
    assert np.mean(a.numpy() == b.numpy()) < 0.01
    assert all(PERIOD % divisor for divisor in range(2, math.isqrt(PERIOD) + 1))


@pytest.mark.parametrize("size", [1000, 2 * PERIOD + 5])
def test_large_arrays_are_made_and_sampled_on_the_device(size, device, monkeypatch):
    monkeypatch.setattr(ours, "TRANSFER_BYTES", 0)
    (source,) = random_inputs("float16", (size,))
    contender, positions = Ours(device), sample_positions(source.shape)
    tensor = contender.load(source)
    np.testing.assert_array_equal(tensor.numpy(), source.numpy())
    np.testing.assert_array_equal(contender.pick(tensor, positions), source[positions])


def spoil(index, value):
    def version(xp, x):
        result = x.T.copy()
        result[index] = value
        return result

    return version


@pytest.mark.parametrize(
    ("version", "complaint"),
    [
        (lambda xp, x: x.copy(), "elements are wrong"),
        (lambda xp, x: x.T, "not dense"),
        (lambda xp, x: x.T[1:].copy(), "shape"),
        (lambda xp, x: x.T.astype("float64", order="C"), "dtype"),
        (spoil((-1, -1), 7), r"\[1023, 1023\] is 7.0"),
        (spoil((-2, -3), 7), r"\[1022, 1021\] is 7.0"),
        (spoil(500, np.nan), "is nan"),
    ],
)
def test_the_check_catches(version, complaint):
    case = dataclasses.replace(WORKLOADS["transpose_f32"].case(6), numpy=version)
    with pytest.raises(WrongResultError, match=complaint):
        NumPy("cpu", 1).measure(case)


def test_a_right_answer_left_in_the_pool_does_not_pass_for_a_new_one(device):
    case, contender = WORKLOADS["copy_f32"].case(SMALL), Ours(device)
    inputs = contender.inputs(case)
    contender.measure(case, inputs)
    lazy = dataclasses.replace(case, ours=lambda x: rs.empty(x.shape, x.dtype, device=device))
    with pytest.raises(WrongResultError):
        contender.measure(lazy, inputs)


def test_timing_counts_queued_work_and_not_the_first_call(monkeypatch):
    clock = {"now": 0.0, "queued": 5.0}  # the first call compiles for five seconds

    def call():
        clock["queued"] += 1e-4

    def wait(result):
        clock["now"] += clock["queued"]
        clock["queued"] = 0.0

    monkeypatch.undo()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock["now"])
    found = timing.time_calls(call, wait)
    assert (found.seconds, found.spread, found.calls) == pytest.approx((1e-4, 0, 7 * 100), abs=1e-9)


def test_a_vulkan_card_warms_up_for_as_long_as_it_has_idled(monkeypatch):
    warm_ups, now = [], [0.0]
    monkeypatch.setattr(ours, "is_gpu", lambda name: True)
    monkeypatch.setattr(ours, "time_calls", lambda call, wait, warm_up: warm_ups.append(warm_up))
    monkeypatch.setattr(ours.time, "monotonic", lambda: now[0])
    contender = Ours("vulkan")
    for now[0] in (0.0, 0.0, 0.5, 9.0):
        contender.time(print)
    Ours("cuda").time(print)
    assert warm_ups == [1.0, 0.1, 0.5, 1.0, 0.0]


class Card:
    def __init__(self, name, kind, gibibytes):
        self.name, self.kind, self.gibibytes = name, kind, gibibytes
        self.target = dataclasses.make_dataclass("Target", ["kind"])(name.partition(":")[0])

    def describe(self):
        return {"model": f"a {self.gibibytes} GiB card", "type": self.kind}

    def total_memory(self):
        return self.gibibytes << 30


@pytest.mark.parametrize(
    ("cards", "asked", "expected"),
    [
        ([("cuda", "GPU", 80), ("vulkan", "GPU", 80)], "auto", ("cuda", 0, "cuda")),
        (
            [("cuda", "GPU", 24), ("cuda:1", "GPU", 80), ("vulkan", "GPU", 80)],
            "vulkan",
            ("vulkan", 0, "cuda:1"),
        ),
        ([("vulkan", "GPU", 4)], "auto", ("vulkan", 2, "cpu")),
        ([("vulkan", "cpu", 16)], "auto", ("cpu", 4, "cpu")),
        ([("cuda", "GPU", 80), ("vulkan", "cpu", 16)], "vulkan", ("vulkan", 7, "cpu")),
    ],
)
def test_sizes_and_peers_follow_the_device(cards, asked, expected, monkeypatch):
    machine = {card[0]: Card(*card) for card in [*cards, ("cpu", "", 16)]}
    monkeypatch.setattr(setting, "open_device", machine.__getitem__)
    monkeypatch.setattr(rs, "devices", lambda: list(machine))
    found = setting_for(asked)
    assert (found.device, found.halvings, found.peer_device) == expected
    assert setting_for(asked, quick=True).halvings == found.halvings + 4


@pytest.mark.parametrize(
    ("where", "halvings", "peer_device", "name", "seconds"),
    [
        ("cuda", 0, "cuda", "transpose_odd_f32", 1 / 1.2),
        ("vulkan:1", 0, "cuda", "transpose_odd_f32", 1 / (1.2 * 0.9)),
        ("vulkan", 0, "cuda", "tiny_add_f32", 15e-6),
        ("vulkan", 0, "cpu", "copy_f32", None),
        ("cuda", 4, "cuda", "copy_f32", None),
        ("cpu", 4, "cpu", "copy_f32", 2 / 0.7),
        ("cpu", 8, "cpu", "copy_f32", None),
    ],
)
def test_goals(where, halvings, peer_device, name, seconds):
    goal = Setting(where, "", halvings, peer_device).goal_seconds(WORKLOADS[name], {"torch": 2.0, "jax": 1.0})
    assert goal == pytest.approx(seconds)


def made_up_report(seconds=0.25):
    def timed(seconds):
        return Timing(seconds, 0.02, 7, 0.125)

    first = Row(
        name="copy_f32",
        work="some",
        device="cuda",
        model="a card",
        least_bytes=10**9,
        operations=0,
        copy_rate=8e9,
        ours=timed(seconds),
        peer_device="cuda",
        peers={"torch": timed(1.0), "jax": timed(0.5), "cupy": "it broke"},
        goal_seconds=0.5,
    )
    product = dataclasses.replace(first, name="product", operations=10**12, ours=timed(1.0), own=timed(1.25))
    return Report({"date": "today"}, [first, product, dataclasses.replace(first, name="bad", ours="wrong")])


def test_the_table_derives_its_figures():
    report = made_up_report()
    header, *lines = table.cells(report.rows)
    first, product, bad, means = (dict(zip(header, line, strict=True)) for line in lines)
    assert [first[key] for key in ("GB/s", "of copy", "best peer", "speed", "goal", "cupy µs", "")] == [
        *("4.00", "50%", "jax", "2.00x", "1.00x", "failed", "met")
    ]
    assert (product["TFLOP/s"], product["speed"], product[""]) == ("1.00", "0.50x", "short")
    assert (first["own µs"], product["own µs"]) == ("", "1,250,000")
    assert (bad["µs"], bad["speed"], means["speed"]) == ("FAILED", "", "1.00x")
    assert "Goals met: 1 of 3." in table.summary(report.rows)


def test_json_round_trips():
    report = made_up_report()
    assert results.from_json(results.to_json(report)) == report


def test_the_scripts_redraw_stored_results(tmp_path):
    pytest.importorskip("matplotlib")
    old, new, picture = tmp_path / "old.json", tmp_path / "new.json", tmp_path / "plot.svg"
    old.write_text(results.to_json(made_up_report()))
    new.write_text(results.to_json(Report({}, made_up_report(0.125).rows[:1])))
    markdown = subprocess.check_output([sys.executable, ROOT / "bench/table.py", old, new], encoding="utf-8")
    assert "| `copy_f32` | 125,000 |" in markdown
    assert "| `product` | 1,000,000 |" in markdown
    subprocess.check_call([sys.executable, ROOT / "bench/plot.py", old, new, "--out", picture])
    assert "4.00x jax" in picture.read_text()


def test_a_run_prints_and_saves(tmp_path, capsys):
    flags = "-b", "copy*", "-b", "tiny*", "--device", "reference,cpu", "--peers", "numpy"
    assert bench(*flags, "--json", tmp_path / "r.json", "--csv", tmp_path / "r.csv") == 0
    out, err = capsys.readouterr()
    assert out.count("geometric mean") == 2
    assert "[2/2] tiny_add_f32" in err

    entries = json.loads((tmp_path / "r.json").read_text())["benchmarks"]
    assert [entry["name"] for entry in entries[:2]] == ["copy_f32", "copy_f32/numpy"]
    first = entries[0]
    assert (first["time_unit"], first["run_type"], first["iterations"] >= 7) == ("us", "iteration", True)
    assert first["bytes_per_second"] == pytest.approx(2 * 4 * 2**16 / first["real_time"] * 1e6)

    lines = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert [line["device"] for line in lines] == ["reference", "cpu"] * 2
    assert float(lines[0]["speedup"]) == pytest.approx(entries[1]["real_time"] / first["real_time"], 1e-4)


def test_a_run_draws(tmp_path):
    pytest.importorskip("matplotlib")
    assert bench("-b", "tiny*", "--plot", tmp_path / "r.png") == 0
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def with_copy_changed(monkeypatch, **changes):
    case = dataclasses.replace(WORKLOADS["copy_f32"].case(SMALL), **changes)
    monkeypatch.setitem(WORKLOADS, "copy_f32", Workload("copy_f32", lambda halvings: case))


def test_our_wrong_result_is_never_timed_and_fails_the_run(monkeypatch, tmp_path, capsys):
    calls = []
    with_copy_changed(monkeypatch, ours=lambda x: calls.append(1) or rs.to_device(-x.numpy(), x.device))
    assert bench("-b", "copy*", "-b", "tiny*", "--json", tmp_path / "r.json") == 1
    assert calls == [1]
    assert "copy_f32 on reference: wrong result" in capsys.readouterr().err
    wrong, right = json.loads((tmp_path / "r.json").read_text())["benchmarks"]
    assert (wrong["error_occurred"], wrong["iterations"], "error_occurred" in right) == (True, 0, False)


def test_a_failing_peer_does_not_end_the_run(monkeypatch, capsys):
    with_copy_changed(monkeypatch, numpy=lambda xp, x: 1 / 0)
    assert bench("-b", "copy*", "-b", "tiny*", "--peers", "numpy,cupy") == 0
    err = capsys.readouterr().err
    assert "copy_f32 on numpy: ZeroDivisionError" in err
    assert "cupy is left out on cpu" in err
    assert re.search(r"tiny_add_f32: .* numpy [\d.]+ µs", err)


def test_list(capsys):
    assert main(["bench", "--list", "-b", "transpose_[fu]*"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert names == ["transpose_f32", "transpose_f16", "transpose_u8"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["-b", "nothing*"], "no workload matches 'nothing*'"),
        (["--peers", "numpy", "tensorflow"], "unknown peer 'tensorflow'"),
        (["--arrays", "cupy"], "cupy arrays need --device cuda"),
        (["--device", "cpu,metal"], "unknown device 'metal'"),
        (["--json", "absent/r.json"], "cannot write absent/r.json"),
        (["--csv", "."], "it is a folder"),
        (["--json", "r", "--csv", "./r"], "a file of their own"),
        (["--plot", "r.png"], "pip install matplotlib"),
    ],
)
def test_mistakes_are_refused_before_the_run(flags, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delitem(sys.modules, "raster.bench.plot", raising=False)
    monkeypatch.delattr("raster.bench.plot", raising=False)
    assert bench(*flags) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])
    assert complaint in err
