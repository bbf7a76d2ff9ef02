"""A small image network: convolutions, pooling, upsampling and a residual add, checked against PyTorch.

On Vulkan it runs twice, on buffers and on images, from the same function.
"""

import argparse

import numpy as np
import torch
from torch.nn import functional

import raster as rs

rng = np.random.default_rng(0)


def layer(filters, channels, window):
    weight = rng.standard_normal((filters, channels, window, window)) / (window * channels**0.5)
    return weight.astype(np.float32), rng.standard_normal(filters).astype(np.float32)


# The function captures its weights, so they are uploaded and packed once.
STEM, DEPTHWISE, POINTWISE, HEAD = layer(18, 3, 3), layer(18, 1, 3), layer(18, 18, 1), layer(2, 18, 3)


def max_pool(x, window):
    windows = rs.sliding_window_view(x, (window, window), axis=(2, 3))
    return rs.max(windows[:, :, ::window, ::window], axis=(4, 5))


@rs.jit
def network(x):
    fine = rs.relu(rs.conv2d(x, *STEM, padding=1))
    coarse = rs.conv2d(max_pool(fine, 2), *DEPTHWISE, padding=1, groups=18, clamp=(0, 6))
    coarse = rs.silu(rs.conv2d(coarse, *POINTWISE))
    return rs.conv2d(fine + rs.upsample_nearest2d(coarse, scale=2), *HEAD, padding=1)


def with_pytorch(x):
    def conv(x, weights, **options):
        return functional.conv2d(x, *map(torch.from_numpy, weights), **options)

    fine = conv(torch.from_numpy(x), STEM, padding=1).relu()
    coarse = conv(functional.max_pool2d(fine, 2), DEPTHWISE, padding=1, groups=18).clamp(0, 6)
    coarse = functional.silu(conv(coarse, POINTWISE))
    return conv(fine + functional.interpolate(coarse, scale_factor=2), HEAD, padding=1).numpy()


def main(device):
    pictures = rng.random((2, 3, 32, 48), np.float32)
    for storage in ("buffer", "image") if device.startswith("vulkan") else ("buffer",):
        x = rs.to_device(pictures, device, storage=storage)
        y = network(x)
        np.testing.assert_allclose(y.numpy(), with_pytorch(pictures), atol=1e-4)
        print(network.executor(x).plan)
        print(f"{x.shape} to {y.shape}, {x.storage} to {y.storage} on {y.device}: matches PyTorch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cuda, vulkan, cpu or reference")
    main(parser.parse_args().device)
