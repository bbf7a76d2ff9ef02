"""The planner's nodes touch the same addresses as the program, and never race."""

import corpus
import numpy as np
import pytest
import random_programs
from harness import FULL
from node_interpreter import check_plan
from predictable import Unpredictable, try_out

import raster as rs
from raster.plan.facts import Target

TARGETS = [
    Target("cuda", processors=132),
    Target("cpu", processors=4),
    Target("vulkan", max_threads=256, shared_bytes=16 << 10, features=frozenset({"float64"})),
]


@pytest.mark.parametrize("seed", range(2000 if FULL else 300), ids=random_programs.name)
def test_random_program(seed):
    program, arrays, options = random_programs.case(seed)
    print(program, options)
    check_plan(program, arrays, TARGETS[seed // len(random_programs.FAMILIES) % len(TARGETS)], **options)


@corpus.needs_corpus
@pytest.mark.parametrize("scratch", [False, True])
def test_recorded_programs(scratch):
    for name in corpus.NAMES:
        case = corpus.load(name, scratch)
        print(name)
        check_plan(case.program, case.arrays, TARGETS[0], tolerance=case.tolerance)


def test_a_large_fold_of_signed_terms_into_uint64_has_more_than_one_result():
    """It computes in float64, so no random program may keep one."""
    total, terms = rs.Buffer("total", 1, "uint64"), rs.Buffer("terms", 8, "int16")
    fold = rs.Region(total.view().broadcast_to((8,)), terms.view(), "add")
    with pytest.raises(Unpredictable):
        try_out([fold], {"total": np.uint64([2**63]), "terms": np.full(8, 999, "int16")})
