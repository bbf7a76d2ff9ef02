"""Convolutions on the CPU. A unit copies its patch of the image to the stack, padded, widened and without
strides. Its rows then lie end to end, so every tap is a fixed distance, and vectors run on across them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product as combinations
from math import prod
from typing import NamedTuple

from raster.plan.arithmetic import ceil_div, power_below, round_up
from raster.plan.facts import Target
from raster.plan.nests import machine
from raster.plan.nests.schedules import Nest
from raster.plan.nodes import Load, Node, walk
from raster.plan.products.recognise import Product
from raster.plan.windows.recognise import as_window
from raster.plan.windows.sweeps import Sweep, Swept, as_swept

PATCH_BYTES, SUMS_BYTES, PANEL_BYTES = 192 << 10, 128 << 10, 48 << 10  # on the stack
_TILES = {64: ((8, 3), (6, 4), (12, 2)), 32: ((6, 2), (4, 3))}  # filters and vectors, by a vector's bytes
_FEW_FILTERS, _MANY_FILTERS, _MANY_PIXELS = 4, 16, 48
_SHORT_SUM, _SHORT_STEP = 64, 4
_MOST_COLUMNS = 384
_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_FILTER_BLOCKS = (1, 2, 4, 8, 16, 32)
_CACHED_BYTES = 24 << 10  # of a patch that few filters read, and that must then stay in the nearest cache
# In the time of one multiply-add of vectors: to copy a row, each vector of it, and to fetch a weight.
_ROW_TIME, _VECTOR_TIME, _WEIGHT_TIME, _UNIT_TIME = 16, 4, 0.5, 200
_LATENESS = 0.25  # of a unit, by which the last thread finishes after the first


class Tile(NamedTuple):
    """The sums that are held in registers."""

    filters: int
    vectors: int
    lanes: int

    @property
    def pixels(self) -> int:
        return self.vectors * self.lanes


class Patch(NamedTuple):
    """One unit's share. Distances are in elements."""

    filters: int
    rows: int
    columns: int
    pitch: int  # between rows, of the image and of the sums
    plane: int  # between the phases of the image, and so on to the next channel's
    span: int  # between the sums of two filters
    channels: int  # that are staged at once


@dataclass(frozen=True)
class PatchNest(Nest):
    """`lanes` copy and finish a row. If `staged`, a tile's weights are first widened into a panel."""

    held: Tile = Tile(1, 1, 1)  # noqa: RUF009 (immutable)
    patch: Patch = Patch(1, 1, 1, 1, 1, 1, 1)  # noqa: RUF009 (immutable)

    @property
    def kernel(self) -> str:
        return "patch nest"

    def describe(self, node: Node) -> str:
        patch = f"patches of {self.patch.channels} x {self.patch.rows} x {self.patch.columns}"
        return f"{self.held.filters} x {self.held.pixels} sums in registers, {patch}"


def suits(product: Product) -> bool:
    """Whether each element of a patch is used often enough to pay for copying it."""
    if as_window(product.node):
        return True
    loads = (expr.access for expr in walk([product.b.value]) if isinstance(expr, Load))
    in_rows = all(abs(x.strides[axis]) <= _SHORT_STEP for x in loads for axis in product.n.numbers[-1:])
    # A product nest gathers a transposed side faster, and stores short sums straight from its registers.
    is_short = product.k.size <= _SHORT_SUM and prod(product.n.sizes[-1:]) >= _MANY_PIXELS
    is_better_plain = product.node.folded == 1 and (is_short or not in_rows)
    return not is_better_plain and product.m.size >= _MANY_FILTERS and product.n.size >= _MANY_PIXELS


def candidates(product: Product, target: Target) -> list[PatchNest]:
    swept = as_swept(product)
    if swept is None:
        return []
    node, width = product.node, product.fold.dtype.itemsize
    sweeps = (swept.filters, swept.rows, swept.columns)
    work = machine.work_of(node) // (16 if swept.filters.size >= _FEW_FILTERS else 4)
    images = prod(node.outer) // prod(sweep.size for sweep in sweeps)
    vector_bytes = machine.register_bytes(target)
    staged = swept.filters.size >= _FEW_FILTERS and not isinstance(swept.weight, Load)
    sizes = _Sizes(*sweeps, swept.depth, images, width, staged)
    return [
        PatchNest(
            grid=tuple(range(len(node.outer))),
            work=work,
            inner=swept.columns.axis,
            lanes=_row_lanes(swept, tile),
            blocks=tuple((x.axis, n) for x, n in zip(sweeps, patch, strict=False) if x.axis is not None),
            staged=staged,
            held=tile,
            patch=patch,
        )
        for tile, patch in _ranked(sizes, vector_bytes, machine.threads_for(work, target))
    ]


def _row_lanes(swept: Swept, tile: Tile) -> int:
    """Narrow enough for a row less its padding, which would otherwise go an element at a time."""
    return min(tile.lanes, power_below(swept.columns.size - (swept.columns.halo > 0)))


class _Sizes(NamedTuple):
    filters: Sweep
    rows: Sweep
    columns: Sweep
    depth: int
    images: int  # and groups
    itemsize: int
    has_panel: bool

    @property
    def phases(self) -> int:
        return self.rows.phases * self.columns.phases


@lru_cache(maxsize=256)
def _ranked(sizes: _Sizes, vector_bytes: int, threads: int) -> list[tuple[Tile, Patch]]:
    """Each tile with its best patch. Neither changes the order of a sum, and so never a result's bits."""
    found = []
    for tile in _tiles(sizes.filters.size, vector_bytes, vector_bytes // sizes.itemsize):
        if best := min(_timed(sizes, tile, threads), default=None):
            time, share, patch = best
            found.append((time, tile, patch._replace(filters=share)))
    return [(tile, patch) for _, tile, patch in sorted(found)]


def _timed(sizes: _Sizes, tile: Tile, threads: int) -> Iterator[tuple[float, int, Patch]]:
    """The time of each patch of the image, with each share of the filters whose sums fit."""
    filters, rows, columns, depth, images, itemsize, _ = sizes
    shares = {round_up(ceil_div(filters.size, blocks), tile.filters) for blocks in _FILTER_BLOCKS}
    splits, lateness = [(x, ceil_div(filters.size, x)) for x in shares], _LATENESS * (threads > 1)
    for patch in _patches(sizes, tile):
        staging, each_filter = _unit_time(sizes, tile, patch)
        count = images * ceil_div(rows.size, patch.rows) * ceil_div(columns.size, patch.columns)
        room, waits = SUMS_BYTES // (patch.span * itemsize), patch.channels < depth
        for share, blocks in splits:
            if (share if waits else tile.filters) <= room:  # sums wait there for the next channels
                turns = ceil_div(count * blocks, threads) + lateness
                yield turns * (staging + share * each_filter), share, patch


def _tiles(filters: int, vector_bytes: int, lanes: int) -> list[Tile]:
    if filters < _FEW_FILTERS:  # eight sums in flight hide the time that each takes
        return [Tile(filters, vectors, lanes) for vectors in (8 // filters, 4 // filters)]
    return list(dict.fromkeys(Tile(min(height, filters), n, lanes) for height, n in _TILES[vector_bytes]))


def _patches(sizes: _Sizes, tile: Tile) -> Iterator[Patch]:
    """Those that fit the stack, each for one tile of filters."""
    filters, rows, columns, depth, _, itemsize, has_panel = sizes
    widths = {evenly(columns.size, _MOST_COLUMNS, tile.lanes)}
    widths |= {n * tile.pixels for n in (1, 2, 4) if n * tile.pixels < columns.size and not columns.halo}
    room = (PATCH_BYTES if filters.size >= _FEW_FILTERS else _CACHED_BYTES) // itemsize
    most = panel_pitch(tile.filters, itemsize) // (rows.taps * columns.taps) if has_panel else depth
    limits = {min(limit, rows.size) for limit in _ROWS}  # a plain product's one row leaves only one
    heights, phases = {evenly(rows.size, limit) for limit in limits}, sizes.phases
    for height, width in combinations(heights, widths):
        pitch = width + columns.halo
        span = round_up((height - 1) * pitch + width, tile.pixels)
        # An odd number of vectors spreads the planes over the cache's sets.
        plane = (ceil_div(span + rows.halo * pitch + columns.halo, tile.lanes) | 1) * tile.lanes
        channels = min(max(room // (plane * phases), height == 1), most, depth)
        if 0 < channels * phases * plane * itemsize <= PATCH_BYTES:
            yield Patch(tile.filters, height, width, pitch, plane, span, evenly(depth, channels))


def panel_pitch(filters: int, itemsize: int) -> int:
    """The elements between two filters' weights. An odd number of lines spreads them over the cache."""
    return (PANEL_BYTES // (filters * 64) - 1 | 1) * 64 // itemsize


def evenly(size: int, most: int, unit: int = 1) -> int:
    """The length of the fewest equal blocks of at most `most`."""
    return min(round_up(ceil_div(size, ceil_div(size, most)), unit), size)


def _unit_time(sizes: _Sizes, tile: Tile, patch: Patch) -> tuple[float, float]:
    """To start a unit and stage its patch, and then for each of its filters."""
    _, rows, columns, depth, *_ = sizes
    terms, vectors = depth * rows.taps * columns.taps, patch.span // tile.lanes
    loads = max(1, (tile.filters + 2 * tile.vectors) / (0.6 * tile.filters * tile.vectors))
    multiplying = vectors * (terms * loads + 4 * ceil_div(depth, patch.channels)) + terms * _WEIGHT_TIME
    row = _ROW_TIME + _VECTOR_TIME * patch.pitch / tile.lanes
    return _UNIT_TIME + depth * sizes.phases * (patch.rows + rows.halo) * row, multiplying + patch.rows * row
