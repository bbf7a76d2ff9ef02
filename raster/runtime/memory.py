"""How much memory raster holds on a device, giving it back, and running out of it."""

import re
from collections.abc import Callable
from typing import TypeVar

from raster.devices.base import Usage
from raster.devices.registry import open_device, open_gpus, release_gpu_memory, resolve
from raster.errors import DeviceError, RasterMemoryError
from raster.runtime.kinds import Kind

T = TypeVar("T")


def memory(device: str) -> Usage:
    """The bytes that raster holds on a device: `.used` by arrays, `.pooled` for reuse, and `.peak` used.

    A framework's arrays, and the results and scratch of calls on them, are that framework's to count.

    ```python
    import raster as rs

    before = rs.memory("cpu").used
    x = rs.empty(1 << 20, "uint8", device="cpu")
    assert rs.memory("cpu").used >= before + (1 << 20)
    ```
    """
    return open_device("cpu" if device == "auto" else resolve(device)).usage()


def release_memory(device: str | None = None) -> None:
    """Give the pooled memory of a device, or of all of them, back to the system. May wait for queued work.

    ```python
    import raster as rs

    rs.release_memory("cpu")
    assert rs.memory("cpu").pooled == 0
    ```
    """
    everywhere = device is None or device == "auto"
    for each in [*open_gpus(), open_device("cpu")] if everywhere else [open_device(resolve(device))]:
        each.release_memory()


def allocated(kind: Kind, device: str, allocate: Callable[[], T]) -> T:
    """What a framework's allocator makes, if need be once our pools have made room for it."""
    try:
        try:
            return allocate()
        except kind.out_of_memory:
            release_gpu_memory()
        return allocate()
    except kind.out_of_memory as error:
        if isinstance(error, MemoryError) or re.search("allocate|overflow|out of memory", str(error)):
            raise RasterMemoryError(
                f"{device!r} cannot allocate the memory for this call: {error}"
            ) from error
        raise DeviceError(f"{device!r} failed: {error}") from error  # in earlier work
