"""Loads and stores of whole vectors, at any stride."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from llvmlite import ir

from raster.codegen.numba.emit.control import Variable, counted, on_stack, when
from raster.codegen.numba.emit.values import I32, I64, Value, joined, least, llvm_type, ramp, vector_of
from raster.ir.dtypes import INT64, DType
from raster.plan.arithmetic import power_below

Number = Value | int

_LINE_BYTES = 64
_PREFETCH = "llvm.prefetch.p0i8"  # a newer LLVM renames it for its untyped pointers
_TO_READ_SOON = I32(0), I32(2), I32(1)  # its options: for reading, into the second cache, as data
_SHUFFLED = 8  # up to this stride, whole vectors are loaded and the wanted lanes picked out


class Array:
    """Elements from an address on.

    Lane `n` of an access is the element at `offset + n * stride`; the offset may itself be a vector.
    Where `valid` is false, memory is left alone and a load gives zero.
    """

    def __init__(self, builder: Any, pointer: Any, dtype: DType) -> None:
        self.builder, self.pointer, self.dtype = builder, pointer, dtype

    def load(self, offset: Number, stride: Number = 0, lanes: int = 1, valid: Value | None = None) -> Value:
        offset = self._number(offset)
        if offset.lanes > 1 or (valid is not None and valid.lanes > 1):
            return vector_of([self._read(at) for at in self._each_lane(offset, stride, lanes, valid)])
        if valid is not None:
            result = Variable(Value.constant(self.builder, 0, self.dtype).spread(lanes))
            with when(valid, likely=True):
                result.set(self.load(offset, stride, lanes))
            return result.get()
        if lanes == 1 or stride == 1:
            return self._read(self._at(offset), lanes)
        if isinstance(stride, int) and -_SHUFFLED <= stride < 0:
            backwards = self.load(offset + (lanes - 1) * stride, -stride, lanes)
            return backwards.shuffle(backwards, range(lanes - 1, -1, -1))
        if isinstance(stride, int) and 1 < stride <= min(_SHUFFLED, lanes):
            return self._picked(offset, stride, lanes)
        return vector_of([self._read(at) for at in self._each_lane(offset, stride, lanes, None)])

    def load_lanes(self, offset: Number, places: Sequence[int]) -> Value:
        """The elements at these distances, by two loads that span them and one shuffle."""
        span = max(places) + 1
        half = power_below(span)
        head, tail = (self._in_register(self._number(offset) + start, half) for start in (0, span - half))
        return head.shuffle(tail, [n if n < half else n - (span - half) + head.lanes for n in places])

    def _in_register(self, offset: Value, lanes: int) -> Value:
        """A few bytes are read as one integer, since LLVM would move them singly into every lane."""
        nbytes = lanes * self.dtype.itemsize
        if nbytes > 8:
            return self._read(self._at(offset), lanes)
        whole = Array(self.builder, None, np.dtype(f"u{nbytes}"))._read(self._at(offset))
        padded = whole.padded(16 // nbytes, 0).llvm
        return offset.made(
            self.builder.bitcast(padded, llvm_type(self.dtype, 16 // self.dtype.itemsize)), self.dtype
        )

    def store(
        self, value: Value, offset: Number, stride: Number = 0, lanes: int = 1, valid: Value | None = None
    ) -> None:
        offset = self._number(offset)
        if valid is not None and valid.lanes == 1:
            with when(valid, likely=True):
                self.store(value, offset, stride, lanes)
        elif valid is None and offset.lanes == 1 and (lanes == 1 or stride == 1):
            self._write(value.spread(lanes), self._at(offset))
        else:
            for lane, at in enumerate(self._each_lane(offset, stride, lanes, valid)):
                self._write(value.lane(lane), at)

    def store_interleaved(
        self, columns: Sequence[Value], offset: Number, lanes: int, valid: Value | None = None
    ) -> None:
        """Lane 0 of each column, then lane 1 of each, and so on, side by side."""
        count = len(columns)
        if lanes == 1:
            self.store(vector_of(columns), offset, 1, count, valid)
            return
        whole = joined([column.spread(lanes) for column in columns])
        woven = whole.shuffle(whole, [n % count * lanes + n // count for n in range(count * lanes)])
        self.store(woven, offset, 1, count * lanes, valid)

    def prefetch(self, offset: Value, nbytes: Value | None = None) -> None:
        """Start fetching one element, or so many bytes, into the cache. They need not exist."""
        byte, module = ir.IntType(8).as_pointer(), self.builder.module
        kind = ir.FunctionType(ir.VoidType(), [byte, I32, I32, I32])
        function = module.globals.get(_PREFETCH) or ir.Function(module, kind, _PREFETCH)
        start = offset.made(self.builder.ptrtoint(self._at(offset), I64))
        lines = [start] if nbytes is None else counted(start & -_LINE_BYTES, start + nbytes, _LINE_BYTES)
        for line in lines:
            self.builder.call(function, [self.builder.inttoptr(line.llvm, byte), *_TO_READ_SOON])

    def prefetch_lanes(self, offset: Value, lanes: int) -> None:
        """For a loop over a row's vectors, which thus reaches each line."""
        for lane in range(0, lanes, _LINE_BYTES // self.dtype.itemsize):
            self.prefetch(offset + lane)

    def transpose_from(
        self,
        source: "Array",
        offset: Value,
        starts: "Value | Array",
        rows: Value,
        columns: Value,
        pitch: int,
        height: int = 16,
    ) -> None:
        """Fill `self[row * pitch + column]` from `source[offset + row + start]`.

        `starts` lists each column's start, or is the stride between them. Up to `height` rows go at once.
        """
        height, zero = min(height, 16 // self.dtype.itemsize), self._number(0)
        width = 32 // self.dtype.itemsize

        def start(column: Value) -> Value:
            return starts.load(column) if isinstance(starts, Array) else column * starts

        def runs(first: Value, row: Value) -> list[Value]:
            if isinstance(starts, Array):
                places = [row + start(first + n) for n in range(width)]
            else:
                places = list(accumulate([row + start(first), *[starts] * (width - 1)]))
            return [source._read(source._at(place), height) for place in places]

        with self.builder.if_else(((rows >= height) & (columns >= width)).llvm) as (wide, narrow):
            with wide:  # the last block each way steps back to end at the edge
                for column in counted(zero, columns, width):
                    column = least(column, columns - width)
                    for n in counted(column + width, least(column + 2 * width, columns)):
                        source.prefetch(offset + start(n), rows * self.dtype.itemsize)
                    for row in counted(zero, rows, height):
                        row = least(row, rows - height)
                        corner = row * pitch + column
                        for number, vector in enumerate(_turned(runs(column, offset + row))):
                            self.store(vector, corner + number * pitch, 1, width)
            with narrow:
                for column in counted(zero, columns):
                    for row in counted(zero, rows):
                        self.store(source.load(offset + row + start(column)), row * pitch + column)

    def _picked(self, offset: Value, stride: int, lanes: int) -> Value:
        """The last load steps back, so that nothing beyond the last lane's element is read."""
        back, last = stride - 1, (stride - 1) * lanes
        starts = [*range(0, last, lanes), last - back]
        whole = joined([self._read(self._at(offset + start), lanes) for start in starts])
        return whole.shuffle(whole, [n + back * (n >= last) for n in range(0, lanes * stride, stride)])

    def _each_lane(self, offset: Value, stride: Number, lanes: int, valid: Value | None) -> list[Any]:
        """A pointer for each lane. Those that are not valid point to a spare zero on the stack."""
        if offset.lanes > 1:
            offsets = ramp(offset, stride, lanes)
            pointers = [self._at(offsets.lane(n)) for n in range(lanes)]
        else:
            pointers = [self._at(offset + self._number(stride) * n) for n in range(lanes)]
        if valid is None:
            return pointers
        spare = on_stack(self.builder, llvm_type(self.dtype))
        self._write(Value.constant(self.builder, 0, self.dtype), spare)
        return [self.builder.select(valid.lane(n).llvm, at, spare) for n, at in enumerate(pointers)]

    def _number(self, number: Number) -> Value:
        return number if isinstance(number, Value) else Value.constant(self.builder, number)

    def _at(self, offset: Value) -> Any:
        return self.builder.gep(self.pointer, [offset.llvm])

    def _read(self, pointer: Any, lanes: int = 1) -> Value:
        pointer = self.builder.bitcast(pointer, llvm_type(self.dtype, lanes).as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1), self.dtype)

    def _write(self, value: Value, pointer: Any) -> None:
        self.builder.store(value.llvm, self.builder.bitcast(pointer, value.llvm.type.as_pointer()), align=1)


class HeapArray(Array):
    """A vector of an awkward length is two that overlap, where LLVM would take it in three pieces or more.

    On the stack that would keep the vector out of registers.
    """

    def _read(self, pointer: Any, lanes: int = 1) -> Value:
        if lanes.bit_count() <= 2:
            return super()._read(pointer, lanes)
        half = power_below(lanes)
        head, tail = (self._read(self.builder.gep(pointer, [I64(n)]), half) for n in (0, lanes - half))
        return head.shuffle(tail, [*range(half), *range(3 * half - lanes, 2 * half)])

    def _write(self, value: Value, pointer: Any) -> None:
        if value.lanes.bit_count() <= 2:
            super()._write(value, pointer)
            return
        half = power_below(value.lanes)
        for n in (0, value.lanes - half):
            super()._write(value.part(n, n + half), self.builder.gep(pointer, [I64(n)]))


class UncachedArray(HeapArray):
    """Stores of whole vectors go around the cache, where they are aligned as the instruction demands."""

    def _write(self, value: Value, pointer: Any) -> None:
        if value.lanes * self.dtype.itemsize not in (32, 64, 128):
            super()._write(value, pointer)
            return
        address = Value(self.builder, self.builder.ptrtoint(pointer, I64), INT64)
        with self.builder.if_else((address & 31).equals(0).llvm) as (aligned, unaligned):
            with aligned:
                vector = self.builder.bitcast(pointer, value.llvm.type.as_pointer())
                store = self.builder.store(value.llvm, vector, align=32)
                store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))
            with unaligned:
                super()._write(value, pointer)


def _turned(runs: Sequence[Value]) -> list[Value]:
    """Lane 0 of each run, then lane 1 of each, and so on. Each such vector is 32 bytes.

    They are two squares of 16-byte rows, turned side by side, since shuffles are cheap within 16 bytes.
    """
    side, height = len(runs) // 2, runs[0].lanes
    runs = [run.padded(side, 0) for run in runs]
    vectors = [joined([runs[n], runs[n + side]]) for n in range(side)]
    half = side // 2
    low = [square + n // 2 + n % 2 * 2 * side for square in (0, side) for n in range(side)]
    high = [n + half for n in low]
    for _ in range(side.bit_length() - 1):  # that many perfect shuffles are a transpose
        vectors = [vectors[n].shuffle(vectors[n + half], zip_) for n in range(half) for zip_ in (low, high)]
    return vectors[:height]
