"""Copies within a device and between devices."""

from functools import lru_cache
from math import prod
from typing import Any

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
from raster.runtime.kinds import TENSOR, describe
from raster.runtime.operands import Operand, Shape, host_operand
from raster.runtime.runner import Runner


def to_device(array: Any, device: str, storage: str = "buffer") -> DeviceArray:
    """A dense copy of any kind of array. "auto" is where it already is."""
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
        open_device(device).upload(result.address, _bytes(_dense_on_host(array, source)))
    return result


def to_numpy(array: Any) -> NDArray[Any]:
    return _host_copy(describe(array))


def _dense_on_host(array: Any, source: Operand) -> NDArray[Any]:
    if type(array) is np.ndarray and array.flags.c_contiguous:  # the usual case, and the cheapest test
        return array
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
    device = open_device(source.device)
    if source.size:
        device.download(_bytes(dense), source.address)
    else:
        device.synchronize()
    faults_of(source.device).check()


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
    destination, source = (Buffer(name, prod(shape), dtype) for name in ("destination", "source"))
    return Runner(Program([Region(destination.view(shape), source.view(shape))]), device, {}, False)
