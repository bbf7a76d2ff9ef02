"""The inexact ops in long double, which on x86-64 has 11 bits more than float64."""

import ctypes
import ctypes.util
from functools import cache

import numpy as np

from raster.reference_math import FUNCTIONS

LONG = np.longdouble
PI = 4 * np.arctan(LONG(1))


class _Long(ctypes.c_longdouble):
    """ctypes would round a plain c_longdouble to a Python float."""


@cache
def _function(name):
    return ctypes.CFUNCTYPE(_Long, _Long)((name, ctypes.CDLL(ctypes.util.find_library("m"))))


def _library(name, x):
    values = (_Long * len(x)).from_buffer_copy(x.tobytes())
    return np.frombuffer(b"".join(map(bytes, map(_function(name), values))), LONG)


def _erfinv(x):
    """The reference's float64 result, after a step of Newton's method."""
    y = FUNCTIONS["erfinv"](x.astype(np.float64)).astype(LONG)
    inside = np.abs(x) < 1
    size, start = np.abs(x[inside]), np.abs(y[inside])
    excess = np.where(size < 0.5, _library("erfl", start) - size, (1 - size) - _library("erfcl", start))
    y[inside] = start - excess * np.exp(start * start) * np.sqrt(PI) / 2
    return np.copysign(y, x)


def _pow(a, b):
    # glibc's powl(-inf, -2**63) is inf. With an infinite base, float64 loses nothing.
    return np.where(np.isinf(a), np.power(a.astype(np.float64), b.astype(np.float64)), np.power(a, b))


def _gelu_tanh(x):
    return x / (1 + np.exp(-np.sqrt(8 / PI) * (x + LONG("0.044715") * x * x * x)))


# The reference's other formulas are NumPy's, which work in whatever precision they are given.
EXACT = FUNCTIONS | {
    "erf": lambda x: _library("erfl", x),
    "erfc": lambda x: _library("erfcl", x),
    "erfinv": _erfinv,
    "gelu": lambda x: x / 2 * _library("erfcl", -x / np.sqrt(LONG(2))),
    "gelu_tanh": _gelu_tanh,
    "pow": _pow,
}


def exact(op, *sources):
    with np.errstate(all="ignore"):
        return EXACT[op](*(x.astype(np.float64).astype(LONG) for x in sources))
