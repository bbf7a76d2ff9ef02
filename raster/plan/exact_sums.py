"""Float scatters that add in parallel and still give the same bits on every run.

Each destination first learns the largest of its terms. Every term is then rounded to a grid, set by that
largest, on which float64 adds them all without rounding, so that their order cannot matter. The grid is
finer than float32's own rounding of the largest term.
"""

import math
from dataclasses import replace

from raster.ir.dtypes import FLOAT32, FLOAT64
from raster.plan.exprs import apply, cast, constant, where
from raster.plan.nodes import Expr, Load, Mode, Node
from raster.plan.shadows import smallest_shadow, twin

MAX_TERMS = 1 << 26  # to one destination; with more the grid would be coarser than float32


def exact_sums(node: Node, most_terms: int) -> list[Node]:
    """For a node that adds or subtracts in float32. What a destination holds counts as one more term."""
    preparing, sums = smallest_shadow(node, "exact sums", FLOAT64, atomics=True)
    largest = twin(sums, "largest terms", FLOAT32)
    old, term = cast(Load(node.store), FLOAT32), cast(node.value, FLOAT32)
    if node.accumulate == "subtract":
        term = apply("negative", term)
    headroom = constant(4 << most_terms.bit_length(), FLOAT64)
    shift = apply("multiply", cast(Load(largest), FLOAT64), headroom)

    total = Load(sums)
    total_or_nan = where(apply("equal", total, total), total, constant(math.nan, FLOAT64))  # always one NaN
    copying = replace(node, accumulate=None, mode=Mode.DISTINCT)
    folding = replace(node, mode=Mode.ATOMIC)
    return [
        *preparing,
        replace(copying, store=largest, value=_finite_size(old)),
        replace(folding, store=largest, value=_finite_size(term), accumulate="maximum"),
        replace(copying, store=sums, value=_on_grid(old, shift)),
        replace(folding, store=sums, value=_on_grid(term, shift), accumulate="add"),
        replace(copying, value=cast(total_or_nan, node.store.storage.dtype)),
    ]


def _finite_size(term: Expr) -> Expr:
    size = apply("abs", term)
    return where(apply("less", size, constant(math.inf, FLOAT32)), size, constant(0, FLOAT32))


def _on_grid(term: Expr, shift: Expr) -> Expr:
    """Adding `shift` rounds the low bits away. Infinities and NaN pass through, and a zero keeps its sign."""
    wide = cast(term, FLOAT64)
    rounded = apply("subtract", apply("add", wide, shift), shift)
    return where(apply("equal", term, constant(0, FLOAT32)), wide, rounded)
