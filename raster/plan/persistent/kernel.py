"""A loop's body as one kernel for a given team: what stays on the chip, and how threads share the work."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from raster.ir.dtypes import UINT64
from raster.plan.arithmetic import ceil_div, round_up
from raster.plan.facts import Target
from raster.plan.launches import Launch, Piece
from raster.plan.nodes import Node, Storage
from raster.plan.persistent import costs
from raster.plan.persistent.barriers import barriers
from raster.plan.persistent.images import Image, images, placed
from raster.plan.persistent.registers import spare_registers, with_registers
from raster.plan.persistent.schedule import Carried, Chip
from raster.plan.persistent.slices import written, written_reads
from raster.plan.persistent.team import WARP, Deal, Kind, Share, Team
from raster.plan.persistent.work import Work

_MAX_TERMS = 16_384  # that one thread folds, which keeps a float32 sum's rounding error small
_THREADS = (256, 512)  # the fewer have more registers each
# For one Vulkan dispatch. Some drivers silently end a thread's loops after 65,535 trips in all, and others
# reset a device that is busy for two seconds.
_MAX_TRIPS, _MAX_CYCLES = 60_000, 1 << 23


class Timed(NamedTuple):
    launch: Launch
    cycles: float  # for each iteration


class _Sharing(NamedTuple):
    cycles: float
    threads: int
    shares: list[Share]
    rooms: list[int]  # each node's registers


class Body:
    """Nodes with `depth` independent axes, and then perhaps a dealt one, that a launch runs `count` times."""

    def __init__(self, nodes: Sequence[Node], depth: int, is_dealt: bool, count: int, target: Target) -> None:
        self.nodes, self.depth, self.count, self.target = nodes, depth, count, target
        self.axes = nodes[0].sizes[:depth]
        self.written = written(nodes, depth, is_dealt, count)
        self.changing = written_reads(nodes, self.written, count)

    def kernel(self, team: Team, on_chip: bool = True) -> Timed | None:
        """Without `on_chip` the state stays in global memory, and one thread folds each output."""
        nodes, target = self.nodes, self.target
        room = target.shared_room if on_chip else 0
        kept = {image.storage: image for image in images(self.written, team, room)}
        works = [
            Work(node, team, kept, changing) for node, changing in zip(nodes, self.changing, strict=True)
        ]
        options = (self._sharing(works, kept, min(x, target.max_threads), room) for x in _THREADS)
        _, threads, shares, rooms = min(options, key=lambda option: option.cycles)
        team = team._replace(threads=threads)
        for node, share in zip(nodes, shares, strict=True):
            if share.parts > 1:
                kept[node.store.storage] = kept[node.store.storage]._replace(parts=share.parts)

        waits = barriers(nodes, self.written, shares, list(kept.values()), team)
        chip = Chip(placed(kept.values()), waits.through_memory)
        schedules = [
            Carried(team, chip, share, work.chunk(share, registers), barrier, changing)
            for work, share, registers, barrier, changing in zip(
                works, shares, rooms, waits.after, self.changing, strict=True
            )
        ]
        resident = 1
        if on_chip:
            schedules, resident = with_registers(works, schedules)
        each = [work.cycles(share, threads, x) for work, share, x in zip(works, shares, rooms, strict=True)]
        cycles = costs.on_device([*each, costs.meetings(schedules)], team, target, resident)
        return self._finished(list(map(_coalesced, works, schedules)), cycles)

    def _sharing(
        self, works: Sequence[Work], kept: dict[Storage, Image], threads: int, room: int
    ) -> _Sharing:
        """Folds divide the registers, and the shared memory that is left, by their sizes."""
        team = works[0].team._replace(threads=threads)
        sizes = [0 if work.node.is_map else prod(work.extents.values()) * work.terms for work in works]
        spare = room - sum(x.total_bytes for x in kept.values())
        registers = spare_registers(threads) if room else 0
        total, shares, rooms = 0.0, [], []
        for work, size in zip(works, sizes, strict=True):
            portion, sums = size / sum(sizes) if size else 1, kept.get(work.node.store.storage)
            most_parts = 1 + int(spare * portion) // sums.total_bytes if sums else 1
            rooms.append(int(registers * portion))
            cycles, share = min(
                (costs.on_device([work.cycles(share, threads, rooms[-1])], team, self.target), share)
                for share in (work.shares(most_parts) if room else [Share()])
            )
            total += cycles
            shares.append(share)
        busy = max(
            Deal.of(work.extents, share, team).threads for work, share in zip(works, shares, strict=True)
        )
        return _Sharing(total, round_up(busy, WARP), shares, rooms)

    def _finished(self, schedules: Sequence[Carried], cycles: float) -> Timed | None:
        nodes, first, steps = self.nodes, schedules[0], self.count
        if self.target.kind == "vulkan":
            steps = min(steps, _MAX_TRIPS // costs.trips(nodes, schedules), int(_MAX_CYCLES / cycles))
        terms = max(x.share.steps(node.fold_steps) for node, x in zip(nodes, schedules, strict=True))
        if not steps or terms > _MAX_TERMS or _most_words(nodes) > self.target.max_words:
            return None
        chip = first.chip._replace(steps=steps, parts=ceil_div(self.count, steps))
        pieces = tuple(Piece(node, replace(x, chip=chip)) for node, x in zip(nodes, schedules, strict=True))
        board = None
        if first.team.kind is Kind.GRID:
            teams = first.team.groups // first.team.blocks
            board = Storage("board", UINT64, 0, teams * first.board_bytes // 8)
        return Timed(Launch(pieces, count=self.count, in_order=True, board=board), cycles)


def _coalesced(work: Work, schedule: Carried) -> Carried:
    """Neighbouring threads read the same state, unless they must follow weights that stream from memory."""
    streams = work.relaunched or any(operand.load not in schedule.held for operand in work.far)
    inside = schedule.share.parts > 1 and streams and work.streams_along_terms
    return replace(schedule, share=schedule.share._replace(parts_inside=inside))


def _most_words(body: Sequence[Node]) -> int:
    """A bound on the kernel's arguments."""
    leaves = {expr for node in body for expr in node.exprs if not expr.children}
    return 10 + len(leaves) + sum(4 * (1 + len(node.reads)) + 2 * len(node.lookups) for node in body)
