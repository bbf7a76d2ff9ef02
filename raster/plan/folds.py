"""The plain schedule of folds and ordered stores: one thread walks the fold axes of each output."""

from dataclasses import dataclass
from math import prod

from raster.ir.ops import LOOPING
from raster.plan.axes import Remap, picking, reordered
from raster.plan.exprs import cost
from raster.plan.facts import Target
from raster.plan.nodes import Access, Expr, Fold, Load, Mode, Node
from raster.plan.scratch import temporary
from raster.plan.simplify import simplified

# Some Vulkan drivers silently end a thread's loops after 65,535 trips in all. The same bound keeps the
# rounding error of a long float32 sum small.
_MAX_STEPS = 16_384
_TRIPS_IN_AN_OP = 64
_BUSY_THREADS = 1 << 16  # a GPU with fewer is mostly idle
_FEWEST_STEPS = 256  # that are worth a thread of their own


@dataclass(frozen=True)
class Serial:
    threads: int
    steps: int  # in each part
    parts: int
    kernel = "fold"
    shared_bytes = 0

    def groups(self, node: Node) -> int:
        return -(-prod(node.outer) // self.threads)

    def describe(self, node: Node) -> str:
        walk = "stores in order" if node.mode is Mode.ORDERED else "terms"
        return f"{node.fold_steps} {walk} to a thread" + (
            f", in {self.parts} parts" if self.parts > 1 else ""
        )


def serial(node: Node, target: Target) -> Serial:
    steps = min(node.fold_steps, _max_steps(node, target))
    return Serial(min(128, target.max_threads), steps, -(-node.fold_steps // steps))


def _max_steps(node: Node, target: Target) -> int:
    looping = sum(cost([expr]) > LOOPING for expr in node.exprs) if target.kind == "vulkan" else 0
    return max(_MAX_STEPS // (_TRIPS_IN_AN_OP * looping), 2) if looping else _MAX_STEPS


def in_stages(node: Node, target: Target) -> list[Node]:
    """A simplified node whose Fold is too long, as partial folds into scratch and a fold of those."""
    fold = next((expr for expr in node.exprs if isinstance(expr, Fold)), None)
    parts = -(-node.fold_steps // _max_steps(node, target))
    if target.kind != "cpu":
        parts = max(parts, min(_BUSY_THREADS // prod(node.outer), node.fold_steps // _FEWEST_STEPS))
    if fold is None or parts <= 1:
        return [node]

    # Neighbouring threads of a GPU should read neighbouring elements; a CPU thread wants a run of its own.
    interleave = target.kind != "cpu"
    rank = len(node.outer)
    axes = list(range(rank, len(node.sizes)))[:: -1 if interleave else 1]
    dealt = []  # fold axes that become parallel axes whole
    while parts > node.sizes[axes[0]]:
        parts = -(-parts // node.sizes[axes[0]])
        dealt.append(axes.pop(0))
    cut = axes.pop(0)  # and the one that is cut into `parts`

    sums = temporary("partial folds", fold.dtype, [*node.outer, parts, *(node.sizes[axis] for axis in dealt)])
    writers = _partial_folds(node, fold, sums, (cut, parts, interleave), dealt, axes)
    count = parts * prod(node.sizes[axis] for axis in dealt)
    return [
        stage
        for part in (*writers, _final_fold(node, fold, sums, count))
        for stage in in_stages(simplified(part), target)
    ]


def _partial_folds(
    node: Node, fold: Fold, sums: Access, cutting: tuple[int, int, bool], dealt: list[int], kept: list[int]
) -> list[Node]:
    """Where the parts do not divide the axis, the first few are one step longer, in a node of their own."""
    cut, parts, interleave = cutting
    rank = len(node.outer)
    short, longer = divmod(node.sizes[cut], parts)
    writers = []
    for first, number, length in ((0, longer, short + 1), (longer, parts - longer, short)):
        if not number:
            continue
        apart, along = (1, parts) if interleave else (length, 1)
        moves = (*picking(range(rank)).moves, ((cut, apart),), *picking(dealt + kept).moves, ((cut, along),))
        start = first if interleave else first * (short + 1)
        sizes = (*node.outer, number, *(node.sizes[axis] for axis in dealt + kept), length)
        store = sums._replace(
            offset=first * sums.strides[rank], strides=sums.strides + (0,) * (len(kept) + 1)
        )
        value = Remap(moves, ((cut, start),)).expr(fold)
        writers.append(Node(sizes, store, value, len(kept) + 1, Mode.DISTINCT, origins=node.origins))
    return writers


def _final_fold(node: Node, fold: Fold, sums: Access, count: int) -> Node:
    rank = len(node.outer)
    partial = Load(sums._replace(strides=(*sums.strides[:rank], 1)))

    def change(expr: Expr) -> Expr:
        return Fold(fold.op, fold.start, partial) if isinstance(expr, Fold) else expr

    return reordered(node, range(rank + 1)).rewritten(change, sizes=(*node.outer, count), folded=1)
