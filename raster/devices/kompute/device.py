"""A kp.Manager, behind the interface that the runtime uses.

kp has no barrier between dispatches, so each is a submission of its own, and is waited for.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import kp
import numpy as np

from raster.codegen.gpu.memory import NAME_SHIFT, bindings
from raster.codegen.kernel import FAULTS, Kernel
from raster.devices.base import Bytes, Device, FaultRecord, Launcher, Memory, Usage
from raster.devices.kompute import shaders
from raster.devices.kompute.blocks import block_of, is_alive, tensor_at
from raster.devices.vulkan.dispatches import fold_groups
from raster.devices.vulkan.instance import all_adapters, refuse_after_fork
from raster.errors import DeviceError, RasterMemoryError, UnsupportedError
from raster.plan.facts import Target

MAX_WORDS = 256  # for the planner, which so puts few pieces and few buffers in one kernel
TABLE_WORDS = 8192
CACHED_SEQUENCES = 256
# A kernel on new tensors needs a new pipeline, so dropped ones are kept for the next call, up to these.
SPARE_TENSORS, SPARE_BYTES = 256, 256 << 20
_FAULT_WORDS = 2  # at the front of the table; see bindings.glsl


class TooLargeError(RasterMemoryError, UnsupportedError):
    """kp binds a tensor whole, so none can be larger than one binding."""


class Allocation:
    def __init__(self, tensor: Any, dropped: deque[Any]) -> None:
        self.tensor, self.address, self._dropped = tensor, block_of(tensor).address, dropped

    def __del__(self) -> None:
        self._dropped.append(self.tensor)


class KomputeDevice(Device):
    def __init__(self, manager: Any, name: str) -> None:
        shaders.find_glslang()
        self.name, self.manager = name, manager
        # kp tells few of a device's limits.
        model = manager.get_device_properties()["device_name"]
        self._adapter = next(adapter for adapter in all_adapters() if adapter.model == model)
        self._limits = limits = self._adapter.limits
        self.target = Target(
            "vulkan",
            max_threads=self._adapter.max_threads,
            shared_bytes=limits.maxComputeSharedMemorySize,
            max_words=MAX_WORDS,
            features=frozenset({"bindings"}),
            subgroup=1,
        )
        self._lock = threading.RLock()
        self._spare: deque[Any] = deque()  # the garbage collector appends to it at any time
        self._live: WeakSet[Allocation] = WeakSet()
        self._peak = 0
        self._sequences: OrderedDict[tuple[Any, ...], Any] = OrderedDict()
        self._records: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._table = manager.tensor_t(np.zeros(2 * TABLE_WORDS, np.uint32), kp.TensorTypes.host)
        self._check_round_trip()

    def _check_round_trip(self) -> None:
        values = np.arange(5, dtype=np.float32)
        if not np.array_equal(self.manager.tensor(values).data(), values):
            raise UnsupportedError(
                "this build of kp garbles NumPy 2's arrays, as one with an old pybind11 does; "
                "`make kompute` in the checkout builds a sound one"
            )

    def describe(self) -> dict[str, str]:
        return {
            "model": self._adapter.model,
            "type": self._adapter.kind,
            "kp": kp.__version__,
            "largest array": f"{self._limits.maxStorageBufferRange / 2**20:.0f} MiB",
            "workgroup": f"{self.target.max_threads} threads, {self.target.shared_bytes >> 10} KiB shared",
        }

    def total_memory(self) -> int:
        heaps = self._adapter.memory
        return max(heaps.memoryHeaps[k].size for k in range(heaps.memoryHeapCount))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        refuse_after_fork()
        with self._lock:
            if not self._table.is_init():
                raise DeviceError(f"the kp.Manager of device {self.name} has been destroyed")
            yield

    def new_tensor(self, count: int, dtype: Any) -> Any:
        """A device tensor that belongs to the caller."""
        if 4 * count > (most := self._limits.maxStorageBufferRange):
            raise TooLargeError(
                f"cannot allocate {4 * count} bytes on device {self.name}: maxStorageBufferRange is {most}"
            )
        with self._turn():
            try:
                tensor = self.manager.tensor_t(np.zeros(count, dtype))
            except (RuntimeError, MemoryError) as error:
                raise RasterMemoryError(
                    f"device {self.name} has no room for {4 * count} bytes: {error}"
                ) from None
        block_of(tensor).device = self.name
        return tensor

    def allocate(self, nbytes: int) -> Memory:
        count = max(-(-nbytes // 4), 1)
        with self._turn():
            spare = [self._spare.popleft() for _ in range(len(self._spare))]
            tensor = next((spare.pop(k) for k in reversed(range(len(spare))) if len(spare[k]) == count), None)
            while len(spare) > SPARE_TENSORS or 4 * sum(map(len, spare)) > SPARE_BYTES:
                del spare[0]
            self._spare.extend(spare)
            tensor = self.new_tensor(count, np.uint32) if tensor is None else tensor
            allocation = Allocation(tensor, self._spare)
            self._live.add(allocation)
            self._peak = self.usage().peak
            return allocation

    def usage(self) -> Usage:
        with self._turn():
            used, pooled = 4 * sum(len(x.tensor) for x in self._live), 4 * sum(map(len, list(self._spare)))
            return Usage(used, pooled, max(self._peak, used), used + pooled)

    def release_memory(self) -> None:
        with self._lock:
            self._spare.clear()
            self._forget_the_dead()

    def upload(self, address: int, source: Bytes, stream: int = 0) -> None:
        with self._turn():
            tensor, start = tensor_at(address, self.name), address % (1 << NAME_SHIFT)
            if start or len(source) <= 4 * (len(tensor) - 1):  # kp copies only whole tensors
                self._evaluate(kp.OpTensorSyncLocal, [tensor])
            tensor.data().view(np.uint8)[start : start + len(source)] = source
            self._evaluate(kp.OpTensorSyncDevice, [tensor])

    def download(self, destination: Bytes, address: int, stream: int = 0) -> None:
        with self._turn():
            tensor, start = tensor_at(address, self.name), address % (1 << NAME_SHIFT)
            self._evaluate(kp.OpTensorSyncLocal, [tensor])
            destination[:] = tensor.data().view(np.uint8)[start : start + len(destination)]

    def fault_record(self) -> FaultRecord:
        """In Python's own memory, which outlives a manager. Kernels report to the table."""
        words = np.zeros(_FAULT_WORDS, np.int64)
        self._records[words.ctypes.data] = words
        return FaultRecord(words.ctypes.data, words)

    def load(self, kernel: Kernel) -> Launcher:
        bound, most = bindings(kernel.reads + kernel.writes), self._limits.maxPerStageDescriptorStorageBuffers
        if len(bound) > most or _FAULT_WORDS + len(kernel.words) + len(bound) > TABLE_WORDS:
            raise UnsupportedError(
                f"a kernel needs {len(bound)} buffers and {len(kernel.words)} arguments, but device "
                f"{self.name} has a maxPerStageDescriptorStorageBuffers of {most} and {TABLE_WORDS} words"
            )
        grid = fold_groups(kernel.groups, *list(self._limits.maxComputeWorkGroupCount)[:2])
        return partial(self._dispatch, kernel, shaders.spirv(kernel.source), (*grid, 1))

    def _dispatch(
        self, kernel: Kernel, spirv: bytes, grid: tuple[int, ...], slots: list[int], stream: int
    ) -> None:
        record, slots = slots[FAULTS], slots.copy()
        slots[FAULTS] = block_of(self._table).address
        addresses = [word.value(slots) for word in bindings(kernel.reads + kernel.writes)]
        words = [0] * _FAULT_WORDS + [word.value(slots) for word in kernel.words]
        with self._turn():
            tensors = [tensor_at(address, self.name) for address in addresses]
            self._check_ranges(tensors)
            table = self._table.data()
            table.view(np.uint64)[: len(words)] = words
            table[2 * len(words) :][: len(addresses)] = [address >> NAME_SHIFT for address in addresses]
            self._evaluate(partial(self._kernel_on, spirv, grid), tensors, key=(spirv, grid))
            if (fault := table.view(np.int64)[:_FAULT_WORDS])[0]:
                self._records[record][:] = fault

    def _check_ranges(self, tensors: list[Any]) -> None:
        if (largest := 4 * max(map(len, tensors))) > (most := self._limits.maxStorageBufferRange):
            raise UnsupportedError(
                f"a kp tensor has {largest} bytes, but maxStorageBufferRange of device {self.name} is {most}"
            )

    def _kernel_on(self, spirv: bytes, grid: tuple[int, ...], tensors: list[Any]) -> Any:
        return kp.OpAlgoDispatch(self.manager.algorithm(tensors, spirv, grid, [], []))

    def _evaluate(self, operation: Any, tensors: list[Any], key: Any = None) -> None:
        """Run `operation(tensors)` and wait. Its sequence is kept, since kp cannot record one afresh."""
        key = (key or operation, *(block_of(tensor).number for tensor in tensors))
        try:
            if key not in self._sequences:
                self._forget_the_dead()
                self._sequences[key] = self.manager.sequence().record(operation(tensors))
            self._sequences.move_to_end(key)
            self._sequences[key].eval()
        except RuntimeError as error:
            raise DeviceError(f"kp failed on device {self.name}: {error}") from None

    def _forget_the_dead(self) -> None:
        """A sequence holds on to the memory of its tensors."""
        for age, key in enumerate(reversed(list(self._sequences))):
            if age >= CACHED_SEQUENCES or not all(map(is_alive, key[1:])):
                del self._sequences[key]

    def precompile(self, source: str) -> None:
        shaders.spirv(source)

    def flush(self) -> None:
        pass

    def synchronize(self) -> None:
        pass
