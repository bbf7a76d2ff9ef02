"""Command buffers, and the semaphore that tells which of them have finished."""

import operator
import threading
from collections.abc import Iterator
from itertools import starmap
from time import perf_counter
from typing import Any

from raster.devices.vulkan.api import NULL, Handle, chain, create, ffi, lib, new
from raster.devices.vulkan.barriers import AFTER_TABLES, BEFORE_HOST
from raster.devices.vulkan.buffers import Buffer
from raster.devices.vulkan.context import LOST, Context

# What one batch holds, which keeps a submission short of a driver's watchdog.
BATCH_COMMANDS = 256
BATCH_BYTES = 16 << 30  # touched by its commands
TABLE_BYTES = 65536  # for the argument tables of one batch; the most that vkCmdUpdateBuffer takes
TABLE_ALIGNMENT = 16
# A wait first polls for this long on a discrete GPU, as CUDA does, since waking from sleep is slow.
SPIN_SECONDS = 0.02
WAIT_SLICE_NANOSECONDS = 50_000_000  # Python handles Ctrl-C between slices
SLICES_A_PROBE = 20

_BEGIN = new("CommandBufferBeginInfo", flags=lib.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)


class Timeline:
    """Batches are numbered from 1, and each sets this semaphore to its number when it has finished."""

    def __init__(self, context: Context, queue: Handle) -> None:
        self._context, self._queue = context, queue
        self.submitting = threading.Lock()  # Vulkan lets one thread at a time use a queue
        info = new("SemaphoreCreateInfo")
        kind = new("SemaphoreTypeCreateInfo", semaphoreType=lib.VK_SEMAPHORE_TYPE_TIMELINE)
        self.semaphore = ffi.new("VkSemaphore[]", [context.create("Semaphore", chain(info, kind))])
        self._spin_seconds = SPIN_SECONDS if context.adapter.kind == "discrete GPU" else 0.0
        self.submitted = 0
        self.finished = 0  # as last seen

    def poll(self) -> int:
        value = ffi.new("uint64_t*")
        result = lib.vkGetSemaphoreCounterValue(self._context.handle, self.semaphore[0], value)
        self._context.check(result, "vkGetSemaphoreCounterValue")
        if value[0] > self.submitted:  # how some drivers release the waiters of a lost device
            self._context.fail(f"the driver abandoned the queue. {LOST}")
        self._context.require_usable()
        self.finished = value[0]
        return value[0]

    def wait(self, number: int) -> None:
        """Wait for a submitted batch. Needs no lock."""
        if self.finished >= number:
            return
        deadline = perf_counter() + self._spin_seconds
        slices = 0
        while self.poll() < number:
            if perf_counter() >= deadline:
                value = ffi.new("uint64_t*", number)
                info = new("SemaphoreWaitInfo", semaphoreCount=1, pSemaphores=self.semaphore, pValues=value)
                result = lib.vkWaitSemaphores(self._context.handle, info, WAIT_SLICE_NANOSECONDS)
                self._context.check(result, "vkWaitSemaphores")
                slices += 1
                if slices % SLICES_A_PROBE == 0:
                    self._probe()

    def _probe(self) -> None:
        """Submit nothing. After a fault, a driver may let every wait time out and never report the loss."""
        with self.submitting:
            result = lib.vkQueueSubmit(self._queue, 1, new("SubmitInfo"), NULL)
        self._context.check(result, "vkQueueSubmit")


class Batch:
    """The commands of one submission. Reused once they have run.

    Argument tables are gathered on the host, and a prologue writes all of them to device memory
    at once, so that no transfer comes between two dispatches.
    """

    def __init__(self, context: Context, timeline: Timeline, table_buffer: Buffer, table_offset: int) -> None:
        self._context = context
        self._table_buffer = table_buffer
        self._table_offset = table_offset
        family = context.adapter.queue_family
        self._pool = context.create("CommandPool", new("CommandPoolCreateInfo", queueFamilyIndex=family))
        self.commands = self._new_commands()
        self._prologue = self._new_commands()
        self._both = ffi.new("VkCommandBuffer[]", [self._prologue, self.commands])
        self._number = ffi.new("uint64_t*")
        self._signal = new("TimelineSemaphoreSubmitInfo", signalSemaphoreValueCount=1)
        self._signal.pSignalSemaphoreValues = self._number
        self._info = new("SubmitInfo", signalSemaphoreCount=1, pSignalSemaphores=timeline.semaphore)
        chain(self._info, self._signal)
        self.tables = bytearray()
        self.kept: list[object] = []  # pipelines and recordings, alive while the commands may run

    def _new_commands(self) -> Handle:
        info = new("CommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
        return create("vkAllocateCommandBuffers", "CommandBuffer", self._context.handle, info)

    def begin(self, number: int) -> None:
        self._context.check(lib.vkResetCommandPool(self._context.handle, self._pool, 0), "vkResetCommandPool")
        self._context.check(lib.vkBeginCommandBuffer(self.commands, _BEGIN), "vkBeginCommandBuffer")
        self._number[0] = number
        self.tables.clear()
        self.kept.clear()

    def add_table(self, words: bytes) -> bytes:
        """Returns the table's address, as the kernel's push constant."""
        address = self._table_buffer.address + self._table_offset + len(self.tables)
        self.tables += words + bytes(-len(words) % TABLE_ALIGNMENT)
        return address.to_bytes(8, "little")

    def submission(self, queue: Handle) -> Iterator[int]:
        """The calls that end and submit the batch. One `next` makes them all, up to the first error code.

        No Python code runs between them, so Ctrl-C cannot leave the batch half submitted.
        """
        self._info.commandBufferCount = 2 if self.tables else 1
        self._info.pCommandBuffers = self._both if self.tables else self._both + 1
        calls = [
            *(self._prologue_calls() if self.tables else ()),
            (lib.vkCmdPipelineBarrier2, self.commands, BEFORE_HOST.info),
            (lib.vkEndCommandBuffer, self.commands),
            (lib.vkQueueSubmit, queue, 1, self._info, NULL),
        ]
        return filter(None, starmap(operator.call, calls))

    def _prologue_calls(self) -> list[tuple[Any, ...]]:
        prologue, tables = self._prologue, bytes(self.tables)
        return [
            (lib.vkBeginCommandBuffer, prologue, _BEGIN),
            (
                lib.vkCmdUpdateBuffer,
                prologue,
                self._table_buffer.handle,
                self._table_offset,
                len(tables),
                tables,
            ),
            (lib.vkCmdPipelineBarrier2, prologue, AFTER_TABLES.info),
            (lib.vkEndCommandBuffer, prologue),
        ]
