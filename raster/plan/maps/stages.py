"""Where an operand's part of a tile lies in shared memory, so that threads seldom ask one bank at once."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from math import gcd, prod

import numpy as np
from numpy.typing import NDArray

from raster.plan.arithmetic import ceil_div, round_up
from raster.plan.exprs import varying_axes
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK, Block, Run, per_chunk, run_axes
from raster.plan.maps.linear import item_counts
from raster.plan.maps.tiles import Axes, Stage, Tile
from raster.plan.nodes import Load, Node

Points = NDArray[np.int64]  # a row of tile coordinates for one lane of each of the first threads

WORD = 4  # bytes
_WARP = 32
_BANKS_BYTES = 128  # that shared memory gives in one pass, if each bank is asked for one word
_SAMPLED = 3 * _WARP  # threads, which stand for all
_PASSES_FOR_DOUBLE = 24  # that a chunk must save to be worth twice the memory
_NARROW_WRITES = 8  # passes more, if a chunk must be written in parts
_SCATTERED_PADS = 8  # elements: longer pads repeat the banks of these


def stages(node: Node, loads: Sequence[Load], tile: Tile, target: Target) -> tuple[Stage, ...]:
    found: list[Stage] = []
    for load in loads:
        run = staged_run(node, load, tile)
        best = _scattered if scatters(node, load, run, tile, target) else _gathered
        found.append(best(node, load, run, tile, found[-1].end if found else 0))
    return tuple(found)


def staged_run(node: Node, load: Load, tile: Tile) -> Run:
    """The axes along which the operand's part of a tile is one stretch of its memory."""
    axes = []
    for axis in run_axes(load.access, node.sizes):
        if axis in tile.joined:
            break
        axes.append(axis)
        if tile.sides[axis] != node.sizes[axis]:
            break
    return Run(tuple(reversed(axes)), per_chunk(load.access))


def scatters(node: Node, load: Load, run: Run, tile: Tile, target: Target) -> bool:
    """Scattered lanes lie at fixed offsets, where gathering realigned ones takes arithmetic for each."""
    if isinstance(tile.lanes, Block) or load.dtype.itemsize >= WORD:
        return False
    if target.kind == "vulkan" and "explicit_layout" not in target.features:
        return False  # shared memory takes only whole words
    if not all(load.access.strides[axis] for axis in tile.lanes.axes):
        return False
    gathering = divisions(node, tile.lanes, run.axes) + (tile.lanes.width // 2 if tile.lanes.slack else 0)
    return divisions(node, run, tile.lanes.axes) <= gathering


def divisions(node: Node, run: Run, along: Axes) -> int:
    """How many it takes to find a run's lanes in rows that lie `along` those axes."""
    count, covered = 0, 1
    for inner, outer in pairwise(reversed(run.axes)):
        covered *= node.sizes[inner]
        if inner in along or outer in along:
            count += run.width if run.slack else run.width // gcd(run.width, covered)
    return count


def shared_unit(stage: Stage) -> int:
    """The bytes of a chunk that one store can put in a stage that is not scattered."""
    rows = (stride for axis, stride in enumerate(stage.strides) if axis not in stage.run.axes)
    return gcd(CHUNK, stage.skew, *rows)


def _scattered(node: Node, load: Load, run: Run, tile: Tile, start: int) -> Stage:
    extent = tile.staged_extent
    digits = _first_digits(item_counts(extent, run))
    points = _along(run, extent, digits, shifts=np.arange(_SAMPLED) // _WARP * 3)  # a lane for each warp
    layouts = list(_scattered_layouts(load, run, tile, start))
    conflicts = _conflicts(layouts, points, WORD)
    return layouts[conflicts.index(min(conflicts))]._replace(passes=min(conflicts) * run.width)


def _scattered_layouts(load: Load, run: Run, tile: Tile, start: int) -> Iterator[Stage]:
    """Rows lie in the operand's order, so that going along a chunk is mostly going at one stride."""
    assert isinstance(tile.lanes, Run)
    extent, width, columns = tile.staged_extent, load.dtype.itemsize, tile.lanes.axes
    margin = round_up((tile.lanes.slack + tile.lanes.width) * width, CHUNK)  # for lanes that overhang a row
    inner = [axis for axis in reversed(run.axes) if axis not in columns]
    outer = sorted(varying_axes([load]).difference(columns, inner), reverse=True)
    along, length = _dense(extent, reversed(columns), width)
    rows, count = _dense(extent, inner, 1)

    def layout(pitch: int, skew: int) -> Stage:
        across, size = _dense(extent, outer, count * pitch + skew * ceil_div(count, run.width))
        strides = tuple([a + row * pitch + b for a, row, b in zip(along, rows, across, strict=True)])
        end = start + margin + round_up(size, CHUNK) + margin + CHUNK
        return Stage(load, run, True, start + margin, end, strides, rows, run.width, skew)

    yield from (layout(length + pad * width, 0) for pad in range(_SCATTERED_PADS))
    if len(inner) == len(run.axes):  # so all of a chunk has one skew
        pitch = round_up(length, 2 * WORD)
        yield from (layout(pitch + pad, skew) for pad in (0, WORD) for skew in (WORD, 2 * WORD, CHUNK))


def _gathered(node: Node, load: Load, run: Run, tile: Tile, start: int) -> Stage:
    read, points = _bytes_read_at_once(node, load, run, tile), _first_stored(node, tile)
    layouts, weighed = list(_gathered_layouts(load, run, tile, start, read)), []
    for stage, conflicts in zip(layouts, _conflicts(layouts, points, max(read, WORD)), strict=True):
        writing = 0 if shared_unit(stage) == CHUNK else _NARROW_WRITES
        weighed.append(stage._replace(passes=writing + conflicts * CHUNK / min(read, WORD)))

    def cost(stage: Stage) -> float:
        arithmetic = tile.lanes.width if stage.skew and isinstance(tile.lanes, Run) else 0
        growth = (stage.end - start) / (layouts[0].end - start)
        return stage.passes + arithmetic + _PASSES_FOR_DOUBLE * growth

    return min(weighed, key=cost)


def _gathered_layouts(load: Load, run: Run, tile: Tile, start: int, read: int) -> Iterator[Stage]:
    """Rows lie in the store's order, so that going along the store is mostly going at one stride."""
    columns, length = _dense(tile.staged_extent, reversed(run.axes), load.dtype.itemsize)
    # Its indices can move a load along an axis where its own stride is 0.
    across = sorted(varying_axes([load]).difference(run.axes), reverse=True)
    rows, count = _dense(tile.staged_extent, across, 1)

    def layout(pad: int, skew: int, every: int, by_rows: bool = True) -> Stage:
        pitch = round_up(length, CHUNK) + pad
        strides = tuple([column + row * pitch for column, row in zip(columns, rows, strict=True)])
        size = round_up(count * pitch + skew * ceil_div(count if by_rows else count * pitch, every), CHUNK)
        return Stage(
            load, run, False, start, start + size, strides, rows if by_rows else strides, every, skew
        )

    yield layout(0, 0, 1)
    every = _rows_to_a_thread(tile, rows)
    for unit in dict.fromkeys((CHUNK, max(WORD, read))):
        yield layout(unit, 0, 1)
        if every > 1:
            yield layout(0, unit, every)
            yield layout(unit, unit, every)
        yield layout(0, unit, _BANKS_BYTES, by_rows=False)


def _dense(extent: Sequence[int], axes: Iterable[int], unit: int) -> tuple[tuple[int, ...], int]:
    """The strides that pack these axes, fastest first; and the size of it all."""
    strides = [0] * len(extent)
    for axis in axes:
        strides[axis], unit = unit, unit * extent[axis]
    return tuple(strides), unit


def _rows_to_a_thread(tile: Tile, rows: Sequence[int]) -> int:
    if 1 not in rows:
        return 1
    return tile.lanes.width if isinstance(tile.lanes, Run) else tile.lanes.sides[rows.index(1)]


def _bytes_read_at_once(node: Node, load: Load, run: Run, tile: Tile) -> int:
    """A block's neighbours in a row come in one access."""
    count = 1
    if isinstance(tile.lanes, Block):
        for axis in reversed(run.axes):
            count *= tile.lanes.sides[axis]
            if tile.lanes.sides[axis] < node.sizes[axis]:
                break
    return gcd(CHUNK, count * load.dtype.itemsize)


def _first_digits(counts: Sequence[int]) -> Points:
    return np.array(np.unravel_index(np.arange(_SAMPLED) % prod(counts), counts)).T


def _first_stored(node: Node, tile: Tile) -> Points:
    digits, lanes = _first_digits(tile.item_counts), tile.lanes
    if isinstance(lanes, Block):
        return digits * np.array(lanes.sides)
    moves = [stride % lanes.align for axis, stride in enumerate(node.store.strides) if axis not in lanes.axes]
    phases = digits[:, :-1] @ np.array(moves, np.int64) % lanes.align
    return _along(lanes, tile.staged_extent, digits, shifts=lanes.width // 2 - phases)


def _along(run: Run, extent: Sequence[int], digits: Points, shifts: NDArray[np.int64]) -> Points:
    """The lanes that lie `shifts` past the starts of these items."""
    points, sides = np.zeros((_SAMPLED, len(extent)), np.int64), [extent[axis] for axis in run.axes]
    points[:, [axis for axis in range(len(extent)) if axis not in run.axes]] = digits[:, :-1]
    positions = (digits[:, -1] * run.width + shifts) % prod(sides)
    points[:, run.axes] = np.array(np.unravel_index(positions, sides)).T
    return points


def _conflicts(layouts: Sequence[Stage], points: Points, size: int) -> list[float]:
    """How many passes each layout takes where one could do, if each thread wants `size` bytes."""
    moved = np.array([(x.strides, x.skew_strides) for x in layouts]) @ points.T
    skews = np.array([(x.skew, x.skew_every) for x in layouts])
    places = moved[:, 0] + skews[:, :1] * (moved[:, 1] // skews[:, 1:])
    banks = _BANKS_BYTES // size
    words = np.sort((places // size).reshape(-1, banks))  # a row for each pass
    distinct = np.ones(words.shape, bool)
    distinct[:, 1:] = words[:, 1:] != words[:, :-1]
    asked = (words % banks + banks * np.arange(len(words))[:, None])[distinct]
    passes = np.bincount(asked, minlength=words.size).reshape(len(layouts), -1, banks).max(axis=2)
    return [total / passes.shape[1] for total in passes.sum(axis=1).tolist()]
