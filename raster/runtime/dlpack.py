"""DLPack capsules, read and written.

NumPy makes and frees the capsules that we export, and we only correct their device and dtype. So no Python
code runs when a consumer lets go, which it may do from any thread or while the interpreter exits.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from raster.devices.registry import numbered, open_device
from raster.errors import RasterError, RasterTypeError, UnsupportedError
from raster.ir.dtypes import NAMES, SPELLINGS, named
from raster.runtime.operands import Operand, dense_strides

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
LEGACY_STREAM = 1  # DLPack forbids calling it 0
_READ_ONLY, _COPIED = 1, 2
_VERSIONED = b"dltensor_versioned"

_KINDS = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_CODES = {  # kind, bits and lanes
    name: (code, int(name.removeprefix(kind) or 8), 1)
    for name in SPELLINGS
    for kind, code in _KINDS.items()
    if name.startswith(kind)
}
_SPELLINGS = {code: name for name, code in _CODES.items()}


class RasterBufferError(RasterError, BufferError):
    pass


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    if _capsule_name(capsule) == _VERSIONED:
        versioned = _Versioned.from_address(_capsule_pointer(capsule, _VERSIONED))
        return versioned.tensor, versioned
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), None


def export(
    operand: Operand, device: tuple[int, int], max_version: tuple[int, int] | None, copied: bool
) -> Any:
    capsule = operand.bits().__dlpack__(max_version=max_version)
    tensor, versioned = _contents(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = _CODES[NAMES[operand.dtype]][0]
    if not operand.size and device[0] != CPU:
        tensor.data = None
    if versioned is not None:
        versioned.flags |= (_COPIED if copied else 0) | (_READ_ONLY if operand.frozen else 0)
    return capsule


def borrow(array: Any, label: str) -> Operand:
    """The array's memory, ready on the default stream. Its owner is the capsule, which frees it in turn."""
    with _blaming(label):
        device_type, index = array.__dlpack_device__()
    if device_type in (CPU, CUDA_HOST):
        device, options = "cpu", {}
    elif device_type in (CUDA, CUDA_MANAGED):
        device, options = open_device(numbered("cuda", index)).name, {"stream": LEGACY_STREAM}
    else:
        raise UnsupportedError(f"{label} is on DLPack device type {int(device_type)}; copy it to the host")
    with _blaming(label):
        capsule = _ask(array, options)
        tensor, versioned = _contents(capsule)
    if versioned is not None and versioned.major != 1:
        raise UnsupportedError(f"{label} speaks DLPack {versioned.major}, and raster only version 1")
    code = (tensor.code, tensor.bits, tensor.lanes)
    if code not in _SPELLINGS:
        raise RasterTypeError(f"{label} has the unsupported dtype {getattr(array, 'dtype', code)}")
    dtype, shape = named(_SPELLINGS[code]), tuple(tensor.shape[: tensor.ndim])
    steps = tensor.strides[: tensor.ndim] if tensor.strides else dense_strides(shape)
    strides = tuple(_signed(step * dtype.itemsize) for step in steps)
    flags = 0 if versioned is None else versioned.flags
    frozen = "read-only" if flags & _READ_ONLY else "exported only as a copy" if flags & _COPIED else None
    address = (tensor.data or 0) + tensor.byte_offset
    return Operand(device, address, shape, strides, dtype, (array, capsule), None, frozen)


def _ask(array: Any, options: dict[str, int]) -> Any:
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before version 1
        return array.__dlpack__(**options)


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    """Producers refuse with errors of their own choosing."""
    try:
        yield
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise RasterTypeError(f"{label} could not be read through DLPack: {error}") from error


def _signed(stride: int) -> int:
    """Some producers divide a negative byte stride as if it were unsigned; wrapping undoes that."""
    return (stride + 2**63) % 2**64 - 2**63
