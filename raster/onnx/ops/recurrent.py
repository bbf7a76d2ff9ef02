"""RNN, GRU and LSTM. The inputs' share of every gate is one product, and the rest is one loop a direction."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import raster as rs
from raster.ir.dtypes import widen
from raster.onnx.ops.common import chosen, widened
from raster.onnx.registry import Array, Floats, op

Activation = Callable[[Array], Array]

# Each with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "relu": (rs.relu, ()),
    "tanh": (rs.tanh, ()),
    "sigmoid": (rs.sigmoid, ()),
    "softplus": (rs.softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "leakyrelu": (lambda a, x: rs.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda a, x: rs.where(x > a, x, 0), (1.0,)),
    "elu": (lambda a, x: rs.where(x < 0, a * rs.expm1(x), x), (1.0,)),
    "affine": (lambda a, b, x: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda a, b, x: a * rs.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: rs.clip(a * x + b, 0, 1), (0.2, 0.5)),
}


@dataclass(frozen=True)
class Cell:
    """One direction's weights. A step takes one, the input's share of the gates, and the states."""

    recurrence: Array  # (hidden, gates * hidden)
    bias: Array
    activations: Sequence[Activation]
    clip: float | None
    peepholes: Array | None

    def activated(self, k: int, x: Array) -> Array:
        return self.activations[k](x if self.clip is None else rs.clip(x, -self.clip, self.clip))

    def carried(self, h: Array, gates: slice = slice(None)) -> Array:
        return rs.matmul(h, self.recurrence[:, gates], widen(h.dtype)) + self.bias[gates]


Step = Callable[..., Sequence[Array]]


def _plain_step(cell: Cell, x: Array, h: Array) -> list[Array]:
    return [cell.activated(0, x + cell.carried(h))]


def _gru_step(linear_before_reset: int, cell: Cell, x: Array, h: Array) -> list[Array]:
    gates, last = slice(2 * h.shape[1]), slice(2 * h.shape[1], None)
    carried = cell.carried(h) if linear_before_reset else cell.carried(h, gates)
    update, reset = rs.split(cell.activated(0, x[:, gates] + carried[:, gates]), 2, axis=1)
    past = (
        reset * carried[:, last] if linear_before_reset else cell.carried((reset * h).astype(h.dtype), last)
    )
    return [(1 - update) * cell.activated(1, x[:, last] + past) + update * h]


def _lstm_step(input_forget: int, cell: Cell, x: Array, h: Array, c: Array) -> list[Array]:
    gates = rs.split(x + cell.carried(h), 4, axis=1)

    def gate(k: int, seen: Array) -> Array:
        peep = cell.peepholes
        return cell.activated(0, gates[k] if peep is None else gates[k] + rs.split(peep, 3)[k] * seen)

    admit = gate(0, c)
    c = (1 - admit if input_forget else gate(2, c)) * c + admit * cell.activated(1, gates[3])
    return [gate(1, c) * cell.activations[2](c), c]


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> Iterator[Activation]:
    given = iter(alphas), iter(betas)
    for name in names:
        function, defaults = chosen("activation", name.lower(), _ACTIVATIONS)
        yield partial(function, *(next(values, x) for values, x in zip(given, defaults, strict=False)))


def _run(step: Step, cell: Cell, x: Array, states: list[Array], lengths: Array, y: Array, back: bool) -> None:
    """Fill `y`, and leave the last states in `states`."""
    for i in rs.loop(len(x)):
        t = len(x) - 1 - i if back else i
        new = step(cell, x[t], *states)
        live = None if lengths is None else (t < lengths)[:, None]
        y[t] = new[0] if live is None else rs.where(live, new[0], 0)
        for state, value in zip(states, new, strict=True):
            state[...] = value if live is None else rs.where(live, value, state)


def _layer(
    step: Step,
    defaults: Sequence[str],
    inputs: Sequence[Array],
    initial: Sequence[Array],
    peepholes: Array | None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Array]:
    x, w, r, b, lengths = inputs
    ways = chosen(
        "direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    )
    if len(r) != len(ways) or hidden_size not in (None, r.shape[2]):
        raise ValueError(f"weights of shape {r.shape} do not fit its direction and hidden_size")
    functions = list(_activations(activations or [*defaults] * len(ways), activation_alpha, activation_beta))
    turned = (lambda array: array.transpose(1, 0, 2)) if layout else (lambda array: array)
    x = turned(x)
    shape = len(ways), x.shape[1], r.shape[2]
    y, finals = rs.empty((len(x), *shape), x.dtype), [rs.empty(shape, x.dtype) for _ in initial]
    for d, back in enumerate(ways):
        biases = rs.split(rs.zeros(2 * r.shape[1], x.dtype) if b is None else b[d], 2)
        own = functions[d * len(defaults) : (d + 1) * len(defaults)]
        cell = Cell(r[d].T, biases[1], own, clip, None if peepholes is None else peepholes[d])
        states = [rs.zeros(shape[1:], x.dtype) if s is None else turned(s)[d].copy() for s in initial]
        states[1:] = map(widened, states[1:])  # an LSTM's memory is a long sum
        _run(step, cell, rs.matmul(x, w[d].T, widen(x.dtype)) + biases[0], states, lengths, y[:, d], back)
        for final, state in zip(finals, states, strict=True):
            final[d] = state
    return [y.transpose(2, 0, 1, 3) if layout else y, *map(turned, finals)]


@op("RNN", since=7, attributes_of=_layer)
def rnn(
    x: Array, w: Array, r: Array, b: Array = None, lengths: Array = None, h: Array = None, **attributes: Any
) -> list[Array]:
    return _layer(_plain_step, ["Tanh"], (x, w, r, b, lengths), [h], None, **attributes)


@op("GRU", since=7, attributes_of=_layer)
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    h: Array = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Array]:
    step = partial(_gru_step, linear_before_reset)
    return _layer(step, ["Sigmoid", "Tanh"], (x, w, r, b, lengths), [h], None, **attributes)


@op("LSTM", since=7, attributes_of=_layer)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    h: Array = None,
    c: Array = None,
    peepholes: Array = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Array]:
    step = partial(_lstm_step, input_forget)
    return _layer(step, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, b, lengths), [h, c], peepholes, **attributes)
