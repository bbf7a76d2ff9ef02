"""The arrays of PyTorch, CuPy, JAX, and whatever else offers DLPack or the CUDA array interface."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from raster.devices.registry import numbered, open_device, split_name
from raster.errors import RasterTypeError, RasterValueError, UnsupportedError
from raster.ir.dtypes import FLOAT64, INT64, NAMES, SPELLINGS, UINT64, DType, named
from raster.runtime import dlpack
from raster.runtime.kinds import TENSOR, Kind, supported_dtype
from raster.runtime.operands import Operand, Shape, dense_strides

_NO_X64 = (
    "because JAX has 64-bit dtypes turned off; cast the result, pass Tensors from rs.to_device, "
    'or call jax.config.update("jax_enable_x64", True)'
)


class TorchKind(Kind):
    """Attributes are read directly, at a fortieth of DLPack's cost."""

    address = "{}.data_ptr()"
    facts = (
        "{}.shape",
        "{}.stride()",
        "{}.dtype",
        "{}.device",
        "{}.is_neg()",
        "({}.requires_grad and {kind}.torch.is_grad_enabled())",
    )
    # The C++ guard aborts the process on a tensor that has no sizes or strides.
    quick_test_needs = "{0}.layout is {kind}.strided and not {0}.is_nested"
    has_streams = True

    def __init__(self) -> None:
        self.torch = torch = sys.modules["torch"]
        self.strided = torch.strided
        self.spellings = {getattr(torch, name): name for name in SPELLINGS if hasattr(torch, name)}
        self.on_write = torch.autograd.graph.increment_version  # so that backward notices a changed input
        self.out_of_memory = (RuntimeError,)  # OutOfMemoryError on a GPU, but a plain one on the host

    def read(self, array: Any, label: str) -> Operand:
        self._check(array, label)
        dtype = named(self.spellings[array.dtype])
        try:
            address = array.data_ptr()
        except RuntimeError:
            address = 0
        if not address and array.numel():
            raise RasterTypeError(f"{label} is a tensor with no memory of its own")
        device = numbered("cuda", array.device.index) if array.is_cuda else "cpu"
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        return Operand(device, address, tuple(array.shape), strides, dtype, array, self)

    def _check(self, array: Any, label: str) -> None:
        if array.layout != self.strided or array.is_nested:
            layout = "nested" if array.is_nested else array.layout
            raise RasterTypeError(f"{label} is a {layout} tensor; pass a dense one")
        if array.is_meta:
            raise RasterTypeError(f"{label} is a meta tensor, which has no data")
        if array.device.type not in ("cpu", "cuda") or (array.is_cuda and self.torch.version.hip):
            raise UnsupportedError(f"{label} is on PyTorch's {array.device}, which is not the CPU or CUDA")
        if array.dtype not in self.spellings:
            raise RasterTypeError(f"{label} has the unsupported dtype {array.dtype}")
        if array.requires_grad and self.torch.is_grad_enabled():
            raise RasterValueError(
                f"{label} requires gradients, which raster does not record; "
                "pass .detach() or call under torch.no_grad()"
            )
        if array.is_neg():
            raise RasterValueError(f"{label} has PyTorch's negative bit set; pass .resolve_neg()")

    def quick_test(self, arrays: list[Any]) -> Callable[..., bool] | None:
        """torch.compile's guard compares type, device, dtype, dispatch keys, shape and strides in C++."""
        try:
            test = self.torch._C._dynamo.guards.TensorGuards(
                *arrays,
                dynamic_dims_sizes=[list(array.shape) for array in arrays],
                dynamic_dims_strides=[list(array.stride()) for array in arrays],
            ).check
        except (AttributeError, TypeError):  # it is private, and may change
            return None
        if any(array.requires_grad for array in arrays):
            return lambda *arrays: not self.torch.is_grad_enabled() and test(*arrays)
        return test

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        torch, (kind, index) = self.torch, split_name(device)
        element = getattr(torch, NAMES[dtype])
        if kind != "cuda":
            return partial(torch.empty, shape, dtype=element, device=torch.device("cpu"))
        # What torch.compile's own code calls. It skips the dispatcher, and allocates on the current device.
        direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        if direct and torch.cuda.device_count() == 1:
            return partial(direct, shape, dense_strides(shape), element)
        return partial(torch.empty, shape, dtype=element, device=torch.device("cuda", index))

    def stream_getter(self, device: str) -> Callable[[], int]:
        index = split_name(device)[1]
        if direct := getattr(self.torch._C, "_cuda_getCurrentRawStream", None):
            return partial(direct, index)
        return lambda: self.torch.cuda.current_stream(index).cuda_stream

    def view(self, array: Any, view: Operand) -> Any:
        itemsize = view.dtype.itemsize
        if not view.size:
            return array.new_empty(view.shape)
        axes = zip(view.shape, view.strides, strict=True)
        strides = [stride // itemsize if size > 1 else 1 for size, stride in axes]
        if min(strides, default=0) < 0:
            return None
        offset = array.storage_offset() + (view.address - array.data_ptr()) // itemsize
        return array.as_strided(view.shape, strides, offset)


class CuPyKind(Kind):
    address = "{}.data.ptr"
    facts = ("{}.shape", "{}.strides", "{}.dtype", "{}.data.device_id")
    has_streams = True

    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]
        self.out_of_memory = (MemoryError,)

    def read(self, array: Any, label: str) -> Operand:
        device, dtype = numbered("cuda", array.data.device_id), supported_dtype(array.dtype, label)
        return Operand(device, array.data.ptr, array.shape, array.strides, dtype, array, self)

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        make = self._constructor(shape, dtype)
        if self.cupy.cuda.runtime.getDeviceCount() == 1:
            return make
        index = split_name(device)[1]

        def make_on_device() -> Any:
            with self.cupy.cuda.Device(index):
                return make()

        return make_on_device

    def _constructor(self, shape: Shape, dtype: DType) -> Callable[[], Any]:
        """`cupy.ndarray(shape, dtype)`, without the wrappers that are a third of its cost."""
        ndarray = self.cupy.ndarray
        if not hasattr(ndarray, "_init"):
            return partial(ndarray, shape, dtype)
        new, initialise = ndarray.__base__.__new__, ndarray._init

        def make() -> Any:
            array = new(ndarray)
            initialise(array, shape, dtype)
            return array

        return make

    def stream_getter(self, device: str) -> Callable[[], int]:
        current, index = self.cupy.cuda.get_current_stream, split_name(device)[1]
        return lambda: current(index).ptr

    def view(self, array: Any, view: Operand) -> Any:
        with array.device:
            start = array.data + (view.address - array.data.ptr) if view.size else array.data
            return self.cupy.ndarray(view.shape, view.dtype, start, view.strides)


class ForeignKind(Kind):
    """Borrowed for one call. Its producer cannot hold the memory back for queued work, so such calls wait."""

    facts = ("{kind}.geometry({})",)

    def geometry(self, array: Any) -> tuple[Any, ...]:
        operand = self.read(array, "an argument")
        return operand.device, operand.dtype, operand.shape, operand.strides, operand.frozen

    def read(self, array: Any, label: str) -> Operand:
        borrow = dlpack.borrow if hasattr(array, "__dlpack__") else _borrow_cuda_array
        return borrow(array, label)._replace(kind=self)

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        return TENSOR.allocator(shape, dtype, device)

    def adopt(self, result: Any, like: Any) -> Any:
        """An array that names no namespace gives us no way to make its like, so it gets a Tensor."""
        namespace = getattr(like, "__array_namespace__", None)
        return namespace().from_dlpack(result) if namespace else result

    def view(self, array: Any, view: Operand) -> Any:
        shareable = view.frozen is None and view.aligned and not hasattr(array, "__array_namespace__")
        return TENSOR.view(array, view) if shareable else None


class JaxKind(ForeignKind):
    def read(self, array: Any, label: str) -> Operand:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise RasterTypeError(
                f"{label} is being traced by JAX and has no data; call raster outside jax.jit"
            )
        if array.is_deleted():
            raise RasterValueError(f"{label} is a JAX array that has been deleted or donated")
        if isinstance(array.dtype, np.dtype):
            supported_dtype(array.dtype, label)
        return super().read(array, label)._replace(frozen="a JAX array, which is immutable")

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        allocate = super().allocator(shape, dtype, device)

        def allocate_float64() -> Any:
            if _in_jax(dtype) != dtype:  # asked at each call, since the setting can change
                raise RasterTypeError(f"a float64 result would be rounded to float32, {_NO_X64}")
            return allocate()

        return allocate_float64 if dtype == FLOAT64 else allocate

    def adopt(self, result: Any, like: Any) -> Any:
        """Without x64, JAX cuts integers to 32 bits. That suits an argmax or a sum only if it fits."""
        if result.dtype in (INT64, UINT64) and (narrow := _in_jax(result.dtype)) != result.dtype:
            values, limits = np.asarray(result), np.iinfo(narrow)
            for value in int(values.min(initial=0)), int(values.max(initial=0)):
                if not limits.min <= value <= limits.max:
                    raise RasterValueError(f"a result holds {value}, which does not fit {narrow}, {_NO_X64}")
        return super().adopt(result, like)


def _in_jax(dtype: DType) -> DType:
    return np.dtype(sys.modules["jax"].dtypes.canonicalize_dtype(dtype))


def _borrow_cuda_array(array: Any, label: str) -> Operand:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise RasterTypeError(f"{label} is a masked array, whose mask would be lost")
    dtype, shape = supported_dtype(np.dtype(interface["typestr"]), label), tuple(interface["shape"])
    address, read_only = interface["data"]
    first: Any = open_device("cuda")
    device: Any = open_device(numbered("cuda", first.index_of(address))) if address else first
    if interface.get("stream") not in (None, dlpack.LEGACY_STREAM):
        device.order(interface["stream"], 0)
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    return Operand(
        device.name, address, shape, strides, dtype, array, None, "read-only" if read_only else None
    )


FOREIGN, JAX = ForeignKind(), JaxKind()
torch_kind, cupy_kind = cache(TorchKind), cache(CuPyKind)
