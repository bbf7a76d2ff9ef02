"""Wall time of back-to-back calls, host cost included."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

BATCHES = 7
BATCH_SECONDS = 0.010
WARM_UP_SECONDS = 0.030


class Timing(NamedTuple):
    seconds: float  # a call, in the median batch
    spread: float  # the slowest batch less the fastest, as a share of the median
    calls: int  # in all batches
    cpu_seconds: float  # that the process spent on a call, all threads together


def time_calls(call: Callable[[], Any], wait: Callable[[Any], None], warm_up: float = 0.0) -> Timing:
    """`wait` is given the last result of each batch, and returns when the device is idle."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / calls

    batch(1)  # it may compile, which says nothing about the calls to come
    calls, spent = 1, 0.0
    while spent < max(warm_up, WARM_UP_SECONDS):
        seconds = batch(calls)
        spent += seconds * calls
        calls = max(1, round(BATCH_SECONDS / seconds))

    cpu_start = time.process_time()
    times = [batch(calls) for _ in range(BATCHES)]
    cpu_seconds = (time.process_time() - cpu_start) / (BATCHES * calls)
    median = statistics.median(times)
    return Timing(median, (max(times) - min(times)) / median, BATCHES * calls, cpu_seconds)
