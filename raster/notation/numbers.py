"""Python numbers that are known only at run time: float arguments, the loop variable, and sums of them.

They follow Python's arithmetic among themselves and promote as Python scalars beside an array. What
depends only on arguments is computed on the host at each call, and is passed in the dtype that it is used in.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, NoReturn, Self

import numpy as np

from raster.errors import RasterValueError
from raster.ir.checks import brief
from raster.ir.command_base import ScalarOverflowError, Source
from raster.ir.commands import Binary, Region, Unary
from raster.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, NAMES, DType, Scalar, is_float, is_integer
from raster.ir.ops import OPS
from raster.ir.views import Iota, View
from raster.notation.operators import PRIMITIVES
from raster.notation.trace import Pass, current
from raster.notation.traced import Unknown
from raster.runtime.keys import Path, fetch


def _real_power(base: Any, exponent: Any) -> Any:
    result = base**exponent
    if isinstance(result, complex):
        raise RasterValueError(f"{base} ** {exponent} is complex, and raster has no such dtype")
    return result


_PYTHON: dict[str, Callable[..., Any]] = {
    "negative": operator.neg,
    "positive": operator.pos,
    "abs": operator.abs,
    "bitwise_invert": operator.invert,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": _real_power,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
_SMOOTH = frozenset({"negative", "positive", "abs", "add", "subtract", "multiply", "divide"})
_SAMPLED = 4096  # iterations
_serials = count()


class Number(Unknown):
    """`op` of `operands`, the argument at `path`, or the `line` (scale, offset): `scale * i + offset`."""

    __slots__ = ("ends", "line", "name", "op", "operands", "path", "serial")

    def __init__(
        self,
        ends: tuple[Any, Any],
        scope: Pass | None = None,
        op: str = "",
        operands: tuple[Number | Scalar, ...] = (),
        path: Path = (),
        name: str = "scalar",
        line: tuple[int, int] | None = None,
    ) -> None:
        self.trace, self.scope, self.serial = current(), scope, next(_serials)
        self.ends = ends  # its values in the first and last iterations, in the call that is being traced
        self.op, self.operands, self.path, self.name, self.line = op, operands, path, name, line

    @property
    def kind(self) -> DType | Scalar:
        """What it brings to promotion: a Python scalar of its type, or the dtype of a NumPy factor."""
        if isinstance(self.ends[0], np.generic):
            return self.ends[0].dtype
        return 0.0 if float in map(type, self.ends) else type(self.ends[0])(0)

    @staticmethod
    def _apply(op: str, *operands: Any) -> Any:
        for operand in operands:
            if isinstance(operand, Number):
                operand.check()
            elif isinstance(operand, list | tuple | str):
                raise current().refuse(
                    f"a run-time number cannot repeat or join a {type(operand).__name__}; "
                    "use a Python int, or make it an array with np.array"
                )
        line = _line_of(op, operands)
        if line is None and (op not in _PYTHON or not all(map(_is_weak, operands))):
            return PRIMITIVES[op](*operands)
        first, last = (
            _PYTHON[op](*(x.ends[end] if isinstance(x, Number) else x for x in operands)) for end in (0, 1)
        )
        scope = next((x.scope for x in operands if isinstance(x, Number) and x.scope), None)
        if op == "pow" and scope is not None and type(first) is int and _may_be_negative(operands[1]):
            first, last = float(first), float(last)  # as 2 ** -1 is
        if line is not None:
            return Number((first, last), scope, line=line) if line[0] else first
        number = Number((first, last), scope, op, operands)
        if scope is not None:
            return number
        # Both runs of a loop's body must get the same one.
        key = (op, *(x.serial if isinstance(x, Number) else repr(x) for x in operands))
        return number.trace.shared.setdefault(key, number)

    def _ufunc(self, op: str, *inputs: Any) -> Any:
        if _line_of(op, inputs) and not all(map(_is_weak, inputs)):  # such as np.int64(4) * i
            return self._apply(op, *inputs)
        if all(map(_is_weak, inputs)) and any(map(_is_float, inputs)):  # np.sqrt(0.5) is a float64
            inputs = tuple(PRIMITIVES["astype"](x, FLOAT64) for x in inputs)
        return PRIMITIVES[op](*inputs)

    def source(self, dtype: DType) -> View | Iota:
        """The number in `dtype`, for a command to read."""
        self.check()
        if self.scope is None:
            return self._from_host(dtype)
        held = dtype if is_integer(dtype) else INT64
        if not _is_float(self):
            _check_fit(self, held)
        parts = [x for x in _parts(self) if x.scope is not None]
        # Python computes in float64. On a device without it, float32 stands in for a narrow result of plain
        # arithmetic; for anything else, such a device refuses the program.
        ops = {x.op for x in parts if any(map(_is_float, (x, *x.operands)))}
        floats = FLOAT64
        if ops and ops <= _SMOOTH and is_float(dtype) and dtype != FLOAT64:
            self.trace.prefers_float64 = True
            floats = FLOAT64 if self.trace.has_float64 else FLOAT32
        computed: dict[int, View | Iota] = {}
        for part in parts:
            computed[part.serial] = part._on_device(computed, floats)
        return _converted(computed[self.serial], dtype)

    def _on_device(self, computed: dict[int, View | Iota], floats: DType) -> View | Iota:
        if self.line is not None:
            return Iota((), (), offset=self.line[1], step=self.line[0])
        if any(map(_is_float, (self, *self.operands))):
            dtype = floats
        else:
            _check_fit(self, INT64)
            dtype = BOOL if self.kind is False and not OPS[self.op].predicate else INT64

        def read(x: Number | Scalar) -> Source:
            if not isinstance(x, Number):
                return x
            return _converted(computed[x.serial], dtype) if x.scope else x._from_host(dtype)

        sources = [read(x) for x in self.operands]
        result = self.trace.scratch((), BOOL if OPS[self.op].predicate else dtype)
        self.trace.emit(Unary if len(sources) == 1 else Binary, self.op, result, *sources)
        return result

    def _from_host(self, dtype: DType) -> View | Iota:
        if _is_float(self) and is_integer(dtype):
            return _converted(self._from_host(FLOAT64), dtype)
        key = (self.serial, dtype)
        if key not in self.trace.shared:
            buffer = self.trace.buffer(self.name, 1, dtype)
            direct = self.path and dtype != BOOL
            self.trace.inputs[buffer.name] = self.path if direct else self.evaluator(dtype == BOOL)
            self.trace.shared[key] = buffer.view(())
        view: View = self.trace.shared[key]
        return view

    def evaluator(self, truth: bool = False) -> Callable[[Any, Any], Any]:
        """A function from a call's arguments to this number. It keeps nothing of the trace alive."""
        steps = [
            (
                x.serial,
                x.path,
                _PYTHON.get(x.op),
                [(True, y.serial) if isinstance(y, Number) else (False, y) for y in x.operands],
            )
            for x in _parts(self)
        ]

        def evaluate(args: Any, kwargs: Any) -> Any:
            values: dict[Any, Any] = {}
            for serial, path, function, operands in steps:
                if function is None:
                    value = fetch(args, kwargs, path)
                else:
                    value = function(*[values[x] if known else x for known, x in operands])
                values[serial] = value
            return bool(value) if truth else value

        return evaluate

    def __hash__(self) -> NoReturn:
        self._refuse("a run-time value cannot be a key; rs.stack the values into an array and index that")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<traced {type(self.ends[1]).__name__}>"


def loop_variable(scope: Pass) -> Number:
    return Number((0, scope.iterations - 1), scope, line=(1, 0))


def _is_weak(value: Any) -> bool:
    value = value.ends[0] if isinstance(value, Number) else value
    return isinstance(value, Scalar) and not isinstance(value, np.generic)


def _is_float(value: Any) -> bool:
    return isinstance(value.kind if isinstance(value, Number) else value, float)


def _line_of(op: str, operands: tuple[Any, ...]) -> tuple[int, int] | None:
    """The result as (scale, offset), if it is affine in the loop variable."""
    lines = []
    for x in operands:
        line = (
            x.line
            if isinstance(x, Number)
            else (0, int(x))
            if isinstance(x, int | np.int32 | np.int64)
            else None
        )
        if line is None:
            return None
        lines.append(line)
    if not any(scale for scale, _ in lines):
        return None
    if op in ("negative", "positive", "add", "subtract"):
        scales, offsets = zip(*lines, strict=True)
        return _PYTHON[op](*scales), _PYTHON[op](*offsets)
    if op == "bitwise_invert":
        return -lines[0][0], ~lines[0][1]
    if op == "multiply" and not (lines[0][0] and lines[1][0]):
        (a, b), (c, d) = lines
        return a * d + b * c, b * d
    return None


def _parts(number: Number) -> list[Number]:
    """The number and all that it is computed from, operands first."""
    found, pending = {}, [number]
    while pending:
        part = pending.pop()
        if part.serial not in found:
            found[part.serial] = part
            pending += [x for x in part.operands if isinstance(x, Number)]
    return [found[serial] for serial in sorted(found)]


def _may_be_negative(value: Number | Scalar) -> bool:
    """Its ends do not tell, for a value such as `-(i % 3)`, so the first iterations are worked out."""
    if not isinstance(value, Number) or value.scope is None or value.line is not None:
        return min(value.ends if isinstance(value, Number) else (value,)) < 0
    parts = _parts(value)
    for i in range(min(value.scope.iterations, _SAMPLED)):
        found: dict[int, Any] = {}
        with suppress(ArithmeticError, ValueError):
            for part in parts:
                if part.scope is None or part.line is not None:
                    found[part.serial] = part.ends[0] + (part.line[0] * i if part.line else 0)
                else:
                    operands = (found[x.serial] if isinstance(x, Number) else x for x in part.operands)
                    found[part.serial] = _PYTHON[part.op](*operands)
            if found[value.serial] < 0:
                return True
    return min(value.ends) < 0


def _check_fit(number: Number, dtype: DType) -> None:
    limits = np.iinfo(dtype)
    for value in number.ends:
        if not limits.min <= value <= limits.max:
            raise ScalarOverflowError(
                f"{number.trace.origin()}: a value of the loop reaches {brief(value)}, "
                f"which does not fit {NAMES[dtype]}"
            )


def _converted(source: View | Iota, dtype: DType) -> View | Iota:
    if source.dtype == dtype:
        return source
    result = current().scratch((), dtype)
    current().emit(Region, result, source)
    return result
