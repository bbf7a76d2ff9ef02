"""Sets of bytes, each kept as one sorted list of edges: [start, end, start, end, ...].

A byte is in the set when an odd number of edges lie at or below it. Each change is a single
assignment, so Ctrl-C cannot leave a set half changed.
"""

from bisect import bisect_left, bisect_right

Ranges = list[int]


def meets(ranges: Ranges, start: int, end: int) -> bool:
    index = bisect_right(ranges, start)
    return index & 1 == 1 or (index < len(ranges) and ranges[index] < end)


def include(ranges: Ranges, start: int, end: int) -> None:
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
