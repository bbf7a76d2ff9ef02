"""Filling in the sizes and strides that printers leave as holes: «number», or «variable/divisor».

Pieces whose code differs only in its holes share that code. A hole on which they agree becomes a literal,
and any other an argument.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from raster.codegen.gpu import entries
from raster.codegen.gpu.text import Row
from raster.codegen.kernel import ZERO, Word
from raster.plan.arithmetic import ceil_div
from raster.plan.facts import Target

_HOLE = re.compile(r"«(?:(\w+)/)?(-?\d+)»")


def shared_code(codes: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """The distinct variants of these pieces' code. Each row learns its variant and what differs within it."""
    alike: dict[str, list[tuple[Row, list[int]]]] = defaultdict(list)
    for code, row in zip(codes, rows, strict=True):
        template = _HOLE.sub(lambda hole: f"«{hole[1]}/0»" if hole[1] else "«0»", code)
        alike[template].append((row, [int(hole[2]) for hole in _HOLE.finditer(code)]))
    for number, members in enumerate(alike.values()):
        for row, _ in members:
            row.words[entries.VARIANT] = Word(ZERO, number)
    return [_filled(template, members) for template, members in alike.items()]


def _filled(template: str, members: Sequence[tuple[Row, list[int]]]) -> str:
    columns = zip(*(numbers for _, numbers in members), strict=True)

    def fill(hole: re.Match[str]) -> str:
        column, dividend = next(columns), hole[1]
        if len(set(column)) == 1:
            return _constant(dividend, column[0])
        for (row, _), number in zip(members, column, strict=True):
            word = Word(ZERO, entries.divider(number) if dividend else number)
            argument = row.word(word, (column, bool(dividend)))
        return f"Index(divide_by(u32({dividend}), {argument}))" if dividend else f"Index({argument})"

    return _HOLE.sub(fill, template)


def as_literals(code: str, target: Target, wide: bool) -> str:
    """The code with every hole filled by its own number."""

    def literal(hole: re.Match[str]) -> str:
        dividend, number = hole[1], int(hole[2])
        if not (dividend and number > 1 and wide and target.kind == "vulkan"):
            return _constant(dividend, number)
        bits = (number - 1).bit_length()
        multiplier = ceil_div(1 << 63 + bits, number)
        return f"Index(divide_wide(u64({dividend}), {multiplier}ul, {bits - 1}u))"

    return _HOLE.sub(literal, code)


def _constant(dividend: str | None, number: int) -> str:
    """Compilers turn an unsigned division by a constant into a multiplication and a shift."""
    text = f"Index({number})" if abs(number) < 2**31 else f"Index({number % 2**64}ul)"
    return f"Index(Count({dividend}) / Count({text}))" if dividend else text
