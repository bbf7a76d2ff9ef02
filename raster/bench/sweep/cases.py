"""The random cases. Each depends only on the seed and its own number, so it can be run alone."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from random import Random
from typing import Any, NamedTuple

import numpy as np

import raster as rs
from raster.bench import products
from raster.bench.case import Case, Workload
from raster.bench.inputs import Input, Shape, random_indices, random_inputs
from raster.bench.sweep import sectors
from raster.ir.geometry import dense_strides

BYTES = 192 << 20  # of the largest array: four times an H100's cache
DTYPES = ("uint8", "float16", "float32", "float64")
PRODUCT_GOAL = 0.7  # of the best peer's speed
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 31, 61, 127, 251, 509, 1021, 2039, 4093, 8191)


class Source(NamedTuple):
    """An array that starts `lead` elements into its allocation."""

    shape: Shape
    lead: int
    input: Input

    def of(self, flat: Any) -> Any:
        return flat[self.lead :].reshape(self.shape)

    def at(self, coordinates: Any) -> Any:
        return self.input[self.lead + np.ravel_multi_index(coordinates, self.shape)]

    def __str__(self) -> str:
        return f"{self.input.dtype} {self.shape}" + (f" at +{self.lead}" if self.lead else "")


class Dice(Random):
    def __init__(self, seed: str, halvings: int) -> None:
        super().__init__(seed)
        self.halvings, self.dtype = halvings, self.choice(DTYPES)
        self.itemsize = np.dtype(self.dtype).itemsize
        self.elements = max((BYTES >> halvings) // self.itemsize, 64)

    def near(self, size: float) -> int:
        """A length of about this size: a prime, a power of two, or any other."""
        kind = self.random()
        if kind < 0.25 and size < 1.5 * _PRIMES[-1]:
            return min(_PRIMES, key=lambda prime: abs(math.log(prime / size)))
        return max(1 << max(round(math.log2(size)), 0) if kind < 0.55 else round(size), 2)

    def between(self, low: float, high: float) -> int:
        return self.near(low * (high / low) ** self.random())

    def shape(self, rank: int, elements: int) -> Shape:
        """A quarter of them have a short inner axis. The longest axis makes up the total."""
        inner = [self.randint(2, 7)] if rank > 1 and self.random() < 0.25 else []
        shares = [0.25 + self.random() for _ in range(rank - len(inner))]
        sizes = [self.near((elements / math.prod(inner)) ** (share / sum(shares))) for share in shares]
        longest = sizes.index(max(sizes))
        if not 0.7 < (excess := math.prod(sizes + inner) / elements) < 1.4:
            sizes[longest] = max(round(sizes[longest] / excess), 2)
        return (*sizes, *inner)

    def sources(self, *shapes: Shape) -> list[Source]:
        leads = [self.randint(1, 7) if self.random() < 0.25 else 0 for _ in shapes]
        flat = [(lead + math.prod(shape),) for shape, lead in zip(shapes, leads, strict=True)]
        return list(map(Source, shapes, leads, random_inputs(self.dtype, *flat)))


def _dense(torch: Any, x: Any) -> Any:
    return x.clone(memory_format=torch.contiguous_format)


def permutation(dice: Dice) -> Case:
    (x,) = dice.sources(dice.shape(dice.randint(2, 8), dice.elements))
    axes = list(range(len(x.shape)))
    while axes == sorted(axes):
        dice.shuffle(axes)
    return Case(
        work=f"{x}, axes {''.join(map(str, axes))}",
        inputs=(x.input,),
        shape=tuple(x.shape[axis] for axis in axes),
        ours=rs.jit(lambda flat: x.of(flat).transpose(axes).copy()),
        numpy=lambda xp, flat: x.of(flat).transpose(axes).copy(),
        torch=lambda torch, flat: _dense(torch, x.of(flat).permute(axes)),
        expected=lambda _, *at: x.at([at[axes.index(axis)] for axis in range(len(axes))]),
    )


def sliced(dice: Dice) -> Case:
    rank = dice.randint(1, 5)
    steps = [1] * rank
    steps[dice.randrange(rank)] = dice.choice((1, 1, 2, 3))
    shape = dice.shape(rank, dice.elements // (max(steps) if steps[-1] > 1 else 1))
    margins = [(dice.randint(0, min(n, 9)), dice.randint(0, min(n, 9)) // 2) for n in shape]
    margins = [(a, b) if dice.random() < 0.5 else (0, 0) for a, b in margins]
    key = tuple(slice(a, a + n * step, step) for (a, _), n, step in zip(margins, shape, steps, strict=True))
    (x,) = dice.sources(tuple(part.stop + after for part, (_, after) in zip(key, margins, strict=True)))
    flipped = tuple(axis for axis in range(rank) if dice.random() < 0.15)
    strides = [stride * dice.itemsize for stride in dense_strides(x.shape)]
    start = x.lead * dice.itemsize + sum(
        part.start * stride for part, stride in zip(key, strides, strict=True)
    )

    def expected(_: Any, *at: Any) -> Any:
        at = tuple(shape[axis] - 1 - i if axis in flipped else i for axis, i in enumerate(at))
        return x.at([part.start + i * part.step for part, i in zip(key, at, strict=True)])

    spelt = ", ".join(f"{part.start}:{part.stop}:{part.step}".removesuffix(":1") for part in key)
    return Case(
        work=f"{x}[{spelt}]" + (f", flipped along {flipped}" if flipped else ""),
        inputs=(x.input,),
        shape=shape,
        ours=rs.jit(lambda flat: rs.flip(x.of(flat)[key], axis=flipped).copy()),
        numpy=lambda xp, flat: xp.flip(x.of(flat)[key], flipped).copy(),
        torch=lambda torch, flat: (
            x.of(flat)[key].flip(flipped) if flipped else _dense(torch, x.of(flat)[key])
        ),
        expected=expected,
        bytes_read=sectors.of_slice(
            start, [(n, a * b) for n, a, b in zip(shape, steps, strides, strict=True)]
        ),
    )


def broadcast(dice: Dice) -> Case:
    shape = dice.shape(dice.randint(2, 6), dice.elements)
    repeated = dice.sample(range(len(shape)), dice.randint(1, len(shape) - 1))
    others = [axis for axis in range(len(shape)) if axis not in repeated and dice.random() < 0.25]
    a, b = dice.sources(
        *(tuple(1 if k in axes else n for k, n in enumerate(shape)) for axes in (others, repeated))
    )

    def add(first: Any, second: Any) -> Any:
        return a.of(first) + b.of(second)

    def pick(source: Source, at: Any) -> Any:
        return source.at([i % n for i, n in zip(at, source.shape, strict=True)])

    return Case(
        work=f"{a} + {b}",
        inputs=(a.input, b.input),
        shape=shape,
        ours=rs.jit(add),
        numpy=lambda xp, *flat: add(*flat),
        torch=lambda torch, *flat: add(*flat),
        expected=lambda _, __, *at: pick(a, at) + pick(b, at),
    )


def gather(dice: Dice) -> Case:
    width = min(dice.between(3, 8192), dice.elements // 8)
    count = max(dice.elements // max(width, 2 * sectors.SECTOR // dice.itemsize), 2)
    (table,) = dice.sources((max(2 * dice.elements // width, 2), width))
    ids = random_indices(count, table.shape[0])
    return Case(
        work=f"{count} random rows of {table}",
        inputs=(table.input, ids),
        shape=(count, width),
        ours=rs.jit(lambda flat, ids: table.of(flat)[ids]),
        numpy=lambda xp, flat, ids: table.of(flat)[ids],
        torch=lambda torch, flat, ids: table.of(flat).index_select(0, ids),
        expected=lambda _, ids, i, j: table.at([ids[i], j]),
        bytes_read=ids.nbytes + sectors.of_rows(table.lead * dice.itemsize, ids.block, width * dice.itemsize),
    )


def reduction(dice: Dice) -> Case:
    (x,) = dice.sources(dice.shape(dice.randint(2, 5), 2 * dice.elements))
    axes = tuple(sorted(dice.sample(range(len(x.shape)), dice.randint(1, len(x.shape) - 1))))
    terms = math.prod(x.shape[axis] for axis in axes)
    if dice.dtype == "uint8" or dice.random() < 0.25:
        name, in_torch, tolerance, wide = "max", "amax", 0.0, {}
    else:
        name, in_torch, wide = "sum", "sum", {"dtype": np.float64}
        tolerance = float(np.finfo(dice.dtype).eps) + 2e-6 * terms**0.5
    whole = cache(lambda: getattr(x.of(x.input.numpy()), name)(axes, **wide))
    return Case(
        work=f"{name} of {x} along {axes}",
        inputs=(x.input,),
        shape=tuple(n for axis, n in enumerate(x.shape) if axis not in axes),
        ours=rs.jit(lambda flat: getattr(rs, name)(x.of(flat), axes)),
        numpy=lambda xp, flat: getattr(x.of(flat), name)(axes),
        torch=lambda torch, flat: getattr(x.of(flat), in_torch)(axes),
        expected=lambda _, *at: _overflowed(whole()[at], dice.dtype),
        tolerance=tolerance,
    )


def _overflowed(totals: Any, dtype: str) -> Any:
    """With infinity for those that the dtype cannot hold, as a long float16 sum may be."""
    with np.errstate(over="ignore"):
        rounded = totals.astype(dtype)
    return np.where(np.isinf(rounded), rounded, totals)


def product(dice: Dice) -> Case:
    dtype = dice.choice(("float16", "float32"))
    m, k, n = (dice.between(2, 768) for _ in range(3))
    batch = BYTES // (np.dtype(dtype).itemsize * max(m * k, k * n, m * n))
    case = products.dense(dtype, (batch, m, k, n), dice.halvings, arithmetic=True)
    return replace(case, work=f"{dtype} {case.work}")


_KINDS: dict[str, Callable[[Dice], Case]] = {
    "permute": permutation,
    "slice": sliced,
    "broadcast": broadcast,
    "gather": gather,
    "reduce": reduction,
    "product": product,
}


def workloads(seed: int, count: int) -> dict[str, Workload]:
    """The kinds take turns, so five cases in six are bound by memory."""
    kinds = list(_KINDS)
    names = (f"{kinds[number % len(kinds)]}_{number}" for number in range(count))
    return {name: Workload(name, partial(_case, seed, name), goal=PRODUCT_GOAL) for name in names}


def kind_of(name: str) -> str:
    return name.partition("_")[0]


def _case(seed: int, name: str, halvings: int) -> Case:
    return _KINDS[kind_of(name)](Dice(f"{seed} {name}", halvings))
