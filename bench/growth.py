"""Make many calls over changing shapes, and print what the process holds as it goes.

Caches fill at first. After that every column should stay flat.
"""

import argparse
import ctypes
import gc
import re
import sys
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import raster as rs

CALLS_A_SHAPE = 100
_MAKES = re.compile(r"vk(?:Create|Allocate)(?!CommandBuffers)(?:Compute)?(\w+?)s?$")
_ENDS = re.compile(r"vk(?:Destroy|Free)(\w+)$")


class Counting:
    """Vulkan's library, counting the objects that it makes and ends. Command buffers go with their pools."""

    def __init__(self, library: Any) -> None:
        self._library, self.alive = library, Counter[str]()

    def __getattr__(self, name: str) -> Any:
        function, made = getattr(self._library, name), _MAKES.match(name)
        if not (match := made or _ENDS.match(name)):
            return function

        def counted(*arguments: Any) -> Any:
            self.alive[match[1]] += 1 if made else -1
            return function(*arguments)

        return counted


@contextmanager
def vulkan_objects(device: str) -> Iterator[Counter[str]]:
    """Those made meanwhile, less those destroyed."""
    if not device.startswith("vulkan"):
        yield Counter()
        return
    import_module("raster.devices.vulkan.device")
    library = sys.modules["raster.devices.vulkan.api"].lib
    counting = Counting(library)
    users = [
        m for name, m in sys.modules.items() if name.startswith("raster.") and vars(m).get("lib") is library
    ]
    for module in users:
        vars(module)["lib"] = counting
    try:
        yield counting.alive
    finally:
        for module in users:
            vars(module)["lib"] = library


def steps(x: Any, scale: float) -> Any:
    """Enough launches to be recorded."""
    y = rs.empty((8, *x.shape), x.dtype)
    y[0] = x
    for i in range(1, len(y)):
        y[i] = scale * y[i - 1] + x
    return y


def calls(device: str, widths: int) -> Iterator[None]:
    """Shapes seldom recur. Each brings new plans and recordings, and each of the widths new kernels."""
    rng, recorded, flipped = np.random.default_rng(0), rs.jit(steps), rs.jit(lambda x: x[:, ::-1] + 1)
    results: deque[Any] = deque(maxlen=7)
    while True:
        shape = int(rng.integers(16, 2000)), 4 + int(rng.integers(widths))
        x = rs.to_device(np.ones(shape, np.float32), device)
        for _ in range(CALLS_A_SHAPE // 4):
            for call in (partial(recorded, x, rng.random()), partial(flipped, x)) * 2:
                results.append(call())
                yield
        results[-1].numpy()


def held(device: str, objects: Counter[str]) -> dict[str, int]:
    rs.synchronize(device)
    reserved = rs.memory(device).reserved
    gc.collect()
    return {
        "Python blocks": sys.getallocatedblocks(),
        "device bytes": reserved,
        "Vulkan objects": objects.total(),
    }


def measure(device: str, count: int, reports: int, widths: int) -> Iterator[dict[str, int]]:
    with vulkan_objects(device) as objects:
        stream = calls(device, widths)
        for _ in range(reports):
            deque(islice(stream, count // reports), maxlen=0)
            yield held(device, objects)


def resident_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0])


def allocated_bytes() -> int:
    """What glibc's `malloc` has handed out, to drivers too. The resident size also counts freed pages."""

    class Figures(ctypes.Structure):
        _fields_ = (("values", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Figures
    values = mallinfo().values
    return int(values[4] + values[7])  # in mappings of their own, and in heaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=rs.devices()[0])
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--widths", type=int, default=32, help="inner sizes, each with kernels of its own")
    options = parser.parse_args()
    for report, figures in enumerate(measure(options.device, options.calls, 10, options.widths), 1):
        host = {"resident bytes": resident_bytes(), "allocated bytes": allocated_bytes()}
        figures = {"calls": report * options.calls // 10, **host, **figures}
        if report == 1:
            print(*(f"{name:>16}" for name in figures))
        print(*(f"{value:>16,}" for value in figures.values()), flush=True)


if __name__ == "__main__":
    main()
