"""Branches and loops, which are decided and unrolled while tracing. A subgraph arrives as a Body."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import raster as rs
from raster.errors import UnsupportedError
from raster.notation.shapes import along, as_axis
from raster.onnx.registry import Ints, op
from raster.onnx.values import Value

_MOST_STEPS = 256


class Body(NamedTuple):
    run: Callable[..., list[Value]]
    outputs: int
    known: Callable[[Value], Any]  # the contents of a value that decides something


@op("If", limits="the condition must not depend on data")
def branch(condition: bool, *, then_branch: Body, else_branch: Body) -> list[Value]:
    return (then_branch if condition else else_branch).run()


@op("Loop", limits=f"unrolled, up to {_MOST_STEPS} times; the count must not depend on data")
def loop(most: int | None = None, condition: bool | None = None, *carried: Value, body: Body) -> list[Value]:
    steps: list[list[Value]] = []
    going = condition is not False
    while going and (most is None or len(steps) < most):
        _check_count(len(steps) + 1)
        again, *results = body.run(Value(np.int64(len(steps))), Value(np.True_), *carried)
        carried = tuple(results[: len(carried)])
        steps.append(results[len(carried) :])
        going = condition is None or bool(body.known(again))
    if body.outputs > 1 + len(carried):
        _check_count(len(steps))
    return [*carried, *map(_stacked, zip(*steps, strict=True))]


@op("Scan", since=9, limits=f"unrolled, 1 to {_MOST_STEPS} times")
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Value]:
    carried, sequences = inputs[:-num_scan_inputs], []
    for k, x in enumerate(inputs[-num_scan_inputs:]):
        axis = as_axis(_entry(scan_input_axes, k), len(x.shape))
        _check_count(x.shape[axis])
        items = [Value(x.as_it_is()[(*along(axis, t), ...)]) for t in range(x.shape[axis])]
        sequences.append(items[::-1] if _entry(scan_input_directions, k) else items)
    steps = []
    for step in zip(*sequences, strict=True):
        results = body.run(*carried, *step)
        carried = tuple(results[: len(carried)])
        steps.append(results[len(carried) :])
    stacked = [
        _stacked(each[::-1] if _entry(scan_output_directions, k) else each, _entry(scan_output_axes, k))
        for k, each in enumerate(zip(*steps, strict=True))
    ]
    return [*carried, *stacked]


def _stacked(values: Sequence[Value], axis: int = 0) -> Value:
    return Value(rs.stack([x.traced() for x in values], axis))


def _entry(values: Ints, k: int) -> int:
    return values[k] if values else 0


def _check_count(count: int) -> None:
    if not 1 <= count <= _MOST_STEPS:  # with none, nothing tells the shapes of the outputs
        raise UnsupportedError(f"a loop is unrolled, so it must have 1 to {_MOST_STEPS} iterations")
