"""Records commands in order, and decides when to submit them.

A submission costs the host several times what a dispatch does, and leaves a gap on the GPU. So the
first call of a burst is submitted at once, and later ones share submissions: they are held while
the GPU has work to go on with, or the last submission was a moment ago. If calls stop coming, a
background thread submits what is held.
"""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter, sleep

from raster.devices.ranges import Spans
from raster.devices.vulkan.api import Handle, create, ffi, lib
from raster.devices.vulkan.barriers import AFTER_TABLES, BETWEEN_COMMANDS
from raster.devices.vulkan.batches import (
    BATCH_BYTES,
    BATCH_COMMANDS,
    TABLE_BYTES,
    Batch,
    Timeline,
)
from raster.devices.vulkan.buffers import Buffer, Location
from raster.devices.vulkan.context import Context
from raster.devices.vulkan.dispatches import Dispatch
from raster.devices.vulkan.hazards import Hazards
from raster.devices.vulkan.pipelines import Pipeline, Pipelines
from raster.devices.vulkan.recordings import Recording
from raster.errors import DeviceError

# "A moment" is this share of the burst's age. So a GPU that needs 1.25 times as long for a call as the
# host does has always been given enough to last until the next submission.
HOLD_SHARE = 0.25
MIN_HOLD_SECONDS = 30e-6
MAX_HOLD_SECONDS = 500e-6
BUSY_BATCHES = 2  # one running and one behind it: the GPU has work to go on with
WATCH_SECONDS = 2e-3  # between the background thread's looks, each of which takes the GIL from the caller

MAX_BATCHES = 8  # recording waits for the oldest of these to finish

_bind, _push, _dispatch = lib.vkCmdBindPipeline, lib.vkCmdPushConstants, lib.vkCmdDispatch
_barrier = lib.vkCmdPipelineBarrier2
_BIND_POINT, _STAGE = lib.VK_PIPELINE_BIND_POINT_COMPUTE, lib.VK_SHADER_STAGE_COMPUTE_BIT


class Queue:
    """Ctrl-C may strike after any call. State changes just before the call that makes it true."""

    def __init__(self, context: Context, pipelines: Pipelines) -> None:
        self._context = context
        self._layout = pipelines.layout
        self._handle = create("vkGetDeviceQueue", "Queue", context.handle, context.adapter.queue_family, 0)
        self.timeline = Timeline(context, self._handle)
        self.replay_table = Buffer(context, TABLE_BYTES, Location.DEVICE)  # replays take turns with it
        tables = Buffer(context, MAX_BATCHES * TABLE_BYTES, Location.DEVICE)
        self._batches = [Batch(context, self.timeline, tables, i * TABLE_BYTES) for i in range(MAX_BATCHES)]
        self._lock = threading.Lock()
        self._hazards = Hazards()
        self.barriers = 0  # placed between commands so far

        self._open: Batch | None = None  # being recorded; its number is one above `timeline.submitted`
        self._idle = True  # all work is known to have finished
        self._bound: Pipeline | None = None
        self._commands_left = self._bytes_left = 0

        self._burst_start: float | None = None
        self._hold_until = 0.0  # lies ahead only while `_watched` is set
        self._watched = False
        # Not a threading.Event, whose lock stays held for good if Ctrl-C strikes while it is being set.
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._exiting = False
        threading.Thread(target=self._watch, name=f"raster {context.name}", daemon=True).start()
        atexit.register(self._finish)

    def dispatch(self, dispatch: Dispatch, slots: list[int], stream: int = 0) -> None:
        if self._context.failure:
            self._context.require_usable()
        words = dispatch.pack(slots)
        with self._lock:
            batch = self._batch_with_room(dispatch.touched_bytes, dispatch.table_bytes)
            commands = batch.commands
            if dispatch.table_bytes:
                words = batch.add_table(words)
            self._order(batch, dispatch.reads, dispatch.writes, slots)
            if self._bound is not dispatch.pipeline:
                batch.kept.append(dispatch.pipeline)
                self._bound = dispatch.pipeline
                _bind(commands, _BIND_POINT, dispatch.pipeline.handle)
                if dispatch.uses_images:
                    self._context.descriptors.bind(commands, self._layout)
            _push(commands, self._layout, _STAGE, 0, len(words), words)
            _dispatch(commands, dispatch.columns, dispatch.rows, 1)

    def replay(self, recording: Recording, slots: list[int], stream: int = 0) -> None:
        """It waits for all earlier commands, and all later ones wait for it."""
        self._context.require_usable()
        table = recording.words.values(slots).tobytes()
        with self._lock:
            batch = self._batch_with_room(recording.touched_bytes, 0)
            self._commands_left -= recording.length - 1
            self._hazards.everything_written()
            self._bound = None
            batch.kept.append(recording)
            _barrier(batch.commands, BETWEEN_COMMANDS.info)
            lib.vkCmdUpdateBuffer(batch.commands, self.replay_table.handle, 0, len(table), table)
            _barrier(batch.commands, AFTER_TABLES.info)
            lib.vkCmdExecuteCommands(batch.commands, 1, recording.commands)

    def fenced(self, record: Callable[[Handle], None]) -> None:
        """Have `record` add a command to the open command buffer, behind all the work so far."""
        self._context.require_usable()
        with self._lock:
            batch = self._batch_with_room(0, 0)
            _barrier(batch.commands, BETWEEN_COMMANDS.info)
            self._hazards.clear()
            record(batch.commands)

    def copy(
        self, target: Buffer, target_address: int, source: Buffer, source_address: int, nbytes: int
    ) -> int:
        """Returns the number of its batch."""
        self._context.require_usable()
        region = ffi.new(
            "VkBufferCopy*", (source_address - source.address, target_address - target.address, nbytes)
        )
        with self._lock:
            batch = self._batch_with_room(2 * nbytes, 0)
            self._order(batch, [(0, 0, nbytes)], [(1, 0, nbytes)], [source_address, target_address])
            lib.vkCmdCopyBuffer(batch.commands, source.handle, target.handle, 1, region)
            return self.timeline.submitted + 1

    def flush(self) -> None:
        """See that what is recorded gets submitted soon."""
        now = perf_counter()
        if now < self._hold_until:
            return
        self._context.require_usable()
        if self._exiting:
            self.synchronize()
            return
        with self._lock:
            if self._open is None:
                return
            timeline = self.timeline
            if timeline.submitted - timeline.finished >= BUSY_BATCHES:
                timeline.poll()
            if timeline.submitted - timeline.finished < BUSY_BATCHES:
                self._submit()
            self._hold(now)

    def submit(self) -> None:
        self._context.require_usable()
        with self._lock:
            self._submit()

    def last_batch(self) -> int:
        """The number of the batch that holds the latest command."""
        with self._lock:
            return self.timeline.submitted + (self._open is not None)

    def wait(self, number: int) -> None:
        """Wait for a batch and all before it. Other threads may go on recording meanwhile."""
        self._context.require_usable()
        if number > self.timeline.submitted:
            self.submit()
        self.timeline.wait(number)
        with self._lock:
            if self._open is None and self.timeline.finished == self.timeline.submitted:
                self._become_idle()

    def synchronize(self) -> None:
        self._context.require_usable()
        if not self._idle:
            self.wait(self.last_batch())

    def _batch_with_room(self, touched_bytes: int, table_bytes: int) -> Batch:
        batch = self._open
        if (
            batch is None
            or self._commands_left <= 0
            or self._bytes_left < touched_bytes
            or len(batch.tables) + table_bytes > TABLE_BYTES
        ):
            batch = self._next_batch()
        self._commands_left -= 1
        self._bytes_left -= touched_bytes
        return batch

    def _next_batch(self) -> Batch:
        self._idle = False
        self._submit()
        number = self.timeline.submitted + 1
        self.timeline.wait(number - MAX_BATCHES)
        batch = self._batches[number % MAX_BATCHES]
        batch.begin(number)
        self._open, self._bound = batch, None
        self._commands_left, self._bytes_left = BATCH_COMMANDS, BATCH_BYTES
        return batch

    def _order(self, batch: Batch, reads: Spans, writes: Spans, slots: list[int]) -> None:
        """Place a barrier if the next command needs one. It also covers the commands of earlier batches."""
        if self._hazards.conflict(reads, writes, slots):
            self.barriers += 1
            _barrier(batch.commands, BETWEEN_COMMANDS.info)
            self._hazards.clear()
        self._hazards.add(reads, writes, slots)

    def _submit(self) -> None:
        self._context.require_usable()
        if self._open is not None:
            submission = self._open.submission(self._handle)
            with self.timeline.submitting:
                self._open = None
                self.timeline.submitted += 1
                self._context.check(next(submission, 0), "submitting work")

    def _hold(self, now: float) -> None:
        if self._burst_start is None:
            self._burst_start = now
        if not self._watched:
            self._wake.put(None)
            self._watched = True
        moment = min(max(HOLD_SHARE * (now - self._burst_start), MIN_HOLD_SECONDS), MAX_HOLD_SECONDS)
        self._hold_until = now + moment

    def _end_burst(self) -> None:
        self._burst_start, self._hold_until = None, 0.0

    def _become_idle(self) -> None:
        """All work has finished, and the next submission will see all that it wrote."""
        self._end_burst()
        self._hazards.clear()
        self._bound = None
        for batch in self._batches:
            batch.kept.clear()
        self._idle = True

    def _watch(self) -> None:
        """Submit what is held once its caller has gone quiet."""
        with suppress(DeviceError):  # the context keeps it for the next caller
            while True:
                self._wake.get()
                sleep(WATCH_SECONDS)
                while perf_counter() <= self._hold_until + MAX_HOLD_SECONDS:
                    sleep(WATCH_SECONDS)
                with self._lock:
                    self._end_burst()
                    self._watched = False
                    self._submit()

    def _finish(self) -> None:
        """Drivers crash if they are unloaded while work runs. From here on every call waits."""
        self._exiting = True
        with suppress(DeviceError):
            self.synchronize()
