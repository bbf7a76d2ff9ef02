"""Memory moves in 32-byte sectors, so these count the bytes of every sector that a read touches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

SECTOR = 32
_PLACES = np.arange(SECTOR)


def of_slice(start: int, axes: Sequence[tuple[int, int]]) -> int:
    """`axes` are (size, stride) of a slice of a dense array, outermost first. All count bytes."""
    # A sector is new wherever an element's successor lies past the end of its own sector.
    sectors, starts = 1, np.bincount([start % SECTOR], minlength=SECTOR)
    for k, (size, stride) in enumerate(axes):
        within = sum((n - 1) * step for n, step in axes[k + 1 :])
        last_elements = np.roll(_moved(starts, size - 1, stride), within)
        sectors += int(last_elements[_PLACES + stride - within >= SECTOR].sum())
        starts = _moved(starts, size, stride)
    return sectors * SECTOR


def _moved(counts: NDArray[Any], size: int, stride: int) -> NDArray[Any]:
    """How many addresses have each place in a sector, once these have taken each of `size` steps."""
    return sum((np.roll(counts, i * stride) * len(range(i, size, SECTOR)) for i in range(SECTOR)), 0 * counts)


def of_rows(start: int, rows: NDArray[Any], row_bytes: int) -> int:
    every = start + np.sort(rows).astype(np.int64) * row_bytes
    begins = every[np.diff(every, prepend=-1) > 0]  # many times quicker than np.unique
    first, last = begins // SECTOR, (begins + row_bytes - 1) // SECTOR
    return int((last - first + 1).sum() - np.count_nonzero(last[:-1] == first[1:])) * SECTOR
