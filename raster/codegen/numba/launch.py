"""A launch as one kernel: a function for each distinct nest, and a table of words for each piece."""

from collections.abc import Iterable, Mapping
from math import prod

from raster.codegen.kernel import ZERO, Kernel, Word, storage_word
from raster.codegen.numba.boxes import BoxPrinter
from raster.codegen.numba.cells import CellPrinter
from raster.codegen.numba.patches import PatchPrinter
from raster.codegen.numba.printer import NestPrinter
from raster.codegen.numba.products import DotsPrinter, ProductPrinter
from raster.codegen.numba.rows import RowsPrinter
from raster.codegen.numba.scans import RunningPrinter, ScanPrinter
from raster.codegen.numba.scatters import OwnedPrinter
from raster.plan.axes import picking
from raster.plan.facts import Target
from raster.plan.launches import Launch
from raster.plan.nests.boxes import BoxNest
from raster.plan.nests.cells import CellNest
from raster.plan.nests.folds import narrowed
from raster.plan.nests.machine import threads_for
from raster.plan.nests.patches import PatchNest
from raster.plan.nests.products import DotsNest, ProductNest
from raster.plan.nests.schedules import Nest, OwnedNest, RowsNest, RunningNest, ScanNest
from raster.plan.nodes import Node, Storage

_PRINTERS: dict[type, type[NestPrinter]] = {
    Nest: NestPrinter,
    BoxNest: BoxPrinter,
    CellNest: CellPrinter,
    OwnedNest: OwnedPrinter,
    RowsNest: RowsPrinter,
    ScanNest: ScanPrinter,
    RunningNest: RunningPrinter,
    ProductNest: ProductPrinter,
    DotsNest: DotsPrinter,
    PatchNest: PatchPrinter,
}
_SHARES_A_THREAD = 16  # so that a thread that starts late or runs slowly leaves its work to the others
_LEAST_SHARE, _MOST_SHARE = 64 << 10, 1 << 28  # work: worth the taking, and done before a Ctrl-C is late
_ROUND_WORK = 256 << 10  # so that what pieces have in common stays in one core's cache


def generate(launch: Launch, arena: Mapping[Storage, int], target: Target) -> Kernel:
    """The kernel's `groups` are equal shares of every piece's units."""
    if launch.count > 1:
        return _whole_loop(launch, arena)
    tables: dict[str, list[list[Word]]] = {}
    work, units = 0, 1
    # The largest piece streams a round's lines into the cache, where the edges beside it then find them.
    for node, nest in sorted(launch.pieces, key=lambda piece: -prod(piece.node.sizes)):
        assert isinstance(nest, Nest)
        body, words = _printed(node, nest, arena)
        tables.setdefault(body, []).append(words)
        work += nest.work
        units = max(units, nest.units(node))
    threads = min(threads_for(work, target), units)
    rounds = max(launch.rounds, work // _ROUND_WORK) if len(launch.pieces) > 1 else 1
    balanced = min(threads * _SHARES_A_THREAD, work // _LEAST_SHARE) // threads * threads
    shares = min(units, max(rounds, threads, balanced, work // _MOST_SHARE))

    words = [Word(ZERO, shares)]
    bounds = [1 + len(tables) + 1]  # where each nest's tables begin and end
    for pieces in tables.values():
        bounds.append(bounds[-1] + len(pieces) * len(pieces[0]))
    words += [Word(ZERO, bound) for bound in bounds]
    words += [word for pieces in tables.values() for piece in pieces for word in piece]

    driver = _driver([len(pieces[0]) for pieces in tables.values()])
    return Kernel("\n\n".join([*_functions(tables), driver]), tuple(words), shares, threads, work=work)


def _printed(node: Node, nest: Nest, arena: Mapping[Storage, int]) -> tuple[str, list[Word]]:
    return _PRINTERS[type(nest)](narrowed(node), nest, arena).print()


def _whole_loop(launch: Launch, arena: Mapping[Storage, int]) -> Kernel:
    """The kernel's `groups` are slices. Each has its own tables, for the same nests."""
    words, nests, calls = [Word(ZERO, launch.count)], dict[str, int](), []
    count, limit = "k.number(0)", None
    if launch.limit:
        words.append(storage_word(launch.limit, arena))
        limit = words[-1], launch.count
        count = f"k.apply('minimum', 'int64', {count}, k.array('int64', k.word(1)).load(0))"
    common = len(words)
    for number in range(launch.rounds):
        for node, nest in launch.pieces:
            assert isinstance(nest, Nest)
            body, table = _printed(_slice(node, number, launch.rounds), nest, arena)
            if number == 0:
                calls.append(f"k.call(nest{nests.setdefault(body, len(nests))}, at + {len(words)}, 0, 1)")
            assert body in nests, "slices share the first one's code"
            words += table
    driver = [
        "def kernel(k, first, last):",
        "    for share in k.range(first, last):",
        f"        at = share * {(len(words) - common) // launch.rounds}",
        f"        for _ in k.iterations({count}):",
        *(f"            {call}" for call in calls),
    ]
    source = "\n\n".join([*_functions(nests), "\n".join(driver) + "\n"])
    work = launch.count * sum(nest.work for _, nest in launch.pieces if isinstance(nest, Nest))
    return Kernel(source, tuple(words), launch.rounds, launch.rounds, work=work, limit=limit)


def _slice(node: Node, number: int, slices: int) -> Node:
    if slices == 1:
        return node
    start, stop = (node.sizes[0] * n // slices for n in (number, number + 1))
    return picking(range(len(node.sizes)), ((0, start),)).node(node, (stop - start, *node.sizes[1:]))


def _functions(bodies: Iterable[str]) -> list[str]:
    return [f"def nest{n}(k, at, share, shares):\n{body}" for n, body in enumerate(bodies)]


def _driver(table_lengths: list[int]) -> str:
    lines = ["def kernel(k, first, last):", "    for share in k.until_stopped(first, last):"]
    for n, length in enumerate(table_lengths):
        lines.append(f"        for at in k.range(k.number({n + 1}), k.number({n + 2}), {length}):")
        lines.append(f"            k.call(nest{n}, at, share, k.number(0))")
    return "\n".join(lines) + "\n"
