"""The window kernel of a GPU. It does little arithmetic for each byte, so it stages nothing: a thread folds a
block of neighbouring outputs in registers, and loads each element that they share once."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod

from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import cost
from raster.plan.facts import Target
from raster.plan.folds.choices import serial
from raster.plan.lanes import CHUNK, SECTOR
from raster.plan.nodes import Node, walk
from raster.plan.overlap import memory
from raster.plan.windows.recognise import Window, as_window, mask_of
from raster.plan.windows.sweeps import sweep_along

_THREADS = 128
_FEW_FILTERS, _FEW_TERMS = 8, 64  # beyond these, a product's tiles reuse more
_SUM_BYTES, _FEW_TAPS = 128, 9  # of a thread, with a window of no more taps
_MOST_TERMS = 800  # that are unrolled, over all of a thread's outputs
_MAX_CODE = 4096  # rough instructions in the fold, and again in the epilogue, to bound the compile time
_MOST_OVERHANG = 1 << 23  # elements, which 32-bit indices leave room for
_BUSY_THREADS = 512  # on each processor
_BURST = 64  # bytes that memory is best read in


@dataclass(frozen=True)
class WindowBlocks:
    """Where a side does not divide its axis, the last block steps back and stores some outputs again."""

    sides: tuple[int, ...]  # of the block, along each parallel axis
    unrolled: tuple[int, ...]  # fold axes; each point of the others is a turn of a loop
    threads: int
    # Threads follow the destination's memory, but first so many go along the image's fast axis.
    lead: tuple[int, int] = (0, 1)  # (axis, threads)
    kernel = "window"
    parts = 1
    shared_bytes = 0

    def counts(self, node: Node) -> list[int]:
        return [ceil_div(size, side) for size, side in zip(node.outer, self.sides, strict=True)]

    def looped(self, node: Node) -> list[int]:
        return [axis for axis in range(len(node.outer), len(node.sizes)) if axis not in self.unrolled]

    def groups(self, node: Node) -> int:
        return ceil_div(prod(self.counts(node)), self.threads)

    def describe(self, node: Node) -> str:
        block = "x".join(str(side) for side in self.sides if side > 1) or "1"
        return f"{block} outputs to a thread, {prod(node.sizes[k] for k in self.unrolled)} taps at a turn"


def suited(node: Node, target: Target) -> Window | None:
    """The simplified node as a window, if this kernel is the one for it."""
    window = as_window(node)
    if window is None or serial(node, target).parts > 1 or _overhang(window) >= _MOST_OVERHANG:
        return None
    terms = node.fold_steps
    if window.count(window.filters) >= _FEW_FILTERS:
        return window if window.count(window.taps) == terms <= _FEW_TERMS else None
    # Few outputs of many terms need threads that share each fold.
    return window if terms <= _FEW_TERMS or prod(node.outer) >= _FEW_TERMS * terms else None


def _overhang(window: Window) -> int:
    """How far outside its buffer the address of a padded pixel may lie."""
    node, total = window.node, 0
    for lookup in node.lookups:
        if mask := mask_of(lookup):
            moves = [stride * (size - 1) for stride, size in zip(mask.strides, node.sizes, strict=True)]
            low, high = (mask.offset + sum(pick(move, 0) for move in moves) for pick in (min, max))
            total += max(-low, high - lookup.extent, 0) * max(abs(lookup.stride), 1)
    return total


def candidates(node: Node, target: Target) -> Iterator[WindowBlocks]:
    window = suited(node, target)
    if window is None:
        return
    found = dict.fromkeys(blocks(window, target, _sides(window, lanes)) for lanes in _lane_counts(window))
    busy = _BUSY_THREADS * target.processors
    yield from sorted(found, key=lambda schedule: -min(prod(schedule.counts(node)), busy))


def blocks(window: Window, target: Target, sides: tuple[int, ...]) -> WindowBlocks:
    return WindowBlocks(
        sides, _unrolled(window, prod(sides)), min(_THREADS, target.max_threads), _lead(window, sides)
    )


def _lane_counts(window: Window) -> list[int]:
    """How many outputs a thread might take, best first. Strides and large windows leave room for fewer."""
    node = window.node
    sweeps = (sweep_along(node, window.image, axis, window.taps) for axis in window.pixels[-2:])
    crowding = prod(min(sweep.period, 2) for sweep in sweeps) * (1 + (window.count(window.taps) > _FEW_TAPS))
    best = _SUM_BYTES // window.fold.dtype.itemsize // min(crowding, 4)
    most = _MAX_CODE // max(cost(node.exprs), 1)
    return [lanes for lanes in (best, best // 2, 4, min(2 * best, 32)) if lanes <= most] + [1]


def _fast_axis(window: Window) -> int:
    """The parallel axis along which the image's elements are nearest."""
    steps = [abs(pitch) for pitch in window.pitches]
    return min(reversed(range(len(window.node.outer))), key=lambda axis: (not steps[axis], steps[axis]))


def _sides(window: Window, lanes: int) -> tuple[int, ...]:
    """First for wide stores and loads, and then for the most sharing of the image."""
    node, last = window.node, len(window.node.outer) - 1
    sides = [1] * len(node.outer)

    def room(axis: int) -> int:
        return lanes // prod(sides) * sides[axis]

    if _takes_whole_rows(window, lanes):
        return (*sides[:-1], node.outer[-1])
    for axis, access in (last, node.store), (_fast_axis(window), window.image.access):
        if axis in window.pixels:
            most = 8 if lanes >= 32 else 4
        else:  # each channel holds weights of its own, and shares no pixel with the next
            most = 4 if window.count(window.taps) <= _FEW_TAPS else 2
        width = min(most, CHUNK // access.storage.dtype.itemsize)
        sides[axis] = max(sides[axis], gcd(width, node.sizes[axis], room(axis)))
    for axis in window.filters[-1:]:
        sides[axis] = max(sides[axis], _fitted(node, axis, min(4, room(axis))))
    spatial = [axis for axis in window.pixels[-2:] if sides[axis] == 1 and axis != last]
    is_wide = len(spatial) > 1 or (window.image.dtype.itemsize > 2 and sides[last] > 1)
    longest = 4 if is_wide else 8 if sides[last] > 1 else 16
    # A large window loops over its rows, so only its columns are shared.
    for axis in spatial if window.count(window.taps) <= _FEW_TAPS else reversed(spatial):
        sides[axis] = _fitted(node, axis, min(longest, room(axis)))
    return tuple(sides)


def _takes_whole_rows(window: Window, lanes: int) -> bool:
    """A row within one sector that only 4-byte accesses divide is best left whole: it needs no masks."""
    size, width = window.node.outer[-1], window.image.dtype.itemsize
    dense = window.pitches[len(window.node.outer) - 1] == 1 and not window.filters
    return dense and width == 2 and size % 4 == 2 and CHUNK < size * width <= SECTOR and lanes >= 32


def _fitted(node: Node, axis: int, most: int) -> int:
    """The side that wastes least. A node that reads its destination may not store an output twice."""
    size = node.sizes[axis]
    in_place = any(memory(read.storage) == memory(node.store.storage) for read in node.reads)
    sides = [side for side in range(1, min(most, size) + 1) if size % side == 0 or not in_place]
    return min(sides, key=lambda side: ceil_div(size, side) * (side + 1))


def _unrolled(window: Window, lanes: int) -> tuple[int, ...]:
    """As many fold axes as the code has room for, the taps and the nearest first."""
    node, steps = window.node, window.pitches
    room = min(_MOST_TERMS, _MAX_CODE // max(cost(walk(node.folds)), 1)) // lanes
    axes = []
    for axis in sorted(
        range(len(node.outer), len(steps)), key=lambda k: (k not in window.taps, abs(steps[k]))
    ):
        if node.sizes[axis] <= room:
            axes.append(axis)
            room //= node.sizes[axis]
    return tuple(sorted(axes))


def _lead(window: Window, sides: tuple[int, ...]) -> tuple[int, int]:
    axis = _fast_axis(window)
    if axis == len(sides) - 1:
        return 0, 1
    most = max(_BURST // (sides[axis] * window.image.dtype.itemsize), 1)
    count = ceil_div(window.node.sizes[axis], sides[axis])
    return axis, max(threads for threads in range(1, most + 1) if count % threads == 0)
