"""Python's operators and NumPy's methods, written once for traced values and Tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from raster.errors import RasterTypeError, RasterValueError
from raster.ir import geometry
from raster.ir.checks import Shape
from raster.ir.dtypes import DType, as_dtype
from raster.ir.ops import OPS
from raster.notation.bytecode import in_augmented_subscript
from raster.notation.shapes import as_axes, as_sizes
from raster.notation.trace import thread

# Each records itself in the current trace, or runs at once outside one. They are built from the classes
# that call them, so notation/primitives.py fills this in.
PRIMITIVES: dict[str, Callable[..., Any]] = {}

_UFUNC_NAMES = {
    "absolute": "abs",
    "power": "pow",
    "rint": "round",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_NOT_NUMBERS = (type(None), str, bytes, type(...))


def _unary(op: str) -> Callable[[Any], Any]:
    return lambda self: self._apply(op, self)


def _binary(op: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._apply(op, self, other)


def _both_ways(op: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _binary(op), lambda self, other: self._apply(op, other, self)


def _equality(op: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: (
        NotImplemented if isinstance(other, _NOT_NUMBERS) else self._apply(op, self, other)
    )


def _in_place(op: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._update(op, other)


class Arithmetic:
    __slots__ = ()
    __array_priority__ = 1000  # CuPy then leaves `array + self` to us

    @staticmethod
    def _apply(op: str, *operands: Any) -> Any:
        return PRIMITIVES[op](*operands)

    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")
    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        """`np.tanh(x)` is `rs.tanh(x)`. NumPy also comes here for `array + x`."""
        op = _UFUNC_NAMES.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or options or (op not in OPS and op != "matmul"):
            call = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
            given = f" with {', '.join(options)}" if options and method == "__call__" else ""
            raise self._unsupported(f"np.{call}{given}")
        return self._ufunc(op, *inputs) if out is None else PRIMITIVES[op](*inputs, out=out[0])

    def _ufunc(self, op: str, *inputs: Any) -> Any:
        return PRIMITIVES[op](*inputs)

    def _unsupported(self, function: str) -> Exception:
        raise NotImplementedError


class InPlace:
    __slots__ = ()

    def _update(self, op: str, other: Any) -> Any:
        raise NotImplementedError

    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("subtract"), _in_place("multiply")
    __itruediv__, __ifloordiv__ = _in_place("divide"), _in_place("floor_divide")
    __imod__, __ipow__, __imatmul__ = _in_place("remainder"), _in_place("pow"), _in_place("matmul")
    __iand__, __ior__, __ixor__ = _in_place("bitwise_and"), _in_place("bitwise_or"), _in_place("bitwise_xor")
    __ilshift__, __irshift__ = _in_place("bitwise_left_shift"), _in_place("bitwise_right_shift")


class _Target(InPlace):
    """The `y[key]` of `y[key] += v`. Doing that as one step is what folds in repeated indices."""

    def __init__(self, array: Strided, key: Any) -> None:
        self.array, self.key, self.writes = array, key, array._writes()

    def _update(self, op: str, other: Any) -> _Target:
        if thread.trace is not None and self.array._writes() != self.writes:
            raise thread.trace.refuse(
                "the right side of this augmented assignment writes the array on its left; "
                "compute the right side on a line of its own"
            )
        self.array._store(self.key, other, op)
        return self


class Strided(Arithmetic, InPlace):
    """An array: a shape, strides that count elements, and a dtype."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def shape(self) -> Any: ...
        @property
        def strides(self) -> Any: ...
        @property
        def dtype(self) -> Any: ...

    def _restrided(self, shape: Shape, strides: Shape, shift: int = 0, read_only: bool = False) -> Self:
        """Another view of the same memory, which starts `shift` elements further on."""
        raise NotImplementedError

    def _load(self, key: Any) -> Any:
        raise NotImplementedError

    def _store(self, key: Any, value: Any, op: str | None) -> None:
        """`self[key] = value`, or with an op, the augmented assignment."""
        raise NotImplementedError

    def _writes(self) -> int:
        """How often the trace has written this memory."""
        return 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(prod(self.shape))

    @property
    def T(self) -> Self:
        """A view with the axes in reverse order."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Self:
        """A view with the axes in the given order, or reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = as_axes(given, self.ndim)[:: -1 if given is None else 1]
        if len(order) != self.ndim:
            raise RasterValueError(f"axes {given} do not match an array of shape {self.shape}")
        return self._restrided(tuple(self.shape[k] for k in order), tuple(self.strides[k] for k in order))

    def reshape(self, *shape: Any) -> Any:
        """The same elements in C order under another shape: a view where NumPy gives one, else a copy."""
        target = self._resolved(shape[0] if len(shape) == 1 else shape)
        view = self._reshaped(target)
        return PRIMITIVES["copy"](self).reshape(target) if view is None else view

    def _resolved(self, shape: Any) -> Shape:
        target = geometry.fill_in(as_sizes(shape), self.size)
        if prod(target) != self.size or min(target, default=0) < 0:
            raise RasterValueError(f"cannot reshape an array of shape {self.shape} to {target}")
        return target

    def _reshaped(self, target: Shape) -> Self | None:
        strides = geometry.reshaped_strides(self.shape, self.strides, target)
        return None if strides is None else self._restrided(target, strides)

    def astype(self, dtype: DType | str, *, copy: bool = True) -> Any:
        """A dense copy in another dtype. With `copy=False`, the array itself if it has that dtype."""
        dtype = as_dtype(dtype)
        return self if dtype == self.dtype and not copy else PRIMITIVES["astype"](self, dtype)

    def copy(self) -> Any:
        """A dense copy, in C order."""
        return self.astype(self.dtype)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __len__(self) -> int:
        if not self.shape:
            raise RasterTypeError("a 0-d array has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self._load, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return _Target(self, key) if in_augmented_subscript(sys._getframe(1)) else self._load(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(value, _Target):
            self._store(key, value, None)


def is_basic(item: Any) -> bool:
    """Whether one part of an index is known without reading an array."""
    if isinstance(item, slice):
        return all(
            part is None or isinstance(part, int | np.integer) for part in (item.start, item.stop, item.step)
        )
    return item is None or item is ... or (isinstance(item, int | np.integer) and not isinstance(item, bool))
