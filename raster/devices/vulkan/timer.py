"""Timing with timestamp queries."""

from collections.abc import Sequence
from itertools import pairwise

from raster.devices.base import Step
from raster.devices.vulkan.api import NULL, ffi, lib, new
from raster.devices.vulkan.context import Context
from raster.devices.vulkan.queue import Queue

_WHEN_ALL_IS_DONE = lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT


def time_steps(steps: Sequence[Step], context: Context, queue: Queue) -> list[float]:
    count = len(steps) + 1
    info = new("QueryPoolCreateInfo", queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
    pool, ticks = context.create("QueryPool", info), ffi.new("uint64_t[]", count)

    def stamp(number: int) -> None:
        queue.fenced(lambda commands: lib.vkCmdWriteTimestamp(commands, _WHEN_ALL_IS_DONE, pool, number))

    try:
        queue.synchronize()  # so that the steps start a submission, and seldom straddle two
        queue.fenced(lambda commands: lib.vkCmdResetQueryPool(commands, pool, 0, count))
        stamp(0)
        for number, step in enumerate(steps, 1):
            step(0)
            stamp(number)
        queue.synchronize()
        flags = lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT
        result = lib.vkGetQueryPoolResults(context.handle, pool, 0, count, 8 * count, ticks, 8, flags)
        context.check(result, "vkGetQueryPoolResults")
    finally:
        queue.synchronize()
        lib.vkDestroyQueryPool(context.handle, pool, NULL)
    wrap, tick = 1 << context.adapter.timestamp_bits, context.adapter.limits.timestampPeriod * 1e-9
    return [(end - start) % wrap * tick for start, end in pairwise(ticks)]
