"""Seeded random programs whose results are the same under every order of evaluation that the rules allow.

Steps are proposed freely and then tried on the reference. One is kept only if it reads no undefined scratch
and all its floats stay small whole numbers, which no rounding, fusion or reordering can change. So devices
are compared exactly. A promise that the trial finds false is withdrawn.
"""

import random
from dataclasses import replace
from math import prod
from typing import NamedTuple

from random_commands import Builder

import raster as rs
from raster.ir.checks import broadcasts
from raster.ir.dtypes import DTYPES, SIGNED, UNSIGNED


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
        "tolerance": None if family is copies else 0,
        "deterministic": builder.chance(0.25),
        "choice": generator.choice([0, 0, 0, 1, 2, 3]),
    }
    return Case(program, {buffer.name: builder.arrays[buffer.name] for buffer in program.arguments}, options)


def name(seed):
    return f"{FAMILIES[seed % len(FAMILIES)].__name__}-{seed}"


def copies(b):
    """Every bit pattern, between views of one dtype."""
    b.dtypes, b.any_bits = b.dtypes[:1], True

    def copy():
        size = b.size(70_000)
        src = b.view(b.narrowed(size) if b.chance(0.15) else size, repeats=0.08)
        return rs.Region(b.view(size, repeats=0.03), src)

    for _ in range(b.random.choice([1, 1, 2])):
        b.add(copy)


def casts(b):
    """Every bit pattern through a chain of casts, none of which fusion may skip."""
    b.dtypes, b.any_bits = b.random.sample(DTYPES, 3), True
    value = b.view(b.size(5000))
    for _ in range(b.random.randint(1, 3)):
        value, src = b.dense_scratch(value.size), value
        b.steps.append(rs.Region(value, src))
        value = b.rearranged(value)
    b.steps.append(rs.Region(b.view(value.size, fresh=True), value))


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
    if b.chance(0.7):
        convolutions(b)


def convolutions(b):
    def with_neighbours():
        middle = b.convolution(dense_scratch=True)
        return [b.command(middle.x), middle, b.command(b.view(middle.dst.size), middle.dst)]

    b.add(b.random.choice([b.convolution, with_neighbours, lambda: b.loop(lambda n: [b.convolution(n)])]))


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


def tangles(b):
    """Many small commands and loops over the same few elements, so that every kind of dependence occurs."""
    b.dtypes, b.reuse = b.dtypes[:2], 0.0
    shape = b.random.choice([(4, 4), (3, 4), (2, 3, 4), (6, 2)])
    wholes = [b.buffer(prod(shape), scratch=k >= 2).view(shape) for k in range(4)]
    b.steps += [rs.Region(whole, b.random.choice([wholes[0], 1])) for whole in wholes[2:] if b.chance(0.7)]

    def command(count):
        def operand():
            view = b.random.choice(wholes)
            if count:
                rows = view.reshape(shape[0], -1)[:: b.random.choice([1, 1, 1, -1])]
                row = rows[b.random.randint(0, shape[0] - count)]
                view = replace(row, step=rows.strides[0] * b.chance(0.6))
            if b.chance(0.5):
                view = b.rearranged(view)
            if view.size and b.chance(0.1):  # an index takes the place of the first axis
                lookup = b.lookup(view.size, view.strides[0], view.size[0], max(count, 1), depth=3)
                view = replace(view, strides=(0, *view.strides[1:]), lookups=[lookup])
            return view

        dst = operand()
        fitting = (view for view in (operand() for _ in range(60)) if broadcasts(view.size, dst.size))
        x, y = (next(fitting, 1) for _ in range(2))
        if b.chance(0.5):
            return rs.Region(dst, x, b.fold(0.25))
        return rs.Binary(b.random.choice(["add", "subtract", "maximum"]), dst, x, y, b.fold(0.1))

    def loop():
        count = b.random.randint(2, shape[0])
        limit = b.buffer(1, SIGNED[2]).view() if b.chance(0.15) else None
        return rs.Loop(count, [command(count) for _ in range(b.random.randint(1, 4))], b.chance(0.5), limit)

    for _ in range(b.random.randint(2, 6)):
        b.add(loop if b.chance(0.35) else lambda: command(0))
    b.add(lambda: rs.Region(b.view(shape), b.random.choice(wholes[2:])))


def mixtures(b):
    b.reuse = 0.6
    for family in b.random.sample([elementwise, gathers, scatters, folds, loops, products], 3):
        family(b)


FAMILIES = (
    *(copies, casts, elementwise, chains, regions, gathers, scatters, folds),
    *(products, loops, loops_with_scratch, recurrences, aliases, tangles, mixtures),
)
