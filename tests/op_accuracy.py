"""How far each op may stray from the reference. Run this file for the table in docs/numbers.md."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from raster.ir.dtypes import is_float, widen
from raster.ir.ops import OPS


class Accuracy(NamedTuple):
    units: int = 0  # in the last place of float32 or float64; where it is not 0, a 16-bit result is allowed 1
    floor: float = 0  # a smaller result is allowed the error of one this large


INEXACT = {
    Accuracy(2): "floor_divide hardswish",
    Accuracy(3): "divide reciprocal sqrt rsqrt",
    Accuracy(4): """exp expm1 log log1p log2 log10 pow hypot sin cos asin acos atan atan2
        sinh cosh tanh asinh acosh atanh erf""",
    Accuracy(8): "tan erfc erfinv sigmoid softplus",
    Accuracy(8, 1e-25): "silu",
    Accuracy(8, 0.25): "gelu gelu_tanh",
    Accuracy(8, 1): "logaddexp",
}
ACCURACY = dict.fromkeys(OPS, Accuracy()) | {op: key for key, ops in INEXACT.items() for op in ops.split()}

# These are not arithmetic, so they may not flush subnormals.
BIT_EXACT = ("abs", "negative", "positive", "copysign", "nextafter", "signbit", "cast")
# Given both zeros, these may return either.
EITHER_ZERO = ("minimum", "maximum", "relu")


def unit(values, dtype):
    """The gap between neighbours of `dtype` at each of these magnitudes."""
    info = ml_dtypes.finfo(dtype)
    exponent = np.frexp(np.clip(values, float(info.smallest_normal), float(info.max)))[1]
    return np.ldexp(1.0, exponent - 1 - info.nmant)


def acceptable(op, got, expected):
    """For each element, whether `got` is a right answer where the reference gives `expected`."""
    if not is_float(got.dtype):
        return got.view(f"u{got.itemsize}") == expected.view(f"u{got.itemsize}")
    dtype, (units, floor) = got.dtype, ACCURACY.get(op, Accuracy())
    with np.errstate(all="ignore"):
        x, y = got.astype(np.float64), expected.astype(np.float64)
        allowed = units * unit(np.maximum(np.abs(y), floor), widen(dtype))
        if units and dtype.itemsize == 2:
            allowed = np.maximum(allowed, unit(np.abs(y), dtype))
        if op not in BIT_EXACT:  # a subnormal along the way may be flushed
            allowed += float(np.finfo(widen(dtype)).smallest_normal)
        close = (x == y) | (np.abs(x - y) <= allowed) | (np.isnan(x) & np.isnan(y))
    wrong_zero = (x == 0) & (y == 0) & (np.signbit(x) != np.signbit(y))
    return close if op in EITHER_ZERO else close & ~wrong_zero


def table():
    rows = ["| Units | Floor | Unary | Binary |", "|--:|--:|---|---|"]
    for accuracy in sorted(set(ACCURACY.values())):
        names = [
            " ".join(f"`{op}`" for op in sorted(OPS) if (ACCURACY[op], OPS[op].arity) == (accuracy, arity))
            for arity in (1, 2)
        ]
        rows.append(f"| {accuracy.units} | {accuracy.floor or ''} | {' | '.join(names)} |")
    return "\n".join(rows)


def measured_table(measured):
    """The worst errors in bench/accuracy.json: of both 16-bit dtypes, of float32 and of float64."""

    def worst(device, op, *dtypes):
        records = [device[dtype].get(op) for dtype in dtypes]
        if not all(records):
            return "?"  # the op is newer than this device's run
        if failures := sum(record.get("failures", 0) for record in records):
            return f"**{failures} wrong**"
        return f"{math.ceil(10 * max(record.get('units', 0) for record in records)) / 10:.1f}"

    def cell(device, op):
        groups = ("float16", "bfloat16"), ("float32",), ("float64",)
        return " / ".join(worst(device, op, *dtypes) for dtypes in groups)

    rows = [["Op", "Units allowed", *measured], ["---", "--:", *["--:"] * len(measured)]]
    for op in sorted((op for op in OPS if ACCURACY[op].units), key=lambda op: (ACCURACY[op].units, op)):
        rows.append([f"`{op}`", str(ACCURACY[op].units), *(cell(device, op) for device in measured.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
