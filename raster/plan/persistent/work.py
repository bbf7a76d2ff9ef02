"""What one node asks of a workgroup in each iteration, and the best way to share that among its threads."""

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import any_steps, cost, varying_axes
from raster.plan.nodes import Fold, Load, Mode, Node, Storage, walk
from raster.plan.persistent.team import WARP, Deal, Kind, Share, Team

_MAX_UNROLLED, _MAX_CODE = 208, 1024  # terms that a thread's code spells out, and their rough instructions
_MAX_PARTS, _RUN, _CHUNKS = 32, 4, (16, 8, 4)
_WORDS_IN_FLIGHT, _WORDS_BESIDE_HELD = 32, 8
_GLOBAL_LOAD, _SHARED_LOAD, _ADDING_A_PART = 500, 40, 12  # cycles
_CACHED_BYTES = 96 << 10  # that stay in a multiprocessor's own cache
_BYTES_A_CYCLE = 32  # from the cache that they share


class Cycles(NamedTuple):
    waiting: float  # during which other workgroups can use the multiprocessor
    working: float


class Operand(NamedTuple):
    """A load, and what it varies with."""

    load: Load
    axes: frozenset[int]
    by_slice: bool
    by_term: bool
    by_iteration: bool
    near: bool  # in shared memory
    steady: bool  # nothing that the launch writes decides it, so it may be loaded early

    def words(self, share: Share, steps: int) -> int:
        """The 32-bit words that one item loads in so many steps."""
        lanes = (share.lanes if share.axis in self.axes else 1) * (share.rows if self.by_slice else 1)
        return lanes * (steps if self.by_term else 1) * ceil_div(self.load.dtype.itemsize, 4)

    def registers(self, share: Share, steps: int) -> int:
        return self.words(share, steps) * (1 + self.by_iteration)

    def may_be_early(self, deal: Deal) -> bool:
        """In later turns a thread can use again only what all slices have in common."""
        common = deal.keeps_places and not (self.by_slice or self.by_iteration)
        return self.steady and (deal.turns == 1 or common)


class Work:
    def __init__(
        self, node: Node, team: Team, on_chip: Collection[Storage], changing: Collection[Load]
    ) -> None:
        self.node, self.team, self.extents = node, team, team.extents(node)
        self.terms, self.instructions = node.fold_steps, max(cost(node.exprs), 1)
        self.relaunched = team.kind is Kind.RELAUNCHED
        self.operands = [self._operand(Load(read), on_chip, changing) for read in node.reads]
        self.far = [operand for operand in self.operands if not operand.near]

    def _operand(self, load: Load, on_chip: Collection[Storage], changing: Collection[Load]) -> Operand:
        under, axes = walk([load]), frozenset(varying_axes([load]))
        near = {x for x in under if isinstance(x, Load) and x.access.storage in on_chip}
        return Operand(
            load,
            axes,
            by_slice=any(axis < self.team.depth for axis in axes),
            by_term=any(axis >= len(self.node.outer) for axis in axes),
            by_iteration=not self.relaunched and any_steps(under),
            near=load in near,
            steady=not near and not any(x in changing for x in under),
        )

    def _unrolls(self, steps: int, share: Share) -> bool:
        return steps * share.lanes <= _MAX_UNROLLED and steps * share.outputs * self.instructions <= _MAX_CODE

    def chunk(self, share: Share, room: int) -> int:
        """The steps to spell out: all of them, if `room` registers can then hold their loads."""
        steps = share.steps(self.terms)
        if self.node.mode is Mode.ORDERED or steps <= 1:
            return 1
        if self._unrolls(steps, share) and self._fits(share, steps, room):
            return steps
        for chunk in _CHUNKS:
            in_flight = sum(operand.words(share, chunk) for operand in self.far)
            if self._unrolls(chunk, share) and (in_flight <= _WORDS_IN_FLIGHT or chunk == _RUN):
                return min(chunk, steps)
        return share.run

    def _fits(self, share: Share, steps: int, room: int) -> bool:
        return share.outputs + sum(operand.registers(share, steps) for operand in self.far) <= room

    def shares(self, most_parts: int) -> Iterator[Share]:
        """Threads take several outputs only where those have an operand in common."""
        if not isinstance(self.node.value, Fold):
            yield Share()
            return
        team, factors = self.team, [operand for operand in self.operands if operand.by_term]
        lanes = [(1, -1)] + [
            (count, axis)
            for axis, extent in reversed(self.extents.items())
            if any(axis not in factor.axes for factor in factors)
            for count in (2, 3, 4)
            if extent % count == 0 or (extent > 4 * count and (team.blocks == 1 or axis != team.depth))
        ]
        common = any(not factor.by_slice for factor in self.far)
        rows = [k for k in (1, 2, 4, 8) if k == 1 or (common and team.slices % k == prod(team.axes) % k == 0)]
        for (count, axis), row_count in product(lanes, rows):
            whole = Share(lanes=count, axis=axis, rows=row_count)
            run = _RUN if self.terms >= 2 * _RUN and self._unrolls(_RUN, whole) else 1
            runs = ceil_div(self.terms, run)
            fewest = {ceil_div(runs, parts): parts for parts in range(min(most_parts, _MAX_PARTS), 0, -1)}
            yield from (whole._replace(parts=parts, run=run) for parts in fewest.values())

    def cycles(self, share: Share, threads: int, room: int) -> Cycles:
        deal = Deal.of(self.extents, share, self.team._replace(threads=threads))
        steps = share.steps(self.terms)
        warps, chunk = ceil_div(deal.threads, WARP), self.chunk(share, room)
        early = chunk >= steps and self._fits(share, steps, room)
        late = [x for x in self.far if self.relaunched or not (early and x.may_be_early(deal))]
        arithmetic = max(ceil_div(warps, 4) * share.outputs, 4) * steps * self.instructions
        loading = sum(x.words(share, steps) for x in self.operands if x.near) / 2
        loading += sum(x.words(share, steps) * self._lines(x, share) for x in late)
        fetching = sum(self._bytes(x, share) for x in self.far if x in late or x.by_iteration)
        waits: float = deal.turns * ceil_div(steps, chunk) * (_GLOBAL_LOAD if late else _SHARED_LOAD)
        if early and not self.relaunched:  # what is held leaves few registers for loads in flight
            waits *= max(sum(x.words(share, steps) for x in late) / _WORDS_BESIDE_HELD, 1)
        idle = 48 if warps <= 4 else 0  # a scheduler with one warp has nothing to do while that waits
        sums = self.team.slices * prod(self.extents.values())
        adding = (share.parts - 1) * (_ADDING_A_PART + sums / WARP)
        return Cycles(
            waits + idle + adding, deal.turns * (arithmetic + warps * loading) + fetching / _BYTES_A_CYCLE
        )

    def _along_terms(self, operand: Operand) -> bool:
        return operand.by_term and abs(operand.load.access.strides[-1]) == 1

    @cached_property
    def streams_along_terms(self) -> bool:
        """Whether the largest operand in global memory is contiguous along the fold."""
        largest = max(self.far, key=self._elements, default=None)
        return largest is not None and self._along_terms(largest)

    def _lines(self, operand: Operand, share: Share) -> float:
        """The cache lines that a warp touches for each word that its threads load."""
        if self.streams_along_terms and self._along_terms(operand):
            return max(8 / share.parts, 1)
        fastest = list(self.extents)[-1:]
        return 8 if any(abs(operand.load.access.strides[axis]) > 1 for axis in fastest) else 1

    def _elements(self, operand: Operand) -> int:
        """How many a workgroup loads for one slice."""
        extents = (extent for axis, extent in self.extents.items() if axis in operand.axes)
        return prod(extents) * (self.terms if operand.by_term else 1)

    def _bytes(self, operand: Operand, share: Share) -> int:
        """The bytes that come from outside the multiprocessor in each iteration."""
        each = self._elements(operand) * operand.load.dtype.itemsize
        if each > _CACHED_BYTES and not operand.by_slice:
            return each * self.team.slices // share.rows
        total = each * (self.team.slices if operand.by_slice else 1)
        stays = operand.steady and total <= _CACHED_BYTES and not (self.relaunched or operand.by_iteration)
        return 0 if stays else total
