"""Which commands must wait for earlier ones."""

from collections.abc import Sequence

from raster.codegen.kernel import Span
from raster.devices.vulkan.ranges import Ranges, include, meets

Spans = Sequence[Span]  # none of them empty


class Hazards:
    """The bytes read and written since the last barrier.

    They are absolute addresses, so aliased arguments and reused memory need no care of their own.
    """

    def __init__(self) -> None:
        self._written: Ranges = []
        self._read: Ranges = []
        # Commands read many more spans than they write, and most are followed by one that conflicts
        # with what they wrote. So reads are filed under `_read` only when that is consulted.
        self._unfiled: list[tuple[Spans, list[int]]] = []

    def clear(self) -> None:
        self._written, self._read, self._unfiled = [], [], []

    def conflict(self, reads: Spans, writes: Spans, slots: list[int]) -> bool:
        if _any_meets(self._written, writes, slots) or _any_meets(self._written, reads, slots):
            return True
        for earlier_reads, earlier_slots in self._unfiled:
            _include_all(self._read, earlier_reads, earlier_slots)
        self._unfiled = []
        return _any_meets(self._read, writes, slots)

    def add(self, reads: Spans, writes: Spans, slots: list[int]) -> None:
        _include_all(self._written, writes, slots)
        self._unfiled.append((reads, slots[:]))


def _any_meets(ranges: Ranges, spans: Spans, slots: list[int]) -> bool:
    for slot, low, high in spans:  # noqa: SIM110 (a generator would double the cost)
        if meets(ranges, slots[slot] + low, slots[slot] + high):
            return True
    return False


def _include_all(ranges: Ranges, spans: Spans, slots: list[int]) -> None:
    for slot, low, high in spans:
        include(ranges, slots[slot] + low, slots[slot] + high)
