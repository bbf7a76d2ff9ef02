"""How far the cost model is from the best that tuning finds, over the benchmark.

    python bench/tuning.py --device cuda,vulkan [-b 'transpose*'] [--quick]

It tunes in an empty cache, and fails if tuning makes a row slower by more than its noise, or if the untuned
rows are more than 10% slower in the geometric mean.
"""

import argparse
import os
import sys
from fnmatch import fnmatchcase
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from raster.bench.case import Case
from raster.bench.ours import Ours, tuned
from raster.bench.setting import setting_for
from raster.bench.workloads import WORKLOADS

MOST_GAIN = 1.10


class Comparison(NamedTuple):
    untuned: float  # seconds
    wide: float
    noise: float  # as a share of the time
    plan: str  # the tuned one, if that is another


def compare(ours: Ours, case: Case) -> Comparison:
    calls, plans = [], []
    for each in (case, tuned(case, "wide")):
        inputs = ours.inputs(each)
        calls.append(ours.bind(each, inputs))
        ours.check(each, calls[-1]())
        plans.append(str(each.ours.executor(*inputs).plan))
    if plans[0] == plans[1]:  # timing it twice would only show the noise
        seconds = ours.time(calls[0]).seconds
        return Comparison(seconds, seconds, 0, "")
    untuned, wide = map(ours.time, calls)
    return Comparison(untuned.seconds, wide.seconds, max(untuned.spread, wide.spread), plans[1])


def report(name: str, device: str, found: Comparison) -> None:
    times = f"none {found.untuned * 1e6:9.1f} us  wide {found.wide * 1e6:9.1f} us"
    print(f"{name:24} {device:7} {times}  {found.untuned / found.wide:5.2f}x, noise {found.noise:.1%}")
    for line in found.plan.splitlines()[1:]:
        if not line.lstrip().startswith("from "):
            print("   ", line)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto", metavar="NAMES", help="with commas")
    parser.add_argument("-b", "--benchmark", action="append", metavar="GLOB", help="may repeat")
    parser.add_argument("--quick", action="store_true", help="a sixteenth of the size")
    arguments = parser.parse_args()
    names = [name for name in WORKLOADS if any(fnmatchcase(name, x) for x in arguments.benchmark or ["*"])]
    if not names:
        parser.error("no workload matches; `raster bench --list` names them")
    passed = True
    for setting in (setting_for(name, arguments.quick) for name in arguments.device.split(",")):
        ours, rows = Ours(setting.device), {}
        for name in names:
            rows[name] = compare(ours, WORKLOADS[name].case(setting.halvings))
            report(name, setting.device, rows[name])
        gain = geometric_mean(row.untuned / row.wide for row in rows.values())
        slower = [name for name, row in rows.items() if row.wide > row.untuned * (1 + row.noise)]
        print(f"{setting.device}: tuning gains {gain:.3f}x; slower for it: {', '.join(slower) or 'no row'}")
        passed &= gain <= MOST_GAIN and not slower
    return 0 if passed else 1


if __name__ == "__main__":
    with TemporaryDirectory() as os.environ["RASTER_CACHE_DIR"]:
        sys.exit(main())
