"""Start-up and growth: the time to import, to make a first call and to plan, and the memory that plans add.

    python bench/startup.py [--device cuda,vulkan,cpu] [--plans sums products ...]

Each time is the median of several fresh processes. It fails if a figure misses its goal.
"""

import argparse
import json
import os
import subprocess
import sys
from math import prod
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

KERNELS = {
    "copy": lambda x: x.T.copy(),
    "elementwise": lambda x: x * x + 1.5,
}
PLANS = ("sums", "products", "scatters", "distinct-products")


def probe_import() -> dict[str, float]:
    start = perf_counter()
    import raster  # noqa: F401

    return {"import": perf_counter() - start}


def probe_call(device: str, kernel: str) -> dict[str, float]:
    import raster as rs

    start = perf_counter()
    x = rs.to_device(np.ones((512, 384), np.float32), device)
    rs.synchronize()
    opened = perf_counter()
    rs.jit(KERNELS[kernel])(x)
    rs.synchronize()
    return {"open": opened - start, "call": perf_counter() - opened}


def commands_of(kind: str, count: int) -> list[object]:
    import raster as rs

    def view(name: str, *shape: int, dtype: str = "float32") -> rs.View:
        return rs.Buffer(name, prod(shape), dtype).view(shape)

    def transposing_sum(n: int) -> rs.Binary:
        a, b, c = (view(name, 1 << 15, 1 << 15) for name in "abc")
        return rs.Binary("add", (a, b)[n % 2], (b, a)[n % 2].T, c)  # each needs the one before

    def scatter(n: int) -> rs.Region:
        row = rs.Lookup(view(f"ids{n}", 500, 1, dtype="int32"), 64, 1000)
        rows = rs.View(rs.Buffer("y", 64_000, "float32"), (500, 64), (0, 1), lookups=[row])
        return rs.Region(rows, view(f"x{n}", 500, 64))

    def product(n: int, m: int = 256) -> rs.MatMul:
        shapes = {"y": (m, 256), "a": (m, 128), "b": (128, 256)}
        return rs.MatMul(*(view(f"{name}{n}", *shape, dtype="float16") for name, shape in shapes.items()))

    makers = transposing_sum, product, scatter, lambda n: product(n, 64 + n)
    return list(map(makers[PLANS.index(kind)], range(count)))


def probe_plan(device: str, kind: str, count: str) -> dict[str, float]:
    import raster as rs

    def seconds(commands: list[object]) -> float:
        executor = rs.Executor(commands, device)
        start = perf_counter()
        executor.plan  # noqa: B018 - planning is what is timed
        return perf_counter() - start

    x = rs.Buffer("x", 10_000, "float32").view(100, 100)
    seconds([rs.Region(x, x.T)])  # so that no import is counted
    return {"plan": seconds(commands_of(kind, int(count)))}


def in_new_process(cache: str, *probe: str) -> dict[str, float]:
    # Drivers keep caches of their own, which would make a new kernel look old.
    settings = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
    environment = {**os.environ, **settings, "RASTER_CACHE_DIR": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, __file__, "--probe", *probe]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def first_calls(device: str, kernel: str, repeats: int) -> tuple[float, float, float]:
    """To open the device; to compile and call; and to call from the disk cache."""
    runs = []
    for _ in range(repeats):
        with TemporaryDirectory() as cache:
            cold, warm = (in_new_process(cache, "call", device, kernel) for _ in range(2))
        runs.append((warm["open"], cold["call"], warm["call"]))
    opening, cold, warm = map(median, zip(*runs, strict=True))
    return opening, cold, warm


def scratch_bytes(device: str) -> dict[str, int]:
    import raster as rs

    def experts(x, w, ids):
        y = rs.empty((len(x), x.shape[1], w.shape[2]), x.dtype)
        for i in rs.loop(len(x)):
            y[i] = x[i] @ w[ids[i]]
        return y

    x, w, ids = np.empty((64, 16, 256), "f2"), np.empty((16, 256, 256), "f2"), np.zeros(64, "i4")
    calls = {
        "copies": (lambda w: rs.flip(w.transpose(2, 0, 1).copy(), 0).copy(), w),
        "a gather": (lambda w, ids: w[ids], w, ids),
        "an elementwise chain": (lambda x: rs.silu(x) * x + rs.tanh(x), x),
        "a product with gathered weights": (experts, x, w, ids),
    }
    return {
        name: rs.jit(function, device=device).executor(*arrays).plan.scratch_bytes
        for name, (function, *arrays) in calls.items()
    }


def report(what: str, value: float, goal: float | None, unit: str = "ms") -> bool:
    verdict = "" if goal is None else f"goal {goal:g}" + ("" if value <= goal else ", MISSED")
    print(f"{what:60} {value:8.1f} {unit:5} {verdict}", flush=True)
    return goal is None or value <= goal


def measure(device: str, plans: list[str], cache: str, repeats: int) -> bool:
    met = []
    for kernel in KERNELS:
        opening, cold, warm = first_calls(device, kernel, repeats)
        report(f"{device}: open the device", 1e3 * opening, None)
        met.append(report(f"{device}: first call, {kernel}", 1e3 * cold, 600 if device == "cpu" else 150))
        met.append(report(f"{device}: first call, {kernel}, from the disk cache", 1e3 * warm, 20))
    for kind in plans:
        for count, goal in ("1", 5), ("10000", 2000):
            seconds = median(
                in_new_process(cache, "plan", device, kind, count)["plan"] for _ in range(repeats)
            )
            met.append(report(f"{device}: plan {kind}, {count}", 1e3 * seconds, goal))
    for name, nbytes in scratch_bytes(device).items():
        # Gathered weights would be megabytes; a table that sorts the batches is not a copy of them.
        met.append(report(f"{device}: scratch for {name}", nbytes, 4096 * ("weights" in name), "bytes"))
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", metavar="NAMES", help="with commas (default: all that are present)")
    parser.add_argument("--repeats", type=int, default=3, help="processes for each time (default: 3)")
    parser.add_argument("--plans", nargs="*", choices=PLANS, default=PLANS, help="commands (default: all)")
    parser.add_argument("--probe", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.probe:
        name, *rest = arguments.probe
        print(json.dumps({"import": probe_import, "call": probe_call, "plan": probe_plan}[name](*rest)))
        return 0
    import raster as rs

    present = [name for name in rs.devices() if name in ("cuda", "vulkan", "cpu")]
    with TemporaryDirectory() as cache:
        seconds = median(in_new_process(cache, "import")["import"] for _ in range(7))
        met = [report("import raster, after NumPy", 1e3 * seconds, 60)]
        for device in arguments.device.split(",") if arguments.device else present:
            met.append(measure(device, arguments.plans, cache, arguments.repeats))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
