"""Random convolutions, on whole numbers so small that every device must give the same sums."""

import random
from math import prod
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (which teaches NumPy the name "bfloat16")
import numpy as np

import raster as rs
from raster.ir.windows import output_shape

FLOATS = ("float32", "float16", "bfloat16")


class Layer(NamedTuple):
    image: tuple
    weight: tuple
    stride: tuple = (1, 1)
    padding: tuple = (0, 0)
    dilation: tuple = (1, 1)
    groups: int = 1

    @property
    def result(self):
        return output_shape(*self)


def random_layer(rng, channels=(1, 2, 3, 5, 8), filters=(1, 2, 3, 7), most_pixels=12):
    """One axis in eight has a window as large as its padded image."""
    axes = []
    for _ in range(2):
        taps, dilation = rng.choice([1, 2, 3, 3, 3, 3, 4, 5, 7]), rng.choice([1, 1, 1, 2, 3])
        span = (taps - 1) * dilation + 1
        before = rng.choice([0, span // 2, span // 2, rng.randint(0, span + 1)])
        after = before if rng.random() < 0.8 else rng.randint(0, span)
        pixels = max(span - before - after, 1) + (rng.random() > 1 / 8) * rng.randint(1, most_pixels)
        axes.append((pixels, taps, rng.choice([1, 1, 1, 2, 2, 3]), (before, after), dilation))
    pixels, window, *settings = zip(*axes, strict=True)
    groups, depth = rng.choice([1, 1, 1, 2, 3]), rng.choice(channels)
    image = (rng.choice([1, 2, 3]), groups * depth, *pixels)
    return Layer(image, (groups * rng.choice(filters), depth, *window), *settings, groups)


def whole_numbers(seed, shape, dtype):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype("float32").astype(dtype)


def scattered(rng, array):
    """The same values, lying as they are, channels last, backwards or with gaps."""
    way = rng.choice(["dense", "dense", "channels last", "channels last", "backwards", "gaps"])
    if way == "channels last":
        return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    if way == "backwards":
        return np.flip(np.flip(array, axis := rng.randrange(4)).copy(), axis)
    return array.repeat(2, axis=3)[..., ::2] if way == "gaps" else array


def fused(layer, dtype, seed=0):
    """The steps of `relu(conv2d(x, w, b) + skip)` and their arrays. A NaN shows where one pixel goes."""
    rng = random.Random(seed)
    shapes = {"x": layer.image, "w": layer.weight, "skip": layer.result, "y": layer.result}
    arrays = {x: scattered(rng, whole_numbers(k, shapes[x], dtype)) for k, x in enumerate(shapes, seed)}
    arrays["x"][tuple(map(rng.randrange, layer.image))] = np.nan
    if layer.weight[0] > 2:  # the padding is zeros that are multiplied, so this gives NaN along an edge
        arrays["w"][-1, -1, 0, 0] = np.inf
    arrays["b"] = whole_numbers(seed, layer.weight[0], dtype)
    x, w, skip, y, b = (rs.Buffer(name, a.size, dtype).view(a.shape) for name, a in arrays.items())
    sums, added = (rs.Buffer(name, prod(y.size), "float32", scratch=True).view(y.size) for name in "st")
    steps = [
        rs.Conv2d(sums, x, w, b, *layer[2:]),
        rs.Binary("add", added, sums, skip),
        rs.Unary("relu", y, added),
    ]
    return steps, arrays
