"""Random programs and jit functions against the reference, with forced schedules and lowered limits.

`make fuzz` runs it. Each finding prints the line that repeats it, and should become a small test.
"""

import argparse
import os
import random
import sys
import time
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import random_layouts
import random_loops
import random_programs
from harness import check
from node_interpreter import check_plan
from test_loops import TOLERANCE
from test_notation_random import agrees
from test_random_maps import Maker
from test_random_plans import TARGETS

import raster as rs
from raster.devices.registry import open_device
from raster.devices.vulkan.validation import validation_messages
from raster.runtime.prepared import forced_choice

PLANNER = "planner"  # in place of a device: interpret the plan's nodes, which is far quicker than compiling


def program_case(seed):
    return random_programs.case(seed)


def loop_case(seed):
    return (*random_loops.case(seed), {"tolerance": TOLERANCE})


def map_case(seed):
    maker = Maker(seed)
    program = maker.program()
    return program, {buffer.name: maker.arrays[buffer.name] for buffer in program.arguments}, {}


def layout_case(seed):
    return (*random_layouts.case(seed), {})


CASES = {"programs": program_case, "loops": loop_case, "maps": map_case, "layouts": layout_case}
KINDS = (*CASES, "functions")


@contextmanager
def lowered_limits(name, choose):
    if name in (PLANNER, "reference") or choose.random() < 0.5:
        yield
        return
    device = open_device(name)
    real = device.target
    limits = {"processors": choose.randint(1, 7)}
    if real.kind != "cpu":
        limits |= {"max_threads": choose.choice((128, 256)), "shared_bytes": 16 << 10, "most_shared_bytes": 0}
        limits["features"] = real.features - {choose.choice(("", "atomic64"))}
    device.target = replace(real, **limits)
    try:
        yield
    finally:
        device.target = real


def attempt(kind, seed, device):
    choose = random.Random(seed)
    choice = choose.choice((0, 0, *range(8)))
    units = random_layouts.small_units() if choose.random() < 0.5 else nullcontext()
    with lowered_limits(device, choose), units:
        if kind == "functions":
            with forced_choice(choice):
                agrees(seed, "reference" if device == PLANNER else device)
            return
        program, arrays, options = CASES[kind](seed)
        options = {**options, "choice": choice}
        if device == PLANNER:
            check_plan(program, arrays, choose.choice(TARGETS), **options)
        else:
            check(program, arrays, device, **options)
    assert not validation_messages, validation_messages.pop()


def fuzz(kinds, devices, first_seed, seconds):
    """Each pair of a kind and a device gets an equal share of the time. Returns the number of findings."""
    spent = {(kind, device): 0.0 for kind in kinds for device in devices}
    runs, findings, end = dict.fromkeys(spent, 0), 0, time.monotonic() + seconds
    while time.monotonic() < end or not all(runs.values()):
        kind, device = pair = min(spent, key=spent.get)
        seed, start = first_seed + runs[pair], time.monotonic()
        try:
            attempt(kind, seed, device)
        except Exception:
            findings += 1
            print(traceback.format_exc(-2), flush=True)
            print(
                f"repeat: python {sys.argv[0]} --kinds {kind} --devices {device} --seed {seed} --minutes 0\n"
            )
        runs[pair] += 1
        spent[pair] += time.monotonic() - start
    for (kind, device), count in runs.items():
        print(f"{count:7} {kind} on {device}, from seed {first_seed}")
    print(f"{findings} findings")
    return findings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--devices", nargs="+", help=f"default: {PLANNER} and every device that compiles")
    given = parser.parse_args()
    os.environ.setdefault("RASTER_CACHE_MB", "0")  # no kernel comes twice
    present = [name for name in rs.devices() if name not in ("reference", "kompute")]
    sys.exit(fuzz(given.kinds, given.devices or [PLANNER, *present], given.seed, given.minutes * 60) > 0)
