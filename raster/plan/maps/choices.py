"""The candidate schedules of a map on a GPU, best first."""

from collections.abc import Iterator
from itertools import chain
from math import prod

from raster.ir.dtypes import FLOAT32
from raster.plan.exprs import cost, touched_bytes
from raster.plan.facts import Target
from raster.plan.lanes import (
    CHUNK,
    Lanes,
    Run,
    block_for,
    chunk_block,
    single,
    store_bytes,
    store_run,
    suits_windows,
)
from raster.plan.maps.layers import layer_axis
from raster.plan.maps.linear import BAND, Linear
from raster.plan.maps.tile_choices import tiled_candidates
from raster.plan.maps.tiles import Tiled
from raster.plan.nodes import Access, Mode, Node
from raster.plan.texels import owns_texels, texel_block

_THREADS = 256
_LAYERED_THREADS = 128  # they hold many registers, and fit a processor better in smaller workgroups
_SMALL = 4096  # points; below it a launch costs more than its work, and the plainest kernel is reused most
_LONG_RUN, _VERY_LONG_RUN = 256, 8192  # bytes
_WORTH_KEEPING = 1 << 20  # bytes of an operand
_FORGOTTEN_AFTER = 8 << 20  # bytes of traffic, by which the second-level cache has begun to drop what it held
_LINE = 128  # bytes
_MANY_LANES = 8
_TRIPS, _LARGE = 4, 1 << 23  # for nodes of so many points
_LENGTHY = 16  # instructions for one element
_MAX_WORK = 4096  # instructions of arithmetic in one thread, to bound code size


def candidates(node: Node, target: Target) -> Iterator[Linear | Tiled]:
    threads = min(_THREADS, target.max_threads)
    plain = Linear(texel_block(node) if node.store.storage.image else single(node), threads, 1)
    if prod(node.sizes) < _SMALL:
        yield plain
    if not node.sizes:
        return
    tiled = tiled_candidates(node, _store_lanes(node), target, threads)
    ranked: Iterator[Linear | Tiled] = chain(tiled, _linear(node, threads))
    if node.mode is Mode.ATOMIC:
        ranked = _atomic(node, target, threads)
    for schedule in ranked:
        if owns_texels(node, schedule.lanes) and schedule.points_to_a_thread * cost(node.exprs) <= _MAX_WORK:
            yield schedule
    yield plain


def _store_lanes(node: Node) -> list[Lanes]:
    """Ways to make the stores wide, best first."""
    if node.store.storage.image:
        return [texel_block(node)]
    if block := chunk_block(node):
        return [block]
    width = node.store.storage.dtype.itemsize
    reached = store_bytes(node, block_for(node, [node.store]))
    narrow, whole, row = block_for(node, [node.store], reached), store_run(node), store_run(node, 1)
    if whole is None or row is None:
        return [narrow]
    if len(whole.axes) == len(node.sizes) == 2 and all(_ignores_rows(read, node) for read in node.reads):
        return [whole, row, narrow]
    # Within one row the sources come in chunks too, but the row's ends are partial stores. Across rows they
    # come an element at a time, which costs little if elements are few, or in a gather are spliced.
    crosses_cheaply = whole.width < _MANY_LANES or node.lookups
    if node.sizes[-1] * width >= (_VERY_LONG_RUN if crosses_cheaply else _LONG_RUN):
        return [row, whole, narrow]
    long = prod(node.sizes[axis] for axis in whole.axes) * width >= _LONG_RUN
    return [whole, narrow] if long else [narrow, whole]


def _ignores_rows(read: Access, node: Node) -> bool:
    """Whether it is no quicker to read within one row of the store than across several."""
    if read.lookups or read.layout:
        return False
    return read.strides == node.store.strides or not suits_windows(read)


def _linear(node: Node, threads: int) -> Iterator[Linear]:
    if (axis := layer_axis(node)) is not None and (run := store_run(node, len(node.sizes) - 1 - axis)):
        yield Linear(run, min(threads, _LAYERED_THREADS), 1, layer_axis=axis, layers=node.sizes[axis])
    for lanes in _store_lanes(node):
        if isinstance(lanes, Run) and len(lanes.axes) > 1:
            lanes = lanes._replace(most_rows=_most_rows(node, lanes))
        stored = lanes.count_of_lanes * node.store.storage.dtype.itemsize
        # Two chunks in flight hide the memory's latency. Where each takes much code, one does as well.
        lengthy = (isinstance(lanes, Run) and lanes.width > 2) or cost(node.exprs) > _LENGTHY
        unroll = min(max((1 if lengthy else 2) * CHUNK // stored, 1), 8)
        yield Linear(lanes, threads, unroll, _stretches(node), _trips(node, lanes, threads))


def _trips(node: Node, lanes: Lanes, threads: int) -> int:
    """Splicing takes so many registers that too few threads run to hide the wait for their indices."""
    splices = isinstance(lanes, Run) and lanes.most_rows and node.lookups and threads % BAND == 0
    long = node.sizes[-1] * node.store.storage.dtype.itemsize >= _LINE
    return _TRIPS if splices and long and prod(node.sizes) >= _LARGE else 1


def _most_rows(node: Node, run: Run) -> int:
    """Splicing a row in costs as much as loading some eight elements, or two that need a lookup each."""
    if run.width < _MANY_LANES:
        return 0
    return run.width // 2 + 1 if node.lookups else run.width // _MANY_LANES


def _stretches(node: Node) -> int:
    """How many parts of the node to run side by side, so that a broadcast operand stays in the cache."""
    moved = sum(touched_bytes(access, node.sizes) for access in node.accesses)
    large = [x for x in node.reads if not x.lookups and touched_bytes(x, node.sizes) > _WORTH_KEEPING]
    found = 1
    for axis in range(len(node.sizes)):
        parts = prod(node.sizes[: axis + 1])
        if moved / parts > _FORGOTTEN_AFTER and any(not access.strides[axis] for access in large):
            found = parts
    return found


def adds_vectors(node: Node, target: Target) -> bool:
    """Whether one instruction can fold several of an atomic node's neighbouring elements."""
    return target.capability >= 90 and node.value.dtype == FLOAT32 and node.accumulate in ("add", "subtract")


def _atomic(node: Node, target: Target, threads: int) -> Iterator[Linear]:
    """Without vector atomics, neighbouring threads must take neighbouring elements to fill a sector."""
    block = block_for(node, [node.store])
    reached = store_bytes(node, block)
    wide = Linear(block_for(node, [node.store], reached), threads, 1)
    if adds_vectors(node, target) and reached > FLOAT32.itemsize:
        yield wide
    yield Linear(single(node), threads, 2)
    yield wide
