"""Random copies, broadcasts, folds, gathers and scatters of dense arrays with many short axes."""

import random
from contextlib import ExitStack, contextmanager
from math import prod
from unittest.mock import patch

import numpy as np

import raster as rs

DTYPES = ["uint8", "int16", "float16", "float32", "int32", "float64"]
LENGTHS = [2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 13, 16, 17, 23, 32, 33, 47, 64, 70, 131, 259, 1030]
SMALL_UNITS = {
    "plan.nests.machine._WORK_A_THREAD": 1,
    "plan.nests.vectors._UNCACHED_BYTES": 1,
    "plan.nests.vectors._CACHE_A_THREAD": 1,
    "plan.nests.vectors._BLOCK": 64,
    "plan.nests.maps._TILE_SIDE": 64,
    "plan.nests.maps._TILE_BYTES": 16 << 10,
    "plan.nests.boxes._SIDE": 48,
    "plan.nests.bands._LEAST_WORK": 1,
    "codegen.numba.launch._LEAST_SHARE": 1,
    "plan.maps.choices._LARGE": 0,
    "plan.maps.choices._LINE": 16,
    "plan.maps.choices._WORTH_KEEPING": 16,
    "plan.maps.choices._FORGOTTEN_AFTER": 4000,
    "plan.maps.layers._LARGE": 64,
    "plan.maps.layers._LEAST_LAYER": 32,
    "plan.maps.tile_choices._CACHED": 16,
    "plan.folds.reductions._LARGE": 0,
    "plan.folds.reductions._WORTH_A_LAUNCH": 2,
    "plan.products.choices._WORTH_COMPILING": 0,
}


@contextmanager
def small_units():
    """Meanwhile every device cuts, shares and stores small arrays as it does large ones."""
    with ExitStack() as stack:
        for name, value in SMALL_UNITS.items():
            stack.enter_context(patch(f"raster.{name}", value))
        yield


class Maker:
    def __init__(self, seed):
        self.random, self.numbers, self.arrays = random.Random(seed), np.random.default_rng(seed), {}
        self.dtype, self.shape = self.random.choice(DTYPES), ()
        while not 500 < prod(self.shape) < 100_000:
            self.shape = self.random.choices(LENGTHS, k=self.random.randint(2, 7))

    def chance(self, share):
        return self.random.random() < share

    def dense(self, shape, dtype, low=0, high=100):
        name, skipped = f"b{len(self.arrays)}", self.random.choice([0, 0, 1, 3])
        self.arrays[name] = self.numbers.integers(low, high, prod(shape) + skipped).astype(dtype)[skipped:]
        return rs.Buffer(name, prod(shape), dtype).view(shape)

    def view(self, shape, permuted=0.1, **values):
        """Dense as a rule, and otherwise with gaps or backwards along an axis or two."""
        rank, dtype = len(shape), self.dtype if self.chance(0.85) else self.random.choice(DTYPES)
        order = self.random.sample(range(rank), rank) if self.chance(permuted) else range(rank)
        steps = self.random.choices([1, -1, 2], [20, 2, 1], k=rank)
        margins = self.random.choices([0, 1], [12, 1], k=rank)
        stored = [shape[axis] * abs(steps[axis]) + margins[axis] for axis in order]
        view = self.dense(stored, dtype, **values).transpose(np.argsort(order).tolist())
        return view[tuple(slice(m, None) for m in margins)][tuple(slice(None, None, s) for s in steps)]

    def squeezed(self, share):
        return [1 if self.chance(share) else size for size in self.shape]

    def permutation(self):
        return rs.Region(self.view(self.shape, 0), self.view(self.shape, 1))

    def broadcast(self):
        dst = self.view(self.shape)
        first = dst if self.chance(0.15) else self.view(self.squeezed(self.random.choice([0.15, 0.5])))
        return rs.Binary("maximum", dst, first, self.view(self.squeezed(0.5)))

    def gather(self):
        """Along some of the outer axes, with at most one stray index, which must not go unreported."""
        outer = self.random.randrange(1, len(self.shape))
        sizes = [size if axis < outer and self.chance(0.8) else 1 for axis, size in enumerate(self.shape)]
        ids = self.dense(sizes, self.random.choice(["int8", "int32", "int64"]), -11, 11)
        if self.chance(0.3):
            self.arrays[ids.buffer.name][self.random.choice([0, -1, self.random.randrange(prod(sizes))])] = 11
        table = self.view([11, *(size // taken for size, taken in zip(self.shape, sizes, strict=True))], 0.25)
        row, picks = table[0].broadcast_to(self.shape), rs.Lookup(ids, table.strides[0], 11)
        rows = rs.View(table.buffer, self.shape, row.strides, row.offset, lookups=[picks])
        return rs.Binary("maximum", self.view(self.shape), rows, self.view(self.squeezed(0.7)))

    def fold(self):
        dst, op = self.dense(self.squeezed(0.5), "int64"), self.random.choice(["add", "minimum", "maximum"])
        if op != "add" or self.dtype in ("float32", "float64"):
            dst = self.dense(dst.size, self.dtype)
        return rs.Region(dst.broadcast_to(self.shape), self.view(self.shape, high=120), op)

    def lookup(self):
        count, *row = self.shape
        ids, bounds = (
            self.dense([count] + [1] * len(row), "int32", -1, 12),
            self.random.choice(["raise", "skip"]),
        )
        table = self.dense([11, *row], "int32" if self.dtype == "float16" else self.dtype)
        picks = rs.Lookup(ids, table.strides[0], 11, bounds)
        rows = rs.View(table.buffer, self.shape, (0, *table.strides[1:]), lookups=[picks])
        if self.chance(0.5):
            return rs.Region(self.view(self.shape), rows)
        return rs.Region(rows, self.dense(self.shape, table.dtype), self.random.choice([None, "add"]))


def case(seed):
    maker = Maker(seed)
    kinds = [maker.permutation, maker.broadcast, maker.fold] * 2 + [maker.gather, maker.lookup]
    program = rs.Program([maker.random.choice(kinds)()])
    return program, {buffer.name: maker.arrays[buffer.name] for buffer in program.arguments}
