"""Whether addresses can meet. Every answer errs towards "they may", and none enumerates elements."""

from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from raster.plan.nodes import Access, Load, Mode, Node, Storage, walk

Term = tuple[int, int]  # (stride, n): adds stride times any of 0..n

_SEARCH_BUDGET = 200  # steps of the search, after which the answer is "they may"


def memory(storage: Storage) -> Hashable:
    """Equal for storages that may share bytes."""
    return storage if storage.group is None else storage.group


def terms(access: Access, sizes: Sequence[int]) -> list[Term]:
    """What one iteration can add to the access's offset: a term for each axis, then for each lookup."""
    found = [(stride, size - 1) for stride, size in zip(access.strides, sizes, strict=True)]
    for lookup in access.lookups:
        found.append((lookup.stride, max(lookup.extent - 1, 0)))
    return found


def reach(access: Access, sizes: Sequence[int], count: int = 1) -> tuple[int, int]:
    """The lowest address over `count` iterations, and one past the highest, ignoring any layout."""
    low = high = access.offset
    for stride, n in (*terms(access, sizes), (access.step, count - 1)):
        if stride < 0:
            low += stride * n
        else:
            high += stride * n
    return low, high + 1


def may_sum_into(addends: Iterable[Term], low: int, high: int) -> bool:
    """Whether some choice of the terms may sum to a number in `low..high`."""
    counts: dict[int, int] = {}
    most = 0
    for stride, n in addends:
        if stride < 0:
            stride, low, high = -stride, low - stride * n, high - stride * n
        if stride and n:
            counts[stride] = counts.get(stride, 0) + n
            most += stride * n
    return high >= 0 and low <= most and _search(tuple(sorted(counts.items())), low, high)


@lru_cache(maxsize=4096)
def _search(ascending: tuple[Term, ...], low: int, high: int) -> bool:
    """Tries multiples of the largest stride first, and only those that the smaller ones could complete."""
    levels: list[tuple[int, int, int, int]] = []  # stride, n, and the sum and the gcd of the terms below
    below = divisor = 0
    for stride, n in ascending:
        if not levels and stride <= high - low + 1:
            low -= stride * n  # too fine to step over the window, so it only widens it
        else:
            levels.append((stride, n, below, divisor))
            below, divisor = below + stride * n, gcd(divisor, stride)
    budget = _SEARCH_BUDGET

    def visit(depth: int, low: int, high: int) -> bool:
        nonlocal budget
        if depth < 0:
            return low <= 0 <= high
        stride, n, below, divisor = levels[depth]
        common = gcd(stride, divisor)
        if high // common * common < low:
            return False
        for times in range(max(0, -((below - low) // stride)), min(n, high // stride) + 1):
            budget -= 1
            if budget < 0 or visit(depth - 1, low - stride * times, high - stride * times):
                return True
        return False

    return visit(len(levels) - 1, low, high)


class Footprint(NamedTuple):
    """The bytes that an access may touch: `width` of them from each address."""

    memory: Hashable
    start: int
    terms: tuple[Term, ...]
    step: int
    width: int


@lru_cache(maxsize=1024)  # each pass asks about a node's neighbours many times running
def footprint(access: Access, sizes: tuple[int, ...]) -> Footprint:
    storage = access.storage
    width = storage.dtype.itemsize
    if access.layout:
        whole = (storage.high - storage.low) * width
        return Footprint(memory(storage), storage.origin + storage.low * width, (), 0, whole)
    scaled = tuple([(stride * width, n) for stride, n in terms(access, sizes) if stride and n])
    return Footprint(
        memory(storage), storage.origin + access.offset * width, scaled, access.step * width, width
    )


@lru_cache(maxsize=4096)  # regions of one shape meet or miss alike at equal distances
def _meet(a: tuple[Term, ...], b: tuple[Term, ...], low: int, high: int, *extra: Term) -> bool:
    return may_sum_into((*a, *((-stride, n) for stride, n in b), *extra), low, high)


def meet(a: Footprint, b: Footprint, count: int = 1) -> bool:
    """Whether the two may share a byte within one of `count` iterations."""
    if a.memory != b.memory:
        return False
    gap = b.start - a.start
    return _meet(a.terms, b.terms, gap - a.width + 1, gap + b.width - 1, (a.step - b.step, count - 1))


def meet_across(a: Footprint, b: Footprint, count: int) -> bool:
    """Whether the two may share a byte in different iterations."""
    return a.memory == b.memory and (_meets_earlier(a, b, count) or _meets_earlier(b, a, count))


def _meets_earlier(a: Footprint, b: Footprint, count: int) -> bool:
    """Whether `a` may touch what `b` touched in an earlier iteration."""
    gap, moves = b.start - a.start - a.step, ((a.step - b.step, count - 2), (a.step, count - 2))
    return _meet(a.terms, b.terms, gap - a.width + 1, gap + b.width - 1, *moves)


def colliding_axes(access: Access, sizes: Sequence[int]) -> list[int]:
    """The axes along which two points may differ and still have one address."""
    return list(_colliding(tuple(terms(access, sizes)), len(sizes)))


@lru_cache(maxsize=256)
def _colliding(every: tuple[Term, ...], rank: int) -> tuple[int, ...]:
    if _is_nested(every):
        return ()
    colliding = []
    for axis, (stride, n) in enumerate(every[:rank]):
        others = every[:axis] + every[axis + 1 :]
        # Look for 1..n steps along this axis that -m..m steps along each other one undo.
        target = sum(s * m for s, m in others) - stride
        if n and may_sum_into([(stride, n - 1), *((s, 2 * m) for s, m in others)], target, target):
            colliding.append(axis)
    return tuple(colliding)


def _is_nested(addends: Iterable[Term]) -> bool:
    """Whether each stride steps over all the smaller ones, as in any slice of a dense array."""
    below = 0
    for stride, n in sorted((abs(stride), n) for stride, n in addends if n):
        if stride <= below:
            return False
        below += stride * n
    return True


def stores_distinctly(node: Node) -> bool:
    if node.mode is Mode.DISTINCT or any(lookup.unique for lookup in node.store.lookups):
        return True
    return not stores_collide(node)


def stores_collide(node: Node) -> bool:
    """Whether, going by the store's strides alone, two of the parallel points may have one address."""
    store, outer = node.store, node.outer
    return bool(
        colliding_axes(store._replace(strides=store.strides[: len(outer)]) if node.folded else store, outer)
    )


def racing_reads(node: Node, count: int = 1) -> list[Access]:
    """The reads that may see what another point of the node writes."""
    shared = [read for read in node.reads if memory(read.storage) == memory(node.store.storage)]
    if not shared:
        return []
    written = footprint(node.store, node.sizes)
    folded = walk(node.folds)

    def own_element(read: Access) -> bool:
        here, there = read.storage, node.store.storage
        width = here.dtype.itemsize
        return (
            read._replace(storage=there, offset=node.store.offset) == node.store
            and width == there.dtype.itemsize
            and here.origin + read.offset * width == there.origin + node.store.offset * width
            and (not read.layout or here.origin == there.origin)
            and Load(read) not in folded
            and stores_distinctly(node)
        )

    return [r for r in shared if not own_element(r) and meet(footprint(r, node.sizes), written, count)]


def forget_answers() -> None:
    """Cached answers are about one program's sizes, and would otherwise pile up over many."""
    _search.cache_clear()
    _meet.cache_clear()
    footprint.cache_clear()
    _colliding.cache_clear()
