"""Walking a graph inside a jit function. Small work on constants is done on the spot, by the reference."""

from __future__ import annotations

import pickle
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import raster as rs
from raster.errors import RasterValueError, UnsupportedError
from raster.onnx.graph import Function, Graph, Node
from raster.onnx.ops.control import Body
from raster.onnx.registry import OPS, Op
from raster.onnx.tensors import code_of
from raster.onnx.values import Source, Value

Inputs = Sequence[Value | None]
Scope = Mapping[str, Value | None]  # None for an input that a function's caller leaves out

_SMALL = 256  # elements; larger work on constants is left to the program
_MOST_DECIDING = 64  # elements in an input that may decide a shape
_DATA = ("Array", "Any")
_KNOWN: dict[str, Callable[[NDArray[Any]], Any]] = {
    "Known": lambda x: x,
    "Ints": lambda x: [int(n) for n in x.flat],
    "Floats": lambda x: [float(n) for n in x.flat],
    "int": lambda x: int(x.item()),
    "float": lambda x: float(x.item()),
    "bool": lambda x: bool(x.item()),
}


class NeedsValues(Exception):
    """These inputs decide a shape, so the graph must be traced again with their values."""


class _TooLarge(Exception):
    pass


class Walker:
    def __init__(self) -> None:
        # A model's layers repeat their shape arithmetic.
        self._folded: dict[bytes, Sequence[NDArray[Any]]] = {}

    def graph(self, graph: Graph, inputs: Scope, outer: Scope, label: str = "") -> list[Value]:
        """`label` is that of the function call that the graph stands for."""
        constants = {name: Value(array) for name, array in graph.constants.items()}
        scope = ChainMap({**constants, **inputs, "": None}, outer)  # type: ignore[arg-type]
        for node in graph.nodes:
            node = replace(node, label=label) if label else node
            with rs.label(node.label), _blaming(node.label):
                given = [_get(scope, name) for name in node.inputs]
                names = [name for name in node.outputs if name or isinstance(node.op, Op)]
                results = self._node(node, given, scope, label)
                if len(results) < len(names):
                    raise UnsupportedError(f"only {len(results)} of its {len(names)} outputs are supported")
            scope.update({name: value for name, value in zip(names, results, strict=False) if name})
        if absent := [name for name in graph.outputs if scope.get(name) is None]:
            raise RasterValueError(f"no node computes the output {absent[0]!r}")
        return [x for name in graph.outputs if (x := scope[name])]

    def _node(self, node: Node, inputs: Inputs, scope: Scope, label: str) -> Sequence[Value]:
        if isinstance(node.op, Function):
            return self._call(node, node.op, inputs)
        if any(isinstance(x, Graph) for x in node.attributes.values()):
            bodies = {
                k: self._body(x, scope, label) for k, x in node.attributes.items() if isinstance(x, Graph)
            }
            node = replace(node, attributes={**node.attributes, **bodies})
            return self._apply(node, inputs, Value.traced)
        node, inputs = _stabilised(node, inputs)
        assert isinstance(node.op, Op)
        if all(x.constant is not None and x.size <= _SMALL for x in _data(node, inputs)):
            if not node.op.computes:
                return [Value(x) for x in self._apply(node, inputs, Value.as_it_is)]
            with suppress(_TooLarge):
                return [Value(x) for x in self._fold(node, inputs, _SMALL)]
        results = self._apply(node, inputs, Value.traced)
        return [Value(x, Source(node, inputs, k)) for k, x in enumerate(results)]

    def _call(self, node: Node, function: Function, inputs: Inputs) -> list[Value]:
        types = [
            onnx.helper.make_tensor_type_proto(code_of(x.dtype), x.shape) if x else onnx.TypeProto()
            for x in inputs
        ]
        body = function.body(types)
        if len(inputs) > len(body.inputs):
            raise RasterValueError(f"it takes {len(body.inputs)} inputs, but is given {len(inputs)}")
        given = dict(zip_longest(body.inputs, inputs))
        # A body may not compute an output that the node leaves out.
        wanted = [inner for inner, outer in zip(body.outputs, node.outputs, strict=False) if outer]
        # A model's own functions are its modules, whose nodes have names worth showing.
        label = "" if isinstance(function.definition, onnx.FunctionProto) else node.label
        return self.graph(replace(body, outputs=wanted), given, {}, label)

    def _body(self, graph: Graph, scope: Scope, label: str) -> Body:
        def run(*inputs: Value) -> list[Value]:
            return self.graph(graph, dict(zip(graph.inputs, inputs, strict=True)), scope, label)

        return Body(run, len(graph.outputs), self._known)

    def _apply(self, node: Node, inputs: Inputs, array_of: Callable[[Value], Any]) -> Sequence[Any]:
        assert isinstance(node.op, Op)

        def argument(form: str, value: Value | None) -> Any:
            if value is None or form in ("Like", "Value"):
                return value
            if form in _KNOWN:
                return _KNOWN[form](self._known(value))
            return value.constant if form == "Any" and value.constant is not None else array_of(value)

        arguments = [argument(node.op.form(k), value) for k, value in enumerate(inputs)]
        results = node.op.function(*arguments, **node.attributes)
        return results if isinstance(results, list | tuple) else [results]

    def _fold(self, node: Node, inputs: Inputs, most: float) -> Sequence[NDArray[Any]]:
        """The results of a node whose data is constant, unless one has more than `most` elements."""
        assert isinstance(node.op, Op)
        forms = [(node.op.form(k), x) for k, x in enumerate(inputs)]
        facts = [x and ((x.shape, x.dtype) if form == "Like" else self._known(x)) for form, x in forms]
        key = pickle.dumps((node.op_type, node.attributes, facts))

        def compute(anchor: Any, arrays: list[Any]) -> list[Any]:
            traced = dict(zip(_data(node, inputs), arrays, strict=True))
            results = self._apply(node, inputs, traced.__getitem__)
            if any(x.size > most for x in results):
                raise _TooLarge
            return [rs.copy(x) for x in results]

        if key not in self._folded:
            with rs.untraced():  # the anchor makes the results NumPy's, even where there is no data
                arrays = [x.constant for x in _data(node, inputs)]
                self._folded[key] = rs.jit(compute, device="reference")(np.empty(0), arrays)
        return self._folded[key]

    def _known(self, value: Value) -> NDArray[Any]:
        """The contents of a value that decides a shape."""
        if value.constant is None:
            unknown = _unknown_behind(value)
            if roots := [x for x in unknown if x.source is None]:
                raise _needs(roots, value)
            for each in unknown:
                assert each.source is not None
                node, inputs, position = each.source.node, each.source.inputs, each.source.position
                each.constant = self._fold(node, inputs, np.inf)[position]
        assert value.constant is not None
        return value.constant


def _stabilised(node: Node, inputs: Inputs) -> tuple[Node, Inputs]:
    """Log(ReduceSum(Exp(x))) as ReduceLogSumExp(x). Node by node it overflows, and loses small terms."""
    total = inputs[0].source if node.op_type == "Log" and inputs[0] else None
    powers = (
        total.inputs[0].source if total and total.node.op_type == "ReduceSum" and total.inputs[0] else None
    )
    if total is None or powers is None or powers.node.op_type != "Exp":
        return node, inputs
    whole = replace(
        node, op_type="ReduceLogSumExp", op=OPS["ReduceLogSumExp"], attributes=total.node.attributes
    )
    return whole, [*powers.inputs, *total.inputs[1:]]


def _data(node: Node, inputs: Inputs) -> list[Value]:
    assert isinstance(node.op, Op)
    return [x for k, x in enumerate(inputs) if x and node.op.form(k) in _DATA]


def _unknown_behind(value: Value) -> list[Value]:
    """The value and those that it comes from, short of constants, oldest first."""
    found, waiting = {value}, [value]
    while waiting:
        source = waiting.pop().source
        new = (
            {x for x in _data(source.node, source.inputs) if x.constant is None} - found if source else set()
        )
        found |= new
        waiting += new
    return sorted(found, key=lambda x: x.serial)


def _needs(roots: Sequence[Value], value: Value) -> Exception:
    """A few integers may decide a shape, and so may floats that are used as they are, such as scales."""
    for root in roots:
        is_setting = root.size <= _MOST_DECIDING and (root.dtype.kind in "biu" or root is value)
        if root.name is None or not is_setting:
            origin = "" if root.name is None else f" in input {root.name!r}"
            return UnsupportedError(f"a shape or a branch depends on the data{origin}")
    return NeedsValues(*(root.name for root in roots))


def _get(scope: Scope, name: str) -> Value | None:
    if name not in scope:
        raise RasterValueError(f"tensor {name!r} is used before any node computes it")
    return scope[name]


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    """Name the node in an error. Python's own errors here come from inputs or attributes that do not fit."""
    try:
        yield
    except (rs.RasterError, ValueError, TypeError, IndexError, ArithmeticError, AttributeError) as error:
        if str(error).startswith(label):
            raise
        kind = type(error) if isinstance(error, rs.RasterError) else RasterValueError
        raise (UnsupportedError if issubclass(kind, UnsupportedError) else kind)(
            f"{label}: {error}"
        ) from error
