"""A launch as one kernel: a function for each distinct nest, and a table of words for each piece."""

from collections.abc import Mapping

from raster.codegen.kernel import ZERO, Kernel, Word
from raster.codegen.numba.printer import NestPrinter
from raster.plan.facts import Target
from raster.plan.launches import Launch
from raster.plan.nests import Nest, threads_for
from raster.plan.nodes import Storage

_SHARES_A_THREAD = 16  # so that a thread that starts late or runs slowly leaves its work to the others
_ROUND_WORK = 256 << 10  # so that what pieces have in common stays in one core's cache


def generate(launch: Launch, arena: Mapping[Storage, int], target: Target) -> Kernel:
    """The kernel's `groups` are equal shares of every piece's units."""
    tables: dict[str, list[list[Word]]] = {}
    work, units = 0, 1
    for node, nest in launch.pieces:
        assert isinstance(nest, Nest)
        body, words = NestPrinter(node, nest, arena).print()
        tables.setdefault(body, []).append(words)
        work += nest.work
        units = max(units, nest.units(node))
    threads = min(threads_for(work, target), units)
    rounds = max(launch.rounds, work // _ROUND_WORK) if len(launch.pieces) > 1 else 1
    shares = min(units, max(rounds, 1 if threads == 1 else threads * _SHARES_A_THREAD))

    words = [Word(ZERO, shares)]
    bounds = [1 + len(tables) + 1]  # where each nest's tables begin and end
    for pieces in tables.values():
        bounds.append(bounds[-1] + len(pieces) * len(pieces[0]))
    words += [Word(ZERO, bound) for bound in bounds]
    words += [word for pieces in tables.values() for piece in pieces for word in piece]

    nests = [f"def nest{n}(k, at, share, shares):\n{body}" for n, body in enumerate(tables)]
    driver = _driver([len(pieces[0]) for pieces in tables.values()])
    return Kernel("\n\n".join([*nests, driver]), tuple(words), shares, threads)


def _driver(table_lengths: list[int]) -> str:
    lines = ["def kernel(k, first, last):", "    for share in k.range(first, last):"]
    for n, length in enumerate(table_lengths):
        lines.append(f"        for at in k.range(k.number({n + 1}), k.number({n + 2}), {length}):")
        lines.append(f"            k.call(nest{n}, at, share, k.number(0))")
    return "\n".join(lines) + "\n"
