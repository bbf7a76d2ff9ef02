"""Kinds of array: how to read one, make another like it, and find the stream that it lives on."""

from __future__ import annotations

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cache, cached_property, partial
from math import prod
from typing import Any

import numpy as np

from raster.devices.base import Memory
from raster.devices.cpu import memory as host_memory
from raster.devices.registry import HOSTS, open_device
from raster.errors import RasterTypeError
from raster.ir.dtypes import NAMES, SPELLINGS, DType, named
from raster.runtime.arrays import DeviceArray, host_allocator, operand_of
from raster.runtime.operands import Operand, Shape, dense_strides


class Kind(ABC):
    # Python source for the address of the array `{}`, where `{kind}` is this object.
    # None: only `read` can tell, and only for one call.
    address: str | None = None
    # Likewise for all that `read` looks at besides the address.
    facts: tuple[str, ...] = ()
    quick_test_needs = "True"  # likewise for what must hold of each array before `quick_test` may see it
    has_streams = False  # whether its framework has a current stream and an allocator on CUDA
    on_write: Callable[[Any], None] | None = None  # tells the framework that an array was written
    out_of_memory: tuple[type[Exception], ...] = ()  # what its allocator raises

    @abstractmethod
    def read(self, array: Any, label: str) -> Operand:
        """The array's geometry, or an error that starts with `label`."""

    @abstractmethod
    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        """A function that makes an uninitialised dense array, for `adopt`."""

    @abstractmethod
    def view(self, array: Any, view: Operand) -> Any:
        """`view`, which lies within `array`, as this kind; None if this kind cannot hold it."""

    def fact_sources(self, array: str, kind: str) -> list[str]:
        return [fact.format(array, kind=kind) for fact in self.facts]

    @cached_property
    def key(self) -> Callable[[Any], tuple[Hashable, ...]]:
        """A function that gives an array's type and facts."""
        return eval(
            f"lambda array: (type(array), {', '.join(self.fact_sources('array', 'kind'))})", {"kind": self}
        )

    def quick_test(self, arrays: list[Any]) -> Callable[..., bool] | None:
        """A function that is true only of arrays with these keys, if that beats comparing their facts."""
        return None

    def adopt(self, result: Any, like: Any) -> Any:
        """A finished result from `allocator`, as the kind of `like`."""
        return result

    def stream_getter(self, device: str) -> Callable[[], int]:
        """A function that gives the current stream on a CUDA device."""
        return int


def supported_dtype(dtype: DType, label: str) -> DType:
    if dtype in NAMES:
        return named(NAMES[dtype])
    if not dtype.isnative:
        raise RasterTypeError(
            f"{label} has the foreign byte order {dtype.str!r}; use .astype({dtype.name!r}) to convert it"
        )
    raise RasterTypeError(f"{label} has the unsupported dtype {dtype}; use one of {', '.join(SPELLINGS)}")


class NumPyKind(Kind):
    # NumPy's C interface fixes the address as an array's first field. `.ctypes.data` takes a microsecond.
    address = f"{{kind}}.word_at(id({{}}) + {object.__basicsize__}).value"
    word_at = ctypes.c_size_t.from_address
    facts = ("{}.shape", "{}.strides", "{}.dtype", "{}.flags.num")

    def read(self, array: Any, label: str) -> Operand:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise RasterTypeError(f"{label} is a masked array, whose mask would be lost; pass .filled(...)")
        dtype = supported_dtype(array.dtype, label)
        address, read_only = array.__array_interface__["data"]
        frozen = "read-only" if read_only else None
        return Operand("cpu", address, array.shape, array.strides, dtype, array, self, frozen)

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        return host_allocator(shape, dtype)

    def view(self, array: Any, view: Operand) -> Any:
        result = view.values()
        result.flags.writeable = view.frozen is None
        return result


class TensorKind(Kind):
    address = "{}.address"
    facts: tuple[str, ...] = ("{}._shape", "{}._strides", "{}._dtype", "{}._device")
    array_class = DeviceArray

    def read(self, array: Any, label: str) -> Operand:
        return operand_of(array, self)

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        nbytes, strides, tensor = prod(shape) * dtype.itemsize, dense_strides(shape), DeviceArray.public
        allocate: Callable[[], Memory] = (
            host_memory.allocator(nbytes)
            if device in HOSTS
            else partial(open_device(device).allocate, nbytes)
        )
        return lambda: tensor(device, (block := allocate()), block.address, shape, strides, dtype)

    def view(self, array: Any, view: Operand) -> Any:
        strides = tuple(stride // view.dtype.itemsize for stride in view.strides)
        tensor = self.array_class.public_read_only if view.frozen else self.array_class.public
        return tensor(view.device, view.owner, view.address, view.shape, strides, view.dtype)


NUMPY, TENSOR = NumPyKind(), TensorKind()


@cache
def kind_of_type(cls: Any) -> Kind | None:
    """A framework is only looked at if the caller has imported it."""
    from raster.runtime import frameworks, images  # which build on Kind

    if issubclass(cls, np.ndarray):
        return NUMPY
    if issubclass(cls, DeviceArray):
        return images.IMAGE if cls.storage == "image" else TENSOR
    if issubclass(cls, np.generic):
        return None
    if (torch := sys.modules.get("torch")) and issubclass(cls, torch.Tensor):
        return frameworks.torch_kind()
    if (cupy := sys.modules.get("cupy")) and issubclass(cls, cupy.ndarray):
        return frameworks.cupy_kind()
    if (jax := sys.modules.get("jax")) and issubclass(cls, (jax.Array, jax.core.Tracer)):
        return frameworks.JAX
    if (kp := sys.modules.get("kp")) and issubclass(cls, kp.Tensor):
        from raster.runtime.kompute import KOMPUTE

        return KOMPUTE
    return frameworks.FOREIGN if _offers_memory(cls) else None


def kind_of_array(value: Any) -> Kind | None:
    kind = kind_of_type(type(value))  # type: ignore[arg-type]
    if kind is None and "__cuda_array_interface__" in getattr(value, "__dict__", ()):
        from raster.runtime.frameworks import FOREIGN

        return FOREIGN
    return kind


def _offers_memory(cls: type) -> bool:
    return hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__")


def is_array(value: Any) -> bool:
    return kind_of_array(value) is not None


def describe(array: Any, label: str = "array") -> Operand:
    kind = kind_of_array(array)
    if kind is None:
        raise RasterTypeError(
            f"{label} is a {type(array).__name__}; pass an array from NumPy, CuPy, PyTorch or JAX, "
            "an rs.Tensor, or anything with DLPack"
        )
    return kind.read(array, label)
