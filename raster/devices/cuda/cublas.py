"""Calling cuBLAS, through its Lt interface, which keeps no stream or other state between calls.

A product's algorithm is chosen once, among those that need no workspace and never split a sum. So calls on
any streams, threads and graphs share no memory, and each gives the same bits.
"""

import ctypes
from ctypes import byref, c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from importlib import metadata
from typing import Any
from weakref import finalize

from raster.codegen.kernel import Word
from raster.devices.base import Launcher
from raster.devices.cuda import driver
from raster.errors import DeviceError
from raster.ir.dtypes import FLOAT64, NAMES
from raster.plan.products.cublas import Cublas, Operand

_PACKAGES = {12: "nvidia-cublas-cu12", 13: "nvidia-cublas"}  # for each major version of CUDA
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
_COMPUTE_32F, _COMPUTE_64F = 68, 70  # TF32 would be another of these
_TRANSPOSE_LEFT, _TRANSPOSE_RIGHT = 3, 4  # cublasLtMatmulDescAttributes_t
_BATCH_COUNT, _BATCH_SPACING = 5, 6  # cublasLtMatrixLayoutAttribute_t
_WORKSPACE_BYTES, _REDUCTIONS, _FIRST_ALIGNMENT = 1, 3, 5  # cublasLtMatmulPreferenceAttributes_t
_HEURISTIC_WORDS = 12  # cublasLtMatmulHeuristicResult_t, which starts with the algorithm


def installed(major: int) -> bool:
    """For this version of CUDA. It is not loaded, which is slow."""
    try:
        return major in _PACKAGES and metadata.version(_PACKAGES[major]).startswith(f"{major}.")
    except metadata.PackageNotFoundError:
        return False


@cache
def _library() -> Any:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # prefers a copy that a framework has loaded

        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"cuBLAS does not load; reinstall or remove it: {error}") from error
    library.cublasLtGetStatusName.restype = c_char_p
    return library


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{function}")(*arguments):
        name = _library().cublasLtGetStatusName(status).decode()
        raise DeviceError(f"cuBLAS's cublasLt{function} failed with {name}")


@cache
def _handle(context: int | None) -> c_void_p:
    """The library's handle for the current context."""
    _call("Create", byref(handle := c_void_p()))
    return handle


class _Description:
    """One of the library's objects on the host."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        finalize(self, _call, f"{kind}Destroy", self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def launcher(call: Cublas, addresses: tuple[Word, ...], context: c_void_p) -> Launcher:
    double = call.left.dtype == FLOAT64
    one, zero = (byref((c_double if double else c_float)(factor)) for factor in (1, 0))
    with driver.current(context), driver.relaxed():
        handle = _handle(context.value)
        kinds = (_COMPUTE_64F, _TYPES["float64"]) if double else (_COMPUTE_32F, _TYPES["float32"])
        product = _Description("MatmulDesc", *kinds)
        product.set(_TRANSPOSE_LEFT, c_int(call.left.transposed))
        product.set(_TRANSPOSE_RIGHT, c_int(call.right.transposed))
        left, right, result = (_layout(x, call.batches) for x in (call.left, call.right, call.result))
        algorithm = _algorithm(call, handle, product, left, right, result, result)

    def run(slots: list[int], stream: int) -> None:
        x, y, z = (c_void_p(word.value(slots)) for word in addresses)
        operands = one, x, left, y, right, zero, z, result, z, result
        with driver.current(context):
            _call("Matmul", handle, product, *operands, algorithm, None, c_size_t(0), c_void_p(stream))

    return run


def _layout(operand: Operand, batches: int) -> _Description:
    shape = c_uint64(operand.rows), c_uint64(operand.columns), c_int64(operand.pitch)
    layout = _Description("MatrixLayout", _TYPES[NAMES[operand.dtype]], *shape)
    layout.set(_BATCH_COUNT, c_int(batches))
    layout.set(_BATCH_SPACING, c_int64(operand.spacing))
    return layout


def _algorithm(call: Cublas, *problem: Any) -> Any:
    wishes = _Description("MatmulPreference")
    wishes.set(_WORKSPACE_BYTES, c_uint64(0))
    wishes.set(_REDUCTIONS, c_int(0))
    for attribute, operand in enumerate((call.left, call.right, call.result, call.result), _FIRST_ALIGNMENT):
        wishes.set(attribute, c_int(operand.alignment))
    best, found = (c_uint64 * _HEURISTIC_WORDS)(), c_int()
    _call("MatmulAlgoGetHeuristic", *problem, wishes, 1, best, byref(found))
    if not found.value:
        raise DeviceError(f"cuBLAS has no algorithm for {call.batches} of {call.left} by {call.right}")
    return best
