"""Random commands and loops, and the trial that decides which of them a random program keeps."""

from dataclasses import replace
from math import prod

import numpy as np
from convolution_cases import random_layer
from predictable import Unpredictable, try_out
from random_views import Memory

import raster as rs
from raster.ir.dtypes import DTYPES, FLOAT32, SIGNED, UNSIGNED
from raster.ir.ops import FOLDS
from raster.ir.program import commands_of

UNARY = ("abs", "negative", "sign", "square", "relu", "floor", "bitwise_invert", "logical_not")
BINARY = (
    *("add", "subtract", "multiply") * 3,
    *("minimum", "maximum", "squared_difference", "floor_divide", "remainder", "less", "greater_equal"),
    *("equal", "logical_and", "bitwise_xor", "bitwise_and", "bitwise_left_shift", "bitwise_right_shift"),
)


def without_unique(step):
    if isinstance(step, rs.Loop):
        return replace(step, commands=[without_unique(command) for command in step.commands])
    return replace(step, dst=replace(step.dst, lookups=[replace(x, unique=False) for x in step.dst.lookups]))


class Builder(Memory):
    def __init__(self, generator):
        count = generator.choice([1, 1, 2, 3])
        super().__init__(generator, generator.sample([FLOAT32, *DTYPES], count))
        self.steps = []

    def add(self, propose):
        """Keep the first proposal, a step or a list of them, that is valid and predictable."""
        for _ in range(8):
            try:
                steps = propose()
            except rs.RasterError:  # such as an op that does not take these dtypes
                continue
            steps = steps if isinstance(steps, list) else [steps]
            plain = [without_unique(step) for step in steps]
            serial = [replace(step, parallel=False) if isinstance(step, rs.Loop) else step for step in plain]
            for version in steps, plain, serial:
                try:
                    if not self.any_bits:
                        try_out(self.steps + version, self.arrays)
                except rs.RasterError:  # a broken promise
                    continue
                except Unpredictable:
                    break
                self.steps += plain if self.any_bits else version
                return

    def finish(self):
        """What the last command left in scratch is copied out, so that the test can see it."""
        last = [command.dst for step in self.steps[-1:] for command in commands_of(step)[-1:]]
        for view in (view for view in last if view.buffer.scratch):
            self.add(lambda view=view: rs.Region(self.view(view.size, fresh=True), view))
        return rs.Program(self.steps)

    def source(self, size, iterations=1, lookups=0.08):
        if self.chance(0.1):
            return self.random.choice([True, 0, 1, 2, 3, -2, 2.0, -1.0])
        size = self.narrowed(size) if self.chance(0.25) else size
        if self.chance(0.07):
            strides = [self.random.choice([0, 1, 1, -1, 2]) for _ in size]
            return rs.Iota(size, strides, self.random.randint(-3, 3), self.random.randint(-1, 2))
        found = self.random.choice([1, 1, 1, 2]) * self.chance(lookups)
        return self.view(size, iterations=iterations, lookups=found, repeats=0.1)

    def command(self, dst, first=None, iterations=1, accumulate=None):
        """An elementwise command. `first`, if given, is one of its sources."""
        kind = self.random.choice(
            [rs.Region, rs.Region, rs.Unary, rs.Binary, rs.Binary, rs.Binary, rs.Select]
        )
        kind = rs.Binary if kind is rs.Select and accumulate else kind
        sources = [] if first is None else [first]
        sources += [self.source(dst.size, iterations) for _ in kind.source_fields[len(sources) :]]
        self.random.shuffle(sources)
        if kind is rs.Select:
            return rs.Select(dst, *sources)
        op = {rs.Region: [], rs.Unary: [self.random.choice(UNARY)], rs.Binary: [self.random.choice(BINARY)]}
        return kind(*op[kind], dst, *sources, accumulate)

    def fold(self, probability=1.0):
        return self.random.choice(["add", "add", *FOLDS]) if self.chance(probability) else None

    def dense_scratch(self, size):
        return self.buffer(prod(size), scratch=True).view(size)

    def product(self, dst=None, iterations=1, a=None):
        dst = dst or self.view(self.size(600, self.random.choice([2, 2, 3, 4])), iterations=iterations)
        *batch, m, n = dst.size
        k = a.size[-1] if a else self.random.choice([0, 1, 2, 3, 8, 17, 33, 70])
        left, right = (
            self.view(
                (*self.narrowed(tuple(batch)), *matrix), iterations=iterations, lookups=self.chance(0.15)
            )
            for matrix in [(m, k), (k, n)]
        )
        bias = self.source(dst.size, iterations) if self.chance(0.4) else None
        return rs.MatMul(dst, a or left, right, bias, None if dst.buffer.scratch else self.fold(0.25))

    def convolution(self, iterations=1, dense_scratch=False):
        """Its image and result may be `dense_scratch`, for neighbours to fuse through."""
        layer = random_layer(self.random, channels=(1, 1, 2, 3), filters=(1, 2, 3), most_pixels=6)
        dst, x, weight = (
            self.dense_scratch(size)
            if dense_scratch and size is not layer.weight
            else self.view(size, iterations=iterations, lookups=self.chance(0.15), repeats=0.05)
            for size in (layer.result, layer.image, layer.weight)
        )
        bias = self.source(layer.weight[:1], iterations) if self.chance(0.5) else None
        return rs.Conv2d(dst, x, weight, bias, *layer[2:])

    def loop(self, body):
        count = self.random.choice([0, 1, 2, 3, 3, 5, 8, 17, 40])
        limit = None
        if self.chance(0.25):
            dtype = self.random.choice(SIGNED + UNSIGNED)
            value = self.random.choice([-1, 0, count // 2, count // 2 + 1, count, count + 9])
            limit = self.buffer(1, dtype, fill=lambda _: np.array([value]).astype(dtype)).view()
        return rs.Loop(count, body(max(count, 1)), parallel=self.chance(0.6), limit=limit)
