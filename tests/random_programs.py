"""Seeded random programs whose results are the same under every order of evaluation that the rules allow.

Steps are proposed freely and then tried on the reference. One is kept only if it reads no undefined scratch
and all its floats stay small whole numbers, which no rounding, fusion or reordering can change. So devices
are compared exactly. A promise that the trial finds false is withdrawn.
"""

import random
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np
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


class Case(NamedTuple):
    program: rs.Program
    arrays: dict
    options: dict  # for harness.check


def case(seed):
    """The families take turns, so any run of seeds is a fair sample."""
    generator = random.Random(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    while True:
        builder = Builder(generator)
        family(builder)
        program = builder.finish()
        if any(not buffer.scratch and buffer.name in program.written for buffer in program.buffers):
            break
    options = {
        "tolerance": None if builder.any_bits else 0,
        "deterministic": builder.chance(0.25),
        "choice": generator.choice([0, 0, 0, 1, 2, 3]),
    }
    return Case(program, {buffer.name: builder.arrays[buffer.name] for buffer in program.arguments}, options)


def name(seed):
    return f"{FAMILIES[seed % len(FAMILIES)].__name__}-{seed}"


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

    def loop(self, body):
        count = self.random.choice([0, 1, 2, 3, 3, 5, 8, 17, 40])
        limit = None
        if self.chance(0.25):
            dtype = self.random.choice(SIGNED + UNSIGNED)
            value = self.random.choice([-1, 0, count // 2, count // 2 + 1, count, count + 9])
            limit = self.buffer(1, dtype, fill=lambda _: np.array([value]).astype(dtype)).view()
        return rs.Loop(count, body(max(count, 1)), parallel=self.chance(0.6), limit=limit)


def copies(b):
    """Every bit pattern, between views of one dtype."""
    b.dtypes, b.any_bits = b.dtypes[:1], True

    def copy():
        size = b.size(70_000)
        src = b.view(b.narrowed(size) if b.chance(0.15) else size, repeats=0.08)
        return rs.Region(b.view(size, repeats=0.03), src)

    for _ in range(b.random.choice([1, 1, 2])):
        b.add(copy)


def elementwise(b):
    for _ in range(b.random.randint(1, 3)):
        b.add(lambda: b.command(b.view(b.size(), repeats=0.03), accumulate=b.fold(0.15)))


def chains(b):
    """Each command reads a rearrangement of what an earlier one left in scratch."""

    def link():
        first = b.rearranged(b.random.choice(b.steps[-2:]).dst)
        dst = b.dense_scratch(first.size) if b.chance(0.7) else b.view(first.size, scratch=b.chance(0.6))
        return rs.Region(dst, first) if b.chance(0.4) else b.command(dst, first)

    b.add(lambda: b.command(b.dense_scratch(b.size(5000))))
    for _ in range(b.random.randint(1, 5) if b.steps else 0):
        b.add(link)


def regions(b):
    """Many pieces of one output, which may have been cleared and may be read as a whole."""

    def pieces():
        size = list(b.size(300, b.random.randint(1, 4)))
        axis = b.random.randrange(len(size))
        widths = [b.random.choice([0, 1, 2, 3, 4, 8, 9]) for _ in range(b.random.choice([2, 3, 5, 20]))]
        size[axis] = sum(widths)
        whole = b.dense_scratch(size) if b.chance(0.4) else b.view(size)
        steps, start = [rs.Region(whole, 0)] if b.chance(0.4) else [], 0
        for width in widths:
            overlap = b.random.choice([-1, 1]) if b.chance(0.1) else 0
            part = whole[(slice(None),) * axis + (slice(start, start + width + overlap),)]
            steps.append(rs.Region(part, b.view(part.size)) if b.chance(0.8) else b.command(part))
            start += width
        result = b.rearranged(whole)
        return steps + [b.command(b.view(result.size), result)] * whole.buffer.scratch

    b.add(pieces)


def gathers(b):
    def gather():
        size = b.size(4000)
        dst = b.dense_scratch(size) if b.chance(0.3) else b.view(size)
        return b.command(dst, b.view(size, lookups=b.random.choice([1, 1, 2])))

    def sliced_gather():
        src = b.rearranged(b.view(b.size(4000), lookups=b.random.choice([1, 1, 2])))
        return rs.Region(b.view(src.size, scratch=b.chance(0.3)), src)

    b.add(b.random.choice([gather, sliced_gather]))


def scatters(b):
    def scatter():
        size = b.size(2000)
        dst = b.view(size, lookups=b.random.choice([1, 1, 2]), repeats=0.1)
        if b.chance(0.6):  # the indices take the place of the axes along which they vary
            varying = dst.lookups[0].indices.broadcast_to(size).strides
            dst = replace(dst, strides=[0 if k else s for s, k in zip(dst.strides, varying, strict=True)])
        return b.command(dst, accumulate=b.fold(0.5))

    b.add(scatter)


def folds(b):
    def reduction():
        size = b.size(10_000)
        totals = b.view(b.narrowed(size), scratch=b.chance(0.3), repeats=0.1)
        start = [rs.Region(totals, b.random.choice([0, 1]))] if totals.buffer.scratch or b.chance(0.4) else []
        steps = [*start, b.command(totals.broadcast_to(size), b.view(size), accumulate=b.fold())]
        return steps + [b.command(b.view(size), totals)] * b.chance(0.4)

    b.add(reduction)


def products(b):
    def with_neighbours():
        size = b.size(600, b.random.choice([2, 3]))
        left, result = b.dense_scratch((*size[:-1], b.random.choice([1, 5, 16]))), b.dense_scratch(size)
        return [b.command(left), b.product(result, a=left), b.command(b.view(size), result)]

    b.add(b.random.choice([b.product, b.product, with_neighbours]))


def loops(b):
    def body(iterations):
        commands = []
        for _ in range(b.random.choice([1, 1, 2, 3])):
            size = b.size(200)
            dst = b.view(size, iterations=iterations, lookups=b.chance(0.25), repeats=0.1)
            if len(size) >= 2 and b.chance(0.2):
                commands.append(b.product(dst, iterations))
            else:
                commands.append(b.command(dst, b.source(size, iterations, 0.3), iterations, b.fold(0.3)))
        return commands

    b.add(lambda: b.loop(body))


def loops_with_scratch(b):
    """Each iteration works in scratch, its own or the same as every other's."""

    def body(iterations):
        size = b.size(200)
        scratch = b.view(size, iterations=iterations if b.chance(0.3) else 1, scratch=True)
        commands = [b.command(scratch, iterations=iterations)]
        if b.chance(0.4):
            commands.append(b.command(scratch, scratch, iterations, b.fold(0.3)))
        result = b.rearranged(scratch)
        dst = b.view(result.size, iterations=iterations, lookups=b.chance(0.15), repeats=0.05)
        commands.append(b.command(dst, result, iterations, b.fold(0.2)))
        return commands + [b.command(scratch, iterations=iterations)] * b.chance(0.2)

    b.add(lambda: b.loop(body))


def recurrences(b):
    """Each iteration reads what an earlier one wrote."""

    def scan(iterations):
        size = b.size(100)
        rows = b.view((iterations + 2, *size))[:: b.random.choice([1, -1])]
        old, new = (replace(rows[k], step=rows.strides[0]) for k in b.random.sample(range(3), 2))
        return [b.command(new, old, iterations, b.fold(0.2))]

    def cell():
        size = b.size(100, 2)
        state = b.view(size, scratch=b.chance(0.6))
        start = [rs.Region(state, b.view(size))] * state.buffer.scratch

        def body(iterations):
            mixed = b.dense_scratch(size)
            mix = b.product(mixed, a=state) if b.chance(0.4) else b.command(mixed, state[::-1], iterations)
            bounded = rs.Binary("fmod", state, mixed, 5)
            return [mix, bounded, b.command(b.view(size, iterations=iterations), state, iterations)]

        return [*start, b.loop(body), rs.Region(b.view(size), state)]

    b.add(b.random.choice([lambda: b.loop(scan), cell]))


def aliases(b):
    """Views that overlap within one buffer, and buffers that overlap in memory."""
    b.reuse, b.aliasing, b.striding = 0.5, 0.8, 0.3
    b.dtypes = b.dtypes[:1] if b.chance(0.7) else b.random.sample(SIGNED + UNSIGNED, 2)
    b.buffer(b.random.choice([64, 600, 5000]), max(b.dtypes, key=lambda dtype: dtype.itemsize))
    most = b.buffers[0].count // 2
    for _ in range(b.random.randint(1, 3)):
        if b.chance(0.3):
            b.add(
                lambda: b.loop(
                    lambda n: [b.command(b.view(b.size(max(most // n, 1)), iterations=n), None, n)]
                )
            )
        else:
            b.add(lambda: b.command(b.view(b.size(most)), accumulate=b.fold(0.2)))


def mixtures(b):
    b.reuse = 0.6
    for family in b.random.sample([elementwise, gathers, scatters, folds, loops, products], 3):
        family(b)


FAMILIES = (
    *(copies, elementwise, chains, regions, gathers, scatters, folds),
    *(products, loops, loops_with_scratch, recurrences, aliases, mixtures),
)
