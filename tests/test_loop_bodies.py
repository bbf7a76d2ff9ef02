"""Recurrences as users write them, which are no cells: with arg-folds, lookups, scatters and stencils."""

import numpy as np
import pytest
from harness import FULL, check
from node_interpreter import check_plan
from test_loops import CHOICES, H100, TOLERANCE

import raster as rs

STEPS = 5


def viterbi(emissions, transitions):
    score, back = emissions[0].copy(), rs.empty(emissions.shape, "int64")
    for t in rs.loop(STEPS):
        paths = score[:, :, None] + transitions
        back[t] = rs.argmax(paths, axis=1)
        score[...] = rs.max(paths, axis=1) + emissions[t]
    return score, back


def greedy_decoder(embedding, w, logits, lengths):
    h, token = rs.zeros((3, len(w))), rs.zeros((3,), "int64")
    tokens = rs.zeros((STEPS, 3), "int64")
    for t in rs.loop(STEPS, limit=rs.max(lengths)):
        h[...] = rs.tanh(embedding[token] + h @ w)
        token[...] = rs.argmax(h @ logits, axis=-1)
        tokens[t] = token
    return tokens, h


def normalised_backwards(x, w):
    h, y = x[0].copy(), rs.empty(x.shape)
    for t in rs.loop(STEPS):
        a = x[STEPS - 1 - t] + h @ w
        centred = a - rs.mean(a, axis=-1, keepdims=True)
        h[...] = centred * rs.rsqrt(rs.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)
        y[t] = h
    return y


def delta_rule(keys, values):
    state, errors = rs.zeros((*keys.shape[1:], values.shape[2])), rs.empty(values.shape)
    for t in rs.loop(STEPS):
        error = values[t] - (keys[t][:, None, :] @ state)[:, 0]
        state[...] = 0.9 * state + keys[t][:, :, None] * error[:, None, :]
        errors[t] = error
    return errors, state


def heat(u):
    for _ in rs.loop(STEPS):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])


def addressed_memory(x, ids):
    memory, y = rs.zeros((7, x.shape[2])), rs.empty(x.shape)
    for t in rs.loop(STEPS):
        y[t] = memory[ids[t]]
        memory[ids[t]] += rs.tanh(x[t] + y[t])
    return y, memory


ARGUMENTS = {  # a shape stands for random floats
    viterbi: {"emissions": (STEPS, 2, 19), "transitions": (19, 19)},
    greedy_decoder: {"embedding": (11, 21), "w": (21, 21), "logits": (21, 11), "lengths": np.int32([2, 4])},
    normalised_backwards: {"x": (STEPS, 3, 37), "w": (37, 37)},
    delta_rule: {"keys": (STEPS, 2, 9), "values": (STEPS, 2, 13)},
    heat: {"u": (19, 23)},
    addressed_memory: {"x": (STEPS, 4, 11), "ids": np.arange(4 * STEPS).reshape(STEPS, 4) ** 2 % 7},
}


@pytest.fixture(params=ARGUMENTS, ids=lambda function: function.__name__)
def case(request):
    rng = np.random.default_rng(0)
    given = {
        name: rng.uniform(-0.5, 0.5, x).astype(np.float32) if isinstance(x, tuple) else x
        for name, x in ARGUMENTS[request.param].items()
    }
    program = rs.jit(request.param).executor(*given.values()).program
    return program, {x.name: given.get(x.name, np.zeros(x.count, x.dtype)).ravel() for x in program.arguments}


def test_each_is_one_launch(case):
    plan = check_plan(*case, H100, tolerance=TOLERANCE)
    assert len(plan.launches) == len(list(plan.distinct_launches()))


def test_each_agrees_with_the_reference(device, case):
    if device != "cuda" and not FULL:
        pytest.skip("these compile slowly, and only CUDA has clusters and grids")
    for choice in range(CHOICES if device == "cuda" else 1):
        check(*case, device, tolerance=TOLERANCE, choice=choice)
