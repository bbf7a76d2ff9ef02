"""What all commands share: equality, and the checks of their destination, sources and op."""

import struct
from dataclasses import field
from functools import cache
from typing import Any, ClassVar

import numpy as np

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.box import Box
from raster.ir.checks import brief, broadcasts, suggest
from raster.ir.dtypes import BOOL, FLOAT64, NAMES, DType, Scalar, float_limits, fold_dtype, is_float
from raster.ir.ops import FOLDS, OPS, signature
from raster.ir.record import Record, record
from raster.ir.views import Buffer, Iota, View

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


def _comparable(source: Source) -> Any:
    # Python calls 1, 1.0 and True equal, 0.0 and -0.0 too, and NaN unequal to itself.
    if isinstance(source, Box):
        return source
    return type(source), struct.pack("<d", source) if type(source) is float else source


@record
class CommandBase(Record):
    """A command's `__init__` stores its fields as they were given, and the checks here tidy them."""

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
            *map(_comparable, self.sources),
        )

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, CommandBase) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def _message(self, message: str) -> str:
        dst = self.__dict__["dst"]
        into = f" into {dst.buffer.name!r}" if isinstance(dst, View) else ""
        return f"{type(self).__name__}{into}: {message}"

    def _check_destination(self, dst: Any, accumulate: Any) -> None:
        if not isinstance(dst, View):
            raise RasterTypeError(self._message(f"dst must be a View, not {_describe(dst)}"))
        if accumulate is not None and not (isinstance(accumulate, str) and accumulate in FOLDS):
            raise RasterValueError(
                self._message(
                    f"accumulate must be None or one of {', '.join(FOLDS)}, not {brief(accumulate)}"
                )
            )
        if not isinstance(self.origin, str | None):
            raise RasterTypeError(self._message(f"origin must be a string or None, not {brief(self.origin)}"))

    def _check_source(self, name: str, dst: View) -> None:
        source = self.__dict__[name]
        if isinstance(source, Box):
            if not broadcasts(source.size, dst.size):
                raise RasterValueError(
                    self._message(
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
                self._message(f"{name} must be a View, an Iota or a Python scalar, not {_describe(source)}")
            )
        self.__dict__[name] = kind(scalar)

    def _check_boxes(self, *names: str) -> None:
        for name in names:
            if not isinstance(operand := self.__dict__[name], Box):
                raise RasterTypeError(self._message(f"{name} must be a View, not {_describe(operand)}"))

    def _check_elementwise(self, dst: View, accumulate: str | None) -> None:
        self._check_destination(dst, accumulate)
        for name in self.source_fields:
            self._check_source(name, dst)

    def _check_op(self, op: Any, dst: View) -> None:
        if not isinstance(op, str):
            raise RasterTypeError(self._message(f"op must be a name such as 'add', not {brief(op)}"))
        arity = len(self.source_fields)
        if op not in OPS or self.__dict__["definition"] is not None:
            from raster.ir import custom  # which builds on the commands

            if op in custom.REGISTERED or self.__dict__["definition"] is not None:
                self.__dict__["definition"] = custom.definition_of(self)
                self._check_fit(custom.source_dtype(self), *self.sources)
                return
            hint = suggest(op, [name for name in OPS if OPS[name].arity == arity])
            raise RasterValueError(self._message(f"unknown op {brief(op)}{hint}"))
        if OPS[op].arity != arity:
            other = "Binary" if arity == 1 else "Unary"
            raise RasterValueError(self._message(f"{op!r} takes {OPS[op].arity} source(s); use {other}"))
        sources = self.sources
        try:
            dtype, _ = signature(op, tuple(map(kind_of, sources)), dst.dtype)
        except RasterTypeError as error:
            raise RasterTypeError(self._message(str(error))) from None
        self._check_fit(dtype, *sources)

    def _check_bias(self, dst: View) -> None:
        self._check_source("bias", dst)
        self._check_fit(fold_dtype(dst.dtype, *map(kind_of, self.sources)), self.__dict__["bias"])

    def _check_fit(self, dtype: DType, *sources: Source | None) -> None:
        for source in sources:
            if type(source) is int and source not in _integers_held(dtype):
                raise ScalarOverflowError(self._message(f"{brief(source)} does not fit {NAMES[dtype]}"))


def _describe(wrong: Any) -> str:
    if isinstance(wrong, Buffer):
        return f"the Buffer {wrong.name!r}; take its .view(shape)"
    if isinstance(wrong, np.ndarray):
        return "an array; describe it with a Buffer and pass it when the Executor is called"
    return brief(wrong)
