"""raster as a contender."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import raster as rs
from raster.bench.case import Case
from raster.bench.contender import Contender, Positions
from raster.bench.inputs import Input, random_inputs
from raster.bench.timing import time_calls
from raster.devices.registry import HOSTS
from raster.runtime.arrays import empty
from raster.runtime.transfer import to_device

# Up to this size an array crosses to or from the device whole, which is quicker than compiling a kernel.
TRANSFER_BYTES = 4 << 20


class Ours(Contender):
    name = "raster"

    def __init__(self, device: str) -> None:
        self.device = device

    def load(self, source: Input) -> Any:
        if self._travels_whole(source.nbytes):
            return to_device(source.numpy(), self.device)
        period = len(source.block)
        repeats, rest = divmod(source.size, period)
        block = rs.Buffer("block", period, source.dtype).view((period,))
        out = rs.Buffer("out", source.size, source.dtype).view((source.size,))
        steps = [
            rs.Region(out[: repeats * period].reshape((repeats, period)), block),
            rs.Region(out[repeats * period :], block[:rest]),
        ]
        tensor = empty(source.shape, source.dtype, device=self.device)
        rs.Executor(steps, self.device)(block=source.block, out=tensor)
        return tensor

    def bind(self, case: Case, inputs: Sequence[Any]) -> Callable[[], Any]:
        self._spoil_pool(case)
        return partial(case.ours, *inputs)

    def wait(self, result: Any) -> None:
        rs.synchronize(self.device)

    def is_dense(self, result: Any) -> bool:
        return True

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

    def copy_rate(self, nbytes: int) -> float:
        """Bytes a second, read and written together, of a plain copy between two arrays of this size."""
        count = nbytes // 4
        src, dst = (self.load(source) for source in random_inputs("float32", (count,), (count,)))
        copy = rs.Region(*(rs.Buffer(name, count, "float32").view((count,)) for name in ("dst", "src")))
        call = partial(rs.Executor(copy, self.device), dst=dst, src=src)
        return 2 * nbytes / time_calls(call, self.wait).seconds

    def _travels_whole(self, nbytes: int) -> bool:
        return nbytes <= TRANSFER_BYTES or self.device in HOSTS

    def _spoil_pool(self, case: Case) -> None:
        """Clear the blocks that the result may get: an earlier right answer would hide a missed write."""
        size = math.prod(case.shape)
        clear = rs.Executor(rs.Region(rs.Buffer("out", size, case.dtype).view((size,)), 0), self.device)
        for block in [empty(case.shape, case.dtype, device=self.device) for _ in range(2)]:
            clear(out=block)
