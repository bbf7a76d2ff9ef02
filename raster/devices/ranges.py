"""Sets of bytes, each kept as one sorted list of edges: [start, end, start, end, ...].

A byte is in the set when an odd number of edges lie at or below it. Each change is a single
assignment, so Ctrl-C cannot leave a set half changed.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

Ranges = list[int]
# As a kernel's Spans, but none is empty. Plain tuples unpack faster than named ones.
Spans = Sequence[tuple[int, int, int]]


def meets(ranges: Ranges, spans: Spans, slots: list[int]) -> bool:
    """Whether the set holds any byte of the spans."""
    for slot, low, high in spans:
        base = slots[slot]
        index = bisect_right(ranges, base + low)
        if index & 1 or (index < len(ranges) and ranges[index] < base + high):
            return True
    return False


def include(ranges: Ranges, start: int, end: int) -> None:
    if not ranges or ranges[-1] < start:  # the usual case, at a third of the cost
        ranges += (start, end)
        return
    first, last = bisect_left(ranges, start), bisect_right(ranges, end)
    # An end that falls within a range, or touches one, makes no new edge.
    ranges[first:last] = (start, end)[first & 1 : 2 - (last & 1)]


def take(ranges: Ranges, size: int) -> int | None:
    """Remove `size` bytes from the first range that has them, and return where they start."""
    for index in range(0, len(ranges), 2):
        start, end = ranges[index], ranges[index + 1]
        if end - start >= size:
            ranges[index : index + 2] = (start + size, end) if end - start > size else ()
            return start
    return None
