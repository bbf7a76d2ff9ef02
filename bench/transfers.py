"""Time transfers between ordinary host memory and each GPU device, beside PyTorch's, and between the devices.

Each transfer allocates its result and is waited for. A rate counts each byte once.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

import raster as rs
from raster.devices.registry import HOSTS

Transfer = tuple[str, Callable[[], Any]]
REPEATS, WARM_UP_SECONDS = 7, 0.1


def seconds(transfer: Callable[[], Any]) -> float:
    def once() -> float:
        start = time.perf_counter()
        transfer()
        rs.synchronize()
        return time.perf_counter() - start

    once()
    spent = 0.0
    while spent < WARM_UP_SECONDS:
        spent += once()
    return statistics.median(once() for _ in range(REPEATS))


def ours(host: Any) -> Iterator[Transfer]:
    tensors = {name: rs.to_device(host, name) for name in rs.devices() if name not in HOSTS}
    for name, tensor in tensors.items():
        yield f"host to {name}", partial(rs.to_device, host, name)
        yield f"{name} to host", tensor.numpy
        yield f"copy on {name}", tensor.copy
    for source, target in permutations(tensors, 2):
        yield f"{source} to {target}", partial(tensors[source].to, target)


def in_torch(host: Any) -> Iterator[Transfer]:
    import torch

    source = torch.from_numpy(host)
    tensor = source.cuda()
    yield "PyTorch, host to cuda", source.cuda
    yield "PyTorch, cuda to host", tensor.cpu
    yield "the same, into a used array", partial(source.clone().copy_, tensor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kib", nargs="*", type=int, default=[4, 1 << 10, 1 << 14, 1 << 20], help="the sizes")
    parser.add_argument("--peers", action="store_true", help="time PyTorch too")
    options = parser.parse_args()
    for kib in options.kib:
        host = np.random.default_rng(0).integers(0, 2**32, kib << 8, np.uint32).view(np.int32)
        for name, transfer in [*ours(host), *(in_torch(host) if options.peers else ())]:
            taken = seconds(transfer)
            print(f"{kib:>9,} KiB  {name:<28}{1e6 * taken:>12,.0f} us{host.nbytes / taken / 1e9:>9,.1f} GB/s")


if __name__ == "__main__":
    main()
