"""A generated kernel, and how its arguments are made from a call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple
from zlib import crc32

if TYPE_CHECKING:
    from raster.plan.nodes import Storage
    from raster.plan.products.cublas import Cublas

# A call is a list of integers, its slots. After these five comes one for each of the program's arguments:
# the address of its element 0 or, if it is passed by value, its bits.
ZERO = 0  # always 0
ITERATION = 1  # of the Sequence that is running
PART = 2  # which of a kernel's `parts` is running
STOP = PART  # a CPU kernel has no parts: it gives up if another thread sets this while it runs
ARENA = 3  # the address of the call's scratch, a multiple of 256
FAULTS = 4  # the address of two 64-bit words, 16-byte aligned: a stray index's site (0: none) and its value
FIRST_ARGUMENT = 5
MAP_WORDS = 16  # in a TensorMap


class Word(NamedTuple):
    """One 64-bit kernel argument: `slots[slot] + add + step * slots[ITERATION]`, modulo 2**64."""

    slot: int
    add: int = 0
    step: int = 0

    def value(self, slots: list[int]) -> int:
        return (slots[self.slot] + self.add + self.step * slots[ITERATION]) % 2**64


class TensorMap(NamedTuple):
    """An array of 16-bit numbers, from which Hopper's copy engine fetches boxes. Axes are innermost first."""

    address: Word
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, for all axes but the first
    box: tuple[int, ...]


class Span(NamedTuple):
    """The bytes from `slots[slot] + low` up to `slots[slot] + high`, over all iterations."""

    slot: int
    low: int
    high: int


@dataclass(frozen=True)
class Kernel:
    """Equal `source` means the same compiled code, whatever the other fields."""

    source: str
    words: tuple[Word, ...]
    # GPU: workgroups, in one row; any extra ones do nothing. CPU: units of work to share among threads.
    groups: int
    threads: int = 1  # GPU: in each workgroup. CPU: how many are worth waking.
    parts: int = 1  # dispatched this many times in order, with slots[PART] counting
    reads: tuple[Span, ...] = ()  # what it may touch; filled in for devices that place their own barriers
    writes: tuple[Span, ...] = ()
    dynamic_shared_bytes: int = 0  # CUDA: shared memory that the launch must ask for
    cooperative: bool = False  # CUDA: its workgroups wait for one another, so all must run at once
    # CUDA: the device appends each one's words to the call's slots, where `words` find them from the end.
    tensor_maps: tuple[TensorMap, ...] = ()
    library_call: Cublas | None = None  # made in place of a launch, on the addresses in `words`
    work: int = 0  # CPU: roughly the bytes that one thread could move in the same time
    limit: tuple[Word, int] | None = None  # CPU: an int64 there may cut short a loop of so many iterations


class Fixed(int):
    """In an arena's table, the address of scratch that outlives the call, in place of an offset."""


def storage_word(storage: Storage, arena: Mapping[Storage, int], address: int = 0, step: int = 0) -> Word:
    """The byte address of the element at `address + iteration * step`."""
    size = storage.dtype.itemsize
    if storage.argument is None:
        start = arena[storage]
        return Word(ZERO if isinstance(start, Fixed) else ARENA, start + address * size, step * size)
    return Word(FIRST_ARGUMENT + storage.argument, address * size, step * size)


def fault_site(description: str) -> int:
    """The number, never 0, by which a kernel reports a stray index at a Lookup with this `fault`."""
    return crc32(description.encode(errors="backslashreplace")) + 1
