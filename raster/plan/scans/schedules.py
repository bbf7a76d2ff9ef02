"""The schedules of a scan on a GPU: threads walk along time, or teams of them sweep along it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isqrt, prod

from raster.ir.dtypes import UINT32, UINT64
from raster.plan.arithmetic import ceil_div, power_below, round_up
from raster.plan.axes import Remap, picking
from raster.plan.exprs import constant, cost, loop_trips
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, Block, Run, block_for, per_chunk, single, store_bytes, store_run
from raster.plan.launches import Piece
from raster.plan.maps.linear import describe_lanes, item_counts
from raster.plan.nodes import Access, Load, Lookup, Mode, Node, Storage
from raster.plan.scans.node import Scan
from raster.plan.scratch import clearing

_THREADS = 256
_MAX_TRIPS = 16_384  # of a thread's loops, well inside what every Vulkan driver completes
_MAX_WORK = 2048  # instructions of arithmetic in one thread, to bound code size
_BUSY_THREADS = 1 << 14
_CROWD = 1 << 17  # walking threads, from which on they run in waves, and larger workgroups share more sectors
_BYTES_IN_FLIGHT = 8 << 20  # that hide the memory's latency
_MOST_HELD = 256  # bytes that one walking thread has in flight
_SWEPT = 128  # bytes that one sweeping thread holds
_MOST_POLLED = 16  # totals for each thread of a subgroup
_PATIENCE = 256  # polls, before a tile is left to the repairs
_AHEAD_BYTES, _LINE = 3 << 20, 128
_MANY_TILES = 1024  # from here on, fewer and larger ones wait less
_REPAIRED = 32  # tiles for each workgroup


@dataclass(frozen=True)
class Walk:
    """Each thread takes a block of lanes through all of time, a turn of `sides[-1]` steps after another."""

    lanes: Block
    threads: int
    depth: int  # turns whose loads are in flight together
    kernel = "scan"
    parts = 1
    shared_bytes = 0

    def items(self, node: Node) -> int:
        return prod(item_counts(node.sizes, self.lanes)[:-1])

    def groups(self, node: Node) -> int:
        return ceil_div(self.items(node), self.threads)

    def describe(self, node: Node) -> str:
        ahead = self.depth * self.lanes.sides[-1]
        return f"{node.sizes[-1]} steps to a thread, {describe_lanes(node, self.lanes)}, {ahead} loaded ahead"


@dataclass(frozen=True)
class Link:
    """Tiles run side by side. Each posts its total, and so does each band of them."""

    band: int
    patience: int  # 0: a tile waits for the totals before it however long they take
    repairs: bool = False  # this launch only finishes the tiles that gave up waiting
    ahead: int = 0  # each tile asks the cache for the terms of the one so many later
    fetched: int = 1  # chunks that one such request brings


@dataclass(frozen=True)
class Sweep:
    """A team of threads scans a tile of a Running's line at once, and then the next tile."""

    run: Run
    threads: int
    team: int
    unroll: int  # runs of lanes that each thread holds
    link: Link | None = None
    kernel = "scan"

    @property
    def parts(self) -> int:
        """Every tile has posted before the first repair, and every band before the second."""
        return 2 if self.link and self.link.repairs else 1

    @property
    def shared_bytes(self) -> int:
        return 8 * (self.threads + 4)  # two totals for each subgroup, and four for a Link

    def chunks(self, node: Node) -> int:
        return item_counts(node.sizes, self.run)[-1]

    def tiles(self, node: Node) -> int:
        return ceil_div(self.chunks(node), self.team * self.unroll)

    def stretch(self, node: Node) -> int:
        """How many tiles each team takes."""
        return self.tiles(node) if self.link is None else _REPAIRED if self.link.repairs else 1

    def groups(self, node: Node) -> int:
        teams = prod(node.outer) * ceil_div(self.tiles(node), self.stretch(node))
        return ceil_div(teams * self.team, self.threads)

    def describe(self, node: Node) -> str:
        if self.link and self.link.repairs:
            return "only the tiles that gave up waiting, if any did"
        sharing = f"{self.tiles(node)} tiles side by side" if self.link else f"{self.team} threads to a line"
        return f"{node.sizes[-1]} steps, {sharing}, {describe_lanes(node, self.run)}, unrolled {self.unroll}"


def most_steps(scan: Scan, target: Target) -> int:
    """How many steps one thread may take."""
    if target.kind != "vulkan":
        return scan.count
    return _MAX_TRIPS // max(loop_trips(scan.exprs), 1)


def _bytes_read(scan: Scan) -> int:
    """By one line in each step."""
    return max(sum(read.storage.dtype.itemsize for read in scan.sources if read.strides[-1]), 1)


def plain_walk(scan: Scan, target: Target) -> Walk:
    return Walk(single(scan), min(64, target.max_threads), 4 if 4 * cost(scan.exprs) <= _MAX_WORK else 1)


def walks(scan: Scan, target: Target) -> Iterator[Walk]:
    """The widest lanes that leave enough threads come first."""
    width, lines = scan.store.storage.dtype.itemsize, prod(scan.outer)
    reached = store_bytes(scan, block_for(scan, [scan.store]))
    blocks = [block_for(scan, [scan.store], size) for size in (16, 8, 4) if width <= size <= reached]
    blocks = [x for x in blocks if x.sides[-1] == 1 or not scan.late_loads] or [single(scan)]
    needed = {x: _BUSY_THREADS * (2 if x.count_of_lanes * width == CHUNK else 1) for x in blocks}
    busy = [x for x in blocks if lines // prod(x.sides[:-1]) >= needed[x] or x.sides[-1] > 1]
    deepest = 16 if busy and target.kind == "cuda" else 32  # as measured
    for lanes in dict.fromkeys([*busy[:1], blocks[-1], blocks[0]]):
        items = lines // prod(lanes.sides[:-1])
        crowded = items >= _CROWD and abs(scan.store.strides[-1]) > 1
        held = _MOST_HELD if crowded else min(_BYTES_IN_FLIGHT // items, _MOST_HELD)
        # A register holds at least one load, however narrow.
        depth = held // max(_bytes_read(scan) * lanes.count_of_lanes, 4 * len(scan.sources), 8)
        affordable = _MAX_WORK // (lanes.count_of_lanes * max(cost(scan.exprs), 1))
        depth = min(max(depth, 4), 16 if crowded else deepest, affordable, scan.count)
        yield Walk(lanes, min(_THREADS if crowded else 64, target.max_threads), power_below(depth))


def forwards(scan: Scan) -> Scan:
    """With time turned round, if that makes the first store run up through memory."""
    if scan.store.strides[-1] > 0:
        return scan
    time = len(scan.outer)
    return scan.remapped(
        Remap((*picking(range(time)).moves, ((time, -1),)), ((time, scan.count - 1),)), scan.sizes
    )


def sweep(scan: Scan, target: Target) -> Sweep:
    time = len(scan.outer)
    run = store_run(replace(forwards(scan), mode=Mode.DISTINCT), 1)
    if run is None or run.axes != (time,):
        run = Run((time,), min(per_chunk(scan.store), CHUNK // 4))
    chunks, threads = item_counts(scan.sizes, run)[-1], power_below(min(_THREADS, target.max_threads))
    most = min(_SWEPT // (run.width * max(_bytes_read(scan), 4)), _MAX_WORK // (run.width * cost(scan.exprs)))
    # Few threads to a line would each touch a sector of their own.
    unroll = power_below(min(most // 2 if run.slack else most, chunks // 8))
    team = min(power_below(2 * ceil_div(chunks, unroll) - 1), threads)
    # A last tile that is mostly empty takes as long as a full one.
    while (
        -chunks % (team * unroll) > chunks // 8 and team > 32 and prod(scan.outer) * team > 16 * _BUSY_THREADS
    ):
        team //= 2
    return Sweep(run, threads, team, unroll)


def sweep_fits(scan: Scan, schedule: Sweep, target: Target) -> bool:
    steps = schedule.stretch(scan) * (schedule.unroll * schedule.run.width + schedule.team // target.subgroup)
    return target.kind != "vulkan" or steps <= most_steps(scan, target)


def linked(scan: Scan, schedule: Sweep, target: Target, waits: bool) -> list[Node | Piece] | None:
    """The sweep with a workgroup for each tile. Totals combine in a fixed order, so the bits never vary.

    Unless it `waits`, no workgroup relies on another's progress: a tile that gives up is repaired later.
    """
    if schedule.tiles(scan) >= _MANY_TILES and 2 * schedule.threads <= target.max_threads:
        schedule = replace(schedule, threads=2 * schedule.threads, team=2 * schedule.team)
    tiles = schedule.tiles(scan)
    band = round_up(isqrt(tiles - 1) + 1, target.subgroup)
    two_subgroups = schedule.team == schedule.threads >= 2 * target.subgroup
    if not two_subgroups or band > _MOST_POLLED * target.subgroup or "atomic64" not in target.features:
        return None
    # For each line: a word that says a tile gave up, the bands' totals and the tiles'.
    size = prod(scan.outer) * (1 + band + tiles) * scan.states[0].dtype.itemsize // 4
    board = Storage("totals of tiles", UINT64, 0, size)
    anywhere = Access(board, 0, (0,) * len(scan.sizes), lookups=(Lookup(constant(0, UINT32), 1, size),))
    scan = replace(scan, value=scan.recurrence.with_board(Load(anywhere)))
    chunk = schedule.run.width * _bytes_read(scan)
    ahead = _AHEAD_BYTES // (chunk * schedule.team * schedule.unroll)
    first = Link(
        band, 0 if waits else _PATIENCE, False, ahead, min(power_below(_LINE // chunk), schedule.unroll)
    )
    links = [first] if waits else [first, Link(band, 1, repairs=True)]
    pieces = [Piece(scan, replace(schedule, link=link)) for link in links]
    return (
        [clearing(board, scan.origins), *pieces]
        if sweep_fits(scan, replace(schedule, link=links[-1]), target)
        else None
    )
