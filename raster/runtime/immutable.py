"""Arrays that cannot change, and so need only one copy on a device, however many executors bind them.

A model has an executor for each set of shapes, and they all have the same weights.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raster.runtime.arrays import DeviceArray

_copies: weakref.WeakValueDictionary[tuple[int, str], DeviceArray] = weakref.WeakValueDictionary()


def immutable_whole(array: Any) -> NDArray[Any] | None:
    """The array over a whole `bytes` object, if this one has exactly its elements, in order."""
    whole = array
    while isinstance(whole, np.ndarray) and isinstance(whole.base, np.ndarray):
        whole = whole.base
    if type(whole) is not np.ndarray or type(whole.base) is not bytes:
        return None
    in_order = array.flags.c_contiguous and whole.flags.c_contiguous and array.dtype == whole.dtype
    return whole if in_order and array.nbytes == whole.nbytes == len(whole.base) else None


def shared_copy(source: Any, device: str) -> DeviceArray:
    """A copy of an array that never changes. It lasts while anything holds it, and nothing may write it."""
    from raster.runtime.transfer import to_device  # which builds on this module

    key = id(source), device
    if (copy := _copies.get(key)) is None:
        copy = _copies[key] = to_device(source, device)
        weakref.finalize(source, _copies.pop, key, None)  # before another array can take its id
    return copy
