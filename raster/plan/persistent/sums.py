"""Sharing a fold among threads: each folds a part, and whoever reads the result combines the parts.

The readers wait at a barrier for the fold anyway, so this needs no further one, and no subgroup operation.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

from raster.plan.axes import Remap, reordered, split
from raster.plan.compose import Box, Split, access_axes, locate, split_to_fit
from raster.plan.exprs import apply, cost, varying_axes
from raster.plan.fuse import fuse
from raster.plan.hoisting import with_fold_spilt
from raster.plan.nodes import Access, Expr, Fold, Load, Node, Storage
from raster.plan.scratch import temporary
from raster.plan.simplify import simplified

MAX_UNROLLED = 128  # terms that a thread's code spells out
_MAX_PARTS = 32
_MAX_CODE = 1024  # rough instructions in those terms
_WARP = 32


class Share(NamedTuple):
    """A thread folds one of `parts` parts, for `lanes` neighbouring outputs along the last parallel axis."""

    parts: int = 1
    lanes: int = 1


def with_bare_folds(body: Sequence[Node], private: Collection[Storage], count: int) -> list[Node]:
    """Each fold stores into scratch of its own. What remains of its node joins its readers if it can."""
    nodes: list[Node] = []
    for node in body:
        fold = next((expr for expr in node.exprs if isinstance(expr, Fold)), None)
        nodes += with_fold_spilt(node, fold) if fold else [node]
    # Inside another fold the parts would be combined again for every term.
    refolded = {read.storage for node in nodes if node.folded for read in node.reads}
    results = {node.store.storage for node in body if node.folded and node.store.storage in private}
    fused = fuse(nodes, (results - refolded).__contains__, count)
    return [simplified(node) for node in fused if isinstance(node, Node)]


def unrolls(node: Node, terms: int) -> bool:
    return terms <= MAX_UNROLLED and terms * cost(node.exprs) <= _MAX_CODE


def best_share(node: Node, depth: int, slices: int, threads: int, count: int) -> Share:
    """For a workgroup of up to `threads`, which takes `slices` points of the first `depth` axes."""
    outputs, longest = slices * prod(node.outer[depth:]), max(node.sizes[len(node.outer) :], default=1)
    last = len(node.outer) - 1
    reuses = last >= depth and any(last not in varying_axes([Load(read)]) for read in node.reads)

    def cycles(share: Share) -> float:
        items, steps = outputs // share.lanes * share.parts, node.fold_steps // share.parts
        turns, warps = -(-items // threads), -(-items // _WARP)
        arithmetic = max(-(-warps // 4) * share.lanes, 4 * turns) * steps
        in_registers = turns == 1 and unrolls(node, steps * share.lanes)
        idle = 30 if warps <= 4 else 0  # a scheduler with one warp has nothing to do while that waits
        idle += 2 * steps * share.lanes if count == 1 else 0  # and nothing is in registers yet
        return (arithmetic + warps * steps / 2) * (1 if in_registers else 4) + idle + 12 * share.parts

    shares = (
        Share(parts, lanes)
        for parts in range(1, _MAX_PARTS + 1)
        for lanes in ((1, 2, 4) if reuses else (1,))
        if longest % parts == 0 and (lanes == 1 or node.sizes[last] % lanes == 0)
    )
    return min(shares, key=cycles)


def in_parts(body: Sequence[Node], position: int, share: Share, depth: int, count: int) -> list[Node] | None:
    """The bare fold at `position` with an axis of parts after its first `depth`, and readers to match."""
    writer, parts = body[position], share.parts
    fold, rank, whole = writer.value, len(writer.outer), writer.store
    assert isinstance(fold, Fold)
    sums = temporary("partial sums", fold.dtype, (*writer.outer[:depth], parts, *writer.outer[depth:]))
    between, others = sums.strides[depth], sums.strides[:depth] + sums.strides[depth + 1 :]
    order = sorted(range(rank), key=lambda axis: -whole.strides[axis])
    box = Box(whole.offset, tuple((writer.sizes[axis], whole.strides[axis]) for axis in order))

    def found(read: Access, reader: Node) -> Remap | Split | None:
        return None if read.lookups else locate(read.offset, access_axes(read, reader.sizes), box)

    def combining(reader: Node) -> Node | None:
        fitted = split_to_fit(reader, lambda n: [found(r, n) for r in n.reads if r.storage is whole.storage])
        if fitted is None or fitted.sizes[:depth] != reader.sizes[:depth]:
            return None

        def change(expr: Expr) -> Expr:
            if not isinstance(expr, Load) or expr.access.storage is not whole.storage:
                return expr
            remap = found(expr.access, fitted)
            assert isinstance(remap, Remap)
            first, strides = remap.affine(0, [others[axis] for axis in order])
            return _tree(
                fold.op, [Load(Access(sums.storage, first + k * between, strides)) for k in range(parts)]
            )

        return fitted.rewritten(change)

    streams = count == 1 or not unrolls(writer, writer.fold_steps // parts * share.lanes)
    writer = replace(writer, store=sums._replace(strides=others + (0,) * writer.folded))
    writer = _parted(writer, share, between, depth, streams)
    nodes = [writer if k == position else combining(node) for k, node in enumerate(body)]
    return None if None in nodes else [node for node in nodes if node]


def _parted(node: Node, share: Share, between: int, depth: int, streams: bool) -> Node:
    """The node with an axis of parts, whose results lie `between` apart.

    Neighbouring threads take the same part, and so read the same state. But where their larger operand
    `streams` from global memory and runs along the fold, they take neighbouring runs of that.
    """
    rank = len(node.outer)
    cut = max(range(rank, len(node.sizes)), key=node.sizes.__getitem__)
    each = node.sizes[cut] // share.parts
    largest = max(node.reads, key=lambda read: sum(map(bool, read.strides[depth:])), default=node.store)
    interleaved = streams and abs(largest.strides[cut]) == 1
    run = gcd(each, 4) if interleaved else each
    node = split(split(node, cut, run), cut, share.parts)
    part, place = cut + 1, depth
    if interleaved:
        place = rank
        if share.lanes > 1:
            node, part = split(node, rank - 1, share.lanes), part + 1
    strides = tuple(between if axis == part else stride for axis, stride in enumerate(node.store.strides))
    axes = [axis for axis in range(len(node.sizes)) if axis != part and (axis != part - 1 or each > run)]
    node = replace(node, store=node.store._replace(strides=strides))
    return reordered(node, [*axes[:place], part, *axes[place:]], folded=node.folded - 1 - (each == run))


def _tree(op: str, terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    return apply(op, _tree(op, terms[:half]), _tree(op, terms[half:])) if half else terms[0]
