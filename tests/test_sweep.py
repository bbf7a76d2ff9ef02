"""`raster bench --sweep`: its cases, its count of sectors and its report."""

import json
import random

import numpy as np
import pytest

from raster.bench.ours import Ours
from raster.bench.peers import PEERS
from raster.bench.sweep import cases, sectors
from raster.cli import main

SMALL = 14  # halvings


def test_sectors_are_counted_exactly():
    choose = random.Random(0)
    for _ in range(200):
        shape, width = [choose.randint(1, 12) for _ in range(3)], choose.choice((1, 2, 4, 8))
        addresses = (choose.randrange(8) + np.arange(np.prod(shape)).reshape(shape)) * width
        part = addresses[tuple(slice(choose.randrange(n), None, choose.randint(1, 3)) for n in shape)]
        axes = [(n, stride // 8 * width) for n, stride in zip(part.shape, part.strides, strict=True)]
        assert sectors.of_slice(part.flat[0], axes) == 32 * len(np.unique(part // 32))
        rows = np.array(choose.choices(range(shape[0]), k=5))
        found = sectors.of_rows(addresses.flat[0], rows, addresses[0].size * width)
        assert found == 32 * len(np.unique(addresses[rows] // 32))


@pytest.mark.parametrize("who", ["raster", "numpy", "torch"])
def test_every_version_of_a_case_passes_its_check(who):
    if who != "raster":
        pytest.importorskip(who)
    contender = Ours("reference") if who == "raster" else PEERS[who]("cpu", 1)
    for name, workload in cases.workloads(0, 36).items():
        case = workload.case(SMALL)
        # On the CPU, NumPy rounds a float16 sum after every term.
        if not (who == "numpy" and name.startswith("reduce") and case.dtype == np.float16):
            contender.check(case, contender.bind(case, contender.inputs(case))())


def test_full_size_cases_leave_the_cache_and_follow_the_seed():
    names = [name for name in cases.workloads(1, 120) if not name.startswith("gather")]
    first, again, other = ([cases.workloads(seed, 120)[x].case(0) for x in names] for seed in (1, 1, 2))
    assert all(120 << 20 < case.least_bytes < 1 << 30 for case in first)
    assert [x.work for x in first] == [x.work for x in again] != [x.work for x in other]


def test_the_report_says_how_to_repeat_the_worst_cases(tmp_path, capsys):
    saved, plot = tmp_path / "sweep.json", tmp_path / "sweep.png"
    flags = [
        "--device",
        "reference",
        "--quick",
        "--peers",
        "numpy",
        "--json",
        str(saved),
        "--plot",
        str(plot),
    ]
    assert main(["bench", "--sweep", "--seed", "7", "--cases", "3", *flags]) == 0
    shown = capsys.readouterr().out
    assert "10th percentile" in shown and plot.read_bytes().startswith(b"\x89PNG")
    assert "raster bench --sweep --seed 7 --quick --device reference -b slice_1" in shown
    assert json.loads(saved.read_text())["context"]["sweep_seed"] == 7


def test_a_float16_sum_that_overflows_is_expected_to():
    case = cases.workloads(2026, 47)["reduce_46"].case(1)
    assert case.work.startswith("sum of float16") and np.isinf(case.samples[1]).any()
