"""Random sizes, views and the arrays behind them, for tests/random_programs.py."""

from contextlib import suppress
from math import prod

import numpy as np

import raster as rs
from raster.ir.dtypes import BOOL, SIGNED, UNSIGNED, is_float

# On and beside the widths of vectors, tiles and workgroups.
EDGES = (
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    31,
    32,
    33,
    48,
    63,
    64,
    65,
    96,
    127,
    128,
    129,
    255,
    256,
    257,
    1025,
)


class Memory:
    """Hands out views, and makes buffers and arrays to hold them. `random` is a random.Random."""

    def __init__(self, random, dtypes):
        self.random, self.dtypes = random, dtypes
        self.numbers = np.random.default_rng(random.getrandbits(32))
        self.buffers, self.arrays = [], {}
        self.any_bits = False  # fill arrays with every bit pattern, instead of with small numbers
        self.reuse = 0.3  # how often a view lies in a buffer that is already in use
        self.aliasing = 0.05  # how often a new array shares memory with an earlier one
        self.striding = 0.15  # how often a new array is not contiguous

    def chance(self, probability):
        return self.random.random() < probability

    def size(self, most=20_000, rank=None):
        rank = self.random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8]) if rank is None else rank
        size = []
        for axis in range(rank):
            room = most // prod(size) // (2 ** (rank - 1 - axis) if self.chance(0.8) else 1)
            size.append(self.random.choice([n for n in EDGES if n <= max(room, 1)]))
        if size and self.chance(0.03):
            size[0] = 0
        self.random.shuffle(size)
        return tuple(size)

    def narrowed(self, size):
        """A size that broadcasts to this one."""
        kept = size[self.random.randint(0, len(size)) :] if self.chance(0.4) else size
        return tuple(1 if self.chance(0.35) else n for n in kept)

    def strides(self, size, repeats):
        """Nested in any order, with gaps and reversals. An axis overlaps others with chance `repeats`."""
        order = list(range(len(size)))[::-1]
        if self.chance(0.5):
            self.random.shuffle(order)
        strides, span = [0] * len(size), 1
        for axis in order:
            if self.chance(repeats):
                stride = self.random.choice([0, 0, 1, 2, span // 2])
            else:
                stride = self.random.choice([span + 1, span + 4, 2 * span]) if self.chance(0.15) else span
            span += max(size[axis] - 1, 0) * stride
            strides[axis] = -stride if self.chance(0.12) else stride
        return strides

    def view(self, size, *, iterations=1, lookups=0, repeats=0.0, depth=0, **placing):
        """The loop and each lookup are laid out as further axes."""
        extents = [
            self.random.choice([1, 2, 3, 5, 8, 13, 40][: 7 if prod(size) < 500 else 4])
            for _ in range(lookups)
        ]
        axes = (iterations, *extents, *size)
        strides = self.strides(axes, repeats)
        if iterations == 1 or (lookups and self.chance(0.7)):
            strides = [0, *self.strides(axes[1:], repeats)]
        moves = [max(n - 1, 0) * stride for n, stride in zip(axes, strides, strict=True)]
        span = 1 + sum(map(abs, moves))
        buffer = self.buffer_for(span, **placing)
        offset = self.random.choice([0, self.random.randint(0, buffer.count - span)])
        found = [
            self.lookup(size, stride, extent, iterations, depth)
            for stride, extent in zip(strides[1:], extents, strict=False)
        ]
        offset -= sum(move for move in moves if move < 0)
        return rs.View(buffer, size, strides[1 + lookups :], offset, strides[0], found)

    def lookup(self, size, stride, extent, iterations, depth):
        bounds = self.random.choice(["raise", "skip"])
        dtype = self.random.choice([np.dtype("int32"), np.dtype("int64"), *SIGNED, *UNSIGNED])
        size = self.random.choice([(), size, self.narrowed(size), self.narrowed(size)])
        indices = self.view(
            size,
            iterations=iterations,
            lookups=int(depth < 3 and self.chance(0.15)),
            depth=depth + 1,
            dtype=dtype,
            fill=lambda count: self.indices(count, dtype, extent, bounds),
        )
        return rs.Lookup(indices, stride, extent, bounds, unique=self.chance(0.3))

    def indices(self, count, dtype, extent, bounds):
        if count <= extent and self.chance(0.7):
            return self.numbers.permutation(extent)[:count].astype(dtype)
        lowest = -extent if bounds == "raise" and dtype in SIGNED else 0
        values = self.numbers.integers(lowest, extent, count).astype(dtype)
        if self.chance(0.6 if bounds == "skip" else 0.2):
            limits = np.iinfo(dtype)
            # 2**32 would pass for 0 in a kernel that narrows an index before testing it.
            strays = [extent, extent + 1, -1, -extent - 1, 2**32, limits.min, limits.max]
            strays = np.array([x for x in strays if limits.min <= x <= limits.max], dtype)
            where = self.numbers.random(count) < 0.2
            values[where] = self.numbers.choice(strays, where.sum())
        return values

    def buffer_for(self, span, dtype=None, scratch=False, fresh=False, fill=None):
        if not (fresh or scratch or fill) and self.chance(self.reuse):
            roomy = [
                b for b in self.buffers if b.count >= span and b.dtype in ([dtype] if dtype else self.dtypes)
            ]
            if roomy:
                return self.random.choice(roomy[-4:])
        return self.buffer(span + self.random.choice([0, 0, 0, 1, 3, 16]), dtype, scratch, fill)

    def buffer(self, count, dtype=None, scratch=False, fill=None):
        dtype = self.random.choice(self.dtypes) if dtype is None else dtype
        buffer = rs.Buffer(f"{'s' if scratch else 'b'}{len(self.buffers)}", count, dtype, scratch)
        if not scratch:
            array = None if fill or not self.chance(self.aliasing) else self.alias(buffer)
            if array is None:
                array = self.layout(buffer)
                array[...] = (fill(count) if fill else self.values(count, dtype)).reshape(array.shape)
            self.arrays[buffer.name] = array
        self.buffers.append(buffer)
        return buffer

    def values(self, count, dtype):
        if self.any_bits or (dtype != BOOL and not is_float(dtype) and self.chance(0.2)):
            return self.numbers.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
        return self.numbers.integers(0 if dtype in UNSIGNED else -3, 4, count).astype(dtype)

    def layout(self, buffer):
        """An array that starts anywhere in a 16-byte line, and may be sliced, reversed and transposed."""
        if not self.chance(self.striding):
            return self.aligned(buffer.count + 16, buffer.dtype)[self.random.choice([0, 0, 0, 1, 3]) :][
                : buffer.count
            ]
        shape = self.factors(buffer.count)
        steps = [self.random.choice([1, 1, 2, -1]) for _ in shape]
        padded = [n * abs(step) + self.chance(0.3) for n, step in zip(shape, steps, strict=True)]
        array = self.aligned(prod(padded), buffer.dtype).reshape(padded)
        array = array[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, shape))]
        return array.transpose(self.numbers.permutation(len(shape)))

    def aligned(self, count, dtype):
        raw = np.zeros(count * dtype.itemsize + 16, np.uint8)
        return raw[-raw.ctypes.data % 16 :][: count * dtype.itemsize].view(dtype)

    def factors(self, count):
        shape = []
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([n for n in range(1, 130) if count % n == 0]))
            count //= shape[-1]
        return (*shape, count)

    def alias(self, buffer):
        """Part of an earlier array. Integers may be seen as integers of another width."""
        for array in reversed(self.arrays.values()):
            both_integers = {array.dtype.kind, buffer.dtype.kind} <= {"i", "u"}
            narrower = both_integers and buffer.dtype.itemsize <= array.itemsize
            if array.flags.c_contiguous and (array.dtype == buffer.dtype or narrower):
                flat = array.reshape(-1).view(buffer.dtype)
                if len(flat) >= buffer.count:
                    start = self.random.choice([0, self.random.randint(0, len(flat) - buffer.count)])
                    return flat[start : start + buffer.count][:: -1 if self.chance(0.2) else 1]
        return None

    def rearranged(self, view):
        """Some of the same elements: transposed, reshaped, sliced or repeated."""
        for _ in range(self.random.choice([0, 1, 1, 2, 3])):
            move = self.random.choice(["transpose", "reshape", "reshape", "slice", "slice", "repeat"])
            if move == "transpose":
                view = view.transpose(self.numbers.permutation(len(view.size)))
            elif move == "slice":
                view = view[tuple(self.part_of(n) for n in view.size)]
            elif move == "repeat" and prod(view.size) < 2000 and len(view.size) < 8:
                view = view.broadcast_to((self.random.randint(2, 4), *view.size))
            elif move == "reshape":
                with suppress(ValueError):  # it would need a copy
                    view = view.reshape(self.factors(prod(view.size)))
        return view

    def part_of(self, n):
        if n == 0 or self.chance(0.5):
            return slice(None)
        start = self.random.randrange(n)
        return self.random.choice(
            [start, slice(start, None), slice(start + 1), slice(None, None, -1), slice(start % 2, None, 2)]
        )
