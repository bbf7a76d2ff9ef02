"""The benchmark's convolutions, each with a bias and a clamp to 0..6."""

import math
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import raster as rs
from raster.bench.case import Case, Workload
from raster.bench.inputs import Shape, random_inputs
from raster.bench.products import FLOAT32_SHARE, TENSOR_CORE_SHARE, TOLERANCE, shrunk

LOW, HIGH = 0, 6


class Layer(NamedTuple):
    """A square window, padded by half its side."""

    image: Shape
    filters: int
    window: int
    stride: int = 1
    depthwise: bool = False

    def halved(self, halvings: int) -> "Layer":
        """It loses images, and then pixels and channels."""

        def resized(*sizes: int) -> Layer:
            return self._replace(image=sizes[:4], filters=sizes[1 if self.depthwise else 4])

        def elements(*sizes: int) -> int:
            layer = resized(*sizes)
            return sum(map(math.prod, (layer.image, layer.weight, layer.result)))

        return resized(*shrunk((*self.image, self.filters), halvings, elements, (0,), (1, 2, 3, 4)))

    @property
    def groups(self) -> int:
        return self.image[1] if self.depthwise else 1

    @property
    def padding(self) -> int:
        return self.window // 2

    @property
    def weight(self) -> Shape:
        return (self.filters, self.image[1] // self.groups, self.window, self.window)

    @property
    def result(self) -> Shape:
        return (self.image[0], self.filters, *((side - 1) // self.stride + 1 for side in self.image[2:]))


def convolution(dtype: str, full: Layer, halvings: int, *, arithmetic: bool = False) -> Case:
    """`arithmetic` says that operations, not bytes, are the limit."""
    layer = full.halved(halvings)
    x, weight, bias = random_inputs(dtype, layer.image, layer.weight, (layer.filters,))
    terms = math.prod(layer.weight[1:])
    scaled = replace(weight, block=(weight.block.astype(np.float32) / math.sqrt(terms)).astype(dtype))
    settings = {"stride": layer.stride, "padding": layer.padding, "groups": layer.groups}
    kind = "depthwise" if layer.depthwise else f"to {layer.filters} channels"
    return Case(
        work=f"{layer.image} {kind}, {layer.window}x{layer.window}, stride {layer.stride}, bias, clamp",
        inputs=(x, scaled, bias),
        shape=layer.result,
        ours=rs.jit(lambda x, w, b: rs.conv2d(x, w, b, **settings, clamp=(LOW, HIGH))),
        numpy=partial(_with_numpy, layer),
        torch=lambda torch, x, w, b: torch.nn.functional.conv2d(x, w, b, **settings).clamp_(LOW, HIGH),
        expected=partial(_expected, layer),
        tolerance=TOLERANCE[dtype],
        operations=2 * math.prod(layer.result) * terms if arithmetic else 0,
    )


def _with_numpy(layer: Layer, xp: Any, x: Any, w: Any, b: Any) -> Any:
    """JAX has a convolution. NumPy and CuPy add up one product for each tap of the window."""
    stride, sides = layer.stride, [(layer.padding, layer.padding)] * 2
    if xp.__name__ == "jax.numpy":
        convolve = import_module("jax.lax").conv_general_dilated
        y = convolve(x, w, (stride, stride), sides, feature_group_count=layer.groups)
        return xp.clip(y + b[:, None, None], LOW, HIGH)
    count, filters, rows, columns = layer.result
    padded, w = xp.pad(x.astype(np.float32), [(0, 0), (0, 0), *sides]), w.astype(np.float32)
    y = xp.zeros((count, filters, rows * columns), np.float32) + b[:, None]
    for i, j in np.ndindex(w.shape[2:]):
        seen = padded[:, :, i::stride, j::stride][:, :, :rows, :columns].reshape(count, -1, rows * columns)
        taps = xp.ascontiguousarray(w[:, :, i, j])
        y += taps * seen if layer.depthwise else taps @ seen
    return xp.clip(y, LOW, HIGH).astype(x.dtype).reshape(layer.result)


def _expected(layer: Layer, x: Any, w: Any, b: Any, n: Any, o: Any, row: Any, column: Any) -> Any:
    sides = [(0, 0), *[(layer.padding, layer.padding)] * 2, (0, 0)]
    pixels = np.pad(np.ascontiguousarray(x.numpy().transpose(0, 2, 3, 1)).astype(np.float32), sides)
    taps = np.ascontiguousarray(w.numpy().transpose(2, 3, 0, 1), np.float32)
    total = b[o].astype(np.float64)
    for i, j in np.ndindex(taps.shape[:2]):
        at = (n, row * layer.stride + i, column * layer.stride + j)
        seen = pixels[*at, o, None] if layer.depthwise else pixels[at]
        total += np.einsum("sc,sc->s", seen, taps[i, j][o])
    return np.clip(total, LOW, HIGH)


def _by_arithmetic(name: str, dtype: str, layer: Layer, goal: float) -> Workload:
    """The weights are arguments, so a launch may go to repacking them."""
    share = FLOAT32_SHARE if dtype == "float32" else TENSOR_CORE_SHARE
    return Workload(
        name, partial(convolution, dtype, layer, arithmetic=True), goal, vulkan_share=share, most_launches=3
    )


_STEM = Layer((32, 3, 224, 224), 64, 7, stride=2)

CONVOLUTIONS = (
    _by_arithmetic("conv3x3_f32", "float32", Layer((32, 128, 56, 56), 128, 3), goal=0.97),
    _by_arithmetic("conv3x3_f16", "float16", Layer((32, 128, 56, 56), 128, 3), goal=1.2),
    Workload("conv1x1_f16", partial(convolution, "float16", Layer((32, 256, 56, 56), 128, 1)), goal=2.0),
    Workload(
        "conv_depthwise_f16",
        partial(convolution, "float16", Layer((32, 256, 56, 56), 256, 3, depthwise=True)),
        goal=2.5,
    ),
    _by_arithmetic("conv_stem_f32", "float32", _STEM, goal=1.0),
    Workload("conv_stem_f16", partial(convolution, "float16", _STEM), goal=1.0, most_launches=3),
)
