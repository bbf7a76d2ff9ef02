"""The CUDA that is generated for random and recorded programs compiles. This needs NVRTC, but no GPU."""

import random

import corpus
import pytest
import random_programs
from harness import FULL

from raster.codegen.generate import generate
from raster.devices.cuda import cards
from raster.plan.facts import Options, Placement
from raster.plan.planner import make_plan

OTHERS = ("sm_75", "sm_80", "sm_100", "sm_120")  # which take turns beside sm_90
SEEDS = range(len(random_programs.FAMILIES) * (8 if FULL else 2))
RECORDED = corpus.NAMES if FULL else random.Random(0).sample(corpus.NAMES, min(12, len(corpus.NAMES)))


def compiles(nvrtc, program, placements, options, turn):
    for arch in "sm_90", OTHERS[turn % len(OTHERS)]:
        card = cards.typical(arch)
        plan = make_plan(program, card, placements, options)
        for source in {generate(launch, plan.arena, card).source for launch in plan.distinct_launches()}:
            assert nvrtc(source, arch).startswith(b"\x7fELF")


@pytest.mark.parametrize("seed", SEEDS, ids=random_programs.name)
def test_random_program(seed, nvrtc):
    program, arrays, options = random_programs.case(seed)
    placements = [Placement(misalignment=arrays[x.name].ctypes.data % 16) for x in program.arguments]
    compiles(nvrtc, program, placements, Options(options["deterministic"], options["choice"]), seed)


@corpus.needs_corpus
@pytest.mark.parametrize("name", RECORDED)
def test_recorded_program(name, nvrtc):
    compiles(nvrtc, corpus.load(name).program, None, Options(), RECORDED.index(name))
