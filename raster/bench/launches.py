"""The benchmark's row for the cost of a launch, in a program of many."""

from typing import Any

import numpy as np

import raster as rs
from raster.bench.case import Case, Workload
from raster.bench.inputs import random_inputs

LAUNCHES, WIDTH = 200, 256
GOAL_SECONDS = LAUNCHES * 2.5e-6


def chain(x: Any) -> Any:
    """Unrolled, with every row in the result, so that nothing can be fused away."""
    y = rs.empty(x.shape, x.dtype)
    y[0] = x[0]
    for i in range(1, len(x)):
        y[i] = x[i] + y[i - 1]
    return y


def _chain_in(xp: Any, x: Any) -> Any:
    rows = [x[0]]
    for i in range(1, len(x)):
        rows.append(x[i] + rows[-1])
    return xp.stack(rows)


def launches(halvings: int) -> Case:
    shape = (LAUNCHES, WIDTH)
    inputs = random_inputs("float32", shape)
    return Case(
        work=f"{LAUNCHES} dependent launches of {WIDTH} elements, on a new array in each call",
        inputs=inputs,
        shape=shape,
        ours=rs.jit(chain),
        numpy=_chain_in,
        torch=_chain_in,
        expected=lambda x, i, j: np.cumsum(x.numpy(), axis=0)[i, j],
        results_kept=2,
    )


MANY_LAUNCHES = Workload(
    "launches_200_f32",
    launches,
    cuda_seconds=GOAL_SECONDS,
    vulkan_seconds=GOAL_SECONDS,
    measures_call=True,
    most_launches=LAUNCHES,
    recurrent=True,
)
