"""A whole GPU kernel: pieces that have the same code share it, and an entry point deals out workgroups."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, cast

from raster.codegen import scalars
from raster.codegen.gpu import (
    convolution_tensor_cores,
    convolution_tiles,
    entries,
    folds,
    loops,
    maps,
    product_direct,
    product_tiles,
    reductions,
    scans,
    tensor_cores,
    wgmma,
    windows,
)
from raster.codegen.gpu.memory import memory_code
from raster.codegen.gpu.rows import row_chain
from raster.codegen.gpu.text import HOLE, Row
from raster.codegen.kernel import ZERO, Kernel, Span, Word, storage_word
from raster.codegen.sources import kernel_file
from raster.errors import UnsupportedError
from raster.plan.convolutions.tensor_cores import TensorConvolution
from raster.plan.convolutions.tiles import TiledConvolution
from raster.plan.facts import Target
from raster.plan.folds import Serial
from raster.plan.launches import GpuSchedule, Launch, Piece
from raster.plan.linear import Linear
from raster.plan.loops import over_iterations
from raster.plan.nodes import Access, Mode, Node, Storage
from raster.plan.overlap import reach
from raster.plan.products.direct import DirectProduct
from raster.plan.products.tensor_cores import TensorTiles
from raster.plan.products.tiles import TiledProduct
from raster.plan.products.wgmma import Wgmma
from raster.plan.reductions import Reduction, Rows
from raster.plan.scans.schedules import Sweep, Walk
from raster.plan.tiles import Tiled
from raster.plan.windows.blocks import WindowBlocks

# For each kind of schedule, what writes a piece's code. That code defines OWN(run), for one workgroup.
_PRINTERS: dict[type, Callable[[Node, Any, Row, Target], str]] = {
    Linear: maps.linear,
    Tiled: maps.tiled,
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
    many = len(launch.pieces) > 1 and not launch.in_order
    schedules = [_schedule(piece) for piece in launch.pieces]
    groups = [schedule.groups(node) for (node, _), schedule in zip(launch.pieces, schedules, strict=True)]
    rows = [Row(arena, [Word(ZERO, count), *[Word(ZERO)] * 2 * many]) for count in groups]
    wide = not all(_fits_32_bits(piece, count) for piece, count in zip(launch.pieces, groups, strict=True))
    wide |= launch.weave is not None and launch.weave.rows * launch.weave.starts[-1] >= _NARROW
    if launch.in_order:
        timed = (Piece(over_iterations(node, launch.count, {}), schedule) for node, schedule in launch.pieces)
        wide = not all(_fits_32_bits(piece, groups[0]) for piece in timed)
        variants = [_with_literals(loops.carried(launch, rows[0], target), target, wide)]
    else:
        variants = _variants(launch.pieces, rows, target, wide)
    code = "".join(f"#define OWN(name) name##_{k}\n{text}#undef OWN\n" for k, text in enumerate(variants))

    if launch.weave:
        entry = entries.woven_pieces(rows, len(variants), launch.weave, schedules[0].threads)
    elif many:
        entry = entries.many_pieces(rows, len(variants), groups, launch.rounds)
    else:
        entry = entries.one_piece(rows[0], groups[0])
    if entry.groups > _MAX_GROUPS:
        origins = ", ".join(launch.pieces[0].node.origins)
        raise UnsupportedError(f"{origins} needs {entry.groups} workgroups; a launch holds {_MAX_GROUPS}")

    nodes = [node for node, _ in launch.pieces]
    shared_bytes = max(schedule.shared_bytes for schedule in schedules)
    dynamic = target.kind == "cuda" and shared_bytes > target.shared_bytes
    constants = {
        "Index": "i64" if wide else "i32",
        "Count": "u64" if wide else "u32",
        "THREADS": schedules[0].threads,
        "SUBGROUP": target.subgroup,
        "WORDS": len(entry.words),
        "SHARED_BYTES": shared_bytes,
        "DYNAMIC_SHARED": int(dynamic),
        "EXPLICIT_LAYOUT": int("explicit_layout" in target.features),
        "ATOMICS": int(nodes[0].mode is Mode.ATOMIC),
    }
    limit = (
        [_span(Access(launch.limit, 0, (0,) * len(nodes[0].sizes)), nodes[0], arena)] if launch.limit else []
    )
    reads = (*limit, *dict.fromkeys(_span(read, node, arena) for node in nodes for read in node.reads))
    writes = tuple(dict.fromkeys(_span(store, node, arena) for node in nodes for store in node.stores))
    memory = memory_code(target, nodes, reads + writes)
    if "divide_wide" in code:
        memory += kernel_file("vk_kernels/wide.glsl")
    shared = entries.defines(constants) + memory + kernel_file("common_kernels/access.inc")
    return Kernel(
        scalars.library(target, code) + shared + code + entry.code,
        tuple(entry.words),
        entry.groups,
        schedules[0].threads,
        schedules[0].parts,
        reads=reads,
        writes=writes,
        dynamic_shared_bytes=shared_bytes * dynamic,
        cooperative=launch.board is not None,
        tensor_maps=tuple(rows[0].tensor_maps),
    )


def _schedule(piece: Piece) -> GpuSchedule:
    return cast(GpuSchedule, piece.schedule)


def _fits_32_bits(piece: Piece, groups: int) -> bool:
    node = piece.node
    numbers = [prod(node.outer), node.fold_steps, groups * _schedule(piece).threads * 16]
    for access in (node.store, *node.reads):
        low, high = reach(access, node.sizes)
        numbers += [high - low, *(abs(stride) for stride in access.strides)]
        numbers += [number for lookup in access.lookups for number in (abs(lookup.stride), lookup.extent)]
        if access.storage.image:  # whose offsets are indices too
            numbers.append(access.storage.high)
        if access.layout:
            numbers += [prod(size for size, _ in access.layout), access.storage.high - access.storage.low]
    return max(numbers) < _NARROW


def _span(access: Access, node: Node, arena: Mapping[Storage, int]) -> Span:
    storage = access.storage
    low, high = (storage.low, storage.high) if access.step or access.layout else reach(access, node.sizes)
    if storage.image:  # texels hold channels that lie far apart, so barriers go by whole images
        low, high = -storage.image.start, prod(storage.image.shape) - storage.image.start
    first, end = storage_word(storage, arena, low), storage_word(storage, arena, high)
    return Span(first.slot, first.add, end.add)


def _variants(pieces: Sequence[Piece], rows: Sequence[Row], target: Target, wide: bool) -> list[str]:
    """The distinct code among the pieces. Each row learns its variant and what differs within that."""
    alike: dict[str, list[tuple[Row, list[int]]]] = defaultdict(list)
    for piece, row in zip(pieces, rows, strict=True):
        code = _PRINTERS[type(piece.schedule)](*piece, row, target)
        if wide or len(pieces) == 1:  # the host prepares no dividers for 64 bits
            code = _with_literals(code, target, wide)
        template = HOLE.sub(lambda hole: f"«{hole[1]}/0»" if hole[1] else "«0»", code)
        alike[template].append((row, [int(hole[2]) for hole in HOLE.finditer(code)]))
    for number, members in enumerate(alike.values()):
        for row, _ in members if len(pieces) > 1 else ():
            row.words[entries.VARIANT] = Word(ZERO, number)
    return [_filled(template, members) for template, members in alike.items()]


def _filled(template: str, members: Sequence[tuple[Row, list[int]]]) -> str:
    columns = zip(*(numbers for _, numbers in members), strict=True)

    def fill(hole: re.Match[str]) -> str:
        column, dividend = next(columns), hole[1]
        if len(set(column)) == 1:
            return _constant(dividend, column[0])
        for (row, _), number in zip(members, column, strict=True):
            argument = row.word(
                Word(ZERO, entries.divider(number) if dividend else number), (column, bool(dividend))
            )
        return f"Index(divide_by(u32({dividend}), {argument}))" if dividend else f"Index({argument})"

    return HOLE.sub(fill, template)


def _with_literals(code: str, target: Target, wide: bool) -> str:
    def literal(hole: re.Match[str]) -> str:
        dividend, number = hole[1], int(hole[2])
        if not (dividend and number > 1 and wide and target.kind == "vulkan"):
            return _constant(dividend, number)
        bits = (number - 1).bit_length()
        return f"Index(divide_wide(u64({dividend}), {-(-(1 << 63 + bits) // number)}ul, {bits - 1}u))"

    return HOLE.sub(literal, code)


def _constant(dividend: str | None, number: int) -> str:
    """Compilers turn an unsigned division by a constant into a multiplication and a shift."""
    text = f"Index({number})" if abs(number) < 2**31 else f"Index({number % 2**64}ul)"
    return f"Index(Count({dividend}) / Count({text}))" if dividend else text
