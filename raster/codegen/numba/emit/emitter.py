"""The `k` of generated source: what a loop nest is written with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from raster.codegen.kernel import ITERATION, STOP
from raster.codegen.numba.emit.casts import convert, held_as, unpack
from raster.codegen.numba.emit.control import Loop, Variable, counted, on_stack, when
from raster.codegen.numba.emit.memory import Array, HeapArray, Number, UncachedArray
from raster.codegen.numba.emit.primitives import compute
from raster.codegen.numba.emit.values import (
    I64,
    Value,
    greatest,
    isnan,
    joined,
    least,
    llvm_type,
    ramp,
    select,
)
from raster.ir.dtypes import BOOL, INT16, INT64, UINT64, named
from raster.plan.arithmetic import power_above

_FEW_LANES = 8
_GOLDEN = 0x9E3779B1  # 2**32 over the golden ratio


class Emitter:
    """Emits one LLVM function. `table` holds the three fields of each Word, and `slots` the call's slots."""

    def __init__(self, builder: Any, table: Value, slots: Value, iteration: Value) -> None:
        self._builder, self._table, self._slots, self._iteration = builder, table, slots, iteration

    @classmethod
    def later_by(cls, iterations: Value, table: Value, slots: Value) -> Emitter:
        """So many iterations after the one in the slots, which all the kernels of a call share."""
        emitter = cls(table.builder, table, slots, iterations)
        emitter._iteration += emitter.array("int64", slots).load(ITERATION)
        return emitter

    def call(self, body: Callable[..., None], *arguments: Number) -> None:
        """Run `body(k, *arguments)` as a function of its own, which keeps LLVM's time linear in the nests."""
        values = [self._table, self._slots, self._iteration, *map(self._number, arguments)]
        module = self._builder.module
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(values))
        function = ir.Function(module, kind, module.get_unique_name(body.__name__))
        function.linkage = "internal"
        function.attributes.add("noinline")
        frame, builder = (ir.IRBuilder(function.append_basic_block(name)) for name in ("frame", "start"))
        frame.branch(builder.block)
        table, slots, iteration, *rest = (Value(builder, argument, INT64) for argument in function.args)
        body(Emitter(builder, table, slots, iteration), *rest)
        builder.ret_void()
        self._builder.call(function, [value.llvm for value in values])

    # Arguments and memory.

    def word(self, number: Number) -> Value:
        table, slots = self.array("int64", self._table), self.array("int64", self._slots)
        slot, add, step = (table.load(number * 3 + field) for field in range(3))
        return slots.load(slot) + add + step * self._iteration

    def number(self, number: Number) -> Value:
        """A word that is the same in every call."""
        return self.array("int64", self._table).load(number * 3 + 1)

    def scalar(self, dtype: str, bits: Number) -> Value:
        held = held_as(named(dtype))
        return self._number(bits).to(np.dtype(f"u{held.itemsize}")).view(held)

    def array(self, dtype: str, address: Value, uncached: bool = False) -> Array:
        held = held_as(named(dtype))
        pointer = self._builder.inttoptr(address.llvm, llvm_type(held).as_pointer())
        return (UncachedArray if uncached else HeapArray)(self._builder, pointer, held)

    def fence(self) -> None:
        """Let other threads see the uncached stores."""
        self._builder.fence("seq_cst")

    def buffer(self, dtype: str, count: int) -> Array:
        held = held_as(named(dtype))
        pointer = on_stack(self._builder, llvm_type(held), count)
        pointer.align = 64
        return Array(self._builder, pointer, held)

    # Loops.

    when = staticmethod(when)

    def range(self, start: Number, stop: Number, step: int = 1) -> Iterator[Value]:
        return counted(self._number(start), stop, step)

    def until_stopped(self, start: Number, stop: Number, step: int = 1) -> Iterator[Value]:
        """A range that may be long, and ends early if the call is interrupted."""
        counter, flag = Variable(self._number(start)), self.array("int64", self._slots + 8 * STOP).pointer
        with Loop(self._builder) as loop:
            i = counter.get()
            loop.only_while(i < stop)
            loop.only_while(i.made(self._builder.load_atomic(flag, "monotonic", 8)).equals(0))
            yield i
            counter.set(i + step)

    def iterations(self, count: Value) -> Iterator[None]:
        """A whole loop of the program, whose iterations the words count."""
        outside = self._iteration
        for iteration in self.until_stopped(0, count):
            self._iteration = iteration
            yield
        self._iteration = outside

    def box(self, sizes: Sequence[Value], stoppable: bool = False) -> Iterator[list[Value]]:
        """Every point, in C order."""
        if not sizes:
            yield []
            return
        for first in (self.until_stopped if stoppable else self.range)(0, sizes[0]):
            for rest in self.box(sizes[1:], stoppable):
                yield [first, *rest]

    def units(self, counts: Sequence[Value], share: Value, shares: Value) -> Iterator[list[Value]]:
        """The points of a box, in C order, that fall in one of so many equal shares."""
        if not counts:
            with when(share.equals(0)):
                yield []
            return
        total = self._number(1)
        for count in counts:
            total *= count
        start, stop = (total // shares * n + total % shares * n // shares for n in (share, share + 1))
        digits, rest, left = [], start, Variable(stop - start)
        for count in reversed(counts):
            digits.append(Variable(rest % count))
            rest //= count
        # The last axis is a plain loop, from which LLVM lifts the others' part of each address.
        with Loop(self._builder) as loop:
            loop.only_while(left.get() > 0)
            *outer, first = (digit.get() for digit in reversed(digits))
            last = least(first + left.get(), counts[-1])
            for i in counted(first, last):
                yield [*outer, i]
            left.set(left.get() - (last - first))
            digits[0].set(0)
            _advance(digits[1:], counts[-2::-1])

    def block(self, number: Value, length: Value, size: Value) -> tuple[Value, Value]:
        return number * length, least(number * length + length, size)

    def inside(self, first: Value, stride: int, extent: Value, start: Value, stop: Value) -> list[Value]:
        """The part of `start..stop` in which `first + i * stride` lies within the extent."""
        ends = ((greatest(edge - first, 0) + (stride - 1)) // stride for edge in (0, extent))
        return [least(greatest(end, start), stop) for end in ends]

    def vectors(
        self, start: Number, stop: Value, lanes: int, overlap: bool = False
    ) -> Iterator[tuple[Value, int]]:
        """Each step's first coordinate and its lanes: whole vectors, then short ones, then single elements.

        With `overlap`, what is left is covered by one more vector, which repeats some elements.
        """
        start = self._number(start)
        if lanes > 1:
            cursor, last = Variable(start), stop - lanes
            with Loop(self._builder) as resumed:
                with Loop(self._builder) as loop:
                    i = cursor.get()
                    loop.only_while(i <= last)
                    yield i, lanes
                    cursor.set(i + lanes)
                resumed.only_while((cursor.get() < stop) & (start <= last) & overlap)
                cursor.set(last)
            start = cursor.get()
        if lanes >= 2 * _FEW_LANES and not overlap:
            yield from self.vectors(start, stop, _FEW_LANES)
            return
        for i in counted(start, stop):
            yield i, 1

    def fixed_vectors(self, size: int, lanes: int, overlap: bool = False) -> Iterator[tuple[Value, int]]:
        """The same for `0..size`, without single elements: what is left is one shorter vector."""
        whole = size - size % lanes
        if overlap and whole:
            for i in self.range(0, size, lanes):
                yield least(i, size - lanes), lanes
            return
        if whole:
            for i in self.range(0, whole, lanes):
                yield i, lanes
        if size > whole:
            yield self._number(whole), size - whole

    def covering(self, size: Number, lanes: int) -> Iterator[tuple[Value, int, Value | None]]:
        """Whole vectors over `0..size`, which is at least one long. The last may step back to end there.

        Each comes with a mask of the lanes that are new, or None if all are.
        """
        last = self._number(size) - lanes
        for i in self.range(0, last + 1, lanes):
            yield i, lanes, None
        left = size % lanes
        if isinstance(left, Value) or left:
            with when(self._number(left) > 0):
                yield last, lanes, ramp(self._number(left).to(INT16), 1, lanes) >= lanes

    # Values, held as `casts` describes.

    def index(self, start: Number, stride: Number = 0, lanes: int = 1) -> Value:
        return ramp(self._number(start), stride, lanes)

    def apply(self, op: str, dtype: str, *operands: Value) -> Value:
        return compute(op, named(dtype), *operands)

    def cast(self, x: Value, old: str, new: str) -> Value:
        return convert(x, named(old), named(new))

    def truth(self, x: Value, dtype: str) -> Value:
        return unpack(self.cast(x, dtype, "bool"), BOOL)

    where = staticmethod(select)
    least = staticmethod(least)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        """On 32 or 64 bits. Floats round once where the processor can."""
        return a.intrinsic("fmuladd", b, c) if a.dtype.kind == "f" else a * b + c

    def reduce(self, op: str, dtype: str, x: Value) -> Value:
        if op not in ("minimum", "maximum"):
            return _halved(partial(self.apply, op, dtype), x)
        # An extreme may take a lane twice, and one look for NaN is cheaper than one at each step.
        whole = x.shuffle(x, [min(n, x.lanes - 1) for n in range(power_above(x.lanes))]) if x.lanes > 1 else x
        extreme = _halved(least if op == "minimum" else greatest, whole)
        return select(isnan(x).any(), math.nan, extreme) if x.dtype.kind == "f" else extreme

    def stacked(self, op: str, dtype: str, x: Value, columns: int, identity: Value) -> Value:
        """The whole rows that lie end to end in the lanes, folded into one."""
        rows, filler = x.lanes // columns, identity.spread(x.lanes)
        while rows > 1:
            end, rows = rows * columns, (rows + 1) // 2
            upper = [n if n < end else x.lanes for n in range(rows * columns, rows * columns + x.lanes)]
            x = self.apply(op, dtype, x, x.shuffle(filler, upper))
        return x.part(0, columns)

    def running(self, op: str, dtype: str, x: Value, identity: Value) -> Value:
        """Each lane folded with all those before it."""
        for power in range((x.lanes - 1).bit_length()):
            x = self.apply(op, dtype, self.shifted(x, 1 << power, identity), x)
        return x

    def shifted(self, x: Value, distance: int, filler: Value) -> Value:
        """The lanes moved up, with a scalar in those that they leave."""
        if x.lanes == 1:
            return filler
        return filler.spread(x.lanes).shuffle(x, range(x.lanes - distance, 2 * x.lanes - distance))

    def totals(self, vectors: Sequence[Value]) -> Value:
        """The sum of each, as the lanes of one vector. Their number and length are powers of two."""
        x = joined(vectors)
        while x.lanes > len(vectors):
            x = x.shuffle(x, range(0, x.lanes, 2)) + x.shuffle(x, range(1, x.lanes, 2))
        return x

    # Lookups.

    def position(self, index: Value, extent: Value, from_end: bool) -> tuple[Value, Value]:
        """An index as an int64, and whether it lies inside the extent."""
        position = index.to(INT64)
        if from_end and index.dtype.kind == "i":
            position = select(position < 0, position + extent, position)
        return position, position.view(UINT64) < extent

    def dealt(self, number: Value, count: Value) -> Value:
        """Any number mixed into one of `0..count`, so that a regular series falls evenly."""
        return ((number * _GOLDEN & 0xFFFFFFFF) * count) >> 32

    def report(self, record: Value, site: Value, index: Value, stray: Value) -> None:
        """Record the first stray lane's index, unless a fault is there already."""
        with when(stray.any(), likely=False):
            found = index.lane(stray.lanes - 1)
            for lane in reversed(range(stray.lanes - 1)):
                found = select(stray.lane(lane), index.lane(lane), found)
            words = self.array("int64", record)
            exchange = self._builder.cmpxchg(words.pointer, I64(0), site.llvm, "monotonic")
            with self._builder.if_then(self._builder.extract_value(exchange, 1)):
                words.store(found.to(INT64), 1)

    def _number(self, number: Number) -> Value:
        return number if isinstance(number, Value) else Value.constant(self._builder, number)


def _halved(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """All the lanes combined into one."""
    if x.lanes == 1:
        return x
    half = power_above(x.lanes) // 2
    parts = x.part(0, half), x.part(half, x.lanes)
    if 2 * half == x.lanes:
        return _halved(combine, combine(*parts))
    return combine(*(_halved(combine, part) for part in parts))


def _advance(digits: Sequence[Variable], counts: Sequence[Value]) -> None:
    """Count on by one, as an odometer does. The fastest digit comes first."""
    if digits:
        digits[0].set(digits[0].get() + 1)
        with when(digits[0].get().equals(counts[0])):
            digits[0].set(0)
            _advance(digits[1:], counts[1:])
