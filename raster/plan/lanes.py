"""Which points one thread takes together, so that its loads and stores can be 16 bytes wide."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import gcd, lcm, prod
from typing import NamedTuple

from raster.plan.nodes import Access, Mode, Node

CHUNK = 16  # bytes in the widest access
SECTOR = 32  # bytes that memory moves as one
MAX_LANES = 64
_SHORT_AXIS = 7  # so short that a thread may take it whole, to reach the next one
_SMALL = 8192  # elements of an operand


class Block(NamedTuple):
    """A small box. Its sides divide the node's, so every operand sees it as fixed offsets."""

    sides: tuple[int, ...]

    @property
    def count_of_lanes(self) -> int:
        return prod(self.sides)


class Run(NamedTuple):
    """`width` neighbours in the C order of `axes`, along which one operand is contiguous."""

    axes: tuple[int, ...]
    width: int
    # Start each thread's lanes where the store's address is a multiple of this many elements, up to
    # `slack` points before the run itself starts.
    align: int = 1
    slack: int = 0
    # An operand whose rows are so long that the lanes reach into no more than so many is read row by row.
    most_rows: int = 0

    @property
    def count_of_lanes(self) -> int:
        return self.width


Lanes = Block | Run


def per_chunk(access: Access) -> int:
    return CHUNK // access.storage.dtype.itemsize


def by_stride(access: Access) -> list[int]:
    """The axes along which the access has a stride, fastest first. Its lookups may move it along others."""
    return list(_by_stride(access.strides))


@lru_cache(maxsize=64)  # asked again for each candidate
def _by_stride(strides: tuple[int, ...]) -> tuple[int, ...]:
    moving = [axis for axis, stride in enumerate(strides) if stride]
    return tuple(sorted(moving, key=lambda axis: (abs(strides[axis]), -axis)))


def run_axes(access: Access, sizes: Sequence[int]) -> list[int]:
    """The axes that the access walks as one, fastest first."""
    axes = by_stride(access)
    for count in range(1, len(axes)):
        if access.strides[axes[count]] != access.strides[axes[count - 1]] * sizes[axes[count - 1]]:
            return axes[:count]
    return axes


def packed_axes(access: Access, sizes: Sequence[int]) -> list[int]:
    """The axes over which the access leaves no gap, whichever way each runs, fastest first."""
    axes, covered = [], 1
    for axis in by_stride(access):
        if abs(access.strides[axis]) != covered or access.layout:
            break
        axes.append(axis)
        covered *= sizes[axis]
    return axes


def alignment(access: Access, moves: Iterable[int], at: int = 0) -> int:
    """The bytes, up to 16, that divide the address `offset + at` plus any multiples of `moves`."""
    width = access.storage.dtype.itemsize
    step = gcd(access.step, *moves, *[lookup.stride for lookup in access.lookups])
    return gcd(CHUNK, access.storage.misalignment + (access.offset + at) * width, step * width)


def suits_windows(access: Access) -> bool:
    """A window is 16 unaligned bytes, shifted out of aligned loads.

    It is slow at a buffer's ends, where a small operand that is broadcast would be all the time.
    """
    return 0 not in access.strides or access.storage.high - access.storage.low > _SMALL


def single(node: Node) -> Block:
    return Block((1,) * len(node.sizes))


def block_for(node: Node, accesses: Iterable[Access], chunk: int = CHUNK) -> Block:
    """The smallest box in which each of these has whole chunks, as far as the node's sizes allow."""
    sides = [1] * len(node.sizes)
    for access in accesses:
        needed, axes = max(chunk // access.storage.dtype.itemsize, 1), packed_axes(access, node.sizes)
        for axis in axes:
            size = node.sizes[axis]
            short = size % needed and axis != axes[-1] and (size <= _SHORT_AXIS or needed % size == 0)
            sides[axis] = lcm(sides[axis], size if short else gcd(size, needed))
            needed //= gcd(size, needed)
            if not short:
                break
    return Block(tuple(sides))


def store_bytes(node: Node, block: Block) -> int:
    """How wide the stores of a block can be."""
    store, width = node.store, node.store.storage.dtype.itemsize
    contiguous, inside = 1, []
    for axis in packed_axes(store, node.sizes):
        contiguous *= block.sides[axis]
        inside.append(axis)
        if block.sides[axis] < node.sizes[axis]:
            break
    others = [stride for axis, stride in enumerate(store.strides) if axis not in inside]
    return max(alignment(store, [contiguous, *others]), width)


def chunk_block(node: Node) -> Block | None:
    """The box that is exactly one aligned chunk of the store, if there is one."""
    block = block_for(node, [node.store])
    stored = block.count_of_lanes * node.store.storage.dtype.itemsize
    return block if stored == CHUNK == store_bytes(node, block) else None


def store_run(node: Node, most_axes: int | None = None) -> Run | None:
    """Whole chunks of the destination, wherever its rows start and end."""
    store = node.store
    axes = packed_axes(store, node.sizes)[:most_axes]
    if not axes or store.lookups or node.guard or node.mode is not Mode.DISTINCT:
        return None
    others = [stride for axis, stride in enumerate(store.strides) if axis not in axes]
    known, width = alignment(store, others), store.storage.dtype.itemsize
    slack = 0 if known == CHUNK else (SECTOR - known) // width
    return Run(tuple(reversed(axes)), per_chunk(store), SECTOR // width, slack)
