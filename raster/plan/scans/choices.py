"""The ways to run a scan, best first. A way may be several launches."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

from raster.plan.decisions import decide
from raster.plan.facts import Options, Target
from raster.plan.launches import Launch, Piece
from raster.plan.nests.scans import ScanNests
from raster.plan.nodes import Node
from raster.plan.scans import schedules
from raster.plan.scans.node import Scan
from raster.plan.scans.running import Running, as_folds, block_length, in_blocks, running_fold

Way = Sequence[Node | Piece]  # a bare node is still to be scheduled

_SMALL, _SHORT = 4096, 256  # points and steps; within both, the plainest kernel is as fast as any
_SHORTEST_SWEEP = 16
_CACHED = 1 << 20  # points that may be visited in any order
_FEW_LINES = 1 << 13  # that leave a GPU mostly idle, with a thread to each
_WANTED_LINES, _WANTED_TEAMS = 1 << 17, 1 << 12  # blocks, with a thread or a team to each
_GPU_BLOCKS = (64, 8192)  # the fewest and the most steps in a block
_BUSY_GROUPS = 512
_CPU_BLOCK, _FEW_CPU_LINES = 1 << 14, 16


def launches(
    scan: Scan, target: Target, options: Options, plain: Callable[[Node], Sequence[Launch]]
) -> Iterator[Launch]:
    """`plain` schedules a node that is not a scan."""
    for step in decide("scan", [scan], ways(scan, target, options), options):
        if isinstance(step, Piece):
            yield Launch((step,))
        elif isinstance(step, Scan):
            yield from launches(step.simplified(), target, options._replace(choice=0), plain)
        else:
            yield from plain(step)


def ways(scan: Scan, target: Target, options: Options) -> list[Way]:
    running = running_fold(scan)
    found = (
        _on_cpu(scan, running, target) if target.kind == "cpu" else _on_gpu(scan, running, target, options)
    )
    folds = running and as_folds(running)
    return [*([folds] if folds else []), *dict.fromkeys(map(tuple, found))]


def _on_cpu(scan: Scan, running: Running | None, target: Target) -> Iterator[Way]:
    """Whether time is cut does not depend on the threads, so neither do a result's bits."""
    few = prod(scan.outer) < _FEW_CPU_LINES and scan.count >= 16 * _CPU_BLOCK
    if running and scan.recurrence.outputs and few:
        yield in_blocks(running, _CPU_BLOCK)
    if running and scan.recurrence.outputs and scan.store.strides[-1] in (1, -1):
        yield [Piece(running.scan, ScanNests(running.scan, target).running())]
    yield from ([Piece(scan, nest)] for nest in ScanNests(scan, target).ranked())


def _on_gpu(scan: Scan, running: Running | None, target: Target, options: Options) -> Iterator[Way]:
    walks: list[Way] = []
    if scan.count <= schedules.most_steps(scan, target):
        plain = schedules.plain_walk(scan, target)
        if prod(scan.sizes) < _SMALL and scan.count <= _SHORT:
            yield [Piece(scan, plain)]
        walks = [[Piece(scan, walk)] for walk in (*schedules.walks(scan, target), plain)]
    if running is None or not scan.recurrence.outputs:
        yield from walks
        return

    lines, blocks = prod(scan.outer), _blocks(running, target, needed=not walks)
    sweeps = _sweeps(running.scan, target, options, blocks)
    if _along_time(scan) or lines < 8 or (scan.count >= _SHORT and prod(scan.sizes) < _CACHED):
        yield from (*sweeps, *walks, *blocks) if scan.count < _SHORT else (*sweeps, *blocks, *walks)
    else:
        yield from (*blocks, *walks, *sweeps) if lines < _FEW_LINES else (*walks, *blocks, *sweeps)


def _along_time(scan: Scan) -> bool:
    """Whether time is the result's fastest axis in memory."""
    return all(abs(scan.store.strides[-1]) < abs(stride) for stride in scan.store.strides[:-1])


def _blocks(running: Running, target: Target, needed: bool) -> list[Way]:
    least, most = _GPU_BLOCKS
    most = min(most, schedules.most_steps(running.scan, target) - 1)
    lines = _WANTED_TEAMS if _along_time(running.scan) else _WANTED_LINES
    length = min(block_length(running, lines, least, most), (running.scan.count - 2) // 2)
    return [in_blocks(running, length)] if length >= (2 if needed else least) else []


def _sweeps(scan: Scan, target: Target, options: Options, blocks: list[Way]) -> list[Way]:
    if target.subgroup < 2 or scan.count < _SHORTEST_SWEEP:
        return []
    sweep = schedules.sweep(scan, target)
    alone: list[Way] = [[Piece(scan, sweep)]] if schedules.sweep_fits(scan, sweep, target) else []
    # CUDA starts blocks in order and never sets one aside, so a tile may wait for those before it.
    waits = [True, False] if target.kind == "cuda" and not options.deterministic else [False]
    linked = [
        way for x in waits if sweep.tiles(scan) > 1 and (way := schedules.linked(scan, sweep, target, x))
    ]
    if sweep.groups(scan) >= _BUSY_GROUPS or sweep.tiles(scan) <= 4:
        return [*alone, *linked]
    # Under Vulkan, reading the terms twice measures faster than passing totals between workgroups.
    return [*linked, *alone] if target.kind == "cuda" else [*blocks, *linked, *alone]
