"""Whether some strided boxes together reach every element of a buffer, proved without listing them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Addresses = tuple[int, Sequence[int], Sequence[int]]  # an offset, sizes and strides

_MOST_STRIDES = 6  # in a tiling; each doubles the work


class _Comb(NamedTuple):
    """The addresses `start..stop-1`, repeated along `axes` like the teeth of a comb.

    Axes are (stride, length) pairs, smallest stride first.
    """

    axes: tuple[tuple[int, int], ...]
    start: int
    stop: int


def covers(boxes: Iterable[Addresses], count: int) -> bool:
    """True only if they reach all of `0..count-1`. Irregular boxes that overlap may give False."""
    combs = [_comb_of(*box) for box in boxes if 0 not in box[1]]
    while len(joined := _join_neighbours(combs)) < len(combs):
        combs = joined
    whole = _Comb((), 0, count)
    return count == 0 or whole in combs or _tile(combs, whole)


def _tile(combs: list[_Comb], whole: _Comb) -> bool:
    """Whether each address is in exactly one comb, as with a border around a middle.

    Count the combs at each address, less the whole. That is zero everywhere just if its difference from
    itself a stride further on is. After one such difference for each stride, only corners are left of a comb.
    """
    strides = {stride for comb in combs for stride, _ in comb.axes}
    if len(strides) > _MOST_STRIDES:
        return False
    total: Counter[int] = Counter()
    for comb, sign in (whole, -1), *((comb, 1) for comb in combs):
        lengths, corners = dict(comb.axes), [(comb.start, sign), (comb.stop, -sign)]
        for stride in strides:
            corners += [(at + stride * lengths.get(stride, 1), -weight) for at, weight in corners]
        for at, weight in corners:
            total[at] += weight
    return not any(total.values())


def _comb_of(start: int, size: Sequence[int], strides: Sequence[int]) -> _Comb:
    axes: list[tuple[int, int]] = []
    for n, stride in sorted(zip(size, strides, strict=True), key=lambda axis: abs(axis[1])):
        start += min(0, (n - 1) * stride)
        if n == 1 or stride == 0:
            continue
        if axes and axes[-1][0] * axes[-1][1] == abs(stride):
            inner_stride, inner_n = axes.pop()
            axes.append((inner_stride, inner_n * n))
        else:
            axes.append((abs(stride), n))
    return _close_gaps(_Comb(tuple(axes), start, start + 1))


def _close_gaps(comb: _Comb) -> _Comb:
    """A run that reaches its own next repetition is one longer run."""
    axes, start, stop = comb
    while axes and axes[0][0] <= stop - start:
        (stride, n), axes = axes[0], axes[1:]
        stop += (n - 1) * stride
    return _Comb(axes, start, stop)


def _join_neighbours(combs: list[_Comb]) -> list[_Comb]:
    """Combs that repeat alike, and whose runs touch, become one."""
    alike: dict[object, list[_Comb]] = defaultdict(list)
    for comb in sorted(combs):
        row = alike[comb.axes]
        if row and comb.start <= row[-1].stop:
            row[-1] = row[-1]._replace(stop=max(row[-1].stop, comb.stop))
        else:
            row.append(comb)
    return [_close_gaps(comb) for row in alike.values() for comb in row]
