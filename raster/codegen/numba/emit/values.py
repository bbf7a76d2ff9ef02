"""A scalar or a short vector in a kernel under construction. Its operators append LLVM instructions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partialmethod
from typing import Any

from llvmlite import ir

from raster.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, SIGNED, UNSIGNED, DType

I32, I64 = ir.IntType(32), ir.IntType(64)
_ELEMENTS = {
    BOOL: ir.IntType(1),
    FLOAT16: ir.HalfType(),  # only ever converted from and to float32
    FLOAT32: ir.FloatType(),
    FLOAT64: ir.DoubleType(),
    **{dtype: ir.IntType(8 * dtype.itemsize) for dtype in SIGNED + UNSIGNED},
}


def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    return _ELEMENTS[dtype] if lanes == 1 else ir.VectorType(_ELEMENTS[dtype], lanes)


def lane_numbers(numbers: Sequence[int]) -> Any:
    """A shuffle mask, spelt here because llvmlite takes a long time over one constant for each lane."""
    return _Listed(ir.VectorType(I32, len(numbers)), ", ".join(f"i32 {number}" for number in numbers))


class _Listed(ir.Constant):
    def __init__(self, vector: Any, elements: str) -> None:
        self.type, self.constant, self._elements = vector, (), elements

    def _get_reference(self) -> str:
        return f"<{self._elements}>"


class Value:
    """Integers, float32, float64, or (as BOOL) a mask of one bit a lane.

    A scalar operand is repeated across the other's lanes, and a Python number takes the other's dtype.
    Integers wrap, `//` and `%` truncate as in C, and a comparison with NaN is false.
    """

    def __init__(self, builder: Any, llvm: Any, dtype: DType) -> None:
        self.builder, self.llvm, self.dtype = builder, llvm, dtype
        self.lanes: int = getattr(llvm.type, "count", 1)

    @staticmethod
    def constant(builder: Any, number: float, dtype: DType = INT64) -> Value:
        return Value(builder, llvm_type(dtype)(float(number) if dtype.kind == "f" else int(number)), dtype)

    def made(self, llvm: Any, dtype: DType | None = None) -> Value:
        return Value(self.builder, llvm, self.dtype if dtype is None else dtype)

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else Value.constant(self.builder, other, self.dtype)

    def spread(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        vector = llvm_type(self.dtype, lanes)
        if isinstance(self.llvm, ir.Constant):
            return self.made(_Listed(vector, ", ".join([str(self.llvm)] * lanes)))
        first = self.builder.insert_element(vector(None), self.llvm, I32(0))
        return self.made(self.builder.shuffle_vector(first, first, lane_numbers([0] * lanes)))

    def lane(self, number: int) -> Value:
        return self if self.lanes == 1 else self.made(self.builder.extract_element(self.llvm, I32(number)))

    def padded(self, lanes: int, filler: float) -> Value:
        if lanes == self.lanes:
            return self
        if self.lanes > 1:
            numbers = [min(n, self.lanes) for n in range(lanes)]
            return self.shuffle(self.like(filler).spread(self.lanes), numbers)
        return self.made(self.builder.insert_element(self.like(filler).spread(lanes).llvm, self.llvm, I32(0)))

    def part(self, start: int, stop: int) -> Value:
        return self.lane(start) if stop - start == 1 else self.shuffle(self, range(start, stop))

    def shuffle(self, other: Value, numbers: Sequence[int]) -> Value:
        """The lanes with these numbers, counting on from this vector's into the other's."""
        return self.made(self.builder.shuffle_vector(self.llvm, other.llvm, lane_numbers(numbers)))

    def view(self, dtype: DType) -> Value:
        return self.made(self.builder.bitcast(self.llvm, llvm_type(dtype, self.lanes)), dtype)

    def to(self, dtype: DType) -> Value:
        """C's conversion. A float that the integer cannot hold gives a value that must not be used."""
        old, new = self.dtype, dtype
        grows = old == BOOL or new.itemsize > old.itemsize
        if old.kind == "f" and new.kind == "f":
            name = "bitcast" if old == new else "fpext" if grows else "fptrunc"
        elif old.kind == "f":
            name = "fptosi" if new.kind == "i" else "fptoui"
        elif new.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        else:
            name = ("sext" if old.kind == "i" else "zext") if grows else "trunc"
        return self.made(getattr(self.builder, name)(self.llvm, llvm_type(new, self.lanes)), new)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        bits = self.builder.bitcast(self.llvm, ir.IntType(self.lanes))
        return self.made(self.builder.icmp_unsigned("!=", bits, bits.type(0)))

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """One of LLVM's float intrinsics, such as "sqrt"."""
        operands = together(self, *map(self.like, others))
        lanes = operands[0].lanes
        suffix = f"{f'v{lanes}' if lanes > 1 else ''}f{8 * self.dtype.itemsize}"
        return operands[0].call(f"llvm.{name}.{suffix}", *operands[1:])

    def call(self, symbol: str, *others: Value) -> Value:
        module, kinds = self.builder.module, [x.llvm.type for x in (self, *others)]
        function = module.globals.get(symbol)
        if function is None:
            function = ir.Function(module, ir.FunctionType(kinds[0], kinds), symbol)
        return self.made(self.builder.call(function, [x.llvm for x in (self, *others)]))

    def _arithmetic(self, names: str, other: Operand) -> Value:
        """`names` are the instructions for floats, signed integers and the rest."""
        a, b = together(self, self.like(other))
        name = names.split()[{"f": 0, "i": 1}.get(self.dtype.kind, 2)]
        return self.made(getattr(self.builder, name)(a.llvm, b.llvm))

    def _compare(self, symbol: str, other: Operand) -> Value:
        a, b = together(self, self.like(other))
        name = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        return self.made(getattr(self.builder, name)(symbol, a.llvm, b.llvm), BOOL)

    __add__ = __radd__ = partialmethod(_arithmetic, "fadd add add")
    __sub__ = partialmethod(_arithmetic, "fsub sub sub")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "fmul mul mul")
    __truediv__ = __floordiv__ = partialmethod(_arithmetic, "fdiv sdiv udiv")
    __mod__ = partialmethod(_arithmetic, "frem srem urem")
    __and__ = partialmethod(_arithmetic, "- and_ and_")
    __or__ = partialmethod(_arithmetic, "- or_ or_")
    __xor__ = partialmethod(_arithmetic, "- xor xor")
    __lshift__ = partialmethod(_arithmetic, "- shl shl")
    __rshift__ = partialmethod(_arithmetic, "- ashr lshr")
    __lt__ = partialmethod(_compare, "<")
    __le__ = partialmethod(_compare, "<=")
    __gt__ = partialmethod(_compare, ">")
    __ge__ = partialmethod(_compare, ">=")
    equals = partialmethod(_compare, "==")

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.made(self.builder.fneg(self.llvm)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return select(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known until it runs")


Operand = Value | float


def together(*values: Value) -> list[Value]:
    lanes = max(value.lanes for value in values)
    return [value.spread(lanes) for value in values]


def select(mask: Value, a: Operand, b: Operand) -> Value:
    """At least one of `a` and `b` is a Value."""
    model = a if isinstance(a, Value) else b
    assert isinstance(model, Value)
    mask, a, b = together(mask, model.like(a), model.like(b))
    return a.made(a.builder.select(mask.llvm, a.llvm, b.llvm))


def least(a: Value, b: Operand) -> Value:
    """The smaller, or `a` if either is NaN."""
    return select(a > b, b, a)


def greatest(a: Value, b: Operand) -> Value:
    """The larger, or `a` if either is NaN."""
    return select(a < b, b, a)


def isnan(x: Value) -> Value:
    return ~x.equals(x)


def vector_of(scalars: Sequence[Value]) -> Value:
    first = scalars[0]
    if len(scalars) == 1:
        return first
    vector = llvm_type(first.dtype, len(scalars))(None)
    for number, scalar in enumerate(scalars):
        vector = first.builder.insert_element(vector, scalar.llvm, I32(number))
    return first.made(vector)


def joined(vectors: Sequence[Value]) -> Value:
    """The vectors end to end, the last repeated up to a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle(b, range(2 * a.lanes)) for a, b in pairs]
    return vectors[0]


def ramp(start: Value, stride: Value | int, lanes: int) -> Value:
    """`start + lane * stride`."""
    if lanes == 1:
        return start
    return start + start.made(llvm_type(start.dtype, lanes)(list(range(lanes)))) * stride
