"""Bare device arrays: memory on one device, with a shape, strides and a dtype."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from raster.devices.cpu import memory as host_memory
from raster.devices.registry import HOSTS, open_device, resolve, split_name
from raster.errors import RasterTypeError, RasterValueError
from raster.ir.dtypes import DType
from raster.runtime import dlpack
from raster.runtime.operands import Operand, Shape, dense_strides

if TYPE_CHECKING:
    from raster.runtime.kinds import Kind


class DeviceArray:
    """On CUDA its memory belongs to the default stream; calls on other streams are ordered against that."""

    __slots__ = ("__weakref__", "_device", "_dtype", "_shape", "_strides", "address", "owner")

    public: ClassVar[type[DeviceArray]]  # the class that users are handed; the notation sets it to Tensor
    # A read-only view has a class of its own, because a call's key holds the class already.
    public_read_only: ClassVar[type[DeviceArray]]
    frozen: ClassVar[str | None] = None  # why it cannot be written
    storage: ClassVar[str] = "buffer"  # how the device holds it, or "image"

    def __init__(
        self,
        device: str,
        owner: Any = None,
        address: int = 0,
        shape: Shape = (),
        strides: Shape = (),
        dtype: DType | None = None,
    ) -> None:
        if dtype is None:
            raise RasterTypeError("a Tensor comes from rs.to_device(values, device), rs.empty or rs.zeros")
        self._device = device
        self.owner = owner  # keeps the memory alive
        self.address = address  # of element 0
        self._shape = shape
        self._strides = strides  # in elements
        self._dtype = dtype

    # Read-only, since `x.shape = ...` is NumPy's way to reshape, and would here reach outside the memory.
    @property
    def device(self) -> str:
        return self._device

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def strides(self) -> Shape:
        return self._strides

    @property
    def dtype(self) -> DType:
        return self._dtype

    def numpy(self) -> NDArray[Any]:
        """A dense copy on the host, once the queued work is done."""
        return _transfer().to_numpy(self)  # type: ignore[no-any-return]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.device in HOSTS:
            values = operand_of(self).values()
            values.flags.writeable = self.frozen is None
            return np.array(values, dtype, copy=copy)
        if copy is False:
            raise RasterValueError(f"an array on {self.device!r} cannot reach NumPy without a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        # An address means nothing in another process, nor in a deep copy.
        return _transfer().to_device, (self.numpy(), self.device, self.storage)

    def __dlpack_device__(self) -> tuple[int, int]:
        """DLPack has no way to share Vulkan memory, so that leaves as a copy on the host."""
        kind, index = split_name(self.device)
        return (dlpack.CUDA, index) if kind == "cuda" else (dlpack.CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        own, host = self.__dlpack_device__(), (dlpack.CPU, 0)
        wanted = own if dl_device is None else (int(dl_device[0]), dl_device[1])
        if wanted not in (own, host):
            raise dlpack.RasterBufferError(f"an array on {self.device!r} cannot go to DLPack device {wanted}")
        moves = wanted == host and self.device not in HOSTS
        if moves and copy is False:
            raise dlpack.RasterBufferError(f"an array on {self.device!r} reaches the host only as a copy")
        unmarked = bool(self.frozen) and not (max_version and max_version[0] >= 1)
        if unmarked and copy is False:
            raise dlpack.RasterBufferError("before version 1, DLPack cannot say that an array is read-only")
        if copy is None:  # PyTorch ends the process on a negative stride
            copy = unmarked or any(stride < 0 for stride in self.strides)
        array = _transfer().to_device(self, "cpu" if moves else self.device) if moves or copy else self
        if wanted != host and stream not in (None, 0, dlpack.LEGACY_STREAM):
            cuda: Any = open_device(self.device)
            cuda.lend(array.owner, None if stream == -1 else stream)
        return dlpack.export(operand_of(array), wanted, max_version, copied=array is not self)


DeviceArray.public = DeviceArray


@cache
def _transfer() -> Any:
    """That module runs programs, and so builds on this one. An `import` in each call costs a microsecond."""
    return import_module("raster.runtime.transfer")


def operand_of(array: DeviceArray, kind: Kind | None = None) -> Operand:
    itemsize = array.dtype.itemsize
    strides = tuple([stride * itemsize for stride in array.strides])
    image = array.owner.shape if array.storage == "image" else None
    return Operand(
        array.device, array.address, array.shape, strides, array.dtype, array.owner, kind, array.frozen, image
    )


def empty(shape: Shape, dtype: DType, device: str) -> DeviceArray:
    """An uninitialised dense array."""
    device = "cpu" if device == "auto" else resolve(device)
    owner, address = allocate(device, prod(shape) * dtype.itemsize)
    return DeviceArray.public(device, owner, address, shape, dense_strides(shape), dtype)


def allocate(device: str, nbytes: int) -> tuple[Any, int]:
    """A block's owner and its address."""
    memory = host_memory.allocate(nbytes) if device in HOSTS else open_device(device).allocate(nbytes)
    return memory, memory.address


def host_empty(shape: Shape, dtype: DType) -> NDArray[Any]:
    is_small = prod(shape) * dtype.itemsize < host_memory.LARGE
    return np.empty(shape, dtype) if is_small else host_allocator(shape, dtype)()


def host_allocator(shape: Shape, dtype: DType) -> Callable[[], NDArray[Any]]:
    """Large arrays come from the CPU device's pool, because fresh pages cost more than filling them."""
    nbytes = prod(shape) * dtype.itemsize
    if nbytes < host_memory.LARGE:
        return partial(np.empty, shape, dtype)
    allocate = host_memory.allocator(nbytes)
    return lambda: np.asarray(allocate()).view(dtype).reshape(shape)
