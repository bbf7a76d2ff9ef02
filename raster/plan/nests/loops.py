"""A sequential loop as one CPU kernel. Each thread takes a slice of an independent axis through all of it."""

from collections.abc import Sequence
from dataclasses import replace

from raster.plan.arithmetic import ceil_div
from raster.plan.decisions import decide
from raster.plan.facts import Options, Target
from raster.plan.launches import Launch, Piece, Schedule
from raster.plan.limits import mostly_idle
from raster.plan.nests import machine
from raster.plan.nests.boxes import BoxNest
from raster.plan.nests.cells import CellNest
from raster.plan.nests.products import DotsNest, ProductNest, nest_candidates
from raster.plan.nests.schedules import Nest, OwnedNest
from raster.plan.nodes import Node, Repeat
from raster.plan.persistent.slices import sliced

_MAX_NODES = 256
_TYPICAL_THREADS = 8
_SMALL = 1 << 20  # work in all that no second thread would shorten
_HEAVY = 16 << 20  # work in one step of one slice, from which sharing out each step pays for its launches


def in_one_kernel(body: Sequence[Node], loop: Repeat, target: Target, options: Options) -> Launch | None:
    """For the loop's finished nodes. The launch's `rounds` are its slices, of the first axis of every piece.

    Only their number depends on the threads, so a result's bits do not.
    """
    count, must = loop.count, mostly_idle(loop)
    if not body or (len(body) > _MAX_NODES and not must):
        return None
    work, width = sum(map(machine.work_of, body)), 1
    if work * count > _SMALL and len(body) <= _MAX_NODES:
        nodes, depth = sliced(body, count)
        body, width = (nodes, nodes[0].sizes[0]) if depth else (body, 1)
    if work > _HEAVY * width and not must:
        return None
    slices = min(width, machine.threads_for(work * count, target))
    choices = (_for_slices(x, slices, target) if width > 1 else _for_one_thread(x, target) for x in body)
    pieces = (Piece(x, decide("nest", [x], each, options)) for x, each in zip(body, choices, strict=True))
    return Launch(tuple(pieces), slices, count=count, limit=loop.limit)


def _for_one_thread(node: Node, target: Target) -> list[Schedule]:
    return [nest for nest in nest_candidates(node, target) if not isinstance(nest, OwnedNest)]


def _for_slices(node: Node, slices: int, target: Target) -> list[Schedule]:
    """Ranked for a typical slice. Only a block of sums, whose shape changes no bit, fits the real ones."""
    # Ranked for one row, a product would read its weights again for each row of a longer slice.
    counts = min(_TYPICAL_THREADS, node.sizes[0] // 2), slices
    typical, real = (_for_one_thread(_slice(node, count), target) for count in counts)
    blocks: dict[type, Schedule] = {type(x): x for x in real if isinstance(x, ProductNest | DotsNest)}
    # Slices share their code, so none may have its length compiled in.
    return [
        replace(nest, fixed=False, wide=0) if isinstance(nest, Nest) and nest.inner == 0 else nest
        for nest in (blocks.get(type(nest), nest) for nest in typical)
        if not isinstance(nest, BoxNest | CellNest)
    ]


def _slice(node: Node, slices: int) -> Node:
    return replace(node, sizes=(ceil_div(node.sizes[0], slices), *node.sizes[1:]))
