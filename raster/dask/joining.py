"""What the shards return, put together. Nothing here writes the caller's arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raster.dask.boxes import Box
from raster.dask.parts import Part, Role, cannot_shard
from raster.dask.shards import Array, bits, identity


class Write(NamedTuple):
    """The bits that go into a box of a buffer, where `mask` is true."""

    box: Box
    values: Array
    mask: Array | bool


def joined(part: Part, whole: Box, flat: Array, returned: Sequence[tuple[Box, Array]]) -> list[Write]:
    """`flat` is the buffer as the caller gave it, and `whole` an interval around all the shards' boxes."""
    returned = [(box, values.reshape(box.size)) for box, values in returned]
    if part.role is Role.OVERWRITTEN:
        return [Write(box, values, True) for box, values in returned]
    if part.role is Role.FOLDED:
        return [_folded(part, whole, flat, returned)]
    # A shard returns its neighbours' elements too, as they were, so only what it changed counts.
    writes = [Write(box, values, values != box.within(bits(flat))) for box, values in returned]
    changed = np.zeros(whole.count, bool)
    for box, _, mask in writes:
        mine = box.within(changed, whole.start)
        if (mine & mask).any():
            raise cannot_shard(
                f"several iterations change the same element of {part.buffer.name!r}, and not every use "
                "of that memory accumulates by one op"
            )
        mine |= mask
    return writes


def _folded(part: Part, whole: Box, flat: Array, returned: Sequence[tuple[Box, Array]]) -> Write:
    assert part.fold is not None
    fold = getattr(np, "add" if part.fold == "subtract" else part.fold)  # a shard subtracted from zero
    nothing = identity(part.fold, part.dtype)
    total = np.full(whole.count, nothing)
    with np.errstate(all="ignore"):
        for box, values in returned:
            mine = box.within(total, whole.start)
            fold(mine, values.view(part.dtype), out=mine)
        result = fold(whole.within(flat).astype(part.dtype), total).astype(flat.dtype)
    return Write(whole, bits(result), bits(total) != bits(nothing))
