"""Cutting a long fold into partial folds and a fold of their results."""

from collections.abc import Callable
from math import prod

from raster.plan.arithmetic import ceil_div
from raster.plan.axes import Remap, picking, reordered
from raster.plan.exprs import cost
from raster.plan.facts import Target
from raster.plan.folds import choices, reductions
from raster.plan.nests import products as nests
from raster.plan.nests.bands import bands_wanted
from raster.plan.nests.schedules import Nest
from raster.plan.nodes import Access, Expr, Fold, Load, Mode, Node, walk
from raster.plan.scratch import temporary, with_fold_spilt
from raster.plan.simplify import simplified

_FEW_OUTPUTS = 4096  # whose epilogue is not worth a launch of its own
_CHEAP_EPILOGUE, _TERMS_TO_AN_OP = 4, 32  # instructions; and the terms that a CPU folds in the time of one
_LONG_RUN_BYTES, _MANY_RUNS, _CACHED_TERMS = 512, 16, 1 << 15  # on a CPU
_SEARCHED = 1024  # numbers of runs, on either side of the one wanted
_GRANULE = 16  # elements: a GPU's runs of terms are multiples of it, which keeps their loads wide


def in_stages(node: Node, target: Target) -> list[Node]:
    """A simplified node whose Fold is too long, as partial folds into scratch and a fold of those."""
    if node.mode is Mode.ROWS or not node.folds:
        return [node]
    on_cpu = target.kind == "cpu"
    if on_cpu and _finishes_slowly(node, target):
        return list(map(simplified, with_fold_spilt(node, "folds")))
    if on_cpu and _has_short_runs(node):
        return [stage for part in _last_axis_apart(node) for stage in in_stages(part, target)]
    if on_cpu and (bands := bands_wanted(node)) > 1:
        return [stage for part in in_parts(node, bands, _closest_runs) for stage in in_stages(part, target)]
    if on_cpu:
        parts = ceil_div(node.fold_steps, choices.MAX_STEPS)
    else:
        parts = reductions.parts_wanted(node, target, choices.most_terms(node, target))
    if parts <= 1:
        return [node]
    split = in_parts(node, parts, _even_runs if on_cpu else _closest_runs, parts_first=not on_cpu)
    return [stage for part in split for stage in in_stages(part, target)]


def _finishes_slowly(node: Node, target: Target) -> bool:
    """Whether a CPU's vectors would run along the fold, and leave a costly epilogue one lane at a time."""
    price = cost(node.exprs) - cost(walk(node.folds))
    if price <= _CHEAP_EPILOGUE or node.fold_steps > min(_TERMS_TO_AN_OP * price, choices.MAX_STEPS):
        return False
    if prod(node.outer) < _FEW_OUTPUTS:
        return False
    best = next(iter(nests.candidates(node, target)))
    return isinstance(best, Nest) and best.inner is not None and best.inner >= len(node.outer)


def _has_short_runs(node: Node) -> bool:
    """Whether the last fold axis spans many short runs of memory, beside which lie other outputs' runs."""
    loads = [expr.access for expr in walk(node.folds) if isinstance(expr, Load)]
    if node.folded < 2 or len(loads) != 1 or loads[0].lookups or prod(node.sizes) < _CACHED_TERMS:
        return False
    (terms,), length = loads, node.sizes[-1]
    run = length * abs(terms.strides[-1])
    return (
        run in map(abs, terms.strides[: len(node.outer)])
        and 0 < run * terms.storage.dtype.itemsize < _LONG_RUN_BYTES
        and node.fold_steps >= _MANY_RUNS * length
    )


def _last_axis_apart(node: Node) -> list[Node]:
    """Simplified nodes that fold the other axes as the columns of long rows, and then the last."""
    rank, last, (fold,) = len(node.outer), len(node.sizes) - 1, node.folds
    (strides,) = (expr.access.strides for expr in walk([fold]) if isinstance(expr, Load))
    kept = sorted([*range(rank), last], key=lambda axis: -abs(strides[axis]))
    sums = temporary("partial folds", fold.dtype, [node.sizes[axis] for axis in kept])
    axes, store = [*kept, *range(rank, last)], sums._replace(strides=sums.strides + (0,) * (last - rank))
    sizes = tuple(node.sizes[axis] for axis in axes)
    columns = Node(sizes, store, picking(axes).expr(fold), last - rank, Mode.DISTINCT, origins=node.origins)
    in_order = picking(map(kept.index, sorted(kept))).access(sums)
    return [simplified(columns), simplified(_final_fold(node, in_order, node.sizes[last]))]


Runs = list[tuple[int, int]]  # (how many, of what length), in order along the axis that is cut


def _even_runs(node: Node, cut: int, parts: int) -> Runs:
    short, longer = divmod(node.sizes[cut], parts)
    return [(longer, short + 1), (parts - longer, short)]


def _aligned_runs(node: Node, cut: int, parts: int) -> Runs:
    """Equal runs if nearly as many divide the axis, since what is left over takes a launch of its own."""
    size, granule = node.sizes[cut], _granule(node, cut, parts)
    fewer = range(parts, max(parts // 2, parts - _SEARCHED), -1)
    parts = next((number for number in fewer if size % (number * granule) == 0), parts)
    return _even_runs(node, cut, parts) if granule == 1 else _equal_runs(size, parts, granule)


def _closest_runs(node: Node, cut: int, parts: int) -> Runs:
    """The equal runs that leave the least over, since each large launch ends with the device half idle."""
    size, granule, reach = node.sizes[cut], _granule(node, cut, parts), min(parts // 2, _SEARCHED)
    near = range(max(parts - reach, 2), min(parts + reach, size // granule) + 1)
    best = min(near, key=lambda number: (size % (number * granule), abs(number - parts)))
    return _equal_runs(size, best, granule)


def _granule(node: Node, cut: int, parts: int) -> int:
    fine = any(0 < abs(read.strides[cut]) < _GRANULE for read in node.reads)
    return _GRANULE if fine and node.sizes[cut] >= parts * _GRANULE else 1


def _equal_runs(size: int, parts: int, granule: int) -> Runs:
    length = size // (parts * granule) * granule
    return [(parts, length), (int(size > parts * length), size - parts * length)]


def in_parts(
    node: Node,
    parts: int,
    runs_of: Callable[[Node, int, int], Runs] = _aligned_runs,
    parts_first: bool = True,
) -> list[Node]:
    """Simplified nodes that fold about so many parts of the terms into scratch, and last their total."""
    axes = list(range(len(node.outer), len(node.sizes)))
    dealt = []  # fold axes that become parallel axes whole
    while parts > node.sizes[axes[0]]:
        parts = ceil_div(parts, node.sizes[axes[0]])
        dealt.append(axes.pop(0))
    cut = axes.pop(0)  # and the one that is cut into runs
    runs = runs_of(node, cut, parts)

    counts = [sum(number for number, _ in runs), *(node.sizes[axis] for axis in dealt)]
    sums = _partial_sums(node, counts, parts_first)
    writers = _partial_folds(node, sums, cut, runs, dealt, axes)
    return [simplified(part) for part in (*writers, _final_fold(node, sums, prod(counts)))]


def _partial_sums(node: Node, counts: list[int], parts_first: bool) -> Access:
    """Scratch over the node's parallel axes and then `counts`, which may lie outermost in memory."""
    dtype = node.folds[0].dtype
    if not parts_first:
        return temporary("partial folds", dtype, [*node.outer, *counts])
    sums = temporary("partial folds", dtype, [*counts, *node.outer])
    return sums._replace(strides=sums.strides[len(counts) :] + sums.strides[: len(counts)])


def _partial_folds(
    node: Node, sums: Access, cut: int, runs: Runs, dealt: list[int], kept: list[int]
) -> list[Node]:
    """A node for each length of run."""
    rank = len(node.outer)
    writers, first, start = [], 0, 0
    for number, length in (run for run in runs if run[0]):
        moves = (*picking(range(rank)).moves, ((cut, length),), *picking([*dealt, *kept, cut]).moves)
        sizes = (*node.outer, number, *(node.sizes[axis] for axis in dealt + kept), length)
        store = sums._replace(
            offset=first * sums.strides[rank], strides=sums.strides + (0,) * (len(kept) + 1)
        )
        value = Remap(moves, ((cut, start),)).expr(node.folds[0])
        writers.append(Node(sizes, store, value, len(kept) + 1, Mode.DISTINCT, origins=node.origins))
        first, start = first + number, start + number * length
    return writers


def _final_fold(node: Node, sums: Access, count: int) -> Node:
    rank = len(node.outer)
    partial = Load(sums._replace(strides=(*sums.strides[:rank], sums.strides[-1])))

    def change(expr: Expr) -> Expr:
        return Fold(expr.op, expr.start, partial) if isinstance(expr, Fold) else expr

    return reordered(node, range(rank + 1)).rewritten(change, sizes=(*node.outer, count), folded=1)
