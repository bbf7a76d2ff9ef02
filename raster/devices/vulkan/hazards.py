"""Which commands must wait for earlier ones."""

from raster.devices.ranges import Ranges, Spans, include, meets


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

    def everything_written(self) -> None:
        self._written, self._read, self._unfiled = [0, 2**64], [], []

    def conflict(self, reads: Spans, writes: Spans, slots: list[int]) -> bool:
        if meets(self._written, writes, slots) or meets(self._written, reads, slots):
            return True
        for earlier_reads, bases in self._unfiled:
            for slot, low, high in earlier_reads:
                include(self._read, bases[slot] + low, bases[slot] + high)
        self._unfiled = []
        return meets(self._read, writes, slots)

    def add(self, reads: Spans, writes: Spans, slots: list[int]) -> None:
        for slot, low, high in writes:
            include(self._written, slots[slot] + low, slots[slot] + high)
        self._unfiled.append((reads, slots[:]))
