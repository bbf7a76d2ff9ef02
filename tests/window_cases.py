"""Convolutions for the tests of the kernels that slide a window."""

import random
from math import prod

from product_cases import view

import raster as rs
from raster.ir.windows import as_padding, as_pair, output_shape


def image(name, shape, dtype, channels_last=False):
    if not channels_last:
        return view(name, shape, dtype)
    count, channels, *pixels = shape
    return view(name, (count, *pixels, channels), dtype).transpose((0, 3, 1, 2))


def layer(dtype, shape, filters, window, stride=1, padding=0, dilation=1, groups=None, last="", then=None):
    """`last` names those of "x" and "y" that are channels-last. `then` is "clamp" or "accumulate"."""
    groups = groups or shape[1]
    weight = (filters, shape[1] // groups, *as_pair(window, "window", 1))
    settings = (as_pair(stride, "stride", 1), as_padding(padding), as_pair(dilation, "dilation", 1), groups)
    result = output_shape(shape, weight, *settings)
    y = image("y", result, dtype, "y" in last)
    sums = view("sums", result, dtype, scratch=True) if then else y
    operands = image("x", shape, dtype, "x" in last), view("w", weight, dtype), view("b", (filters,), dtype)
    steps = [rs.Conv2d(sums, *operands, *settings)]
    if then:
        steps.append(rs.Binary("maximum", y, sums, -2) if then == "clamp" else rs.Binary("add", y, y, sums))
    return rs.Program(steps)


def random_layer(seed, depths, multipliers):
    """With so many channels and filters to a group."""
    rng = random.Random(seed)
    window, stride, dilation = (
        [rng.choice(sizes) for _ in range(2)] for sizes in ((1, 2, 3, 3, 3, 5, 7), (1, 1, 2, 3), (1, 1, 1, 2))
    )
    window[0] += prod(window) == 1
    padding = [
        (rng.randrange(taps + 1), rng.randrange(taps)) if rng.random() < 0.7 else (0, 0) for taps in window
    ]
    pixels = [
        max(rng.choice((1, 4, 7, 8, 14, 16, 19, 24)), (taps - 1) * apart + 1 + step - sum(sides))
        for taps, apart, step, sides in zip(window, dilation, stride, padding, strict=True)
    ]
    groups = rng.choice((1, 2, 3, 8))
    shape = (rng.choice((1, 2, 3)), groups * rng.choice(depths), *pixels)
    dtype = rng.choice(("float16", "float16", "float32", "float32", "bfloat16", "int32"))
    last, then = rng.choice(("", "", "x", "y", "xy")), rng.choice((None, "clamp", "accumulate"))
    return layer(
        dtype, shape, groups * rng.choice(multipliers), window, stride, padding, dilation, groups, last, then
    )
