"""Routed experts: each token picks an expert on the device, whose weights are read where they lie."""

import argparse

import numpy as np

import raster as rs

TOKENS, WIDTH, HIDDEN, EXPERTS = 64, 32, 48, 8


@rs.jit
def mixture(x, router, up, down):
    gates = rs.softmax(x @ router)
    ids = rs.argmax(gates, axis=1)
    y = rs.empty(x.shape, x.dtype)
    for i in rs.loop(len(x)):
        hidden = rs.silu(x[i] @ up[ids[i]])
        y[i] = x[i] + gates[i, ids[i]] * (hidden @ down[ids[i]])
    return y


def mixture_in_numpy(x, router, up, down):
    gates = np.exp(x @ router)
    gates /= gates.sum(axis=1, keepdims=True)
    ids = gates.argmax(axis=1)
    hidden = np.einsum("tw,twh->th", x, up[ids])
    return x + gates.max(axis=1)[:, None] * np.einsum("th,thw->tw", hidden / (1 + np.exp(-hidden)), down[ids])


def main(device):
    rng = np.random.default_rng(0)
    shapes = (TOKENS, WIDTH), (WIDTH, EXPERTS), (EXPERTS, WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    arrays = [rng.standard_normal(shape, np.float32) / 2 for shape in shapes]
    tensors = [rs.to_device(array, device) for array in arrays]
    y = mixture(*tensors)

    np.testing.assert_allclose(y.numpy(), mixture_in_numpy(*arrays), atol=1e-4)
    print(mixture.executor(*tensors).plan)
    print(f"{TOKENS} tokens through {EXPERTS} experts on {y.device}: matches NumPy")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cuda, vulkan, cpu or reference")
    main(parser.parse_args().device)
