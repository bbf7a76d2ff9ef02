"""Inputs that break careless arithmetic and conversions."""

import math

import ml_dtypes
import numpy as np

from raster.ir.dtypes import BOOL, FLOAT64, is_float

# Where functions change method, overflow or cancel, and where integer dtypes end.
LANDMARKS = (
    *(0, 0.1, 0.0625, 0.5, 0.625, 1, 1.5, 2, 2.5, 3, 7, 10, 21, 40.5, 1000, 1e-6, 1e-20, 1e22),
    *(math.pi / 2, math.pi, 88.7, 89.3, 709.7, 710.3, math.inf, math.nan),
    *(127.5, 255.5, 32768, 65504, 65520, 2**23 + 1, 2**25 + 0.5, 2**31, 2**32, 2**52 + 1, 2**63, 2**64),
)


def edges(dtype):
    if dtype == BOOL:
        return np.uint8([0, 1, 2, 128, 255]).view(BOOL)
    if not is_float(dtype):
        info = np.iinfo(dtype)
        small = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 65, 100, 256, 2**32, 2**32 + 1]
        values = [*small, *(-n for n in small), info.min, info.min + 1, info.max - 1, info.max, info.max // 2]
        return np.unique(np.array([n % 2**64 for n in values], np.uint64).astype(dtype))
    info = ml_dtypes.finfo(dtype)
    limits = [
        info.max,
        info.smallest_normal,
        info.smallest_subnormal,
        1 + float(info.eps),
        1 - float(info.epsneg),
    ]
    values = np.array([*LANDMARKS, *limits], FLOAT64)
    with np.errstate(over="ignore"):
        return np.concatenate([values, -values]).astype(dtype)


def random_bits(dtype, count, rng):
    return rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)


def scattered(dtype, count, rng):
    """Values of every magnitude, and many of ordinary ones."""
    if not is_float(dtype):
        words = random_bits(np.dtype("int64"), count, rng) >> rng.integers(0, 64, count)
        return words.astype(dtype)
    info, share = ml_dtypes.finfo(dtype), count // 6
    kinds = [
        rng.uniform(-1, 1, share),
        rng.normal(0, 4, share),
        rng.uniform(-0.75, 0.75, share) * info.maxexp,
        rng.normal(0, 1, share) * 2 ** rng.uniform(-20, 40, share),
        1 + rng.normal(0, 1, share) * 2 ** rng.uniform(-info.nmant, 0, share),
    ]
    with np.errstate(over="ignore"):
        values = np.concatenate(kinds).astype(dtype)
    return rng.permutation(np.concatenate([values, random_bits(dtype, count - len(values), rng)]))


def operands(dtype, count, rng):
    """Two arrays that hold every pair of edge values, then `count` more pairs."""
    values = edges(dtype)
    firsts, seconds = np.repeat(values, len(values)), np.tile(values, len(values))
    return [quiet(np.concatenate([start, scattered(dtype, count, rng)])) for start in (firsts, seconds)]


def quiet(values):
    """Without signalling NaNs, on which C leaves pow and hypot open."""
    with np.errstate(invalid="ignore"):
        return (
            np.where(np.isnan(values), np.array(math.nan, values.dtype), values)
            if is_float(values.dtype)
            else values
        )


def cast_sources(dtype, count, rng):
    """Every value of a short dtype. Of a longer one, those on and beside the ties of shorter floats."""
    if dtype.itemsize <= 2:
        return np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    bits = np.dtype(f"u{dtype.itemsize}")
    exponents = np.arange(-152, 130) if is_float(dtype) else np.arange(8 * dtype.itemsize)
    # An odd number of one digit too many is a tie; so, among the subnormals, is a small odd number.
    odd = np.array([1, 3, 5, *(2**digits + n for digits in (8, 11, 24) for n in (1, 3, 2**digits - 1))])
    ties = np.ldexp(np.frexp(odd)[0][:, None], exponents + 1).ravel()
    with np.errstate(over="ignore"):
        ties = ties.astype(dtype if is_float(dtype) else bits)
    ties = np.concatenate([ties, -ties]).view(bits)
    beside = np.concatenate([ties - 1, ties, ties + 1]).view(dtype)
    return np.concatenate([edges(dtype), beside, scattered(dtype, count, rng)])
