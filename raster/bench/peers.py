"""The libraries that we are timed against. Each is imported only when it is opened."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raster.bench.case import Case, Positions
from raster.bench.contender import Contender
from raster.bench.inputs import Input
from raster.errors import UnsupportedError


class Peer(Contender):
    """Opened on "cpu", "cuda" or "cuda:1", with the number of threads that ours has on the CPU."""

    package: str
    kinds: tuple[str, ...] = ("cpu", "cuda")

    def __init__(self, device: str, threads: int) -> None:
        self.device, self.threads = device, threads
        self.kind, _, index = device.partition(":")
        self.index = int(index or 0)
        if not self.runs_on(device):
            raise UnsupportedError(f"it does not run on {self.kind}")
        self.library: Any = import_module(self.package)
        self.configure()

    @classmethod
    def runs_on(cls, device: str) -> bool:
        return device.partition(":")[0] in cls.kinds

    @classmethod
    def installed(cls) -> bool:
        return find_spec(cls.package) is not None

    @property
    def version(self) -> str:
        return str(self.library.__version__)

    def configure(self) -> None:
        """Choose the device and the settings that make the comparison fair."""


class NumPy(Peer):
    name = package = "numpy"
    kinds: tuple[str, ...] = ("cpu",)

    def load(self, source: Input) -> Any:
        return source.numpy()

    def bind(self, case: Case, inputs: Sequence[Any]) -> Callable[[], Any]:
        return partial(case.numpy, self.library, *inputs)

    def wait(self, result: Any) -> None:
        """NumPy has finished when it returns."""

    def is_dense(self, result: Any) -> bool:
        return bool(result.flags.c_contiguous)

    def pick(self, result: Any, positions: Positions) -> NDArray[Any]:
        return result.reshape(-1)[positions]


class CuPy(NumPy):
    name = package = "cupy"
    kinds = ("cuda",)

    def configure(self) -> None:
        os.environ["CUPY_TF32"] = "0"
        self.library.cuda.Device(self.index).use()

    def load(self, source: Input) -> Any:
        repeated = self.library.tile(self.library.asarray(source.block), _repeats(source))
        return repeated[: source.size].reshape(source.shape)

    def wait(self, result: Any) -> None:
        self.library.cuda.get_current_stream().synchronize()

    def pick(self, result: Any, positions: Positions) -> NDArray[Any]:
        return result.reshape(-1)[self.library.asarray(positions)].get()

    def release(self) -> None:
        self.library.get_default_memory_pool().free_all_blocks()


class Torch(Peer):
    name = package = "torch"

    def configure(self) -> None:
        torch = self.library
        if self.kind == "cpu":
            torch.set_num_threads(self.threads)
            return
        if not torch.cuda.is_available():
            raise UnsupportedError(f"PyTorch {self.version} finds no CUDA device")
        torch.cuda.set_device(self.index)
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True

    def load(self, source: Input) -> Any:
        repeated = self.library.from_numpy(source.block).to(self.device).repeat(_repeats(source))
        # A tensor of its own, not a view: torch.compile guards a view's base on every call.
        return repeated[: source.size].reshape(source.shape).clone()

    def bind(self, case: Case, inputs: Sequence[Any]) -> Callable[[], Any]:
        return partial(case.torch, self.library, *inputs)

    def wait(self, result: Any) -> None:
        if self.kind == "cuda":
            self.library.cuda.synchronize()

    def is_dense(self, result: Any) -> bool:
        return bool(result.is_contiguous())

    def pick(self, result: Any, positions: Positions) -> NDArray[Any]:
        return result.reshape(-1)[self.library.from_numpy(positions).to(self.device)].cpu().numpy()

    def release(self) -> None:
        if self.kind == "cuda":
            self.library.cuda.empty_cache()


class TorchGraph(Torch):
    name = "torch-graph"
    kinds = ("cuda",)

    def bind(self, case: Case, inputs: Sequence[Any]) -> Callable[[], Any]:
        cuda, eager = self.library.cuda, super().bind(case, inputs)
        # Kernels and workspaces must be loaded before a capture, and on a stream that can be captured.
        stream = cuda.Stream()
        stream.wait_stream(cuda.current_stream())
        with cuda.stream(stream):
            case.torch(self.library, inputs[0].clone() if case.bytes_updated else inputs[0], *inputs[1:])
        cuda.synchronize()
        graph = cuda.CUDAGraph()
        with cuda.graph(graph, stream=stream):
            result = eager()

        def replay(_inputs: Sequence[Any] = inputs) -> Any:  # the graph holds only their addresses
            graph.replay()
            return result

        return replay


class TorchCompile(Torch):
    name = "torch-compile"

    def configure(self) -> None:
        # A pool of compiler processes would still be starting while the next contender is timed.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        super().configure()

    def bind(self, case: Case, inputs: Sequence[Any]) -> Callable[[], Any]:
        torch, function = self.library, case.torch
        torch.compiler.reset()  # rows share code, and past its limit of recompiles that code runs eagerly
        compiled = torch.compile(lambda *arrays: function(torch, *arrays), dynamic=False, fullgraph=True)
        return partial(compiled, *inputs)


class Jax(Peer):
    name = package = "jax"

    def configure(self) -> None:
        # Read when JAX first opens a device. It never gives memory back, so it may have half at most.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
            os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
        if self.kind == "cpu":
            os.environ["PJRT_NPROC"] = str(self.threads)
        self.library.config.update("jax_default_matmul_precision", "highest")
        jax = self.library
        self.place = jax.devices(self.kind)[self.index]
        self.resize = jax.jit(jax.numpy.resize, static_argnums=1)
        self.gather = jax.jit(lambda array, positions: array.reshape(-1)[positions])

    def load(self, source: Input) -> Any:
        return self.resize(self.library.device_put(source.block, self.place), source.shape)

    def bind(self, case: Case, inputs: Sequence[Any]) -> Callable[[], Any]:
        jax, function = self.library, case.numpy
        if not case.bytes_updated:
            return partial(jax.jit(lambda *arrays: function(jax.numpy, *arrays)), *inputs)
        # JAX updates an array in place only if it is given up, so each call takes the last one's result.
        update = jax.jit(lambda *arrays: function(jax.numpy, *arrays), donate_argnums=0)
        arrays = list(inputs)

        def call() -> Any:
            arrays[0] = update(*arrays)
            return arrays[0]

        return call

    def wait(self, result: Any) -> None:
        result.block_until_ready()  # a device runs JAX's calls in order

    def is_dense(self, result: Any) -> bool:
        return True  # JAX has no views

    def pick(self, result: Any, positions: Positions) -> NDArray[Any]:
        return np.asarray(self.gather(result, positions.astype(np.int32)))


def _repeats(source: Input) -> int:
    return -(-source.size // len(source.block))


PEERS: dict[str, type[Peer]] = {
    peer.name: peer for peer in (NumPy, Torch, TorchGraph, TorchCompile, CuPy, Jax)
}
