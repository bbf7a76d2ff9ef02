"""A kernel's entry point, which deals workgroups or threads out to its pieces."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from raster.codegen.gpu.text import Row, defines
from raster.codegen.kernel import ZERO, Word
from raster.codegen.sources import kernel_file
from raster.plan.arithmetic import ceil_div
from raster.plan.launches import Weave

VARIANT, PER_ROUND = 1, 2  # in a launch of several pieces, the words that follow a row's workgroups
_PUSHED_WORDS = 16  # Vulkan's push constants, which the threads of a workgroup must all index alike


class Entry(NamedTuple):
    code: str
    words: Sequence[Word]
    groups: int


def divider(divisor: int) -> int:
    """What `divide_by` takes: a 32-bit multiplier, and above it a shift."""
    shift = (divisor - 1).bit_length()
    return (2**32 * (2**shift - divisor) // divisor + 1) | shift << 32


def one_piece(row: Row, groups: int) -> Entry:
    return Entry(kernel_file("common_kernels/one_piece.inc"), row.words, groups)


def many_pieces(rows: Sequence[Row], variants: int, groups: Sequence[int], rounds: int) -> Entry:
    for row, count in zip(rows, groups, strict=True):
        row.words[PER_ROUND] = Word(ZERO, ceil_div(count << 32, rounds))
    *starts, per_round = accumulate((ceil_div(count, rounds) for count in groups), initial=0)
    words, constants = _table(rows, [*starts, per_round, divider(per_round)])
    constants["ONE_EACH"] = int(set(groups) == {rounds})
    code = _code("many_pieces.inc", constants, _run_variant("run", ["group"], variants))
    return Entry(code, words, per_round * rounds)


def woven_pieces(rows: Sequence[Row], variants: int, weave: Weave, threads: int) -> Entry:
    columns, slab = weave.starts[-1], weave.band * weave.unroll
    total = ceil_div(weave.rows, slab) * weave.band * columns
    words, constants = _table(rows, [*weave.starts, total])
    words += [Word(ZERO)] * (_PUSHED_WORDS + 1 - len(words))
    constants |= {"COLUMNS": f"{columns}u", "BAND": f"{weave.band}u", "SLAB": f"{slab}u"}
    constants["EQUAL_WIDTHS"] = int(len({end - start for start, end in pairwise(weave.starts)}) == 1)
    code = _code("woven_pieces.inc", constants, _run_variant("run_items", ["first", "apart"], variants))
    return Entry(code, words, ceil_div(total, threads))


def _code(file: str, constants: Mapping[str, object], run_variant: str) -> str:
    files = (kernel_file(f"common_kernels/{name}") for name in ("piece_at.inc", file))
    return defines(constants) + run_variant + "".join(files)


def _table(rows: Sequence[Row], trailer: Sequence[int]) -> tuple[list[Word], dict[str, object]]:
    width = max(len(row.words) for row in rows)
    words = [word for row in rows for word in row.words + [Word(ZERO)] * (width - len(row.words))]
    words += [Word(ZERO, number) for number in trailer]
    return words, {"PIECES": f"{len(rows)}u", "ROW_WORDS": f"{width}u"}


def _run_variant(function: str, parameters: Sequence[str], variants: int) -> str:
    calls = [f"{function}_{number}(ROW, {', '.join(parameters)});" for number in range(variants)]
    cases = "".join(f"        case {number}u: {call} break;\n" for number, call in enumerate(calls))
    body = f"switch (variant) {{\n{cases}    }}" if variants > 1 else calls[0]
    declared = "".join(f", Index {name}" for name in parameters)
    return f"FUNCTION void run_variant(ROW_PARAMETER, u32 variant{declared}) {{\n    {body}\n}}\n"
