"""Random maps that are large enough for vectors and tiles: permuted, padded, flipped, gathered, unaligned."""

import random
from math import prod

import numpy as np
import pytest
from harness import FULL, check

import raster as rs

DTYPES = ["uint8", "int16", "int32", "int64"]


class Maker:
    def __init__(self, seed):
        self.random, self.numbers, self.arrays = random.Random(seed), np.random.default_rng(seed), {}

    def chance(self, share):
        return self.random.random() < share

    def buffer(self, count, dtype, below=100):
        name, skipped = f"b{len(self.arrays)}", self.random.choice([0, 0, 1, 3])
        self.arrays[name] = self.numbers.integers(0, below, count + skipped).astype(dtype)[skipped:]
        return rs.Buffer(name, count, dtype)

    def source(self, shape, dtype, below=100):
        """A view that broadcasts to `shape`, with its axes in any order in memory."""
        order = self.random.sample(range(len(shape)), len(shape))
        margins = [self.random.choice([0, 0, 0, 1, 3]) for _ in shape]
        stored = [(shape[axis] if self.chance(0.8) else 1) + margins[axis] for axis in order]
        view = self.buffer(prod(stored), dtype, below).view(stored).transpose(np.argsort(order).tolist())
        view = view[tuple(slice(margin, None) for margin in margins)]
        return view[tuple(slice(None, None, -1 if self.chance(0.25) else 1) for _ in shape)]

    def looked_up(self, view, bounds):
        """The view in one of three copies of its buffer, picked along some of its axes."""
        count = view.buffer.count
        varying = [size if self.chance(0.5) else 1 for size in view.size]
        lookup = rs.Lookup(self.source(varying, "int32", self.random.choice([3, 4])), count, 3, bounds)
        return rs.View(self.buffer(3 * count, view.dtype), view.size, view.strides, view.offset, 0, [lookup])

    def command(self, dst):
        dtype = dst.dtype if self.chance(0.7) else self.random.choice(DTYPES)
        source = self.source(dst.size, dtype).broadcast_to(dst.size)
        if self.chance(0.6):
            source = self.looked_up(source, self.random.choice(["raise", "skip"]))
        if self.chance(0.15):
            dst = self.looked_up(dst, "skip")
        if self.chance(0.7):
            return rs.Region(dst, source, "add" if self.chance(0.25) else None)
        iota = rs.Iota(dst.size, [self.random.randint(-3, 9) for _ in dst.size])
        return rs.Binary(
            "bitwise_xor", dst, source, self.random.choice([self.source(dst.size, dtype), dst, iota])
        )

    def program(self):
        rows = widths = ()
        while not 6000 < prod(rows) * sum(widths) < 60_000:
            rows = self.random.choices([1, 2, 3, 5, 8, 17, 64, 130], k=self.random.randint(2, 3))
            widths = self.random.choices([1, 2, 3, 4, 8, 16, 33, 100], k=self.random.choice([1, 1, 1, 2]))
        stored = [size + self.chance(0.3) for size in (*rows, sum(widths))]
        out = self.buffer(prod(stored), self.random.choice(DTYPES)).view(stored)[tuple(map(slice, rows))]
        ends = np.cumsum(widths).tolist()
        commands = [
            self.command(out[..., end - width : end]) for width, end in zip(widths, ends, strict=True)
        ]
        if self.chance(0.25):
            return rs.Program([rs.Loop(2, commands, limit=self.buffer(1, "int32", 3).view())])
        return rs.Program(commands)


@pytest.mark.parametrize("seed", range(100 if FULL else 8))
def test_random_map(seed, device):
    if device == "reference":
        pytest.skip("it is the judge")
    maker = Maker(seed)
    program = maker.program()
    arrays = {buffer.name: maker.arrays[buffer.name] for buffer in program.arguments}
    check(program, arrays, device, choice=maker.random.choice([0, 0, 0, 1, 2, 3]))
