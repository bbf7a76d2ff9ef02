"""Float scatters that add in parallel and still give the same bits on every run.

Each destination first learns the largest of its terms. Every term is then rounded to a grid, set by that
largest, on which float64 adds them all without rounding, so that their order cannot matter. What the rounding
leaves goes to a finer grid in the same way, until one is as fine as the dtype's own rounding of the largest.
"""

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from raster.ir.dtypes import FLOAT64, fold_dtype
from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import apply, cast, constant, where
from raster.plan.nodes import Expr, Load, Mode, Node
from raster.plan.scatters.shadows import smallest_shadow, twin

MAX_TERMS = 1 << 26  # to one destination; with more one grid would be coarser than float32
_PRECISION = 52  # bits of a float64 below its first
# Where the largest term is beyond the first, or its inverse, all are scaled so that the grids stay in range.
_EXTREME, _SCALE = 2.0**700, 2.0**300


def exact_sums(node: Node, most_terms: int) -> list[Node]:
    """For a node that adds or subtracts floats. What a destination holds counts as one more term."""
    dtype = fold_dtype(node.store.storage.dtype, node.value.dtype)
    preparing, coarsest = smallest_shadow(node, "exact sums", FLOAT64, atomics=True)
    largest = twin(coarsest, "largest terms", dtype)
    old, term = cast(Load(node.store), dtype), cast(node.value, dtype)
    if node.accumulate == "subtract":
        term = apply("negative", term)

    headroom = 2 + most_terms.bit_length()
    grids = ceil_div(np.finfo(dtype).nmant, _PRECISION - headroom)
    sums = [coarsest, *(twin(coarsest, "exact sums", FLOAT64) for _ in range(grids - 1))]
    scale, undoing = _scales(Load(largest))
    size = _scaled(Load(largest), scale)
    shifts = [_times(size, 2.0 ** (headroom + k * (headroom - _PRECISION))) for k in range(grids)]
    olds, terms = (_on_grids(_scaled(each, scale), shifts) for each in (old, term))

    finest_first: list[Expr] = [Load(each) for each in reversed(sums)]
    total = _scaled(reduce(partial(apply, "add"), finest_first), undoing)
    total_or_nan = where(apply("equal", total, total), total, constant(math.nan, FLOAT64))  # always one NaN
    copying = replace(node, accumulate=None, mode=Mode.DISTINCT)
    folding = replace(node, mode=Mode.ATOMIC)
    return [
        *preparing,
        replace(copying, store=largest, value=_finite_size(old)),
        replace(folding, store=largest, value=_finite_size(term), accumulate="maximum"),
        *(replace(copying, store=to, value=x) for to, x in zip(sums, olds, strict=True)),
        *(replace(folding, store=to, value=x, accumulate="add") for to, x in zip(sums, terms, strict=True)),
        replace(copying, value=cast(total_or_nan, node.store.storage.dtype)),
    ]


def _is_finite(term: Expr) -> Expr:
    return apply("less", apply("abs", term), constant(math.inf, term.dtype))


def _finite_size(term: Expr) -> Expr:
    return where(_is_finite(term), apply("abs", term), constant(0, term.dtype))


def _times(value: Expr, factor: float) -> Expr:
    return apply("multiply", value, constant(factor, FLOAT64))


def _scales(largest: Expr) -> tuple[Expr | None, Expr | None]:
    """A power of two and its inverse. A float32 needs none."""
    if largest.dtype != FLOAT64:
        return None, None
    huge = apply("less", constant(_EXTREME, FLOAT64), largest)
    tiny = apply("less", largest, constant(1 / _EXTREME, FLOAT64))
    down, one, up = (constant(x, FLOAT64) for x in (1 / _SCALE, 1, _SCALE))
    return where(huge, down, where(tiny, up, one)), where(huge, up, where(tiny, down, one))


def _scaled(value: Expr, scale: Expr | None) -> Expr:
    return apply("multiply", value, scale) if scale else cast(value, FLOAT64)


def _on_grids(term: Expr, shifts: list[Expr]) -> list[Expr]:
    """Adding a shift rounds low bits away. Infinities and NaN stay on the first; a zero keeps its sign."""
    pieces, zero = [], constant(0, FLOAT64)
    for shift in shifts:
        is_zero, rounded = apply("equal", term, zero), apply("subtract", apply("add", term, shift), shift)
        pieces.append(where(is_zero, term, rounded))
        term = where(is_zero, term, where(_is_finite(term), apply("subtract", term, rounded), zero))
    return pieces
