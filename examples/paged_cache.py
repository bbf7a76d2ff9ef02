"""A paged key-value cache: write a token for each sequence, then attend over its pages where they lie."""

import argparse

import numpy as np

import raster as rs

SEQUENCES, PAGES_EACH, PAGE, HEADS, WIDTH = 3, 4, 4, 2, 16


@rs.jit
def write(cache, page_table, lengths, new):
    """cache is (page, slot, key or value, head, width). No index ever leaves the device."""
    for s in rs.loop(len(lengths), parallel=True):
        cache[page_table[s, lengths[s] // PAGE], lengths[s] % PAGE] = new[s]
    lengths += 1


@rs.jit
def read(cache, page_table, lengths, queries):
    tokens = cache[page_table].reshape(len(lengths), -1, 2, HEADS, WIDTH)
    keys, values = tokens.transpose(2, 0, 3, 1, 4)  # each (sequence, head, token, width)
    scores = rs.sum(keys * queries[:, :, None], axis=-1) * WIDTH**-0.5
    written = rs.arange(scores.shape[-1]) < lengths[:, None, None]
    weights = rs.softmax(rs.where(written, scores, -np.inf))
    return (weights[:, :, None] @ values)[:, :, 0]


def attend_in_numpy(history, query):
    keys, values = np.stack(history, axis=2)
    weights = np.exp(np.einsum("htw,hw->ht", keys, query) * WIDTH**-0.5)
    return np.einsum("ht,htw->hw", weights / weights.sum(axis=1, keepdims=True), values)


def main(device):
    rng = np.random.default_rng(0)
    pages = rng.permutation(SEQUENCES * PAGES_EACH).reshape(SEQUENCES, PAGES_EACH)
    cache = rs.zeros((pages.size, PAGE, 2, HEADS, WIDTH), device=device)
    page_table, lengths = rs.to_device(pages, device), rs.zeros(SEQUENCES, "int32", device=device)

    steps = rng.standard_normal((10, SEQUENCES, 2, HEADS, WIDTH), np.float32)
    for new in rs.to_device(steps, device):
        write(cache, page_table, lengths, new)
    queries = rng.standard_normal((SEQUENCES, HEADS, WIDTH), np.float32)
    attended = read(cache, page_table, lengths, queries)

    expected = [attend_in_numpy(steps[:, s], queries[s]) for s in range(SEQUENCES)]
    np.testing.assert_allclose(attended.numpy(), expected, atol=1e-5)
    print(write.executor(cache, page_table, lengths, new).plan)
    print(f"{SEQUENCES} sequences of {len(steps)} tokens on {attended.device}: matches NumPy")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cuda, vulkan, cpu or reference")
    main(parser.parse_args().device)
