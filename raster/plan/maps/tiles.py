"""The tiled map: a workgroup takes a box that is long along every operand's fast axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product
from math import gcd, lcm, prod
from typing import NamedTuple

from raster.plan.arithmetic import ceil_div, round_up
from raster.plan.exprs import varying_axes
from raster.plan.lanes import CHUNK, SECTOR, Block, Lanes, Run, by_stride, per_chunk, run_axes
from raster.plan.maps.linear import describe_lanes, item_counts
from raster.plan.nodes import Access, Load, Node
from raster.plan.texels import row_axes

_CACHE_LINE = 128
_FIRST_RUNS = 64, 32, 16, 8  # bytes along each operand that a tile starts with: the most that fit
_FULL_ENOUGH = 0.8
_SHORTENING_COST = 0.2  # so a side is halved only to fill tiles a seventh better
_MOST_TRIED = 256


class Stage(NamedTuple):
    """One operand's part of a tile in shared memory, copied there in the operand's own order.

    The element at tile coordinates `c` starts at byte
    `start + sum(c * strides) + skew * (c[skew_axis] // skew_every)`.
    """

    load: Load
    run: Run
    start: int
    strides: tuple[int, ...]
    # Threads that read down a column are `skew_every` rows apart. The skew puts them in different banks.
    skew_axis: int
    skew_every: int
    skew: int
    end: int


@dataclass(frozen=True)
class Tiled:
    lanes: Lanes
    threads: int
    tile: tuple[int, ...]
    # Realigned lanes start before their tile does, so it is staged with this margin in front.
    halo: tuple[int, ...]
    stages: tuple[Stage, ...]  # with none, each thread transposes its own block in registers
    kernel = "map"
    parts = 1

    @property
    def shared_bytes(self) -> int:
        return self.stages[-1].end if self.stages else 0

    @property
    def staged_extent(self) -> tuple[int, ...]:
        return tuple(side + margin for side, margin in zip(self.tile, self.halo, strict=True))

    @property
    def items(self) -> int:
        return prod(item_counts(self.tile, self.lanes, slack=not any(self.halo)))

    @property
    def points_to_a_thread(self) -> int:
        return ceil_div(self.items, self.threads) * self.lanes.count_of_lanes

    def tile_counts(self, node: Node) -> list[int]:
        return [
            ceil_div(size + margin, side)
            for size, margin, side in zip(node.sizes, self.halo, self.tile, strict=True)
        ]

    def groups(self, node: Node) -> int:
        return prod(self.tile_counts(node))

    def describe(self, node: Node) -> str:
        place = f"{self.shared_bytes} bytes of shared memory" if self.stages else "registers"
        return f"tile {'x'.join(map(str, self.tile))} in {place}, {describe_lanes(node, self.lanes)}"


class TileSize(NamedTuple):
    """In bytes of the widest operand."""

    run: int  # wanted along each operand's fast axis
    least: int
    most: int
    rows: int = 8  # of an image, at least: drivers keep texels in small rectangles, not in rows


def tiled(
    node: Node, loads: Sequence[Load], lanes: Lanes, threads: int, size: TileSize, staged: bool
) -> Tiled:
    """Tiles that are long in the store and in each of `loads`."""
    accesses = [node.store, *(load.access for load in loads)]
    most = size.most // max(access.storage.dtype.itemsize for access in accesses)
    for first_run in _FIRST_RUNS:
        tile, quanta = _grown(node, accesses, lanes, size, first_run)
        if prod(tile) <= 1.25 * most:
            break
    tile = _fuller(node, lanes, tile, quanta, most)
    lanes, halo = _with_halo(node, lanes, tile)
    extent = [side + margin for side, margin in zip(tile, halo, strict=True)]
    stages: list[Stage] = []
    for load in loads if staged else ():
        stages.append(_stage(node, load, lanes, extent, halo, stages[-1].end if stages else 0))
    return Tiled(lanes, threads, tuple(tile), tuple(halo), tuple(stages))


def _with_halo(node: Node, lanes: Lanes, tile: Sequence[int]) -> tuple[Lanes, list[int]]:
    halo = [0] * len(tile)
    if isinstance(lanes, Run):
        lanes = _within(node, lanes, tile)
        if tile[lanes.axes[0]] < node.sizes[lanes.axes[0]]:
            halo[lanes.axes[0]] = ceil_div(lanes.slack, prod(tile[axis] for axis in lanes.axes[1:]))
    return lanes, halo


def _fuller(node: Node, lanes: Lanes, tile: list[int], quanta: Sequence[int], most: int) -> list[int]:
    """The tile, or one near it if too much of what the tiles stage lies past the node's edges or in halos."""

    def filled(sides: Sequence[int], with_halos: bool = True) -> float:
        share, halos = 1.0, _with_halo(node, lanes, sides)[1] if with_halos else [0] * len(sides)
        for size, side, halo in zip(node.sizes, sides, halos, strict=True):
            share *= size / (ceil_div(size + halo, side) * (side + halo))
        return share

    def near(size: int, side: int, quantum: int) -> list[int]:
        if side in (1, size):
            return [side]
        sides = {round_up(round(side * scale), quantum) for scale in (0.5, 0.75, 1, 1.25, 1.5, 2)}
        return sorted({min(other, size) for other in sides if other})

    best, best_worth = tile, filled(tile)
    if best_worth >= _FULL_ENOUGH:
        return tile
    for sides in islice(product(*map(near, node.sizes, tile, quanta)), _MOST_TRIED):
        if prod(sides) > most:
            continue
        discount = prod([min(new / old, 1) for new, old in zip(sides, tile, strict=True)]) ** _SHORTENING_COST
        if filled(sides, with_halos=False) * discount <= best_worth:
            continue  # halos, which are slow to work out, could only make it worse
        if (worth := filled(sides) * discount) > best_worth:
            best, best_worth = list(sides), worth
    return best


def _within(node: Node, run: Run, tile: Sequence[int]) -> Run:
    """The part of the store's run that one tile holds."""
    first = max((k for k, axis in enumerate(run.axes) if tile[axis] < node.sizes[axis]), default=0)
    cut, inner = run.axes[first], run.axes[first + 1 :]
    if inner and tile[cut] < node.sizes[cut]:
        # The cut axis stays only if tiles meet between chunks, and a halo would be small beside it.
        between_chunks = prod(tile[axis] for axis in run.axes[first:]) % run.width == 0
        first += not between_chunks or tile[cut] < 4
    if not run.slack and all(node.store.strides[axis] % run.width == 0 for axis in run.axes[:first]):
        return run._replace(axes=run.axes[first:])
    return run._replace(axes=run.axes[first:], slack=run.align - 1)


def _grown(
    node: Node, accesses: Sequence[Access], lanes: Lanes, size: TileSize, first_run: int
) -> tuple[list[int], list[int]]:
    """Double the run of each operand in turn. Also gives what each side must stay a multiple of."""
    tile = list(lanes.sides) if isinstance(lanes, Block) else [1] * len(node.sizes)
    for axis in row_axes(node):
        tile[axis] = min(lcm(tile[axis], size.rows), node.sizes[axis])
    quanta, width = list(tile), max(access.storage.dtype.itemsize for access in accesses)
    length, operands = first_run, [(access, by_stride(access)) for access in accesses]
    while length <= size.most:
        # Where there is no room for all of them to be long, long reads gain more than long writes.
        for access, axes in operands[::-1] if length == size.run > _CACHE_LINE else operands:
            if length > size.run and 4 * prod(tile) * width >= 3 * size.least:
                return tile, quanta
            longer = _covering(node.sizes, tile, quanta, axes, access.storage.dtype.itemsize, length)
            if length > first_run and prod(longer) * width > size.most:
                return tile, quanta
            tile = longer
        length *= 2
    return tile, quanta


def _covering(
    sizes: Sequence[int], tile: list[int], quanta: list[int], axes: list[int], width: int, run: int
) -> list[int]:
    """The tile, grown to hold `run` bytes along an operand's `axes`, fastest first. It updates `quanta`."""
    tile, covered = list(tile), 1
    length, in_chunk, sector = run // width, CHUNK // width, SECTOR // width
    for axis in axes:
        needed = ceil_div(length, covered)
        if sizes[axis] > tile[axis] and sizes[axis] > 1.5 * needed:
            # A cut falls between chunks, whichever operand asks for it; and between sectors if that is near.
            chunk = in_chunk // gcd(in_chunk, covered)
            whole = sector // gcd(sector, covered)
            quanta[axis] = lcm(quanta[axis], whole if whole <= needed else chunk)
            tile[axis] = _side(sizes[axis], max(needed, tile[axis]), quanta[axis])
        else:
            tile[axis] = sizes[axis]
        covered *= tile[axis]
        if tile[axis] < sizes[axis] or covered >= length:
            break
    return tile


def _side(size: int, needed: int, quantum: int) -> int:
    """A multiple of `quantum` near `needed` that leaves little of the last tile empty."""
    nearest = round_up(needed, quantum)
    if nearest >= size:
        return size
    if size >= 8 * nearest:
        return nearest
    options = range(max(quantum, nearest * 3 // 4 // quantum * quantum), nearest * 3 // 2 + 1, quantum)
    return min(size, min(options, key=lambda side: (round_up(size, side), abs(side - nearest))))


def _stage(node: Node, load: Load, lanes: Lanes, extent: list[int], halo: list[int], start: int) -> Stage:
    access, width = load.access, load.dtype.itemsize
    run = []
    for axis in run_axes(access, node.sizes):
        run.append(axis)
        if extent[axis] != node.sizes[axis] or halo[axis]:
            break
    strides, size = [0] * len(extent), width
    for axis in run:
        strides[axis], size = size, size * extent[axis]
    size = round_up(size, CHUNK)

    # Its indices can move a load along an axis where its own stride is 0.
    rows = sorted(varying_axes([load]).difference(run), reverse=True)
    skew_axis, every, skew = 0, 1, 0
    for axis in rows:
        strides[axis] = size
        size *= extent[axis]
        if axis == rows[0]:
            skew_axis, every = axis, _rows_to_a_thread(node, lanes, axis)
            skew = 0 if every * strides[axis] // CHUNK % 2 else CHUNK
            size += skew * ceil_div(extent[axis], every)
    return Stage(
        load,
        Run(tuple(reversed(run)), per_chunk(access)),
        start,
        tuple(strides),
        skew_axis,
        every,
        skew,
        start + size,
    )


def _rows_to_a_thread(node: Node, lanes: Lanes, axis: int) -> int:
    if isinstance(lanes, Block):
        return lanes.sides[axis]
    return max(lanes.width // gcd(lanes.width, prod(node.sizes[axis + 1 :])), 1) if axis in lanes.axes else 1
