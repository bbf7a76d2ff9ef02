"""Inputs over the whole range of a float dtype, crowded where ops are hardest to get right."""

import math
from fractions import Fraction

import ml_dtypes
import mpmath
import numpy as np
from op_values import LANDMARKS, cast_sources, edges, operands, quiet, random_bits, scattered


def beside(values, rng):
    """Each value moved by anything from no steps of its dtype to 1% of its size, either way."""
    steps = 2 ** rng.uniform(-1, ml_dtypes.finfo(values.dtype).nmant - 6, len(values))
    bits = values.view(f"i{values.itemsize}")
    return (bits + (steps * signs(len(values), rng)).astype(bits.dtype)).view(values.dtype)


def signs(count, rng):
    return rng.choice([-1, 1], count)


def nearest_to_quarter_turns(dtype):
    """For each exponent, the value that is closest to a multiple of pi / 2."""
    info = ml_dtypes.finfo(dtype)
    with mpmath.workprec(1300):
        turns = Fraction(int(2**1250 / mpmath.pi), 2**1249)
    return [
        math.ldexp((turns * Fraction(2) ** exponent).limit_denominator(2 << info.nmant).denominator, exponent)
        for exponent in range(-info.nmant, info.maxexp - info.nmant - 1)
    ]


def unary_inputs(dtype, count, rng):
    """Every value of a 16-bit dtype. Of a longer one, `count` values and the edges."""
    if dtype.itemsize == 2:
        return [quiet(cast_sources(dtype, 0, None))]
    info, share = ml_dtypes.finfo(dtype), count // 8
    extremes = np.log([float(info.max), float(info.smallest_normal), float(info.smallest_subnormal)])
    # Where exp, sinh and erfc leave the range, and where a method gives way to another.
    turning = [*extremes, extremes[0] + math.log(2), *np.sqrt(-extremes[1:]), *LANDMARKS]
    turning += [0.125, 0.75, 0.8, 0.5**0.5, 2**0.5, 2**0.5 - 1, math.log(2) / 2, math.pi / 4, 20, 40, 2**17]
    quarter_turns = np.floor(2 ** rng.uniform(0, 28, share)) * (math.pi / 2)
    kinds = [
        edges(dtype),
        np.array(nearest_to_quarter_turns(dtype), dtype),
        random_bits(dtype, 2 * share, rng),
        scattered(dtype, 3 * share, rng),
        (signs(share, rng) * 2 ** rng.uniform(-6, 6, share)).astype(dtype),
        beside((signs(share, rng) * rng.choice(turning, share)).astype(dtype), rng),
        quarter_turns.astype(dtype),
    ]
    return [quiet(np.concatenate(kinds))]


def binary_inputs(dtype, count, rng):
    """Every pair of edges, and `count` more pairs. Every 16-bit value is among the first operands."""
    info, share = ml_dtypes.finfo(dtype), count // 8
    any_size, shares = np.abs(scattered(dtype, share, rng).astype(float)), rng.random(share)
    whole = signs(share, rng) * np.floor(2 ** rng.uniform(0, info.nmant + 3, share))
    binades = rng.uniform(info.minexp - info.nmant, info.maxexp + 1, share)
    near_multiple = beside((whole * any_size).astype(dtype), rng)
    kinds = [
        operands(dtype, 3 * share, rng),
        (any_size, binades / np.log2(any_size)),  # powers of every magnitude, from bases near 1 too
        (-(2 ** (binades / whole)), whole),
        (near_multiple, signs(share, rng) * any_size),  # quotients that are nearly whole
        (
            any_size * rng.normal(0, 1, share),
            any_size * rng.normal(0, 1, share),
        ),  # any angle and scale
        (np.log(shares), np.log1p(-shares)),  # logaddexp is nearly 0
    ]
    if dtype.itemsize == 2:
        kinds.append((cast_sources(dtype, 0, None), scattered(dtype, 1 << 16, rng)))
    return [quiet(np.concatenate([x.astype(dtype) for x in side])) for side in zip(*kinds, strict=True)]
