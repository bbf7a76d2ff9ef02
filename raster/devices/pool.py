"""A GPU's memory, cut from large blocks: asking the driver takes hundreds of microseconds.

Freed memory is handed out again at once, although queued work may still use it. That is safe because
whatever touches it next runs later: Vulkan places its barriers by address, and on CUDA all work on this
memory is ordered against the default stream. The exception is memory lent to another library's stream,
which is used again only after a wait for the whole device.
"""

import threading
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Protocol

from raster.devices.base import Usage
from raster.devices.ranges import include, take
from raster.devices.registry import release_gpu_memory
from raster.errors import RasterMemoryError, RasterValueError

ALIGNMENT = 256
# Requests up to this size share blocks of their own, so that a small array never pins a large block.
SMALL_BYTES = 4 << 20
SMALL_BLOCK_BYTES = 32 << 20
LARGE_BLOCK_STEP = 2 << 20
# Before the pool grows, unused blocks go back to the driver if they hold more than this share of the heap.
IDLE_SHARE = 1 / 8


class Slab(Protocol):
    """One allocation from the driver."""

    address: int
    size: int

    def destroy(self) -> None:
        """No queued work may still use it."""


class Block:
    def __init__(self, slab: Slab, small: bool) -> None:
        self.slab = slab
        self.small = small
        self._whole = [_round_up(slab.address, ALIGNMENT), slab.address + slab.size]
        self.free = self._whole.copy()

    @property
    def unused(self) -> bool:
        return self.free == self._whole


Piece = tuple[int, int, Block]  # address, size and owner


class Allocation:
    """Filled in by the pool: an __init__ would add a third to the cost of allocating."""

    __slots__ = ("__weakref__", "address", "freed", "piece")
    address: int
    freed: deque[Piece]
    piece: Piece

    def __del__(self) -> None:
        # The garbage collector may run this while the pool's lock is held, so it only leaves a note.
        try:  # noqa: SIM105 (`suppress` would double the cost)
            self.freed.append(self.piece)
        except AttributeError:  # Ctrl-C struck before it was filled in
            pass


class Pool:
    """`new_slab` raises RasterMemoryError if the driver refuses, and `synchronize` waits for queued work.

    `synchronize_borrowers` waits for other libraries' work too.
    """

    def __init__(
        self,
        name: str,
        capacity: int,
        largest_slab: int,
        new_slab: Callable[[int], Slab],
        synchronize: Callable[[], None],
        synchronize_borrowers: Callable[[], None] | None = None,
    ) -> None:
        self._name, self.capacity, self._new_slab, self._synchronize = name, capacity, new_slab, synchronize
        self._synchronize_borrowers = synchronize_borrowers or synchronize
        # A block is larger than its request by what aligning its start may cost.
        self.max_request = (largest_slab // ALIGNMENT - 1) * ALIGNMENT
        self._lock = threading.Lock()
        self._blocks: list[Block] = []  # smallest first
        self._freed: deque[Piece] = deque()
        self._returned: deque[Piece] = deque()  # as `_freed`, for those that were lent
        self._unsettled: list[Piece] = []  # returned, but a borrower's queued work may still use them
        self._spare: defaultdict[int, list[Piece]] = defaultdict(list)  # by size, not yet merged
        # Bytes in use or in the deques. They grow only once those are emptied, so their peak is that of use.
        self._taken = self._peak = 0

    @property
    def reserved(self) -> int:
        """Bytes held from the driver."""
        return sum(block.slab.size for block in self._blocks)

    def allocate(self, nbytes: int) -> Allocation:
        size = (nbytes + ALIGNMENT - 1) & -ALIGNMENT or ALIGNMENT
        try:  # most often it is the size that was freed last, and `pop` needs no lock
            piece = self._freed.pop()
        except IndexError:
            piece = self._find_piece(nbytes, size)
        if piece[1] != size:
            self._freed.append(piece)
            piece = self._find_piece(nbytes, size)
        allocation = Allocation()
        allocation.address, allocation.piece, allocation.freed = piece[0], piece, self._freed
        return allocation

    def lend(self, allocation: object) -> None:
        """Work that we cannot follow may use it, even after it is dropped."""
        if isinstance(allocation, Allocation):
            allocation.freed = self._returned

    def find(self, address: int, nbytes: int) -> Any:
        """The slab that holds these bytes."""
        with self._lock:
            for block in self._blocks:
                if 0 <= address - block.slab.address <= block.slab.size - nbytes:
                    return block.slab
        raise RasterValueError(f"the {nbytes} bytes at {address:#x} are not memory of device {self._name}")

    def usage(self) -> Usage:
        with self._lock:
            self._merge_spare()
            return Usage(self._taken, self._unused_bytes(), self._peak, self.reserved)

    def release(self) -> None:
        with self._lock:
            self._settle()
            self._release_unused()

    def _find_piece(self, nbytes: int, size: int) -> Piece:
        try:
            return self._take_piece(nbytes, size)
        except RasterMemoryError:
            release_gpu_memory()
        return self._take_piece(nbytes, size)

    def _take_piece(self, nbytes: int, size: int) -> Piece:
        with self._lock:
            self._collect_freed()
            spare = self._spare.get(size)
            piece = spare.pop() if spare else self._new_piece(nbytes, size)
            self._taken += size
            self._peak = max(self._peak, self._taken)
            return piece

    def _collect_freed(self) -> None:
        while self._returned:
            self._unsettled.append(piece := self._returned.popleft())
            self._taken -= piece[1]
        while self._freed:
            try:
                piece = self._freed.popleft()
            except IndexError:  # another thread's `allocate` took it
                break
            self._taken -= piece[1]
            self._spare[piece[1]].append(piece)

    def _new_piece(self, nbytes: int, size: int) -> Piece:
        if nbytes < 0:
            raise RasterValueError(f"cannot allocate {nbytes} bytes")
        if size > self.max_request:
            raise RasterMemoryError(
                f"cannot allocate {nbytes} bytes on device {self._name}: "
                f"it allows at most {self.max_request} in one allocation"
            )
        piece = self._cut(size)
        if piece is None:
            self._merge_spare()
            piece = self._cut(size)
        if piece is None and self._unsettled:
            self._settle()
            piece = self._cut(size)
        while piece is None:
            self._grow(nbytes, size)
            piece = self._cut(size)
        return piece

    def _cut(self, size: int) -> Piece | None:
        small = size <= SMALL_BYTES
        for block in self._blocks:
            if block.small == small and (address := take(block.free, size)) is not None:
                return address, size, block
        return None

    def _merge_spare(self) -> None:
        self._collect_freed()
        while self._spare:
            for address, size, block in self._spare.popitem()[1]:
                include(block.free, address, address + size)

    def _settle(self) -> None:
        """Merge all that is free, and what borrowers have returned once their work is done."""
        self._collect_freed()
        if self._unsettled:
            self._synchronize_borrowers()
        while self._unsettled:
            piece = self._unsettled.pop()
            self._spare[piece[1]].append(piece)
        self._merge_spare()

    def _grow(self, nbytes: int, size: int) -> None:
        small = size <= SMALL_BYTES
        least = size + ALIGNMENT
        roomy = SMALL_BLOCK_BYTES if small else _round_up(least, LARGE_BLOCK_STEP)
        if self._unused_bytes() > IDLE_SHARE * self.capacity:
            self._release_unused()
        slab = self._try_slab(min(roomy, self.max_request + ALIGNMENT))
        if slab is None:
            self._release_unused()
            slab = self._try_slab(least)
        if slab is None:
            raise RasterMemoryError(
                f"cannot allocate {nbytes} bytes on device {self._name}: it is out of memory, "
                f"with {self.reserved} of its {self.capacity} bytes held by live arrays"
            )
        insort(self._blocks, Block(slab, small), key=lambda block: block.slab.size)

    def _try_slab(self, size: int) -> Slab | None:
        if self.reserved + size > self.capacity:  # some drivers would agree, and fail when it is touched
            return None
        try:
            return self._new_slab(size)
        except RasterMemoryError:
            return None

    def _unused_bytes(self) -> int:
        return sum(block.slab.size for block in self._blocks if block.unused)

    def _release_unused(self) -> None:
        unused = [block for block in self._blocks if block.unused]
        if unused:
            self._synchronize()
        for block in unused:
            self._blocks.remove(block)
            block.slab.destroy()


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
