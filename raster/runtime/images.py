"""Arrays that a Vulkan device holds as images. Their addresses and strides count in NCHW order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from raster.devices.registry import open_device, split_name
from raster.errors import RasterValueError, UnsupportedError
from raster.ir.dtypes import DType
from raster.runtime.arrays import DeviceArray
from raster.runtime.kinds import TensorKind
from raster.runtime.operands import Shape, dense_strides


class RankError(UnsupportedError, RasterValueError):
    """No image can hold the tensor, and its shape is at fault."""


class ImageArray(DeviceArray):
    """Its owner has the `shape` and the `address` of the whole image."""

    __slots__ = ()

    public: ClassVar[type[DeviceArray]]
    public_read_only: ClassVar[type[DeviceArray]]
    storage = "image"

    def __reduce__(self) -> tuple[Any, ...]:
        """A view that cannot be an image of its own comes back as a buffer."""
        rebuild, (values, device, storage) = super().__reduce__()
        return rebuild, (values, device, storage if _fits(self.shape, self.dtype, device) else "buffer")


class ImageKind(TensorKind):
    # Where a view starts decides its lanes, and so its plan.
    facts = (*TensorKind.facts, "{0}.owner.shape", "{0}.address - {0}.owner.address")
    array_class = ImageArray

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        """A result that cannot be an image is a buffer."""
        if not _fits(shape, dtype, device):
            return super().allocator(shape, dtype, device)
        return image_allocator(shape, dtype, device)


IMAGE = ImageKind()


def image_allocator(shape: Shape, dtype: DType, device: str) -> Callable[[], DeviceArray]:
    pool = _pool(device)
    if len(shape) != 4:
        raise RankError(
            f"an image holds a 4-d (NCHW) tensor, not shape {shape}; reshape it or use storage='buffer'"
        )
    form, strides, tensor = pool.form(shape, dtype), dense_strides(shape), ImageArray.public
    return lambda: tensor(device, (lease := pool.allocate(form, shape)), lease.address, shape, strides, dtype)


def _fits(shape: Shape, dtype: DType, device: str) -> bool:
    return len(shape) == 4 and not _pool(device).refusal(shape, dtype)


def _pool(device: str) -> Any:
    if split_name(device)[0] != "vulkan":
        raise UnsupportedError(f"only 'vulkan' has storage='image', not {device!r}; use storage='buffer'")
    return open_device(device).images  # type: ignore[attr-defined]
