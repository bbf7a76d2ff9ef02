"""One NVIDIA GPU, in the primary context that CuPy, PyTorch and JAX use too."""

import ctypes
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_size_t, c_uint64, c_void_p
from functools import cached_property, lru_cache, partial

import numpy as np

from raster.codegen.kernel import Kernel
from raster.devices import disk
from raster.devices.base import Bytes, Device, FaultRecord, Launcher, Memory, Step, Usage, address_of
from raster.devices.cuda import cublas, driver, nvrtc
from raster.devices.cuda.graphs import Stretch
from raster.devices.cuda.handles import Function, Handles
from raster.devices.cuda.launch import launcher
from raster.devices.cuda.memory import Imported, Slab
from raster.devices.cuda.replay import LAUNCHES_IN_A_GRAPH, WORDS_IN_A_GRAPH, Recording, replaying
from raster.devices.cuda.tensor_maps import with_tensor_maps
from raster.devices.cuda.timer import time_steps
from raster.devices.pool import Pool
from raster.devices.stages import Stage
from raster.errors import DeviceError, RasterValueError, UnsupportedError
from raster.plan.facts import Target
from raster.plan.persistent.choices import COOPERATIVE
from raster.plan.products.cublas import FEATURE

# CUdevice_attribute
_MAX_THREADS, _SHARED_BYTES, _PROCESSORS, _MAJOR, _MINOR = 1, 8, 16, 75, 76
_COOPERATIVE_LAUNCH = 95
_MOST_SHARED_BYTES = 97  # CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
_POINTER_DEVICE = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
_NO_TIMING = 2  # CU_EVENT_DISABLE_TIMING
_PORTABLE_AND_MAPPED = 3  # CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
_OLDEST_CARD = 70  # from which kernels can have __grid_constant__ arguments and ordered loads and stores
_PAGE = 4096
_MANY_KERNELS, _COMPILERS = 4, 8
KEPT_KERNELS = 1024  # besides those that a plan or a caller's graph holds


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}" if index else "cuda"
        self._device = driver.query("cuDeviceGet", c_int, index)
        self._capability = 10 * self._attribute(_MAJOR) + self._attribute(_MINOR)
        if self._capability < _OLDEST_CARD:
            raise UnsupportedError(
                f"{self.name!r} is sm_{self._capability}, and raster needs sm_{_OLDEST_CARD} or later; "
                "'vulkan' may run on this card"
            )
        # Precompiled kernels need no compiler.
        self._compiles = nvrtc.installed() or not disk.holds_precompiled("cubin")
        self._check_libraries()
        self.context = c_void_p(driver.query("cuDevicePrimaryCtxRetain", c_void_p, self._device))
        self._memory = driver.query("cuDeviceTotalMem_v2", c_size_t, self._device)
        self._alone = driver.query("cuDeviceGetCount", c_int) == 1
        new_slab = partial(Slab, self.context)
        self.pool = Pool(self.name, self._memory, self._memory, new_slab, self._drain, self.synchronize)
        self._free_records: list[FaultRecord] = []
        self._handles = Handles()
        self._compiled = lru_cache(KEPT_KERNELS)(self._compile)
        release = nvrtc.version() if self._compiles else (driver.version() // 1000, 1)
        long_parameters = driver.version() >= 12010 and release >= (12, 1)
        optional = {FEATURE: cublas.installed(release[0]), COOPERATIVE: self._attribute(_COOPERATIVE_LAUNCH)}
        self.target = Target(
            "cuda",
            processors=self._attribute(_PROCESSORS),
            max_threads=self._attribute(_MAX_THREADS),
            shared_bytes=self._attribute(_SHARED_BYTES),
            max_words=4000 if long_parameters else 500,
            features=Target.features | {name for name, present in optional.items() if present},
            capability=self._capability,
            most_shared_bytes=self._attribute(_MOST_SHARED_BYTES),
        )

    def _attribute(self, attribute: int) -> int:
        return driver.query("cuDeviceGetAttribute", c_int, attribute, self._device)

    def _check_libraries(self) -> None:
        if self._compiles and (
            self._capability not in nvrtc.architectures() or nvrtc.version()[0] > driver.version() // 1000
        ):
            raise UnsupportedError(
                f"NVRTC {nvrtc.version()[0]} cannot compile for sm_{self._capability} on a CUDA "
                f"{driver.version() // 1000} driver; {nvrtc.INSTALL}"
            )

    def describe(self) -> dict[str, str]:
        model = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", model, len(model), self._device)
        major, minor = divmod(driver.version(), 1000)
        return {
            "model": model.value.decode(errors="replace"),
            "architecture": f"sm_{self._capability}",
            "driver": f"CUDA {major}.{minor // 10}",
            "compiler": "NVRTC " + ".".join(map(str, nvrtc.version())) if self._compiles else "none",
            "memory": f"{self._memory / 2**30:.1f} GiB",
            "multiprocessors": str(self.target.processors),
            "threads per block": str(self.target.max_threads),
            "shared memory per block": f"{self.target.shared_bytes >> 10} KiB",
        }

    def total_memory(self) -> int:
        return self._memory

    def allocate(self, nbytes: int) -> Memory:
        """It belongs to the default stream."""
        return self.pool.allocate(nbytes)

    def usage(self) -> Usage:
        return self.pool.usage()

    def release_memory(self) -> None:
        self.pool.release()
        with driver.current(self.context):
            self._handles.destroy_dropped()

    @cached_property
    def card(self) -> bytes:
        """The UUID of the hardware."""
        uuid = ctypes.create_string_buffer(16)
        driver.call("cuDeviceGetUuid_v2", uuid, self._device)
        return uuid.raw

    def import_memory(self, descriptor: int, size: int) -> Imported:
        return Imported(self.context, descriptor, size)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        """Within the card, after the default stream's work, and wait."""
        self._copy("cuMemcpyDtoDAsync_v2", destination, source, nbytes, 0)

    def upload(self, address: int, source: Bytes, stream: int = 0) -> None:
        self._copy("cuMemcpyHtoDAsync_v2", address, address_of(source), source.nbytes, stream)

    def download(self, destination: Bytes, address: int, stream: int = 0) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", address_of(destination), address, destination.nbytes, stream)

    def _copy(self, function: str, destination: int, source: int, nbytes: int, stream: int) -> None:
        # Uploads wait too: the caller's memory may be pinned, and then the driver reads it later.
        cuda, queue = driver.library(), c_void_p(stream)
        with driver.current(self.context):
            if nbytes:
                copy = getattr(cuda, function)
                driver.check(copy(c_uint64(destination), c_uint64(source), c_size_t(nbytes), queue), function)
            driver.check(cuda.cuStreamSynchronize(queue), "cuStreamSynchronize")

    def fault_record(self) -> FaultRecord:
        """Records are cut from pinned pages that are never freed, since freeing one waits for the device."""
        try:
            return self._free_records.pop()
        except IndexError:
            pass
        with driver.current(self.context), driver.relaxed():
            host = driver.query("cuMemHostAlloc", c_void_p, c_size_t(_PAGE), _PORTABLE_AND_MAPPED)
            address = driver.query("cuMemHostGetDevicePointer_v2", c_uint64, c_void_p(host), 0)
        page = np.frombuffer(memoryview((ctypes.c_char * _PAGE).from_address(host)), np.int64).reshape(-1, 2)
        page[:] = 0
        first, *rest = (FaultRecord(address + 16 * i, words) for i, words in enumerate(page))
        self._free_records += rest
        return first

    def load(self, kernel: Kernel) -> Launcher:
        if kernel.library_call:
            return cublas.launcher(kernel.library_call, kernel.words, self.context)
        run = launcher(kernel, self._function(kernel), self.context)
        if kernel.tensor_maps:
            run = with_tensor_maps(run, kernel.tensor_maps, self.context)
        # A kernel that fills the card hides the host's cost, and one that steps never repeats its arguments.
        small = kernel.groups <= self.target.processors and not any(word.step for word in kernel.words)
        if small and self._alone and kernel.parts == 1 and not kernel.cooperative:
            return replaying(run, partial(self._stretch, [Stage([kernel])]), self.context)
        return run

    def load_program(self, stages: Sequence[Stage]) -> Launcher:
        """NVRTC releases the GIL, so the kernels of a long program are compiled side by side."""
        kernels = {x.source: x for stage in stages for x in stage.kernels if not x.library_call}
        if len(kernels) >= _MANY_KERNELS:
            with ThreadPoolExecutor(min(_COMPILERS, os.cpu_count() or 1), "raster-nvrtc") as pool:
                list(pool.map(self._function, kernels.values()))
        return super().load_program(stages)

    def share_of_recording(self, kernel: Kernel) -> float:
        # A graph could not give a library new arrays, and its nodes are built without attributes.
        if kernel.library_call or kernel.cooperative:
            return math.inf
        return max(1 / LAUNCHES_IN_A_GRAPH, len(kernel.words) / WORDS_IN_A_GRAPH)

    def record(self, stages: Sequence[Stage]) -> Launcher:
        return Recording(self._stretch(stages))

    def _stretch(self, stages: Sequence[Stage]) -> Stretch:
        return Stretch(stages, self._function, self.context, self._handles)

    def _function(self, kernel: Kernel) -> Function:
        return self._compiled(kernel.source, kernel.dynamic_shared_bytes)

    def _compile(self, source: str, shared_bytes: int) -> Function:
        cubin = nvrtc.cubin(source, self._capability)
        try:
            return self._load_cubin(cubin, shared_bytes)
        except DeviceError:  # a stale entry, as when it was precompiled for a newer driver
            if not self._compiles:
                raise
            return self._load_cubin(nvrtc.cubin(source, self._capability, fresh=True), shared_bytes)

    def _load_cubin(self, cubin: bytes, shared_bytes: int) -> Function:
        with driver.current(self.context):
            return Function(self.context, self._handles, cubin, shared_bytes)

    def time(self, steps: Sequence[Step]) -> list[float]:
        return time_steps(steps, self.context)

    def flush(self) -> None:
        """Launches need no push."""

    def synchronize(self) -> None:
        with driver.current(self.context):
            driver.call("cuCtxSynchronize")

    def wait(self, stream: int) -> None:
        with driver.current(self.context):
            driver.call("cuStreamSynchronize", c_void_p(stream))

    def _drain(self) -> None:
        """Wait for all work on the pool's memory, without spoiling another thread's capture."""
        with driver.current(self.context), driver.relaxed():
            self.wait(0)

    def order(self, first: int, then: int) -> None:
        """Make what is queued on `then` from now on wait for what `first` already holds.

        A stream that is being captured cannot meet the others; whoever replays the graph orders it.
        """
        with driver.current(self.context):
            if driver.capturing(first) or driver.capturing(then):
                return
            event = c_void_p(driver.query("cuEventCreate", c_void_p, _NO_TIMING))
            try:
                driver.call("cuEventRecord", event, c_void_p(first))
                driver.call("cuStreamWaitEvent", c_void_p(then), event, 0)
            finally:
                driver.call("cuEventDestroy_v2", event)

    def lend(self, memory: object, stream: int | None) -> None:
        """Let another library use our memory on its stream, or on one that it does not name.

        It may drop the array while its work is still queued, and by then the stream may be gone.
        """
        if stream is not None and not (isinstance(stream, int) and 0 <= stream < 2**64):
            raise RasterValueError(f"a CUDA stream is named by its handle, an integer, and not by {stream!r}")
        self.pool.lend(memory)
        if stream is not None:
            self.order(0, stream)

    @staticmethod
    def index_of(address: int) -> int:
        """The number of the GPU that holds this address."""
        return driver.query("cuPointerGetAttribute", c_int, _POINTER_DEVICE, c_uint64(address))
