"""Copies between the host and device memory, through reusable mapped buffers."""

import os
import threading
from collections import deque

from raster.devices.base import Bytes
from raster.devices.vulkan.buffers import Buffer, Location
from raster.devices.vulkan.context import Context
from raster.devices.vulkan.queue import Queue
from raster.devices.vulkan.threads import share

# The host fills or empties one chunk while the device copies the others.
CHUNK_BYTES = 8 << 20
CHUNKS = 3
UPLOAD_ALIGNMENT = 256
# One core copies at a fraction of the bus's rate, so a few share each chunk.
THREADS, THREAD_BYTES = min(4, os.cpu_count() or 1), 1 << 20


def _copy(destination: Bytes, source: Bytes) -> None:
    if len(source) < 2 * THREAD_BYTES:
        destination[:] = source
        return

    def work(start: int, end: int) -> None:
        destination[start:end] = source[start:end]  # NumPy releases the GIL

    share(work, len(source), min(THREADS, len(source) // THREAD_BYTES))


class Uploader:
    """Small uploads follow each other in a chunk, so that none of them waits."""

    def __init__(self, context: Context, queue: Queue) -> None:
        self._queue = queue
        self._buffer = Buffer(context, CHUNKS * CHUNK_BYTES, Location.HOST_WRITES)
        self._lock = threading.Lock()
        self._readers = [0] * CHUNKS  # the last batch that reads each chunk
        self._chunk = self._used = 0

    def upload(self, target: Buffer, address: int, source: Bytes) -> None:
        with self._lock:
            for start in range(0, len(source), CHUNK_BYTES):
                piece = source[start : start + CHUNK_BYTES]
                offset = self._reserve(len(piece))
                _copy(self._buffer.host[offset : offset + len(piece)], piece)
                self._readers[self._chunk] = self._queue.copy(
                    target, address + start, self._buffer, self._buffer.address + offset, len(piece)
                )

    def _reserve(self, nbytes: int) -> int:
        if self._readers[self._chunk] <= self._queue.timeline.finished:
            self._used = 0  # the bytes that were filled last are still in the processor's cache
        if self._used + nbytes > CHUNK_BYTES:
            following = (self._chunk + 1) % CHUNKS
            self._queue.submit()
            self._queue.wait(self._readers[following])
            self._chunk, self._used = following, 0
        offset = self._chunk * CHUNK_BYTES + self._used
        self._used += nbytes + -nbytes % UPLOAD_ALIGNMENT
        return offset


class Downloader:
    def __init__(self, context: Context, queue: Queue) -> None:
        self._queue = queue
        self._buffer = Buffer(context, CHUNKS * CHUNK_BYTES, Location.HOST_READS)
        self._lock = threading.Lock()

    def download(self, destination: Bytes, source: Buffer, address: int) -> None:
        pending: deque[tuple[Bytes, int, int]] = deque()
        with self._lock:
            for index, start in enumerate(range(0, len(destination), CHUNK_BYTES)):
                if len(pending) == CHUNKS:
                    self._collect(*pending.popleft())
                piece = destination[start : start + CHUNK_BYTES]
                offset = index % CHUNKS * CHUNK_BYTES
                batch = self._queue.copy(
                    self._buffer, self._buffer.address + offset, source, address + start, len(piece)
                )
                self._queue.submit()
                pending.append((piece, offset, batch))
            while pending:
                self._collect(*pending.popleft())

    def _collect(self, piece: Bytes, offset: int, batch: int) -> None:
        self._queue.wait(batch)
        _copy(piece, self._buffer.host[offset : offset + len(piece)])
