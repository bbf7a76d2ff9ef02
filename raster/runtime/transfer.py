"""Copies within a device and between devices."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from raster.devices.registry import ANY_MANAGER, HOSTS, open_device, resolve
from raster.devices.sharing import copy_on_card, same_card
from raster.ir.commands import Region
from raster.ir.dtypes import UINT8, DType
from raster.ir.program import Program
from raster.ir.views import Buffer
from raster.runtime.arguments import choose_device
from raster.runtime.arrays import DeviceArray, empty, host_empty
from raster.runtime.faults import faults_of
from raster.runtime.images import image_allocator
from raster.runtime.kinds import TENSOR, describe, supported_dtype
from raster.runtime.operands import Operand, Shape, dense_strides, host_operand

if TYPE_CHECKING:
    from raster.runtime.runner import Runner


def to_device(array: Any, device: str, storage: str = "buffer") -> DeviceArray:
    """A dense copy of any kind of array. "auto" is where it already is."""
    is_plain = type(array) is np.ndarray and array.flags.c_contiguous and storage == "buffer"
    if is_plain and device != "auto" and (device := resolve(device)) not in HOSTS:
        return _uploaded(array, device)
    source = describe(array)
    device = source.device if device == "auto" else resolve(device)
    if source.device == ANY_MANAGER:
        source = source._replace(device=choose_device(device, [("the array", source)]))
    if storage == "image":
        result = image_allocator(source.shape, source.dtype, device)()
        copy_within(
            describe(result), source if source.device == device else describe(to_device(array, device))
        )
        return result
    result = empty(source.shape, source.dtype, device)
    if source.device == device or (source.on_host and device in HOSTS):
        copy_within(describe(result), source)
    elif device in HOSTS:
        _download(describe(result).bits(), source)
    elif source.size and not _moved_on_card(result, source):
        open_device(device).upload(result.address, _bytes(_dense_on_host(source)))
    return result


def to_numpy(array: Any) -> NDArray[Any]:
    is_plain = type(array) is DeviceArray.public and array.strides == dense_strides(array.shape)
    if is_plain and array.device not in HOSTS:
        result = host_empty(array.shape, array.dtype)
        _fetch(result, array.device, array.address)
        return result
    return _host_copy(describe(array))


def _uploaded(dense: NDArray[Any], name: str) -> DeviceArray:
    """The usual case. Describing an array in general takes longer than a small copy to a GPU does."""
    dtype, shape, device = supported_dtype(dense.dtype, "array"), dense.shape, open_device(name)
    block = device.allocate(dense.nbytes)
    if dense.size:
        device.upload(block.address, _bytes(dense))
    return DeviceArray.public(name, block, block.address, shape, dense_strides(shape), dtype)


def _dense_on_host(source: Operand) -> NDArray[Any]:
    return source.bits() if source.on_host and source.aligned and source.is_dense else _host_copy(source)


def _host_copy(source: Operand) -> NDArray[Any]:
    result = host_empty(source.shape, source.dtype)
    if source.on_host:
        copy_within(host_operand(result), source)
    else:
        _download(result, source)
    return result


def _moved_on_card(result: DeviceArray, source: Operand) -> bool:
    if source.on_host or not same_card(open_device(result.device), open_device(source.device)):
        return False
    source = _packed(source)
    target, origin = open_device(result.device), open_device(source.device)
    moved = copy_on_card(target, result.address, origin, source.address, source.nbytes)
    faults_of(source.device).check()
    return moved


def _packed(source: Operand) -> Operand:
    """Packing on the device skips the gaps, and brings another framework's array onto our stream."""
    if source.kind is TENSOR and source.is_dense:
        return source
    packed = describe(empty(source.shape, source.dtype, source.device))
    copy_within(packed, source)
    return packed


def _download(dense: NDArray[Any], source: Operand) -> None:
    source = _packed(source)
    _fetch(dense, source.device, source.address)


def _fetch(dense: NDArray[Any], name: str, address: int) -> None:
    if dense.size:
        open_device(name).download(_bytes(dense), address)
    else:
        open_device(name).synchronize()
    faults_of(name).check()


def _bytes(dense: NDArray[Any]) -> NDArray[Any]:
    return dense.ravel().view(UINT8)


def copy_within(dense: Operand, source: Operand) -> None:
    """Within one device, or on the host."""
    if source.on_host:
        dense.bits()[...] = source.bits()
    elif source.size:
        _copier(source.shape, source.dtype, source.device).run(source.device, [dense, source])


@lru_cache(maxsize=64)
def _copier(shape: Shape, dtype: DType, device: str) -> Runner:
    from raster.runtime.runner import Runner  # slow to import; opening a device does it

    destination, source = (Buffer(name, prod(shape), dtype) for name in ("destination", "source"))
    return Runner(Program([Region(destination.view(shape), source.view(shape))]), device, {}, False)
