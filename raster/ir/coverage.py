"""Whether some views together reach every element of a buffer, proved without listing the elements."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from raster.ir.views import View


class _Comb(NamedTuple):
    """The addresses `start..stop-1`, repeated along `axes` like the teeth of a comb.

    Axes are (stride, length) pairs, smallest stride first.
    """

    axes: tuple[tuple[int, int], ...]
    start: int
    stop: int


def covers(views: Iterable[View], count: int) -> bool:
    """True only if the affine views reach all of `0..count-1`. An irregular tiling may give False."""
    combs = [_comb_of(view) for view in views if 0 not in view.size]
    while len(joined := _join_neighbours(combs)) < len(combs):
        combs = joined
    return count == 0 or _Comb((), 0, count) in combs


def _comb_of(view: View) -> _Comb:
    start = view.offset
    axes: list[tuple[int, int]] = []
    for n, stride in sorted(zip(view.size, view.strides, strict=True), key=lambda axis: abs(axis[1])):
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
