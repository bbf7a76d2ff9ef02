"""The commands: each reads its sources and then writes one destination view."""

import struct
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

import numpy as np

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.checks import Shape, brief, broadcasts, integer, suggest
from raster.ir.dtypes import BOOL, FLOAT64, NAMES, DType, Scalar, float_limits, fold_dtype, is_float, promote
from raster.ir.ops import FOLDS, OPS, signature
from raster.ir.views import Box, Buffer, Iota, Record, View
from raster.ir.windows import Padding, Sweep, as_padding, as_pair, output_shape, sweeps

Source = View | Iota | Scalar


class ScalarOverflowError(RasterValueError, OverflowError):
    """A Python int does not fit the dtype that it must take. NumPy calls this an OverflowError."""


@cache
def _integers_held(dtype: DType) -> range:
    if dtype == BOOL or is_float(dtype):
        largest = int(float_limits(FLOAT64 if dtype == BOOL else dtype).largest)
        return range(-largest, largest + 1)
    return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def kind_of(source: Source) -> DType | Scalar:
    """What a source brings to promotion: its dtype, or the Python scalar itself."""
    return source.dtype if isinstance(source, (View, Iota)) else source


def _exact(source: Source) -> Any:
    # Python calls 1, 1.0 and True equal, 0.0 and -0.0 too, and NaN unequal to itself.
    if isinstance(source, Box):
        return source
    return type(source), struct.pack("<d", source) if type(source) is float else source


@dataclass(frozen=True, eq=False, repr=False)
class _Command(Record):
    origin: str | None = field(default=None, kw_only=True, compare=False)  # the user's "file.py:12"

    source_fields: ClassVar[tuple[str, ...]]

    @property
    def sources(self) -> tuple[Source, ...]:
        """The sources in field order, without a missing bias."""
        values = self.__dict__
        return tuple([values[name] for name in self.source_fields if values[name] is not None])

    def _key(self) -> tuple[Any, ...]:
        get = self.__dict__.get
        return (
            type(self),
            get("op"),
            get("dst"),
            get("accumulate"),
            get("definition"),
            *map(_exact, self.sources),
        )

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, _Command) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def _says(self, message: str) -> str:
        dst = self.__dict__["dst"]
        into = f" into {dst.buffer.name!r}" if isinstance(dst, View) else ""
        return f"{type(self).__name__}{into}: {message}"

    def _check_destination(self, dst: Any, accumulate: Any) -> None:
        if not isinstance(dst, View):
            raise RasterTypeError(self._says(f"dst must be a View, not {_describe(dst)}"))
        if accumulate is not None and not (isinstance(accumulate, str) and accumulate in FOLDS):
            raise RasterValueError(
                self._says(f"accumulate must be None or one of {', '.join(FOLDS)}, not {brief(accumulate)}")
            )
        if not isinstance(self.origin, str | None):
            raise RasterTypeError(self._says(f"origin must be a string or None, not {brief(self.origin)}"))

    def _check_source(self, name: str, dst: View) -> None:
        source = self.__dict__[name]
        if isinstance(source, Box):
            if not broadcasts(source.size, dst.size):
                raise RasterValueError(
                    self._says(
                        f"{name} ({source.label}) has size {source.size}, "
                        f"which does not broadcast to the destination's {dst.size}"
                    )
                )
            return
        if type(source) in (bool, int, float):
            return
        scalar = source.item() if isinstance(source, np.generic) and source.dtype in NAMES else source
        kind = next((kind for kind in (bool, int, float) if isinstance(scalar, kind)), None)
        if kind is None:
            raise RasterTypeError(
                self._says(f"{name} must be a View, an Iota or a Python scalar, not {_describe(source)}")
            )
        self._settle(**{name: kind(scalar)})

    def _check_boxes(self, *names: str) -> None:
        for name in names:
            if not isinstance(operand := self.__dict__[name], Box):
                raise RasterTypeError(self._says(f"{name} must be a View, not {_describe(operand)}"))

    def _check_elementwise(self, dst: View, accumulate: str | None) -> None:
        self._check_destination(dst, accumulate)
        for name in self.source_fields:
            self._check_source(name, dst)

    def _check_op(self, op: Any, dst: View) -> None:
        if not isinstance(op, str):
            raise RasterTypeError(self._says(f"op must be a name such as 'add', not {brief(op)}"))
        arity = len(self.source_fields)
        if op not in OPS or self.__dict__["definition"] is not None:
            from raster.ir import custom  # which builds on this module

            if op in custom.REGISTERED or self.__dict__["definition"] is not None:
                self._settle(definition=custom.definition_of(self))
                self._check_fit(custom.source_dtype(self), *self.sources)
                return
            hint = suggest(op, [name for name in OPS if OPS[name].arity == arity])
            raise RasterValueError(self._says(f"unknown op {brief(op)}{hint}"))
        if OPS[op].arity != arity:
            other = "Binary" if arity == 1 else "Unary"
            raise RasterValueError(self._says(f"{op!r} takes {OPS[op].arity} source(s); use {other}"))
        sources = self.sources
        try:
            dtype, _ = signature(op, tuple(map(kind_of, sources)), dst.dtype)
        except RasterTypeError as error:
            raise RasterTypeError(self._says(str(error))) from None
        self._check_fit(dtype, *sources)

    def _check_fit(self, dtype: DType, *sources: Source | None) -> None:
        for source in sources:
            if type(source) is int and source not in _integers_held(dtype):
                raise ScalarOverflowError(self._says(f"{brief(source)} does not fit {NAMES[dtype]}"))


def _describe(wrong: Any) -> str:
    if isinstance(wrong, Buffer):
        return f"the Buffer {wrong.name!r}; take its .view(shape)"
    if isinstance(wrong, np.ndarray):
        return "an array; describe it with a Buffer and pass it when the Executor is called"
    return brief(wrong)


@dataclass(frozen=True, eq=False, repr=False)
class Region(_Command):
    """`dst = src`, with a cast where the dtypes differ. `accumulate` folds into `dst` instead."""

    dst: View
    src: Source
    accumulate: str | None = None

    source_fields = ("src",)

    def __post_init__(self) -> None:
        self._check_elementwise(self.dst, self.accumulate)
        if type(self.src) is int:
            self._check_fit(
                promote(self.dst.dtype, self.src) if self.accumulate else self.dst.dtype, self.src
            )


@dataclass(frozen=True, eq=False, repr=False)
class Unary(_Command):
    """`dst = op(src)`, where `op` is a name such as "tanh"."""

    op: str
    dst: View
    src: Source
    accumulate: str | None = None
    definition: Any = field(default=None, kw_only=True)  # of a registered op: see custom.py

    source_fields = ("src",)

    def __post_init__(self) -> None:
        self._check_elementwise(self.dst, self.accumulate)
        self._check_op(self.op, self.dst)


@dataclass(frozen=True, eq=False, repr=False)
class Binary(_Command):
    """`dst = op(a, b)`, where `op` is a name such as "add"."""

    op: str
    dst: View
    a: Source
    b: Source
    accumulate: str | None = None
    definition: Any = field(default=None, kw_only=True)  # of a registered op: see custom.py

    source_fields = ("a", "b")

    def __post_init__(self) -> None:
        self._check_elementwise(self.dst, self.accumulate)
        self._check_op(self.op, self.dst)


@dataclass(frozen=True, eq=False, repr=False)
class Select(_Command):
    """`dst = a` where `condition` is not zero, and `b` elsewhere."""

    dst: View
    condition: Source
    a: Source
    b: Source

    accumulate: ClassVar[None] = None
    source_fields = ("condition", "a", "b")

    def __post_init__(self) -> None:
        self._check_elementwise(self.dst, None)
        self._check_fit(BOOL, self.condition)
        only_scalars = not isinstance(self.a, Box) and not isinstance(self.b, Box)
        dtype = promote(kind_of(self.a), kind_of(self.b), self.dst.dtype if only_scalars else BOOL)
        self._check_fit(dtype, self.a, self.b)


@dataclass(frozen=True, eq=False, repr=False)
class MatMul(_Command):
    """`dst = a @ b + bias`: (..., m, k) @ (..., k, n). The leading axes and the bias broadcast to `dst`."""

    dst: View
    a: View | Iota
    b: View | Iota
    bias: Source | None = None
    accumulate: str | None = None

    source_fields = ("a", "b", "bias")

    def __post_init__(self) -> None:
        self._check_destination(self.dst, self.accumulate)
        self._check_matrices()
        if self.bias is not None:
            self._check_source("bias", self.dst)
            self._check_fit(fold_dtype(self.dst.dtype, *map(kind_of, self.sources)), self.bias)

    def _check_matrices(self) -> None:
        self._check_boxes("a", "b")
        dst, a, b = self.dst.size, self.a.size, self.b.size
        if min(len(dst), len(a), len(b)) < 2:
            problem = "each needs at least two axes"
        elif a[-1] != b[-2]:
            problem = f"the summed lengths {a[-1]} and {b[-2]} differ"
        elif dst[-2:] != (a[-2], b[-1]):
            problem = f"the product's matrices are {(a[-2], b[-1])}"
        elif not (broadcasts(a[:-2], dst[:-2]) and broadcasts(b[:-2], dst[:-2])):
            problem = "the leading axes do not broadcast to the destination's"
        else:
            return
        raise RasterValueError(
            self._says(f"{a} ({self.a.label}) @ {b} ({self.b.label}) cannot give {dst}: {problem}")
        )


@dataclass(frozen=True, eq=False, repr=False)
class Conv2d(_Command):
    """The convolution of an NCHW `x` with an OIHW `weight`, as PyTorch's, plus a bias for each filter.

    The padding is zeros. That of one axis is the same on both sides, or `(before, after)`.
    """

    dst: View
    x: View | Iota
    weight: View | Iota
    bias: Source | None = None
    stride: Shape = (1, 1)
    padding: tuple[Padding, ...] = (0, 0)
    dilation: Shape = (1, 1)
    groups: int = 1

    accumulate: ClassVar[None] = None
    source_fields = ("x", "weight", "bias")

    def __post_init__(self) -> None:
        self._check_destination(self.dst, None)
        self._check_boxes("x", "weight")
        try:
            self._check_geometry()
        except (RasterTypeError, RasterValueError) as error:
            raise type(error)(self._says(str(error))) from None
        if self.bias is not None and not isinstance(self.bias, Box):
            self._check_source("bias", self.dst)
            self._check_fit(fold_dtype(self.dst.dtype, *map(kind_of, self.sources)), self.bias)

    @property
    def sweeps(self) -> tuple[Sweep, ...]:
        return sweeps(self.x.size, self.weight.size, self.stride, self.padding, self.dilation)

    def _key(self) -> tuple[Any, ...]:
        return (*super()._key(), self.stride, self.padding, self.dilation, self.groups)

    def _check_geometry(self) -> None:
        self._settle(stride=as_pair(self.stride, "stride", 1), dilation=as_pair(self.dilation, "dilation", 1))
        self._settle(padding=as_padding(self.padding), groups=integer(self.groups, "groups", 1))
        x, weight = self.x.size, self.weight.size
        shape = output_shape(x, weight, self.stride, self.padding, self.dilation, self.groups)
        if shape != self.dst.size:
            operands = f"{x} ({self.x.label}) convolved with {weight} ({self.weight.label})"
            raise RasterValueError(f"{operands} gives {shape}, but the destination has size {self.dst.size}")
        if isinstance(self.bias, Box) and not broadcasts(self.bias.size, shape[1:2]):
            raise RasterValueError(f"bias ({self.bias.label}) has size {self.bias.size}, not {shape[1:2]}")


Command = Region | Unary | Binary | Select | MatMul | Conv2d
