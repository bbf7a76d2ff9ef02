"""Many regions in one launch: which neighbours may share a kernel, and how they take turns in it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod

from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import cost
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, Run
from raster.plan.launches import Launch, Piece
from raster.plan.maps.linear import Linear
from raster.plan.maps.tiles import Tiled
from raster.plan.maps.weave import woven
from raster.plan.nodes import Access, Apply, Argument, Const, Index, Mode, Node
from raster.plan.once import once
from raster.plan.overlap import Footprint, footprint, meet, memory, reach
from raster.plan.texels import keeps_lanes

_MAX_PIECES = 256
_MAX_CODE = 2048  # rough instructions of arithmetic in one kernel, to bound its compile time
_CPU_ROUND_BYTES = 2 << 20
_IDLE_SHARE = 0.04  # of workgroups that may have nothing to do, for the sake of shorter rounds
_BYTES_IN_FLIGHT = 8  # for each thread of interleaved pieces


def independent_groups(pieces: Iterable[Piece], count: int, target: Target) -> Iterator[list[Piece]]:
    """The pieces in order, in groups that can each be one kernel."""
    group = _Group(count, target)
    for piece in pieces:
        node = piece.node
        shares = node.is_map and node.mode is Mode.DISTINCT and not keeps_lanes(node)
        touched = [_Touched(access, node.sizes, count) for access in node.accesses] if shares else []
        if shares and group.take(piece, touched):
            continue
        if group.pieces:
            yield group.pieces
            group = _Group(count, target)
        if shares:
            group.take(piece, touched)
        else:
            yield [piece]
    if group.pieces:
        yield group.pieces


class _Touched:
    """An access. Where it goes is worked out only if a neighbour uses the same memory."""

    def __init__(self, access: Access, sizes: tuple[int, ...], count: int) -> None:
        self.memory, self._access, self._sizes, self._count = memory(access.storage), access, sizes, count

    @once
    def extent(self) -> tuple[int, int, Footprint]:
        """The bytes that it lies between, which tell most pairs apart at once; and its footprint."""
        found = footprint(self._access, self._sizes)
        moves = [stride * n for stride, n in (*found.terms, (found.step, self._count - 1))]
        back = sum([move for move in moves if move < 0])
        return found.start + back, found.start + sum(moves) - back + found.width, found


class _Group:
    """Consecutive maps of which none touches what another writes."""

    def __init__(self, count: int, target: Target) -> None:
        self.count, self.target = count, target
        self.pieces: list[Piece] = []
        self.reads: dict[Hashable, list[_Touched]] = {}
        self.writes: dict[Hashable, list[_Touched]] = {}
        self.kinds: set[Hashable] = set()  # of arithmetic; pieces of one kind can share their code
        self.code = self.row_words = 0

    def take(self, piece: Piece, touched: Sequence[_Touched]) -> bool:
        """Add the piece if it may join. `touched` is for its store, and then for each read."""
        (node, schedule), (write, *reads) = piece, touched
        if (
            len(self.pieces) == _MAX_PIECES
            or self._meets([write], self.reads)
            or self._meets(touched, self.writes)
        ):
            return False
        copies = schedule.points_to_a_thread if isinstance(schedule, (Linear, Tiled)) else 1
        kind = (copies, *[(expr.op, expr.dtype) for expr in node.exprs if isinstance(expr, Apply)])
        code = self.code + (0 if kind in self.kinds else cost(node.exprs) * copies)
        row_words = max(self.row_words, _most_words(node))
        too_long = code > max(_MAX_CODE, self.code)
        if self.pieces and (too_long or (len(self.pieces) + 2) * row_words > self.target.max_words):
            return False
        self.pieces.append(piece)
        self.kinds.add(kind)
        self.writes.setdefault(write.memory, []).append(write)
        for read in reads:
            self.reads.setdefault(read.memory, []).append(read)
        self.code, self.row_words = code, row_words
        return True

    def _meets(self, touched: Iterable[_Touched], earlier: dict[Hashable, list[_Touched]]) -> bool:
        for each in touched:
            if each.memory not in earlier:
                continue
            low, high, mine = each.extent
            for neighbour in earlier[each.memory]:
                start, end, other = neighbour.extent
                if start < high and low < end and meet(mine, other, self.count):
                    return True
        return False


def _most_words(node: Node) -> int:
    """A bound on the arguments of one piece: addresses, sizes, and any stride that differs among pieces."""
    rank = len(node.sizes)
    passed = [e for e in node.exprs if type(e) in (Index, Argument) or (type(e) is Const and not e.literal)]
    return 5 + 3 * rank + (1 + len(node.reads)) * (3 + rank) + 3 * len(node.lookups) + len(passed)


def shared_launch(pieces: Sequence[Piece], target: Target, weaves: bool) -> Launch:
    """Where destinations interleave, neighbours must reach a cache line at nearly the same time.

    Otherwise the line is written back half full, and read again for the other half.
    """
    interleaved = len(pieces) > 1 and _interleave([node for node, _ in pieces])
    if target.kind == "cpu":
        stored = sum(prod(node.sizes) * node.store.storage.dtype.itemsize for node, _ in pieces)
        return Launch(tuple(pieces), 1 + stored // _CPU_ROUND_BYTES if interleaved else 1)
    if len(pieces) == 1:
        return Launch(tuple(pieces))
    pieces = _with_equal_workgroups(pieces)
    if weaves and (launch := woven(pieces)):
        return launch
    if interleaved:
        pieces = [_short_lived(piece, target) for piece in pieces]
    groups = [schedule.groups(node) for node, schedule in pieces if isinstance(schedule, (Linear, Tiled))]
    # Equal pieces that take single turns need no table to find a workgroup's piece.
    return Launch(tuple(pieces), _most_rounds(groups) if interleaved or len(set(groups)) == 1 else 1)


def _with_equal_workgroups(pieces: Sequence[Piece]) -> list[Piece]:
    """A kernel has one size of workgroup, and a map can run in any."""
    maps = [(node, schedule) for node, schedule in pieces if isinstance(schedule, (Linear, Tiled))]
    assert len(maps) == len(pieces), "only maps share a launch"
    least = min(schedule.threads for _, schedule in maps)
    return [Piece(node, x if x.threads == least else replace(x, threads=least)) for node, x in maps]


def _interleave(nodes: Sequence[Node]) -> bool:
    if len({memory(node.store.storage) for node in nodes}) == len(nodes):
        return False
    spans: dict[Hashable, list[tuple[int, int]]] = {}
    for node in nodes:
        spans.setdefault(memory(node.store.storage), []).append(reach(node.store, node.sizes))
    return any(start < end for each in spans.values() for (_, end), (start, _) in pairwise(sorted(each)))


def _short_lived(piece: Piece, target: Target) -> Piece:
    """With fewer loads queued each returns sooner, and neighbouring workgroups store closer in time."""
    node, schedule = piece
    if not isinstance(schedule, Linear) or not node.sizes or schedule.layers > 1:
        return piece
    if target.kind == "vulkan" and isinstance(schedule.lanes, Run):
        # There a workgroup first waits for its arguments to come from memory, so it needs more to do.
        return Piece(node, replace(schedule, unroll=2))
    width = node.store.storage.dtype.itemsize
    most = 2 if node.sizes[-1] * width < CHUNK else 4
    unroll = min(max(_BYTES_IN_FLIGHT // (schedule.lanes.count_of_lanes * width), 1), most, schedule.unroll)
    return Piece(node, replace(schedule, unroll=unroll))


def _most_rounds(groups: Sequence[int]) -> int:
    share = 1  # of the largest piece in each round
    while True:
        rounds = ceil_div(max(groups), share)
        dispatched = sum(ceil_div(count, rounds) for count in groups) * rounds
        if dispatched - sum(groups) <= _IDLE_SHARE * dispatched:
            return rounds
        share += 1 + share // 4
