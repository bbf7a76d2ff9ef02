"""Host arrays that cannot be used where they lie: bound for a GPU, or not aligned to their item size.

Each is copied into a block and, if written, back. Arrays that overlap share a block, and overlap there too.
"""

from collections.abc import Sequence
from itertools import count
from math import gcd
from typing import Any, NamedTuple

from raster.devices.base import Bytes
from raster.errors import UnsupportedError
from raster.ir.dtypes import UINT8
from raster.runtime.aliasing import alias_groups, share_bytes
from raster.runtime.arrays import host_empty
from raster.runtime.operands import Operand, dense_strides

# Of pairs whose ranges overlap, like two columns of a matrix. Any further pair is taken to share bytes.
_EXACT_TESTS = 4096


class Block(NamedTuple):
    nbytes: int
    sources: dict[int, Operand]  # by their positions in the call
    copies: dict[int, Operand]  # the same elements, at addresses that count from the block's start
    original: Bytes | None = None  # the sources' own memory, where the block is that byte for byte

    def at(self, device: str, address: int, owner: Any) -> dict[int, Operand]:
        return {
            i: Operand(device, address + copy.address, copy.shape, copy.strides, copy.dtype, owner)
            for i, copy in self.copies.items()
        }

    def image(self) -> Bytes:
        """Host memory in the block's layout."""
        return host_empty((self.nbytes,), UINT8) if self.original is None else self.original

    def pack(self) -> Bytes:
        image = self.image()
        if self.original is None:
            for i, copy in self.at("cpu", image.ctypes.data, image).items():
                copy.bits()[...] = self.sources[i].bits()
        return image

    def unpack(self, image: Bytes, written: Sequence[bool]) -> None:
        if self.original is None:
            for i, copy in self.at("cpu", image.ctypes.data, image).items():
                if written[i]:
                    self.sources[i].bits()[...] = copy.bits()


def blocks_for(operands: Sequence[Operand], written: Sequence[bool], gpu: bool) -> list[Block]:
    """Blocks for the operands that need one. One-element inputs that stand apart go by value instead."""
    tests = count()

    def meet(a: Operand, b: Operand) -> bool:
        return a.on_host and b.on_host and (next(tests) >= _EXACT_TESTS or share_bytes(a, b))

    groups = alias_groups(operands, written, meet)
    grouped = {i for group in groups for i in group}
    for i, operand in enumerate(operands):
        by_value = operand.size == 1 and not written[i] and operand.aligned
        if operand.on_host and i not in grouped and not by_value:
            groups.append([i])
    return [
        _block({i: operands[i] for i in group})
        for group in groups
        if gpu or not all(operands[i].aligned for i in group)
    ]


def _block(sources: dict[int, Operand]) -> Block:
    first = next(iter(sources.values()))
    low, high = min(s.span[0] for s in sources.values()), max(s.span[1] for s in sources.values())
    if len(sources) == 1 and first.aligned and 0 < high - low <= first.nbytes:
        # No gaps to skip, so the order of its axes is the device's business.
        original = first._replace(address=low, shape=(high - low,), strides=(1,), dtype=UINT8).bits()
        return Block(high - low, sources, _moved(sources, -low), original)
    if len({(s.address, s.axes, s.dtype.itemsize) for s in sources.values()}) == 1:
        dense = {
            i: s._replace(address=0, strides=dense_strides(s.shape, s.dtype.itemsize))
            for i, s in sources.items()
        }
        return Block(first.nbytes, sources, dense)
    return Block(*_overlapping(sources, low))


def _moved(operands: dict[int, Operand], distance: int) -> dict[int, Operand]:
    return {i: operand._replace(address=operand.address + distance) for i, operand in operands.items()}


def _end(operands: dict[int, Operand]) -> int:
    return max(operand.span[1] for operand in operands.values())


def _overlapping(sources: dict[int, Operand], low: int) -> tuple[int, dict[int, Operand], dict[int, Operand]]:
    """The smallest aligned arrangement that keeps the same bytes shared."""
    copies = _moved(sources, -low)
    widest = max(copies.values(), key=lambda copy: copy.dtype.itemsize)
    itemsize = widest.dtype.itemsize
    strides = sorted({abs(stride) for copy in copies.values() for _, stride in copy.axes if stride})
    periods = {gcd(*strides[i:]) for i in range(len(strides))}
    candidates = [copies, *filter(None, (_without_gaps(copies, period, itemsize) for period in periods))]
    shifted = (_moved(candidate, shift) for candidate in candidates for shift in range(itemsize))
    aligned = [candidate for candidate in shifted if all(copy.aligned for copy in candidate.values())]
    if not aligned:
        raise UnsupportedError(
            "arrays that share memory, one of them written, are offset by part of an element; copy one first"
        )
    best = min(aligned, key=_end)
    return _end(best), sources, best


def _without_gaps(copies: dict[int, Operand], period: int, itemsize: int) -> dict[int, Operand] | None:
    """See the memory as rows of `period` bytes, and keep only the leading columns that are in use."""
    width = 0
    for copy in copies.values():
        within_row = tuple(stride if stride % period else 0 for stride in copy.strides)
        low, high = copy._replace(address=copy.address % period, strides=within_row).span
        if low < 0 or high > period:
            return None
        width = max(width, -(-high // itemsize) * itemsize)
    return {
        i: copy._replace(
            address=copy.address // period * width + copy.address % period,
            strides=tuple(stride if stride % period else stride // period * width for stride in copy.strides),
        )
        for i, copy in copies.items()
    }
