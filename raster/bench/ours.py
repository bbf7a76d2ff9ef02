"""raster as a contender."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import raster as rs
from raster.bench.case import Case, Positions
from raster.bench.contender import Contender, WrongResultError
from raster.bench.inputs import PERIOD, Input, random_inputs
from raster.bench.setting import is_gpu
from raster.bench.timing import Timing, time_calls
from raster.devices.registry import HOSTS
from raster.plan.products.cublas import Cublas
from raster.runtime.operands import dense_strides

# Up to this size an array crosses to or from the device whole, which is quicker than compiling a kernel.
TRANSFER_BYTES = 4 << 20
# Under Vulkan an idle card lowers its clocks, and an H100 then runs at half speed for 0.4 s.
# So it warms up for as long as it has idled, within these limits.
VULKAN_WARM_UP_SECONDS = 0.1, 1.0


def _calls_cublas(case: Case, inputs: Sequence[Any]) -> bool:
    launches = case.ours.executor(*inputs).plan.distinct_launches() if hasattr(case.ours, "executor") else ()
    return any(isinstance(x.pieces[0].schedule, Cublas) for x in launches)


class Ours(Contender):
    name = "raster"

    def __init__(self, device: str) -> None:
        self.device = device
        self.idle_since = -math.inf

    def load(self, source: Input) -> Any:
        if self._travels_whole(source.nbytes):
            return rs.to_device(source.numpy(), self.device)
        period = len(source.block)
        repeats, rest = divmod(source.size, period)
        block = rs.Buffer("block", period, source.dtype).view((period,))
        out = rs.Buffer("out", source.size, source.dtype).view((source.size,))
        steps = [
            rs.Region(out[: repeats * period].reshape((repeats, period)), block),
            rs.Region(out[repeats * period :], block[:rest]),
        ]
        tensor = rs.empty(source.shape, source.dtype, device=self.device)
        rs.Executor(steps, self.device)(block=source.block, out=tensor)
        return tensor

    def bind(self, case: Case, inputs: Sequence[Any]) -> Callable[[], Any]:
        return _bind(self, case, inputs)

    calls_cublas = staticmethod(_calls_cublas)

    def wait(self, result: Any) -> None:
        rs.synchronize(self.device)

    def is_dense(self, result: Any) -> bool:
        return bool(result.strides == dense_strides(result.shape))

    def pick(self, result: Any, positions: Positions) -> NDArray[Any]:
        size, count = math.prod(result.shape), len(positions)
        if self._travels_whole(size * result.dtype.itemsize):
            return result.numpy().reshape(-1)[positions]
        at = rs.Lookup(rs.Buffer("positions", count, "int64").view((count,)), stride=1, extent=size)
        source = rs.View(rs.Buffer("result", size, result.dtype), (count,), (0,), lookups=[at])
        gather = rs.Region(rs.Buffer("values", count, result.dtype).view((count,)), source)
        values = np.empty(count, result.dtype)
        rs.Executor(gather, self.device)(values=values, result=result, positions=positions)
        return values

    def time(self, call: Callable[[], Any]) -> Timing:
        warm_up = 0.0
        if self.device.startswith("vulkan") and is_gpu(self.device):
            least, most = VULKAN_WARM_UP_SECONDS
            warm_up = min(max(time.monotonic() - self.idle_since, least), most)
        timing = time_calls(call, self.wait, warm_up)
        self.idle_since = time.monotonic()
        return timing

    def copy_rate(self, nbytes: int) -> float:
        """Bytes a second, read and written together, of a plain copy between two arrays of this size."""
        count = nbytes // 4
        src, dst = (self.load(source) for source in random_inputs("float32", (count,), (count,)))
        copy = rs.Region(
            rs.Buffer("dst", count, "float32").view((count,)),
            rs.Buffer("src", count, "float32").view((count,)),
        )
        call = partial(rs.Executor(copy, self.device), dst=dst, src=src)
        return 2 * nbytes / self.time(call).seconds

    def _travels_whole(self, nbytes: int) -> bool:
        return nbytes <= TRANSFER_BYTES or self.device in HOSTS


class OursOnImages(Ours):
    """The first input and the result are Vulkan images. The other inputs, such as weights, stay buffers."""

    name = "raster on images"

    def load(self, source: Input) -> Any:
        return rs.to_device(super().load(source), self.device, storage="image")

    def inputs(self, case: Case) -> list[Any]:
        return [self.load(case.inputs[0]), *map(super().load, case.inputs[1:])]

    def check(self, case: Case, result: Any) -> None:
        if result.storage != "image":
            raise WrongResultError("the result is not an image")
        super().check(case, result)


class OursOnPeerArrays(Contender):
    """The same calls, made on another library's arrays."""

    def __init__(self, peer: Contender) -> None:
        self.peer, self.name, self.device = peer, f"raster with {peer.name} arrays", peer.device

    def load(self, source: Input) -> Any:
        return self.peer.load(source)

    def bind(self, case: Case, inputs: Sequence[Any]) -> Callable[[], Any]:
        return _bind(self, case, inputs)

    calls_cublas = staticmethod(_calls_cublas)

    def wait(self, result: Any) -> None:
        self.peer.wait(result)

    def is_dense(self, result: Any) -> bool:
        return self.peer.is_dense(result)

    def pick(self, result: Any, positions: Positions) -> NDArray[Any]:
        return self.peer.pick(result, positions)

    def release(self) -> None:
        self.peer.release()


def tuned(case: Case, level: str) -> Case:
    if level == "none":
        return case
    return replace(case, ours=rs.jit(case.ours, **{**getattr(case.ours, "_options", {}), "tune": level}))


def _bind(contender: Contender, case: Case, inputs: Sequence[Any]) -> Callable[[], Any]:
    _clear_pool(contender, case)
    call = partial(case.ours, *inputs)
    return partial(_keeping, deque(maxlen=case.results_kept), call) if case.results_kept else call


def _keeping(results: deque[Any], call: Callable[[], Any]) -> Any:
    results.append(call())
    return results[-1]


def _clear_pool(contender: Contender, case: Case) -> None:
    """Zero the blocks that the result may get: an earlier right answer there would hide a missed write."""
    zeros = Input(case.shape, np.zeros(min(math.prod(case.shape), PERIOD), case.dtype))
    blocks = [contender.load(zeros) for _ in range(2)]  # both at once, so that they are different blocks
    contender.wait(blocks[-1])
