"""Timing with events. The work runs from one graph, so that the GPU never waits for the host within it."""

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_float, c_uint64, c_void_p
from itertools import pairwise
from typing import Any

from raster.devices.base import Step
from raster.devices.cuda import driver
from raster.devices.cuda.handles import own_streams

_NON_BLOCKING, _RELAXED = 1, 2  # CU_STREAM_NON_BLOCKING, CU_STREAM_CAPTURE_MODE_RELAXED
_IN_GRAPH = 1  # CU_EVENT_RECORD_EXTERNAL: the event is a node, and not only a dependency


def time_steps(steps: Sequence[Step], context: c_void_p) -> list[float]:
    with driver.current(context), ExitStack() as cleanup:

        def create(function: str, destroy: str, *arguments: Any) -> c_void_p:
            handle = c_void_p(driver.query(function, c_void_p, *arguments))
            cleanup.callback(driver.call, destroy, handle)
            return handle

        stream = create("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)
        own_streams.add(stream.value or 0)
        cleanup.callback(own_streams.discard, stream.value or 0)
        events = [create("cuEventCreate", "cuEventDestroy_v2", 0) for _ in range(len(steps) + 1)]
        captured = _capture(steps, events, stream)
        cleanup.callback(driver.call, "cuGraphDestroy", captured)
        graph = create("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", captured, c_uint64(0))
        driver.call("cuGraphUpload", graph, stream)
        driver.call("cuCtxSynchronize")
        driver.call("cuGraphLaunch", graph, stream)
        driver.call("cuStreamSynchronize", stream)
        return [driver.query("cuEventElapsedTime", c_float, *pair) / 1e3 for pair in pairwise(events)]


def _capture(steps: Sequence[Step], events: Sequence[c_void_p], stream: c_void_p) -> c_void_p:
    captured = c_void_p()
    driver.call("cuStreamBeginCapture_v2", stream, _RELAXED)
    try:
        driver.call("cuEventRecordWithFlags", events[0], stream, _IN_GRAPH)
        for step, event in zip(steps, events[1:], strict=True):
            step(stream.value or 0)
            driver.call("cuEventRecordWithFlags", event, stream, _IN_GRAPH)
    finally:
        driver.call("cuStreamEndCapture", stream, byref(captured))
    return captured
