"""The CUDA driver, through ctypes: that is the cheapest way to launch a kernel from Python."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from typing import Any

from raster.errors import DeviceError, RasterMemoryError, UnsupportedError

OLDEST = 12000
OUT_OF_MEMORY = 2
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@cache
def library() -> Any:
    """The initialised driver. Pass it handles as c_void_p and sizes as c_size_t; a bare int is 32 bits."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise UnsupportedError(
            "CUDA needs an NVIDIA GPU and its driver, and no driver is installed"
        ) from None
    if status := cuda.cuInit(0):
        raise UnsupportedError(f"the NVIDIA driver found no usable GPU ({_name(cuda, status)})")
    return cuda


def _name(cuda: Any, status: int) -> str:
    text = c_char_p()
    cuda.cuGetErrorName(status, byref(text))
    return text.value.decode() if text.value else f"error {status}"


def call(function: str, *arguments: Any) -> None:
    check(getattr(library(), function)(*arguments), function)


def check(status: int, function: str) -> None:
    if status:
        error = RasterMemoryError if status == OUT_OF_MEMORY else DeviceError
        raise error(f"CUDA's {function} failed with {_name(library(), status)}")


def query(function: str, result_type: Any, *arguments: Any) -> Any:
    """Call a function whose first parameter receives its result."""
    result = result_type()
    call(function, byref(result), *arguments)
    return result.value


def version() -> int:
    """As 12010 for 12.1."""
    return query("cuDriverGetVersion", c_int)


class current:  # a generator would double its cost
    """Make a context current in this thread, and then put the caller's back."""

    __slots__ = ("_context", "_pushed")

    def __init__(self, context: c_void_p) -> None:
        self._context = context

    def __enter__(self) -> None:
        found = c_void_p()  # most often it is ours already, and asking is one call instead of two
        library().cuCtxGetCurrent(byref(found))
        self._pushed = found.value != self._context.value
        if self._pushed:
            check(library().cuCtxPushCurrent_v2(self._context), "cuCtxPushCurrent")

    def __exit__(self, *error: object) -> None:
        if self._pushed:
            check(library().cuCtxPopCurrent_v2(byref(c_void_p())), "cuCtxPopCurrent")


def settle_in(context: c_void_p) -> None:
    """Give a thread that has no context the only GPU's, as CUDA's runtime would on its first call."""
    if not query("cuCtxGetCurrent", c_void_p) and query("cuDeviceGetCount", c_int) == 1:
        call("cuCtxSetCurrent", context)


@contextmanager
def relaxed() -> Iterator[None]:
    """Keep this thread's calls from spoiling a capture that is under way."""
    mode = c_int(_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def capturing(stream: int) -> bool:
    """Whether the caller is capturing this stream in a graph."""
    status = c_int()
    if stream > 1:  # the legacy stream is never captured, and asking about it can be an error
        call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return bool(status.value)
