"""What the CUDA device says to the driver, checked without a GPU. Kernels are recorded and not run."""

import ctypes
import itertools
import sys
import threading
from collections import defaultdict, deque
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from long_run import assert_changing_shapes_leave_everything_flat

import raster as rs
from raster.codegen.kernel import FAULTS, FIRST_ARGUMENT, ITERATION, PART, ZERO, Kernel, Word
from raster.devices import disk, registry
from raster.devices.cuda import cards, driver, handles, nvrtc, replay
from raster.devices.cuda.replay import REPEATS
from raster.devices.stages import Stage
from raster.runtime import dlpack, faults, frameworks, transfer

A, B = FIRST_ARGUMENT, FIRST_ARGUMENT + 1
CONTEXT, FUNCTION = 0x7F00_0000_0010, 0x7F00_0000_0020  # past 32 bits, as real handles are
SIDE, OTHER = 0x7F00_0000_0030, 0x7F00_0000_0040


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.c_uint64),
        ("attribute_count", ctypes.c_uint),
    )


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_uint64),
        *LaunchConfig._fields_[:3],
        ("parameters", ctypes.c_uint64),
        ("unused", ctypes.c_uint64 * 3),
    )


class Driver:
    """Its functions are called through the C ABI, so that a handle passed as a 32-bit int is noticed."""

    def __init__(self):
        self.log, self.launches, self.failure, self.capturing = [], [], 0, None
        self.contexts, self.page = defaultdict(list), np.ones(4096, np.uint8)
        self.blocks = {}
        self.attributes = attributes = {95: 1, 1: 1024, 8: 48 << 10, 16: 132, 75: 9, 76: 0, 97: 227 << 10}
        for name, value in {"cuDriverGetVersion": 13000, "cuDeviceGetCount": 1, "cuDeviceGet": 0}.items():
            self.offer(name, 1, lambda out, value=value: self.put(out, value, ctypes.c_int))
        self.offer("cuDeviceGetAttribute", 2, lambda out, n: self.put(out, attributes[n & 255], ctypes.c_int))
        for name, value in {
            "cuDevicePrimaryCtxRetain": CONTEXT,
            "cuDeviceTotalMem_v2": 80 << 30,
            "cuMemHostAlloc": self.page.ctypes.data,
            "cuEventCreate": 1,
            "cuModuleGetFunction": FUNCTION,
        }.items():
            self.offer(name, 1, lambda out, value=value: self.put(out, value))
        self.offer("cuMemHostGetDevicePointer_v2", 2, self.put)
        self.offer("cuPointerGetAttribute", 1, lambda out: self.put(out, 0, ctypes.c_int))
        self.offer("cuGetErrorName", 0, lambda: 1)
        self.offer("cuCtxPushCurrent_v2", 1, lambda context: self.stack.append(context))
        self.offer("cuCtxPopCurrent_v2", 1, lambda out: self.put(out, self.stack.pop()))
        self.offer("cuStreamIsCapturing", 2, lambda s, out: self.put(out, s == self.capturing, ctypes.c_int))
        self.offer("cuEventRecord", 2, lambda event, stream: self.note("record", stream))
        self.offer("cuStreamWaitEvent", 1, lambda stream: self.note("follow", stream))
        for name in "cuEventDestroy_v2", "cuThreadExchangeStreamCaptureMode":
            self.offer(name, 0, lambda: 0)
        self.alive, self.numbers = {}, itertools.count(0x7F00_0001_0000)  # modules and graphs, by handle
        self.offer("cuModuleLoadData", 1, lambda out: self.make(out, "module"))
        self.offer("cuGraphCreate", 1, lambda out: self.make(out, {}))
        self.offer("cuGraphAddKernelNode_v2", 5, self.add_node)
        self.offer(
            "cuGraphInstantiateWithFlags", 2, lambda out, graph: self.make(out, dict(self.alive[graph]))
        )
        self.offer("cuGraphExecKernelNodeSetParams_v2", 3, self.update_node)
        self.offer("cuGraphLaunch", 2, self.replay)
        for name in "cuGraphDestroy", "cuGraphExecDestroy", "cuModuleUnload":
            self.offer(name, 1, self.alive.__delitem__)
        self.offer("cuStreamSynchronize", 1, lambda stream: self.note("wait", stream))
        self.offer("cuCtxSynchronize", 0, lambda: self.note("wait", "all"))
        self.offer("cuMemcpyHtoDAsync_v2", 4, self.copy)
        self.offer("cuMemcpyDtoHAsync_v2", 4, self.copy)
        self.offer("cuMemAlloc_v2", 2, self.allocate)
        self.offer("cuMemFree_v2", 1, self.blocks.__delitem__)
        self.offer("cuCtxGetCurrent", 1, lambda out: self.put(out, self.stack[-1] if self.stack else 0))
        self.offer("cuCtxSetCurrent", 1, lambda context: self.stack.append(context))
        self.offer("cuLaunchKernelEx", 4, self.launch)

    @property
    def stack(self):
        return self.contexts[threading.get_ident()]

    def offer(self, name, count, function):
        callback = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * count)(lambda *a: function(*a) or 0)
        untyped = ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int))
        untyped.argtypes, untyped.callback = None, callback
        setattr(self, name, untyped)

    def put(self, address, value, kind=ctypes.c_uint64):
        kind.from_address(address).value = value

    def note(self, *entry):
        self.log.append(entry)
        return 0 if self.stack[-1:] == [CONTEXT] else 201

    def copy(self, destination, source, nbytes, stream):
        ctypes.memmove(destination, source, nbytes)
        return self.note("copy", stream)

    def launch(self, config, function, parameters, extra):
        if self.stack[-1:] != [CONTEXT] or self.failure:
            return self.failure or 201
        config = LaunchConfig.from_address(config)
        words = self.words(parameters)
        rest = (config.shared, config.attributes, config.attribute_count, extra)
        self.launches.append((function, list(config.grid), list(config.block), rest, words))
        self.log.append(("launch", config.stream))

    def allocate(self, out, nbytes):
        if nbytes + sum(map(len, self.blocks.values())) > 1 << 30:
            return driver.OUT_OF_MEMORY
        block = np.empty(nbytes, np.uint8)
        self.blocks[block.ctypes.data] = block
        self.put(out, block.ctypes.data)

    def words(self, parameters):
        return list((ctypes.c_uint64 * self.word_count).from_address(self.get(parameters)))

    def get(self, address):
        return ctypes.c_uint64.from_address(address).value

    def make(self, out, contents):
        self.put(out, handle := next(self.numbers))
        self.alive[handle] = contents

    def node(self, address):
        node = KernelNode.from_address(address)
        rest = (node.shared, *node.unused)
        return node.function, list(node.grid), list(node.block), rest, self.words(node.parameters)

    def add_node(self, out, graph, after, count, address):
        nodes = self.alive[graph]
        if [self.get(after) for _ in range(count)] != list(nodes)[-1:]:  # a chain
            return 1
        self.put(out, handle := next(self.numbers))
        nodes[handle] = self.node(address)

    def update_node(self, graph, handle, address):
        self.alive[graph][handle] = self.node(address)
        return self.note("update")

    def replay(self, graph, stream):
        if self.stack[-1:] != [CONTEXT] or stream == self.capturing:
            return 201
        self.launches += self.alive[graph].values()
        self.log.append(("replay", stream))


def fake_cupy():
    def alloc(nbytes):
        if nbytes > 1 << 30:
            raise MemoryError
        block = np.zeros(nbytes + 256, np.uint8)
        return SimpleNamespace(ptr=block.ctypes.data + -block.ctypes.data % 256, device_id=0, block=block)

    class ndarray:
        def __init__(self, shape, dtype):
            like = np.empty(shape, dtype)
            self.shape, self.strides, self.dtype, self.data = (
                shape,
                like.strides,
                like.dtype,
                alloc(like.nbytes),
            )

    stream = SimpleNamespace(ptr=0)
    cuda = SimpleNamespace(
        alloc=alloc,
        get_current_stream=lambda index: stream,
        Device=nullcontext,
        runtime=SimpleNamespace(getDeviceCount=lambda: 1),
    )
    return SimpleNamespace(ndarray=ndarray, cuda=cuda, stream=stream)


@pytest.fixture
def mock(monkeypatch):
    if "cuda" in rs.devices():
        pytest.skip("test_cuda.py asks the real driver")
    fake = Driver()
    fake.cupy = fake_cupy()
    monkeypatch.setitem(sys.modules, "cupy", fake.cupy)
    monkeypatch.setattr(driver, "library", lambda: fake)
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    monkeypatch.setattr(nvrtc, "architectures", lambda: [90])
    monkeypatch.setenv("RASTER_CACHE_MB", "0")  # no real card may find these cubins
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda source, arch: source.encode())
    monkeypatch.setattr(registry, "_opened", {})
    monkeypatch.setattr(registry, "_started", set())
    monkeypatch.setattr(faults, "_faults", {})
    fake.device = registry.open_device("cuda")
    find = fake.device._function
    fake.device._function = lambda kernel: setattr(fake, "word_count", len(kernel.words)) or find(kernel)
    yield fake
    del sys.modules["raster.devices.cuda.device"]
    frameworks.cupy_kind.cache_clear()
    transfer._copier.cache_clear()


def copier(device="auto"):
    x, y = rs.Buffer("x", 4, "int32"), rs.Buffer("y", 4, "int32")
    return rs.Executor(rs.Region(y.view(), x.view()), device)


def test_compiling_for_an_architecture_plans_for_the_card_that_the_driver_describes(mock):
    assert mock.device.target in cards.relatives(cards.typical("sm_90"))


def test_a_card_from_before_volta_is_refused(mock, monkeypatch):
    monkeypatch.setattr(nvrtc, "architectures", lambda: [61, 70, 90])
    monkeypatch.setattr(registry, "_opened", {})
    mock.attributes |= {75: 6, 76: 1}
    with pytest.raises(rs.UnsupportedError, match=r"is sm_61.*sm_70"):
        registry.open_device("cuda")


def test_a_full_card_is_left_out_of_the_list(mock, monkeypatch):
    monkeypatch.setattr(registry, "_opened", {})
    monkeypatch.setattr(registry, "KINDS", ("cuda",))
    mock.offer("cuDevicePrimaryCtxRetain", 0, lambda: driver.OUT_OF_MEMORY)
    assert rs.devices() == ["reference"]
    with pytest.raises(MemoryError):
        rs.empty(1, device="cuda")


def test_a_launch_packs_its_words_and_borrows_the_context(mock):
    words = (Word(FIRST_ARGUMENT, -8, 4), Word(ZERO, -1), Word(FAULTS), Word(ITERATION), Word(ZERO, 0, -2))
    run = mock.device.load(Kernel("source", words, groups=70_000, threads=256))
    for stack in [], [CONTEXT], [CONTEXT + 1]:
        mock.stack[:] = stack
        run([0, 3, 0, 0, 64, 2**63], SIDE)
        function, grid, block, rest, packed = mock.launches.pop()
        assert (function, grid, block, rest) == (FUNCTION, [70_000, 1, 1], [256, 1, 1], (0, 0, 0, 0))
        assert packed == [2**63 + 4, 2**64 - 1, 64, 3, 2**64 - 6]
        assert (mock.log.pop(), mock.launches, mock.stack) == (("launch", SIDE), [], stack or [CONTEXT])


def test_only_the_same_launch_on_the_default_stream_is_replayed(mock):
    run, slots = mock.device.load(Kernel("source", (Word(FIRST_ARGUMENT),), 1)), [0, 0, 0, 0, 0, 256]
    for _ in range(REPEATS):
        run(slots, 0)
    assert mock.log == [("launch", 0)] * REPEATS
    mock.log.clear()
    mock.stack.clear()
    run(slots, 0)
    run(slots, 0)
    run(slots, SIDE)
    run([*slots[:-1], 512], 0)
    assert mock.log == [("launch", 0), ("replay", 0), ("launch", SIDE), ("launch", 0)]
    assert [launch[-1] for launch in mock.launches[-4:]] == [[256], [256], [256], [512]]


def words_of(stages, slots):
    """What each launch should be given."""
    for kernels, count in stages:
        for iteration, kernel in itertools.product(range(count), kernels):
            for part in range(kernel.parts):
                yield [word.value([0, iteration, part, *slots[3:]]) for word in kernel.words]


def kernel_on(slot, step=0, parts=1):
    return Kernel("source", (Word(slot, -8, step), Word(ITERATION), Word(PART, 7)), 70_000, 64, parts)


@pytest.mark.parametrize("count", [2, 5, 40, 41, 200])
@pytest.mark.parametrize("stream", [0, SIDE])
def test_replays_get_each_calls_arguments(mock, monkeypatch, count, stream):
    monkeypatch.setattr(sys.modules["raster.devices.cuda.device"], "LAUNCHES_IN_A_GRAPH", 32)
    monkeypatch.setattr(replay, "STRETCHES", 6)
    stages = [
        Stage([kernel_on(A)] * 5),
        Stage([kernel_on(A, -4), kernel_on(B, 8, 2)], count),
        Stage([kernel_on(B)]),
    ]
    run = mock.device.load_program(stages)
    for arguments in (256, 512), (256, 512), (256, 2**63), (0, 768), (0, 768):
        mock.launches.clear()
        run(slots := [0] * A + list(arguments), stream)
        assert [launch[-1] for launch in mock.launches] == list(words_of(stages, slots))
        assert {str(launch[:3]) for launch in mock.launches} == {str((FUNCTION, [70_000, 1, 1], [64, 1, 1]))}
    assert ("replay", stream) in mock.log and mock.stack in ([], [CONTEXT])


def test_a_replay_updates_only_the_launches_whose_arguments_changed(mock):
    run = mock.device.load_program([Stage([kernel_on(A)] * 9 + [kernel_on(B)] * 2)])

    def said(stream, b):
        mock.log.clear()
        run([0] * A + [256, b], stream)
        return mock.log

    for stream in 0, SIDE:
        assert said(stream, 512) == [("launch", stream)] * 11
        assert said(stream, 512) == [("replay", stream)]
        assert said(stream, 768) == [("update",)] * 2 + [("replay", stream)]
    mock.capturing = SIDE
    assert said(SIDE, 512) == [("launch", SIDE)] * 11
    mock.capturing = None
    assert said(SIDE, 768) == [("replay", SIDE)]


def test_kernels_and_graphs_are_destroyed_unless_a_callers_graph_holds_them(mock, monkeypatch):
    monkeypatch.setattr(handles, "KEPT_UNASKED", 0)

    def use(number):
        run = mock.device.load_program(
            [Stage([Kernel(f"source {number}", (Word(A),), 1)], number % 2 * 9 + 1)]
        )
        for _ in range(2):
            run([0] * A + [256], SIDE)

    for number in range(30):
        mock.capturing = SIDE if number < 4 else None
        use(number)
        mock.device._compiled.cache_clear()
    mock.device.load(Kernel("another", (), 1))
    assert list(mock.alive.values()) == ["module"] * 5


def test_failures_are_raised(mock):
    mock.failure = 700
    with pytest.raises(rs.RasterError, match=r"cuLaunchKernelEx.*700"):
        mock.device.load(Kernel("source", (), 1))([0] * 5, 0)
    with pytest.raises(MemoryError, match=str(2**31)) as caught:
        mock.device.allocate(2**31)
    assert isinstance(caught.value, rs.RasterError) and mock.stack == [CONTEXT]


def test_a_call_on_a_side_stream_only_launches(mock):
    run, x, y = copier(), mock.cupy.ndarray((4,), "int32"), mock.cupy.ndarray((4,), "int32")
    for mock.cupy.stream.ptr in SIDE, OTHER, 0:
        run(x=x, y=y)
        assert {x.data.ptr, y.data.ptr} <= set(mock.launches[-1][-1])
    assert mock.log == [("launch", SIDE), ("launch", OTHER), ("launch", 0)]


def test_a_tensor_is_ordered_against_a_side_stream_except_in_a_capture(mock):
    run, x, y = copier(), rs.empty(4, "int32", device="cuda"), mock.cupy.ndarray((4,), "int32")
    mock.cupy.stream.ptr = SIDE
    run(x=x, y=y)
    assert mock.log == [("record", 0), ("follow", SIDE), ("launch", SIDE), ("record", SIDE), ("follow", 0)]
    mock.log.clear()
    mock.capturing = SIDE
    run(x=x, y=y)
    assert mock.log == [("launch", SIDE)]


def test_host_arrays_travel_on_the_calls_stream(mock):
    mock.cupy.stream.ptr = SIDE
    copier()(x=mock.cupy.ndarray((4,), "int32"), y=np.zeros(4, np.int32))
    assert mock.log[:3] == [("launch", SIDE), ("copy", SIDE), ("wait", SIDE)]
    assert rs.to_device(np.int32([1, 2]), "cuda").numpy().tolist() == [1, 2]


def test_dlpack_names_streams_as_the_standard_does(mock):
    tensor, asked = rs.empty(4, "int32", device="cuda"), []

    class Producer:
        __dlpack_device__ = tensor.__dlpack_device__

        def __dlpack__(self, stream, max_version):
            asked.append(stream)
            return tensor.__dlpack__(stream=stream, max_version=max_version)

    copier()(x=Producer(), y=rs.empty(4, "int32", device="cuda"))
    assert set(asked) == {1} and tensor.address in mock.launches[0][-1]
    assert mock.log == [("launch", 0), ("wait", 0)]
    capsule = tensor.__dlpack__(stream=SIDE)
    assert mock.log[2:] == [("record", 0), ("follow", SIDE)]
    assert dlpack._contents(capsule)[0].device_type == dlpack.CUDA


@pytest.mark.parametrize("stream", [SIDE, -1])
def test_memory_lent_to_another_stream_is_reused_only_after_a_wait(mock, stream):
    def lend_and_drop(nbytes):
        tensor = rs.empty(nbytes, "uint8", device="cuda")
        tensor[1:].__dlpack__(stream=stream)
        return tensor.address

    assert lend_and_drop(256) != lend_and_drop(256) and ("wait", "all") not in mock.log
    assert lend_and_drop(8 << 20) == lend_and_drop(8 << 20) and mock.log.count(("wait", "all")) == 2
    assert rs.memory("cuda").used == 0
    rs.release_memory("cuda")
    assert not mock.blocks and mock.log.count(("wait", "all")) == 3


@pytest.mark.parametrize("stream", [-2, 2**64, "default", 1.5])
def test_what_is_no_stream_never_reaches_the_driver(mock, stream):
    with pytest.raises(ValueError, match="stream"):
        rs.empty(4, device="cuda").__dlpack__(stream=stream)
    assert not mock.log


def test_the_first_launch_is_not_refused(mock):
    mock.device.load(Kernel("source", (), 1))
    assert mock.stack == [CONTEXT]


def test_the_cuda_array_interface_waits_for_its_producer(mock):
    memory = mock.cupy.cuda.alloc(16)
    interface = {"version": 3, "shape": (4,), "typestr": "<i4", "data": (memory.ptr, True), "stream": SIDE}
    x = SimpleNamespace(__cuda_array_interface__=interface)
    copier()(x=x, y=rs.empty(4, "int32", device="cuda"))
    assert mock.log[-4:] == [("record", SIDE), ("follow", 0), ("launch", 0), ("wait", 0)]
    with pytest.raises(ValueError, match="read-only"):
        copier()(x=x, y=x)


def test_two_gpus_in_one_call_are_refused(mock, vulkan):
    with pytest.raises(ValueError, match=r"'x' is on 'cuda' but .*'y' is on 'vulkan'"):
        copier()(
            x=mock.cupy.ndarray((4,), "int32"), y=rs.Tensor("vulkan", None, 256, (4,), (1,), np.dtype("i4"))
        )


def test_a_compile_error_carries_the_compilers_log(nvrtc):
    with pytest.raises(rs.RasterError, match="undeclared_name"):
        nvrtc("__global__ void raster_kernel() { undeclared_name; }", "sm_80")


def test_a_cached_cubin_that_the_driver_refuses_is_compiled_again(mock, monkeypatch):
    load, loaded = mock.device._load_cubin, []

    def picky(cubin, shared_bytes):
        loaded.append(cubin)
        if cubin == b"stale":
            raise rs.errors.DeviceError("refused")
        return load(cubin, shared_bytes)

    monkeypatch.setattr(disk, "read", lambda *_, **__: b"stale")
    monkeypatch.setattr(mock.device, "_load_cubin", picky)
    mock.device.load(Kernel("source", (), 1))
    assert loaded == [b"stale", b"source"]


def test_a_transfer_borrows_the_context_only_if_it_must(mock):
    values, pushed = np.arange(6, dtype=np.int16).reshape(2, 3), []
    rs.to_device(values, "cuda").numpy()
    mock.offer("cuCtxPushCurrent_v2", 1, lambda context: pushed.append(context) or mock.stack.append(context))
    for stack, pushes in ([], 2), ([CONTEXT + 1], 2), ([CONTEXT], 0):
        mock.stack[:], mock.log[:], pushed[:] = stack, [], []
        assert np.array_equal(rs.to_device(values, "cuda").numpy(), values)
        assert (mock.log, len(pushed), mock.stack) == ([("copy", 0), ("wait", 0)] * 2, pushes, stack)


def test_changing_shapes_leave_everything_flat(mock, monkeypatch):
    mock.log = mock.launches = deque(maxlen=0)  # the mock's own records would grow
    mock.words = lambda parameters: []
    assert_changing_shapes_leave_everything_flat("cuda", monkeypatch)
