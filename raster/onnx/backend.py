"""The functions that `onnx.backend` asks for."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.backend.base import BackendRep, namedtupledict

import raster as rs
from raster.errors import RasterTypeError, RasterValueError
from raster.ir.checks import brief
from raster.notation.compute import apart
from raster.onnx.graph import NEWEST_OPSET, Reader
from raster.onnx.inputs import Declared
from raster.onnx.tensors import code_of
from raster.onnx.tracing import NeedsValues, Walker
from raster.onnx.values import Value
from raster.runtime.kinds import describe, is_array
from raster.runtime.transfer import to_numpy

Model = onnx.ModelProto | str | os.PathLike[str]
Known = tuple[tuple[str, bytes], ...]  # the contents of the inputs that decide shapes
_LFS = b"version https://git-lfs"  # what a clone holds in place of a model that it has not fetched


class PreparedModel(BackendRep):
    """A model on a device. Each new set of shapes is traced and planned once. Threads may share it."""

    def __init__(self, model: onnx.ModelProto, device: str, options: Mapping[str, Any]) -> None:
        rs.Executor([], device, **options)  # refuses a bad device or option now
        self._graph = Reader.of(model).graph(model.graph)
        self._declared = {x.name: Declared.of(x) for x in model.graph.input}
        for output in model.graph.output:
            is_tensor = output.type.WhichOneof("value") in (None, "tensor_type")
            if not is_tensor or output.type.tensor_type.elem_type:
                Declared.of(output)  # refuses a type that we lack; an output need not declare any
        # An input that is also an initialiser may be left out.
        self.inputs = tuple(x for name, x in self._declared.items() if name not in self._graph.constants)
        self.outputs = tuple(self._graph.outputs)
        self._names = [x.name for x in self.inputs]
        self._results = namedtupledict("Outputs", self.outputs)
        self._deciding: tuple[str, ...] = ()  # grows as traces find them
        self._function = rs.jit(self._trace, device=device, **options)

    def run(self, inputs: Any = (), **unused: Any) -> tuple[Any, ...]:
        """The outputs, by position or name, for a list or a dict of arrays. They are of the inputs' kind."""
        feeds = self._feeds(inputs)
        outputs = self._call(self._function, feeds)
        return self._results(*(outputs if feeds else map(to_numpy, outputs)))

    def executor(self, inputs: Any = ()) -> rs.Executor:
        """The Executor that runs these inputs, with its `.plan` and `.program`."""
        return self._call(self._function.executor, self._feeds(inputs))  # type: ignore[no-any-return]

    def profile(self, inputs: Any = ()) -> Any:
        """Run once, and print the device's time for each launch, as `Executor.profile` does."""
        return self._call(self._function.profile, self._feeds(inputs))

    def _feeds(self, inputs: Any) -> dict[str, Any]:
        if isinstance(inputs, list | tuple):
            if len(inputs) != len(self._names):
                raise RasterTypeError(f"the model takes the inputs {self._names}, but got {len(inputs)}")
            return dict(zip(self._names, inputs, strict=True))
        if isinstance(inputs, Mapping):
            return dict(inputs)
        if is_array(inputs):
            return self._feeds([inputs])
        raise RasterTypeError(f"inputs must be a list or a dict of arrays, not {brief(inputs)}")

    def _call(self, function: Callable[..., Any], feeds: dict[str, Any]) -> Any:
        while True:
            known = tuple([(x, _contents(feeds[x])) for x in self._deciding if x in feeds])
            try:
                return function(feeds, known)
            except NeedsValues as needed:
                self._deciding = tuple(dict.fromkeys(self._deciding + needed.args))

    def _trace(self, inputs: dict[str, Any], known: Known) -> list[Any]:
        self._check(inputs)
        values = {name: Value(x, name=name) for name, x in inputs.items()}
        for name, contents in known:
            values[name] = Value(np.frombuffer(contents, inputs[name].dtype).reshape(inputs[name].shape))
        outputs: list[Any] = []
        for name, value in zip(self.outputs, Walker().graph(self._graph, values, {}), strict=True):
            with rs.label(f"output {name!r}"):
                outputs.append(apart(value.traced(), outputs))
        return outputs

    def _check(self, inputs: Mapping[str, Any]) -> None:
        if unknown := [name for name in inputs if name not in self._declared]:
            raise RasterTypeError(f"the model has no input {brief(unknown[0])}; it takes {self._names}")
        if missing := [name for name in self._names if name not in inputs]:
            raise RasterTypeError(f"the model also needs the inputs {missing}")
        for name, array in inputs.items():
            if not hasattr(array, "reshape"):
                raise RasterTypeError(f"input {name!r} must be an array of {self._declared[name].dtype}")
            self._declared[name].check(array)


def _contents(array: Any) -> bytes:
    """What is not an array has none, and is refused by name when it is traced."""
    array = np.asarray(array) if isinstance(array, np.generic) else array
    return to_numpy(array).tobytes() if is_array(array) else b""


def prepare(
    model: Model,
    device: str = "auto",
    *,
    tune: str = "none",
    deterministic: bool = False,
    precision: str = "full",
    **unused: Any,
) -> PreparedModel:
    """Get a `ModelProto` or an .onnx file ready to run. The options are those of `Executor`.

    It raises UnsupportedError with every op that the model needs and raster lacks.

    ```python
    import numpy as np, onnx, raster.onnx

    model = onnx.parser.parse_model('''
        <ir_version: 9, opset_import: ["": 18]>
        square (float[n] x) => (float[n] y) { y = Mul(x, x) }''')
    assert raster.onnx.prepare(model).run({"x": np.float32([2, 3])})["y"].tolist() == [4, 9]
    ```
    """
    if unknown := unused.keys() - {"rtol", "atol"}:  # ONNX's test runner passes these on
        raise RasterTypeError(f"prepare has no option {min(unknown)!r}")
    options = {"tune": tune, "deterministic": deterministic, "precision": precision}
    return PreparedModel(_loaded(model), _device(device), options)


def _device(name: str) -> str:
    """ONNX writes "CPU" and "CUDA:1"."""
    return name.lower() if isinstance(name, str) else name


def _loaded(model: Model) -> onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        if not model.HasField("graph"):
            raise RasterValueError("the model has no graph")
        return model
    if not isinstance(model, str | os.PathLike):
        raise RasterTypeError(f"a model is a ModelProto or a path, not {brief(model)}")
    try:
        loaded = onnx.load(model, format="protobuf")
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        with open(model, "rb") as file:
            is_pointer = file.read(len(_LFS)) == _LFS
        reason = "it is a Git LFS pointer; run `git lfs pull`" if is_pointer else error
        raise RasterValueError(f"{os.fspath(model)} is not a usable ONNX model: {reason}") from None
    if not loaded.HasField("graph"):
        raise RasterValueError(f"{os.fspath(model)} is not an ONNX model: it has no graph")
    return loaded


def run_model(model: Model, inputs: Any, device: str = "auto", **options: Any) -> tuple[Any, ...]:
    """Prepare a model and run it once."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "auto",
    outputs_info: Any = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node on an array for each input that it names."""
    if not isinstance(inputs, Mapping):
        names = [name for name in node.input if name]
        if len(names) != len(inputs):
            raise RasterTypeError(f"the node takes the inputs {names}, but got {len(inputs)}")
        inputs = dict(zip(names, inputs, strict=True))
    dtypes = {name: describe(x if is_array(x) else np.asarray(x)).dtype for name, x in inputs.items()}
    graph = onnx.helper.make_graph(
        [node],
        "node",
        [onnx.helper.make_tensor_value_info(name, code_of(dtype), None) for name, dtype in dtypes.items()],
        [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    opset = opset_version or min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    return run_model(model, inputs, device, **options)


def is_compatible(model: Model, device: str = "auto", **options: Any) -> bool:
    """Whether `prepare` accepts the model. What depends on the inputs shows only when it runs."""
    try:
        prepare(model, device, **options)
    except rs.UnsupportedError:
        return False
    return True


def supports_device(device: str) -> bool:
    """Whether a device is here, by raster's name or by ONNX's."""
    return _device(device).removesuffix(":0") in ("auto", *rs.devices())
