"""A recurrent cell of your own: one gate, and a leak that can change between calls without a new trace."""

import argparse

import numpy as np

import raster as rs

STEPS, BATCH, INPUT, HIDDEN = 50, 4, 12, 16


@rs.jit
def gated_rnn(x, w, u, leak):
    y, h = rs.empty((*x.shape[:2], len(u)), x.dtype), rs.zeros((x.shape[1], len(u)), x.dtype)
    for t in rs.loop(len(x)):
        gate, candidate = rs.split(x[t] @ w + h @ u, 2, axis=1)
        h[...] = (1 - leak) * h + leak * rs.sigmoid(gate) * rs.tanh(candidate)  # in place, not `h = ...`
        y[t] = h
    return y


def gated_rnn_in_numpy(x, w, u, leak):
    states = [np.zeros((x.shape[1], len(u)))]
    for step in x:
        gate, candidate = np.split(step @ w + states[-1] @ u, 2, axis=1)
        states.append((1 - leak) * states[-1] + leak * np.tanh(candidate) / (1 + np.exp(-gate)))
    return states[1:]


def main(device):
    rng = np.random.default_rng(0)
    shapes = (STEPS, BATCH, INPUT), (INPUT, 2 * HIDDEN), (HIDDEN, 2 * HIDDEN)
    arrays = [rng.standard_normal(shape, np.float32) / 2 for shape in shapes]
    tensors = [rs.to_device(array, device) for array in arrays]
    for leak in 0.3, 0.6:
        y = gated_rnn(*tensors, leak)
        np.testing.assert_allclose(y.numpy(), gated_rnn_in_numpy(*arrays, leak), atol=1e-4)
    print(gated_rnn.executor(*tensors, leak).plan)
    print(f"{STEPS} steps of {BATCH} sequences on {y.device}: matches NumPy")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cuda, vulkan, cpu or reference")
    main(parser.parse_args().device)
