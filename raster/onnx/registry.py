"""How an op is written: as a function in the notation, whose parameters are its inputs and attributes.

Inputs come in order and attributes by name, so one parameter serves an attribute that a later opset made an
input. An annotation says in what form an input is wanted:

- `Array`: traced. `Any`: traced, or a NumPy array if it is a constant.
- `Like`: only its `.shape` and `.dtype`. `Value`: as it is, for a subgraph.
- `Known` (a NumPy array), `Ints`, `Floats`, `int`, `float`, `bool`: its values, known while tracing.

A keyword `opset` gets the model's, and `outputs` the number that the node names.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

Array: TypeAlias = Any
Like: TypeAlias = Any
Known: TypeAlias = Any
Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]

Definition = Callable[..., Any]


@dataclass(frozen=True)
class Op:
    function: Definition
    signature: inspect.Signature
    since: int  # the oldest opset in which it means this
    computes: bool  # if not, it only makes views and constants, so it can take NumPy arrays as they are
    limits: str  # what it refuses, for the docs

    @cached_property
    def _forms(self) -> list[str]:
        inputs = (x for x in self.signature.parameters.values() if x.kind is not x.KEYWORD_ONLY)
        return [x.annotation.removesuffix(" | None") for x in inputs]

    def form(self, position: int) -> str:
        """The annotation of an input."""
        return self._forms[min(position, len(self._forms) - 1)]


OPS: dict[str, Op] = {}


def op(
    *names: str,
    since: int = 1,
    computes: bool = True,
    limits: str = "",
    attributes_of: Definition | None = None,
) -> Callable[[Definition], Definition]:
    """`attributes_of` is the function whose keywords the op's `**attributes` go to."""

    def register(function: Definition) -> Definition:
        parameters = [x for x in _parameters(function) if x.kind is not x.VAR_KEYWORD]
        parameters += [x for x in _parameters(attributes_of) if x.kind is x.KEYWORD_ONLY]
        OPS.update(dict.fromkeys(names, Op(function, inspect.Signature(parameters), since, computes, limits)))
        return function

    return register


def _parameters(function: Definition | None) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values()) if function else []
