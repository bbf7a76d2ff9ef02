"""A whole GPU kernel: pieces that have the same code share it, and an entry point deals out workgroups."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, cast

from raster.codegen import scalars
from raster.codegen.gpu import (
    convolution_tensor_cores,
    convolution_tiles,
    entries,
    folds,
    holes,
    loops,
    map_tiles,
    maps,
    product_direct,
    product_tiles,
    reductions,
    scans,
    tensor_cores,
    wgmma,
    windows,
)
from raster.codegen.gpu.entries import Entry
from raster.codegen.gpu.memory import memory_code
from raster.codegen.gpu.rows import row_chain
from raster.codegen.gpu.text import Row, defines
from raster.codegen.kernel import ZERO, Kernel, Span, Word, storage_word
from raster.codegen.sources import kernel_file
from raster.errors import UnsupportedError
from raster.plan.convolutions.tensor_cores import TensorConvolution
from raster.plan.convolutions.tiles import TiledConvolution
from raster.plan.facts import Target
from raster.plan.folds.choices import Serial
from raster.plan.folds.reductions import Reduction
from raster.plan.folds.rows import Rows
from raster.plan.launches import GpuSchedule, Launch
from raster.plan.loops.batching import over_iterations
from raster.plan.maps.linear import Linear
from raster.plan.maps.tiles import Tiled
from raster.plan.nodes import Access, Mode, Node, Storage
from raster.plan.overlap import reach
from raster.plan.products.direct import DirectProduct
from raster.plan.products.tensor_cores import TensorTiles
from raster.plan.products.tiles import TiledProduct
from raster.plan.products.wgmma import Wgmma
from raster.plan.scans.schedules import Sweep, Walk
from raster.plan.windows.blocks import WindowBlocks

# For each kind of schedule, what writes a piece's code. That code defines OWN(run), for one workgroup.
_PRINTERS: dict[type, Callable[[Node, Any, Row, Target], str]] = {
    Linear: maps.linear,
    Tiled: map_tiles.tiled,
    Wgmma: wgmma.wgmma,
    TensorTiles: tensor_cores.tensor_tiles,
    DirectProduct: product_direct.direct,
    TiledProduct: product_tiles.tiled,
    TensorConvolution: convolution_tensor_cores.tensor_convolution,
    TiledConvolution: convolution_tiles.tiled,
    WindowBlocks: windows.window,
    Serial: folds.serial,
    Reduction: reductions.reduction,
    Rows: row_chain,
    Walk: scans.walk,
    Sweep: scans.sweep,
}
_MAX_GROUPS = 2**31 - 1
_NARROW = 2**31 - 2**24  # leaves room for tiles and workgroups that overhang the end


def generate(launch: Launch, arena: Mapping[Storage, int], target: Target) -> Kernel:
    nodes = [node for node, _ in launch.pieces]
    schedules = [cast(GpuSchedule, schedule) for _, schedule in launch.pieces]
    groups = [schedule.groups(node) for node, schedule in zip(nodes, schedules, strict=True)]
    (threads,) = {schedule.threads for schedule in schedules}
    wide = _needs_64_bits(launch, [count * threads for count in groups])
    reserved = [Word(ZERO)] * 2 if len(nodes) > 1 and not launch.in_order else []
    rows = [Row(arena, [Word(ZERO, count), *reserved]) for count in groups]
    variants = _variants(launch, rows, target, wide)
    code = "".join(f"#define OWN(name) name##_{k}\n{text}#undef OWN\n" for k, text in enumerate(variants))
    entry = _entry(launch, rows, len(variants), groups, threads)

    shared_bytes = max(schedule.shared_bytes for schedule in schedules)
    assert shared_bytes <= target.shared_room, "a Vulkan driver need not notice"
    dynamic = target.kind == "cuda" and shared_bytes > target.shared_bytes
    constants = {
        "Index": "i64" if wide else "i32",
        "Count": "u64" if wide else "u32",
        "THREADS": threads,
        "SUBGROUP": target.subgroup,
        "WORDS": len(entry.words),
        "SHARED_BYTES": shared_bytes,
        "DYNAMIC_SHARED": int(dynamic),
        "EXPLICIT_LAYOUT": int("explicit_layout" in target.features),
        "ATOMICS": int(nodes[0].mode is Mode.ATOMIC),
    }
    reads, writes = _spans(launch, arena)
    prelude = scalars.library(target, code) + defines(constants) + memory_code(target, nodes, reads + writes)
    if "divide_wide" in code:
        prelude += kernel_file("vk_kernels/wide.glsl")
    return Kernel(
        prelude + kernel_file("common_kernels/access.inc") + code + entry.code,
        tuple(entry.words),
        entry.groups,
        threads,
        schedules[0].parts,
        reads=reads,
        writes=writes,
        dynamic_shared_bytes=shared_bytes * dynamic,
        cooperative=launch.board is not None,
        tensor_maps=tuple(rows[0].tensor_maps),
    )


def _variants(launch: Launch, rows: Sequence[Row], target: Target, wide: bool) -> list[str]:
    """The distinct code among the pieces."""
    if launch.in_order:
        return [holes.as_literals(loops.carried(launch, rows[0], target), target, wide)]
    pieces = zip(launch.pieces, rows, strict=True)
    codes = [_PRINTERS[type(schedule)](node, schedule, row, target) for (node, schedule), row in pieces]
    if len(codes) == 1:
        return [holes.as_literals(codes[0], target, wide)]
    if wide:  # the host prepares no dividers for 64 bits
        codes = [holes.as_literals(code, target, wide) for code in codes]
    return holes.shared_code(codes, rows)


def _entry(launch: Launch, rows: Sequence[Row], variants: int, groups: Sequence[int], threads: int) -> Entry:
    if launch.weave:
        entry = entries.woven_pieces(rows, variants, launch.weave, threads)
    elif len(rows) > 1 and not launch.in_order:
        entry = entries.many_pieces(rows, variants, groups, launch.rounds)
    else:
        entry = entries.one_piece(rows[0], groups[0])
    if entry.groups > _MAX_GROUPS:
        origins = ", ".join(launch.pieces[0].node.origins)
        raise UnsupportedError(f"{origins} needs {entry.groups} workgroups; a launch holds {_MAX_GROUPS}")
    return entry


def _needs_64_bits(launch: Launch, threads: Sequence[int]) -> bool:
    """`threads` is how many each piece takes in all."""
    nodes = [node for node, _ in launch.pieces]
    if launch.in_order:
        return not all(_fits_32_bits(over_iterations(node, launch.count, {}), threads[0]) for node in nodes)
    if launch.weave and launch.weave.rows * launch.weave.starts[-1] >= _NARROW:
        return True
    return not all(map(_fits_32_bits, nodes, threads))


def _fits_32_bits(node: Node, threads: int) -> bool:
    numbers = [prod(node.outer), node.fold_steps, threads * 16]
    for access in node.accesses:
        low, high = reach(access, node.sizes)
        numbers += [high - low, *(abs(stride) for stride in access.strides)]
        numbers += [number for lookup in access.lookups for number in (abs(lookup.stride), lookup.extent)]
        if access.storage.image:  # whose offsets are indices too
            numbers.append(access.storage.high)
        if access.layout:
            numbers += [prod(size for size, _ in access.layout), access.storage.high - access.storage.low]
    return max(numbers) < _NARROW


def _spans(launch: Launch, arena: Mapping[Storage, int]) -> tuple[tuple[Span, ...], tuple[Span, ...]]:
    """The bytes that the kernel may read, and those that it may write."""
    nodes = [node for node, _ in launch.pieces]
    reads = list(dict.fromkeys(_span(read, node, arena) for node in nodes for read in node.reads))
    if launch.limit:
        reads.insert(0, _span(Access(launch.limit, 0, (0,) * len(nodes[0].sizes)), nodes[0], arena))
    return tuple(reads), tuple(dict.fromkeys(_span(x, node, arena) for node in nodes for x in node.stores))


def _span(access: Access, node: Node, arena: Mapping[Storage, int]) -> Span:
    storage = access.storage
    low, high = (storage.low, storage.high) if access.step or access.layout else reach(access, node.sizes)
    if storage.image:  # texels hold channels that lie far apart, so barriers go by whole images
        low, high = -storage.image.start, prod(storage.image.shape) - storage.image.start
    first, end = storage_word(storage, arena, low), storage_word(storage, arena, high)
    return Span(first.slot, first.add, end.add)
