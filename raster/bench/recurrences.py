"""The benchmark's recurrent cells. Weights lie as PyTorch's do, so that its rows go straight to cuDNN."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

import raster as rs
from raster.bench.case import Case, Workload, cut
from raster.bench.inputs import Input, Shape, random_inputs

Step = Callable[[Sequence[Any], Any], Sequence[Any]]  # from the state and an input to the next state


def lstm(x: Any, w: Any, u: Any, w_bias: Any, u_bias: Any) -> Any:
    y, h, c = rs.empty(x.shape, x.dtype), rs.zeros(x.shape[1:], x.dtype), rs.zeros(x.shape[1:], x.dtype)
    for t in rs.loop(len(x)):
        i, f, g, o = rs.split(x[t] @ w.T + w_bias + u_bias + h @ u.T, 4, axis=1)
        c[...] = rs.sigmoid(f) * c + rs.sigmoid(i) * rs.tanh(g)
        h[...] = rs.sigmoid(o) * rs.tanh(c)
        y[t] = h
    return y


def gru(x: Any, w: Any, u: Any, w_bias: Any, u_bias: Any) -> Any:
    y, h = rs.empty(x.shape, x.dtype), rs.zeros(x.shape[1:], x.dtype)
    for t in rs.loop(len(x)):
        x_reset, x_keep, x_new = rs.split(x[t] @ w.T + w_bias, 3, axis=1)
        h_reset, h_keep, h_new = rs.split(h @ u.T + u_bias, 3, axis=1)
        keep = rs.sigmoid(x_keep + h_keep)
        h[...] = (1 - keep) * rs.tanh(x_new + rs.sigmoid(x_reset + h_reset) * h_new) + keep * h
        y[t] = h
    return y


def leaky_rnn(x: Any, w: Any) -> Any:
    y, h = rs.empty(x.shape, x.dtype), rs.zeros(x.shape[1:], x.dtype)
    for t in rs.loop(len(x)):
        h[...] = 0.7 * h + 0.3 * rs.tanh(x[t] + h @ w)
        y[t] = h
    return y


def _sigmoid(xp: Any, x: Any) -> Any:
    return 1 / (1 + xp.exp(-x))


def _run(xp: Any, step: Step, inputs: Any, state: Sequence[Any]) -> Any:
    """The state's first array after every step. JAX has a loop of its own, which it compiles."""
    if xp.__name__ == "jax.numpy":

        def scanned(state: Sequence[Any], x: Any) -> tuple[Sequence[Any], Any]:
            state = list(step(state, x))
            return state, state[0]

        return import_module("jax.lax").scan(scanned, list(state), inputs)[1]
    outputs = []
    for x in inputs:
        state = step(state, x)
        outputs.append(state[0])
    return xp.stack(outputs)


def _lstm_in(xp: Any, x: Any, w: Any, u: Any, w_bias: Any, u_bias: Any) -> Any:
    def step(state: Sequence[Any], projected: Any) -> Sequence[Any]:
        i, f, g, o = xp.split(projected + state[0] @ u.T, 4, axis=1)
        c = _sigmoid(xp, f) * state[1] + _sigmoid(xp, i) * xp.tanh(g)
        return _sigmoid(xp, o) * xp.tanh(c), c

    return _run(xp, step, _projected(x, w, w_bias + u_bias), [xp.zeros_like(x[0])] * 2)


def _gru_in(xp: Any, x: Any, w: Any, u: Any, w_bias: Any, u_bias: Any) -> Any:
    def step(state: Sequence[Any], projected: Any) -> Sequence[Any]:
        x_reset, x_keep, x_new = xp.split(projected, 3, axis=1)
        h_reset, h_keep, h_new = xp.split(state[0] @ u.T + u_bias, 3, axis=1)
        keep = _sigmoid(xp, x_keep + h_keep)
        return [(1 - keep) * xp.tanh(x_new + _sigmoid(xp, x_reset + h_reset) * h_new) + keep * state[0]]

    return _run(xp, step, _projected(x, w, w_bias), [xp.zeros_like(x[0])])


def _projected(x: Any, w: Any, bias: Any) -> Any:
    """As one product, as anyone who cared for speed would write it."""
    return (x.reshape(-1, x.shape[2]) @ w.T + bias).reshape(*x.shape[:2], -1)


def _leaky_in(xp: Any, x: Any, w: Any) -> Any:
    def step(state: Sequence[Any], x: Any) -> Sequence[Any]:
        return [0.7 * state[0] + 0.3 * xp.tanh(x + state[0] @ w)]

    return _run(xp, step, x, [xp.zeros_like(x[0])])


def _in_torch(layer: str) -> Callable[..., Any]:
    """PyTorch's own layer. The first call hands it the weights, which cuDNN wants packed together."""
    modules: dict[Any, Any] = {}

    def run(torch: Any, x: Any, *weights: Any) -> Any:
        if x.device not in modules:
            module = getattr(torch.nn, layer)(x.shape[2], x.shape[2], device=x.device).requires_grad_(False)
            for parameter, given in zip(module.parameters(), weights, strict=True):
                parameter.copy_(given)
            modules[x.device] = module.eval()
        return modules[x.device](x)[0]

    return run


def _weights(source: Input) -> Input:
    """Small enough that the cell forgets, so that rounding errors do not grow."""
    return replace(source, block=source.block / np.float32(2 * np.sqrt(source.shape[-1])))


def _case(inputs: Sequence[Input], ours: Callable[..., Any], numpy: Callable[..., Any], torch: Any) -> Case:
    x, *weights = inputs
    inputs = (x, *map(_weights, weights))
    steps, batch, hidden = x.shape
    whole = cache(lambda: numpy(np, *(source.numpy().astype(np.float64) for source in inputs)))
    return Case(
        work=f"{steps} steps, batch {batch}, hidden {hidden}",
        inputs=inputs,
        shape=x.shape,
        ours=rs.jit(ours),
        numpy=numpy,
        torch=torch,
        expected=lambda *arguments: whole()[arguments[len(inputs) :]],
        tolerance=1e-4,
    )


def gated(layer: str, full: Shape, halvings: int) -> Case:
    gates, ours, numpy = {"LSTM": (4, lstm, _lstm_in), "GRU": (3, gru, _gru_in)}[layer]
    *_, hidden = shape = cut(full, halvings, (0, 2))
    inputs = random_inputs("float32", shape, *[(gates * hidden, hidden)] * 2, *[(gates * hidden,)] * 2)
    return _case(inputs, ours, numpy, _in_torch(layer))


def leaky(halvings: int) -> Case:
    *_, hidden = shape = cut((1024, 16, 128), halvings, (0, 2))
    return _case(random_inputs("float32", shape, (hidden, hidden)), leaky_rnn, _leaky_in, _leaky_in)


def _row(name: str, case: Callable[[int], Case], goal: float, vulkan_goal: float) -> Workload:
    return Workload(name, case, goal, vulkan_share=vulkan_goal / goal, most_launches=3, recurrent=True)


RECURRENCES = (
    _row("lstm_f32", partial(gated, "LSTM", (512, 8, 256)), 3.0, 1.0),
    _row("lstm_small_f32", partial(gated, "LSTM", (1024, 1, 64)), 1.1, 0.7),
    _row("gru_f32", partial(gated, "GRU", (512, 8, 256)), 1.0, 1.0),
    _row("leaky_rnn_f32", leaky, 10.0, 5.0),
)
