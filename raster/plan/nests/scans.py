"""The nests of a scan, whose last axis is time."""

from collections.abc import Iterator

from raster.plan.arithmetic import power_below
from raster.plan.nests.machine import (
    STREAMS,
)
from raster.plan.nests.schedules import Nest, RunningNest, ScanNest
from raster.plan.nests.vectors import CHEAP, FIXED, Nests

_SCANNED = 2048  # lines whose states one unit holds


class ScanNests(Nests):
    def ranked(self) -> list[Nest]:
        return list(dict.fromkeys(self._general()))

    def _general(self) -> Iterator[Nest]:
        """Vectors run across lines of time, unless memory runs along them."""
        line_by_line = ScanNest(self.axes, self.work)
        if self.axes:
            last, strides = self.axes[-1], self.node.store.strides
            if 0 < abs(strides[-1]) < abs(strides[last]) and self.cost <= CHEAP:
                yield line_by_line
            nest = self._along(last)
            length = min(nest.blocks[0][1], _SCANNED if strides[last] == 1 else 2 * STREAMS)
            shape = (self.axes, self.work, last, nest.lanes, ((last, length),))
            yield ScanNest(*shape, tile=(1, _SCANNED), uncached=nest.uncached)
        yield line_by_line

    def running(self) -> RunningNest:
        time = len(self.axes)
        lanes = min(self._register_lanes(time), power_below(self.node.sizes[time]) if time else FIXED)
        return RunningNest(self.axes, self.work, time, lanes, uncached=self._fills_lines(time, None))
