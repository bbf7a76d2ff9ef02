"""The parts of a Vulkan device, behind the interface that the runtime uses."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import cached_property, partial

from raster.codegen.kernel import Kernel
from raster.devices.base import Bytes, Device, FaultRecord, Launcher, Memory, Step, Usage
from raster.devices.pool import Pool, Slab
from raster.devices.stages import Stage
from raster.devices.vulkan.adapter import Adapter
from raster.devices.vulkan.buffers import Buffer, Location, memory_type
from raster.devices.vulkan.context import Context
from raster.devices.vulkan.dispatches import Dispatch
from raster.devices.vulkan.faults import FaultRecords
from raster.devices.vulkan.images import Images
from raster.devices.vulkan.pipelines import Pipelines
from raster.devices.vulkan.queue import Queue
from raster.devices.vulkan.recordings import Recording, share_of_recording
from raster.devices.vulkan.staging import Downloader, Uploader
from raster.devices.vulkan.timer import time_steps


class VulkanDevice(Device):
    def __init__(self, adapter: Adapter, name: str) -> None:
        self.name = name
        self._adapter = adapter
        self._context = Context(adapter, name)
        self.target = adapter.target()
        counts = adapter.limits.maxComputeWorkGroupCount
        self.max_groups: tuple[int, int] = (counts[0], counts[1])
        self.pipelines = Pipelines(self._context)
        self.queue = Queue(self._context, self.pipelines)
        kind = adapter.memory.memoryTypes[memory_type(adapter, Location.DEVICE)]
        heap = adapter.memory.memoryHeaps[kind.heapIndex]
        new_slab = partial(Buffer, self._context, location=Location.DEVICE, shareable=bool(self.card))
        self.pool = Pool(name, heap.size, adapter.max_allocation, new_slab, self.queue.synchronize)
        self.images = Images(self._context, self.queue, heap.size)
        self._faults = FaultRecords(self._context, self.queue)

    @cached_property
    def _uploader(self) -> Uploader:
        return Uploader(self._context, self.queue)

    @cached_property
    def _downloader(self) -> Downloader:
        return Downloader(self._context, self.queue)

    def describe(self) -> dict[str, str]:
        return {
            "model": self._adapter.model,
            "type": self._adapter.kind,
            "driver": self._adapter.driver(),
            "memory": f"{self.pool.capacity / 2**30:.1f} GiB",
            "largest array": f"{self.pool.max_request / 2**30:.1f} GiB",
            "largest image": f"{self.images.max_side} x {self.images.max_side} texels",
            "workgroup": f"{self.target.max_threads} threads, {self.target.shared_bytes >> 10} KiB shared",
            "features": " ".join(sorted(self.target.features)),
        }

    def total_memory(self) -> int:
        return self.pool.capacity

    def allocate(self, nbytes: int) -> Memory:
        if self._context.failure:
            self._context.require_usable()
        return self.pool.allocate(nbytes)

    def usage(self) -> Usage:
        self._context.require_usable()
        return Usage(*map(operator.add, astuple(self.pool.usage()), astuple(self.images.usage())))

    def release_memory(self) -> None:
        self._context.require_usable()
        self.pool.release()
        self.images.release()

    @property
    def card(self) -> bytes | None:
        return self._adapter.shareable_card

    def address_in(self, importer: Callable[[int, int], Slab], address: int, nbytes: int) -> int:
        """Where these bytes are in the API that `importer` belongs to."""
        buffer = self.pool.find(address, nbytes)
        return buffer.shared(importer).address + address - buffer.address

    def upload(self, address: int, source: Bytes, stream: int = 0) -> None:
        self._context.require_usable()
        if len(source):
            self._uploader.upload(self.pool.find(address, len(source)), address, source)
            self.queue.flush()

    def download(self, destination: Bytes, address: int, stream: int = 0) -> None:
        self._context.require_usable()
        if len(destination):
            self._downloader.download(destination, self.pool.find(address, len(destination)), address)
        else:
            self.queue.synchronize()

    def fault_record(self) -> FaultRecord:
        return self._faults.take()

    def load(self, kernel: Kernel) -> Launcher:
        dispatch = Dispatch(kernel, self.pipelines.get(kernel.source), self.max_groups)
        return partial(self.queue.dispatch, dispatch)

    def share_of_recording(self, kernel: Kernel) -> float:
        return share_of_recording(kernel) if kernel.groups <= self.max_groups[0] else math.inf

    def record(self, stages: Sequence[Stage]) -> Launcher:
        table = self.queue.replay_table.address
        return partial(self.queue.replay, Recording(self._context, self.pipelines, stages, table))

    def precompile(self, source: str) -> None:
        for tabled in (False, True):
            self.pipelines.build(source, tabled)

    def time(self, steps: Sequence[Step]) -> list[float]:
        if not self._adapter.timestamp_bits:
            return super().time(steps)
        return time_steps(steps, self._context, self.queue)

    def flush(self) -> None:
        self.queue.flush()

    def synchronize(self) -> None:
        self.queue.synchronize()
