"""From nodes to launches: choose each node's schedule, and let independent neighbours share a kernel."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod

from raster.plan import maps, nests
from raster.plan.facts import Options, Target
from raster.plan.folds import serial
from raster.plan.launches import Launch, Piece, Schedule
from raster.plan.nodes import Const, Index, Mode, Node
from raster.plan.overlap import Footprint, footprint, meet, memory, reach

_MAX_PIECES = 256
_MAX_EXPRS = 2048  # in one kernel, to bound its compile time
_ROUND_BYTES = 2 << 20  # stored in one round: well inside a GPU's cache


def candidates(node: Node, target: Target) -> Iterable[Schedule]:
    """The ways to run a simplified node, best first."""
    if target.kind == "cpu":
        return nests.candidates(node, target)
    return maps.candidates(node, target) if node.is_map else [serial(node, target)]


def launches(nodes: Sequence[Node], count: int, target: Target, options: Options) -> tuple[Launch, ...]:
    """The launches for simplified nodes that run `count` times over."""
    return tuple(
        Launch(tuple(Piece(node, _chosen(node, target, options)) for node in group), _rounds(group))
        for group in _independent_groups(nodes, count, target)
    )


def _chosen(node: Node, target: Target, options: Options) -> Schedule:
    if not options.choice:
        return next(iter(candidates(node, target)))
    every = list(dict.fromkeys(candidates(node, target)))
    return every[options.choice % len(every)]


def _independent_groups(nodes: Sequence[Node], count: int, target: Target) -> Iterator[list[Node]]:
    group = _Group(count, target)
    for node in nodes:
        if not group.take(node):
            yield group.nodes
            group = _Group(count, target)
            group.take(node)
    if group.nodes:
        yield group.nodes


class _Group:
    """Consecutive maps of which none touches what another writes."""

    def __init__(self, count: int, target: Target) -> None:
        self.count, self.target = count, target
        self.nodes: list[Node] = []
        self.reads: dict[object, list[Footprint]] = {}
        self.writes: dict[object, list[Footprint]] = {}
        self.exprs = self.row_words = 0
        self.open = True

    def take(self, node: Node) -> bool:
        shares = node.is_map and node.mode is Mode.DISTINCT
        row_words = max(self.row_words, _most_words(node))
        write, reads = footprint(node.store, node.sizes), [footprint(read, node.sizes) for read in node.reads]
        if self.nodes and not (
            self.open
            and shares
            and len(self.nodes) < _MAX_PIECES
            and self.exprs + len(node.exprs) <= _MAX_EXPRS
            and (len(self.nodes) + 2) * row_words <= self.target.max_words
            and not self._meets(write, self.reads)
            and not any(self._meets(touched, self.writes) for touched in (write, *reads))
        ):
            return False
        self.nodes.append(node)
        self.writes.setdefault(write.memory, []).append(write)
        for read in reads:
            self.reads.setdefault(read.memory, []).append(read)
        self.exprs, self.row_words, self.open = self.exprs + len(node.exprs), row_words, shares
        return True

    def _meets(self, touched: Footprint, earlier: dict[object, list[Footprint]]) -> bool:
        return any(meet(touched, other, self.count) for other in earlier.get(touched.memory, ()))


def _most_words(node: Node) -> int:
    """A bound on the arguments of one piece: addresses, sizes, and any stride that differs among pieces."""
    rank = len(node.sizes)
    passed = sum(isinstance(e, Index) or (isinstance(e, Const) and not e.literal) for e in node.exprs)
    return 4 + 3 * rank + (1 + len(node.reads)) * (3 + rank) + 3 * len(node.lookups) + passed


def _rounds(group: Sequence[Node]) -> int:
    """Enough rounds that pieces whose destinations interleave reach each cache line at about one time."""
    spans = sorted((id(memory(node.store.storage)), *reach(node.store, node.sizes)) for node in group)
    if not any(a[0] == b[0] and b[1] < a[2] for a, b in zip(spans, spans[1:], strict=False)):
        return 1
    stored = sum(prod(node.sizes) * node.store.storage.dtype.itemsize for node in group)
    return 1 << (stored // _ROUND_BYTES).bit_length()
