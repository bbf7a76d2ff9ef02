"""Fault records: words in host memory that kernels write directly."""

import threading
import weakref
from collections import deque

import numpy as np

from raster.devices.base import FaultRecord
from raster.devices.vulkan.buffers import Buffer, Location
from raster.devices.vulkan.context import Context
from raster.devices.vulkan.queue import Queue

RECORD_BYTES = 16
PAGE_BYTES = 65536

Place = tuple[Buffer, int]


class FaultRecords:
    """A dropped record is reused only after a wait, or a queued kernel could report to its next owner."""

    def __init__(self, context: Context, queue: Queue) -> None:
        self._context = context
        self._queue = queue
        self._lock = threading.Lock()
        self._free: list[Place] = []
        self._dropped: deque[Place] = deque()  # the garbage collector appends to it at any time

    def take(self) -> FaultRecord:
        self._context.require_usable()
        with self._lock:
            if not self._free:
                self._replenish()
            page, offset = self._free.pop()
        # Through a memoryview, so that NumPy makes `words`, and not the page, the base of its views.
        words = np.frombuffer(page.host.data[offset : offset + RECORD_BYTES], np.int64)
        words[:] = 0
        weakref.finalize(words, self._dropped.append, (page, offset)).atexit = False
        return FaultRecord(page.address + offset, words)

    def _replenish(self) -> None:
        dropped = len(self._dropped)
        if dropped * RECORD_BYTES >= PAGE_BYTES // 2:  # enough to be worth a wait
            self._queue.synchronize()
            self._free = [self._dropped.popleft() for _ in range(dropped)]
        else:
            page = Buffer(self._context, PAGE_BYTES, Location.HOST_READS)
            self._free = [(page, offset) for offset in range(0, PAGE_BYTES, RECORD_BYTES)]
