"""A graph as plain Python, with each node's op found and its attributes read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import onnx
from numpy.typing import NDArray

from raster.errors import RasterValueError, UnsupportedError
from raster.onnx import ops  # noqa: F401 (fills OPS)
from raster.onnx.registry import OPS, Op
from raster.onnx.tensors import array_of

NEWEST_OPSET = 29
_BODY_SINCE = {"LeakyRelu": 16, "PRelu": 16}  # these meant the same before they were given a body
_DEEPEST = 32  # functions within functions
Attributes = Mapping[str, onnx.AttributeProto]


@dataclass(frozen=True)
class Node:
    label: str
    op_type: str
    inputs: Sequence[str]  # "" for one that is left out
    outputs: Sequence[str]
    op: Op | Function
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class Graph:
    inputs: Sequence[str]
    outputs: Sequence[str]
    constants: Mapping[str, NDArray[Any]]
    nodes: Sequence[Node]


@dataclass(frozen=True)
class Function:
    """A use of an op that ONNX or the model defines by other ops."""

    definition: onnx.FunctionProto | onnx.defs.OpSchema
    node: onnx.NodeProto
    reader: Reader

    def body(self, types: Sequence[onnx.TypeProto]) -> Graph:
        """Some of ONNX's bodies depend on the types of the inputs."""
        definition = self.definition
        if isinstance(definition, onnx.FunctionProto):
            function, defaults = definition, {x.name: x for x in definition.attribute_proto}
        else:
            function = _standard_body(definition, self.node, types, self.reader.opsets[self.node.domain])
            defaults = {k: x.default_value for k, x in definition.attributes.items() if x.default_value.type}
        attributes = defaults | {x.name: x for x in self.node.attribute}
        opsets = self.reader.opsets | _opsets_of(function)
        reader = Reader(opsets, self.reader.functions, attributes, self.reader.depth + 1)
        return Graph(function.input, function.output, {}, reader.nodes(function.node))

    def check(self) -> None:
        """Raise Missing now for what the body lacks, with usual types in place of the inputs' own."""
        formal = self.definition.inputs if isinstance(self.definition, onnx.defs.OpSchema) else []
        with suppress(_NoBody):
            self.body([_usual_type(x) for x, _ in zip(formal, self.node.input, strict=False)])


def _usual_type(formal: onnx.defs.OpSchema.FormalParameter) -> onnx.TypeProto:
    code = onnx.TensorProto.FLOAT if "tensor(float)" in formal.types else onnx.TensorProto.INT64
    return onnx.helper.make_tensor_type_proto(code, None)


class _NoBody(UnsupportedError):
    pass


def _standard_body(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, types: Sequence[onnx.TypeProto], opset: int
) -> onnx.FunctionProto:
    fixed, varying = schema.function_opset_versions, schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((v for v in fixed + varying if v <= opset), default=min(fixed + varying))
    if version in fixed:
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        try:
            text = build(version, node.SerializeToString(), [x.SerializeToString() for x in types])
        except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise _NoBody(f"ONNX cannot build its function body: {error}") from None
    if not text:
        raise _NoBody("ONNX has no function body for these inputs and attributes")
    return onnx.FunctionProto.FromString(text)


def _opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(x.domain): x.version for x in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def is_function(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


class Missing(UnsupportedError):
    """Everything that a graph needs and we lack."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*dict.fromkeys(problems))

    def __str__(self) -> str:
        return f"not supported: {'; '.join(self.args)}"


@dataclass(frozen=True)
class Reader:
    """What a node's meaning depends on: the model, and the call of the function that the node is in."""

    opsets: dict[str, int]
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    caller: Attributes
    depth: int = 0

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Reader:
        return cls(_opsets_of(model), {(x.domain, x.name, x.overload): x for x in model.functions}, {})

    def graph(self, graph: onnx.GraphProto) -> Graph:
        nodes = self.nodes(graph.node)
        if graph.sparse_initializer:
            raise Missing("sparse initialisers")
        constants = {x.name: array_of(x) for x in graph.initializer}
        return Graph([x.name for x in graph.input], [x.name for x in graph.output], constants, nodes)

    def nodes(self, protos: Iterable[onnx.NodeProto]) -> list[Node]:
        nodes, problems = [], list[str]()
        for proto in protos:
            try:
                nodes.append(self._node(proto))
            except Missing as missing:
                problems += missing.args
            except UnsupportedError as error:
                problems.append(f"{proto.op_type}, whose {error}".removesuffix(" is not supported"))
        if problems:
            raise Missing(*problems)
        return nodes

    def _node(self, proto: onnx.NodeProto) -> Node:
        name = proto.name or next(iter(proto.output), "")
        if not all(isinstance(x, str) for x in (name, proto.op_type, proto.domain)):  # protobuf gives bytes
            raise RasterValueError(f"node {name!r} is damaged: its text is not UTF-8")
        label = f"{name if name.isprintable() else repr(name)} ({proto.op_type})"
        inputs, outputs = _without_trailing_gaps(proto.input), _without_trailing_gaps(proto.output)
        given = self._attributes(proto)
        found = self._op(proto, given)
        self._check_schema(label, proto, given)
        if isinstance(found, Function):
            return Node(label, proto.op_type, inputs, outputs, found, {})
        parameters = found.signature.parameters
        if unknown := [name for name in given if name not in parameters]:
            raise Missing(*(f"attribute {name!r} of {proto.op_type}" for name in unknown))
        attributes = {name: self._value(attribute) for name, attribute in given.items()}
        context = {"opset": self.opsets[""], "outputs": len(outputs)}
        attributes |= {name: value for name, value in context.items() if name in parameters}
        try:
            found.signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise RasterValueError(f"{label} does not fit its op: {error}") from None
        return Node(label, proto.op_type, inputs, outputs, found, attributes)

    def _check_schema(self, label: str, proto: onnx.NodeProto, attributes: Attributes) -> None:
        """An op's function trusts that it has its inputs, and that its attributes are of the right kinds."""
        key = proto.op_type, self.opsets.get(_domain(proto.domain), 0), _domain(proto.domain)
        if not onnx.defs.has(*key):
            return
        schema: Any = onnx.defs.get_schema(*key)
        for name, formal in zip(chain(proto.input, repeat("")), schema.inputs, strict=False):
            is_needed = formal.option == schema.FormalParameterOption.Single and formal.name not in attributes
            if is_needed and not name:
                raise RasterValueError(f"{label} lacks its input {formal.name}")
        for name, attribute in attributes.items():
            if (expected := schema.attributes.get(name)) and attribute.type != int(expected.type):
                raise RasterValueError(f"attribute {name!r} of {label} must be of type {expected.type.name}")

    def _attributes(self, proto: onnx.NodeProto) -> Attributes:
        found = {x.name: self.caller.get(x.ref_attr_name) if x.ref_attr_name else x for x in proto.attribute}
        return {name: attribute for name, attribute in found.items() if attribute is not None}

    def _op(self, proto: onnx.NodeProto, attributes: Attributes) -> Op | Function:
        domain, name = _domain(proto.domain), proto.op_type
        title = f"{domain}.{name}" if domain else name
        if local := self.functions.get((proto.domain, name, proto.overload)):
            if self.depth > _DEEPEST:
                raise RasterValueError(f"function {title} calls itself")
            function = Function(local, _with_attributes(proto, attributes), self)
            function.check()
            return function
        return self._standard_op(proto, attributes, title)

    def _standard_op(self, proto: onnx.NodeProto, attributes: Attributes, title: str) -> Op | Function:
        domain, name = _domain(proto.domain), proto.op_type
        opset = self.opsets.get(domain, 0)
        if not domain and not opset:
            raise RasterValueError("the model imports no version of ONNX's opset; its file may be cut short")
        if not domain and opset > NEWEST_OPSET:
            raise Missing(f"opset {opset}, which is newer than {NEWEST_OPSET}")
        if not domain and name in OPS:
            if opset < OPS[name].since:
                raise Missing(f"{title} in opset {opset}")
            return OPS[name]
        opset = max(opset, _BODY_SINCE.get(title, 0)) if opset >= 7 else opset
        schema = onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None
        if schema is None or not is_function(schema):
            raise Missing(title)
        if unknown := [x for x in attributes if x not in schema.attributes]:
            raise Missing(*(f"attribute {x!r} of {title}" for x in unknown))
        function = Function(schema, _with_attributes(proto, attributes), self)
        function.check()
        return function

    def _value(self, attribute: onnx.AttributeProto) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return [plain(item) for item in value]
            if isinstance(value, onnx.GraphProto):
                return self.graph(value)
            if isinstance(value, onnx.TensorProto):
                return array_of(value)
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        return plain(onnx.helper.get_attribute_value(attribute))


def _without_trailing_gaps(names: Iterable[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _with_attributes(proto: onnx.NodeProto, attributes: Attributes) -> onnx.NodeProto:
    node = onnx.NodeProto()
    node.CopyFrom(proto)
    node.domain = _domain(proto.domain)
    del node.attribute[:]
    for name, attribute in attributes.items():
        node.attribute.append(attribute)
        node.attribute[-1].name = name
    return node
