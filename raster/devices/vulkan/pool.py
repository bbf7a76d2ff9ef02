"""Device memory, cut from large blocks: asking the driver takes hundreds of microseconds.

Freed memory is handed out again at once, although queued work may still use it. That is safe because
whatever touches it next is queued later, and barriers are placed by address.
"""

import threading
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Callable

from raster.devices.vulkan.buffers import Buffer, Location, memory_type
from raster.devices.vulkan.context import Context
from raster.devices.vulkan.ranges import include, take
from raster.errors import RasterMemoryError, RasterValueError

ALIGNMENT = 256
# Requests up to this size share blocks of their own, so that a small array never pins a large block.
SMALL_BYTES = 4 << 20
SMALL_BLOCK_BYTES = 32 << 20
LARGE_BLOCK_STEP = 2 << 20
# Before the pool grows, unused blocks go back to the driver if they hold more than this share of the heap.
IDLE_SHARE = 1 / 8


class Block:
    def __init__(self, buffer: Buffer, small: bool) -> None:
        self.buffer = buffer
        self.small = small
        self._whole = [_round_up(buffer.address, ALIGNMENT), buffer.address + buffer.size]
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
    def __init__(self, context: Context, synchronize: Callable[[], None]) -> None:
        self._context = context
        self._synchronize = synchronize
        memory = context.adapter.memory
        heap = memory.memoryTypes[memory_type(context.adapter, Location.DEVICE)].heapIndex
        self.capacity: int = memory.memoryHeaps[heap].size
        # A block is larger than its request by what aligning its start may cost.
        self.max_request = (context.adapter.max_allocation // ALIGNMENT - 1) * ALIGNMENT
        self._lock = threading.Lock()
        self._blocks: list[Block] = []  # smallest first
        self._freed: deque[Piece] = deque()
        self._spare: defaultdict[int, list[Piece]] = defaultdict(list)  # by size, not yet merged

    @property
    def reserved(self) -> int:
        """Bytes held from the driver."""
        return sum(block.buffer.size for block in self._blocks)

    def allocate(self, nbytes: int) -> Allocation:
        if self._context.failure:
            self._context.require_usable()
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

    def find(self, address: int, nbytes: int) -> Buffer:
        """The buffer that holds these bytes."""
        with self._lock:
            for block in self._blocks:
                if 0 <= address - block.buffer.address <= block.buffer.size - nbytes:
                    return block.buffer
        raise RasterValueError(
            f"the {nbytes} bytes at {address:#x} are not memory of device {self._context.name}"
        )

    def _find_piece(self, nbytes: int, size: int) -> Piece:
        with self._lock:
            while self._freed:
                try:
                    piece = self._freed.popleft()
                except IndexError:  # another thread's `allocate` took it
                    break
                self._spare[piece[1]].append(piece)
            spare = self._spare.get(size)
            return spare.pop() if spare else self._new_piece(nbytes, size)

    def _new_piece(self, nbytes: int, size: int) -> Piece:
        if nbytes < 0:
            raise RasterValueError(f"cannot allocate {nbytes} bytes")
        if size > self.max_request:
            raise RasterMemoryError(
                f"cannot allocate {nbytes} bytes on device {self._context.name}: "
                f"its driver allows at most {self.max_request} in one allocation"
            )
        piece = self._cut(size)
        if piece is None:
            self._merge_spare()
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
        while self._spare:
            for address, size, block in self._spare.popitem()[1]:
                include(block.free, address, address + size)

    def _grow(self, nbytes: int, size: int) -> None:
        small = size <= SMALL_BYTES
        least = size + ALIGNMENT
        roomy = SMALL_BLOCK_BYTES if small else _round_up(least, LARGE_BLOCK_STEP)
        if sum(block.buffer.size for block in self._blocks if block.unused) > IDLE_SHARE * self.capacity:
            self._release_unused()
        buffer = self._try_buffer(min(roomy, self.max_request + ALIGNMENT))
        if buffer is None:
            self._release_unused()
            buffer = self._try_buffer(least)
        if buffer is None:
            raise RasterMemoryError(
                f"cannot allocate {nbytes} bytes on device {self._context.name}: it is out of memory, "
                f"with {self.reserved} of its {self.capacity} bytes held by live arrays"
            )
        insort(self._blocks, Block(buffer, small), key=lambda block: block.buffer.size)

    def _try_buffer(self, size: int) -> Buffer | None:
        if self.reserved + size > self.capacity:  # some drivers would agree, and fail when it is touched
            return None
        try:
            return Buffer(self._context, size, Location.DEVICE)
        except RasterMemoryError:
            return None

    def _release_unused(self) -> None:
        unused = [block for block in self._blocks if block.unused]
        if unused:
            self._synchronize()
        for block in unused:
            self._blocks.remove(block)
            block.buffer.destroy()


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
