"""Stray indices: kernels leave them in a record, and the host raises IndexError from it."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from raster.devices.base import FaultRecord
from raster.devices.registry import open_device, open_gpus, resolve
from raster.errors import RasterIndexError
from raster.runtime.bounded import Bounded

# Queued work can outlive its plan, so the places are kept here.
_places: Bounded[int, str] = Bounded(1 << 16)


def note_places(descriptions: Iterable[str]) -> None:
    from raster.codegen.kernel import fault_site  # slow to import; opening a device does it

    for description in descriptions:
        _places.remember(fault_site(description), description)


def _take(record: FaultRecord, remark: str = "") -> None:
    site, index = map(int, record.words)
    if site:
        record.words[:] = 0
        place = _places.get(site, "a lookup")
        raise RasterIndexError(f"{place}: index {index} is out of bounds{remark}")


class Faults:
    """One device's records: one for all work that nobody waits for, and one for each call that waits."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._queued = open_device(name).fault_record()
        self._spare: list[FaultRecord] = []
        self._lock = threading.Lock()
        self.address = self._queued.address
        self.pending: Any = self._queued.words.data  # pending[0] is the cheapest test that there is

    def check(self) -> None:
        """Raise, once, for a stray index that queued work has met."""
        if self.pending[0]:
            device = open_device(self._name)
            with self._lock:
                device.synchronize()  # or the same kernel could report again
                _take(self._queued, f" (in an earlier call on {self._name!r})")

    @contextmanager
    def private(self) -> Iterator[int]:
        """The address of a record for one call, which must have finished by the end of the block."""
        try:
            record = self._spare.pop()
        except IndexError:
            record = open_device(self._name).fault_record()
        yield record.address  # a call that fails may still be running, so its record is not used again
        try:
            _take(record)
        finally:
            self._spare.append(record)


_faults: dict[str, Faults] = {}


def faults_of(name: str) -> Faults:
    return _faults.get(name) or _faults.setdefault(name, Faults(name))


def synchronize(device: str | None = None) -> None:
    """Wait for the work queued on a device, or on all of them, and raise any IndexError that it met.

    ```python
    import raster as rs

    rs.synchronize()
    ```
    """
    wanted = None if device in (None, "auto") else resolve(device)
    waited = [gpu for gpu in open_gpus() if gpu.name == wanted] if wanted else open_gpus()
    for gpu in waited:
        gpu.synchronize()
    for gpu in waited:
        faults_of(gpu.name).check()


def _after_fork() -> None:
    # Every GPU call tests `pending` first, so this sends it to open_device, which refuses.
    for name, faults in _faults.items():
        if name != "cpu":
            faults.pending = (1,)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
