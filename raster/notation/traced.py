"""What a jit function sees in place of an array."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any, NoReturn, Self, cast

import numpy as np

from raster.errors import RasterTypeError, RasterValueError
from raster.ir import geometry
from raster.ir.checks import Shape
from raster.ir.dtypes import NAMES, DType
from raster.ir.views import View
from raster.notation.bytecode import line_calls_print
from raster.notation.layouts import ArgumentLayout
from raster.notation.operators import PRIMITIVES, Arithmetic, Strided
from raster.notation.trace import Pass, Trace, TraceError, contents_of, current, escaped, is_library, thread
from raster.runtime.aliasing import overlaps_itself
from raster.runtime.binding import Span
from raster.runtime.keys import Path

_CAPTURED = "to index an array that is not traced, write rs.copy(table)[i]"
_ATTRIBUTES = "it has .shape .dtype .ndim .size .T .transpose .reshape .astype and .copy"
_FUNCTIONS = "sum prod max min mean argmax argmin softmax clip take repeat tile roll flip split where"
_HINTS = {
    **dict.fromkeys(("item", "tolist", "numpy"), "its values exist only when the program runs, so return it"),
    **dict.fromkeys(("squeeze", "unsqueeze", "view"), "write x.reshape(shape)"),
    **dict.fromkeys(("swapaxes", "permute"), "write x.transpose(axes)"),
    **{name: f"write rs.{name}(x, ...)" for name in _FUNCTIONS.split()},
    "cumsum": "write rs.cumulative_sum(x, ...)",
    "cumprod": "write rs.cumulative_prod(x, ...)",
    "any": "write rs.max(x != 0)",
    "all": "write rs.min(x != 0)",
    "dot": "write x @ y",
    "fill": "write x[...] = value",
    "ravel": "write x.reshape(-1)",
    "flatten": "write x.copy().reshape(-1)",
    "mT": "write x.transpose(*range(x.ndim - 2), -1, -2)",
    "itemsize": "write x.dtype.itemsize",
    "nbytes": "write x.size * x.dtype.itemsize",
}


class Unknown(Arithmetic):
    """A value that exists only when the program runs, so Python may not look at it."""

    __slots__ = ("scope", "trace")

    trace: Trace
    scope: Pass | None  # the run of a loop's body that it belongs to

    def check(self) -> None:
        """Raise unless it means something here and now."""
        if self.trace is not thread.trace:
            raise escaped()
        if self.scope is None or self.scope is self.trace.current_pass:
            return
        if self.trace.current_pass is not None and self.trace.current_pass.previous is self.scope:
            raise self.trace.refuse(
                f"this uses a value from the previous iteration of the rs.loop at {self.scope.origin}, "
                "and rebinding a name does not carry one; allocate it before the loop, as in "
                "h = rs.zeros(shape), and write it in place: h[...] = f(h)"
            )
        raise self.trace.refuse(
            f"a value from inside the rs.loop at {self.scope.origin} is used after that loop; "
            "allocate an array before the loop and assign into it: y[i] = value, or last[...] = value"
        )

    def _refuse(self, message: str) -> NoReturn:
        self.check()
        raise self.trace.refuse(message)

    def _unsupported(self, function: str) -> NoReturn:
        self._refuse(
            f"{function} cannot take a traced value; use raster's operators (rs.sum, rs.where, rs.concat...)"
        )

    def __bool__(self) -> NoReturn:
        self._refuse(
            "`if`, `while`, `and`, `or`, `not`, min() and max() cannot test a run-time value; write "
            "rs.where(condition, a, b), & | ~, rs.minimum or rs.maximum, and end a loop early with "
            "rs.loop(n, limit=count)"
        )

    def __index__(self) -> NoReturn:
        self._refuse(
            "a run-time value cannot be a Python int, such as a size, an axis or a position in a list; "
            f"pass a Python int, cast with rs.astype, or rs.stack the list and index that; {_CAPTURED}"
        )

    def __float__(self) -> NoReturn:
        self._refuse(
            "a run-time value cannot be a Python float; use raster's operators (rs.sqrt, not math.sqrt), "
            "and where a float decides a shape, capture it instead of passing it"
        )

    def __round__(self, digits: Any = None) -> NoReturn:
        self._refuse("round() cannot take a run-time value; write rs.round(x)")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        self._refuse(
            "NumPy cannot hold a traced value; allocate with rs.empty or rs.zeros, use raster's operators, "
            f"and pass an array that you write as an argument; {_CAPTURED}"
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shape, np.ndim, np.size) and isinstance(self, Traced):
            return function(np.broadcast_to(False, self.shape), *args[1:], **kwargs)
        self._unsupported(f"np.{function.__name__}")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        # Not remembered by the trace: PyTorch catches this to hand `tensor + x` over to us.
        raise TraceError(
            f"{current().origin()}: PyTorch cannot take a traced value; use raster's operators; {_CAPTURED}"
        )

    def __str__(self) -> str:
        # The text of one number would end up as a key or a name. That of an array is only ever looked at.
        is_number = not (isinstance(self, Traced) and self.shape)
        if is_number and self.trace is thread.trace and not _only_shown():
            raise self.trace.refuse(
                "a run-time number has no digits to put in a string; for a key or a name, loop with range() "
                "or rs.stack the values and index that, and to look at it, print it"
            )
        return repr(self)

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __reduce__(self) -> NoReturn:
        self._refuse("a traced value cannot be saved; return it, and save the result")


def _only_shown() -> bool:
    """Whether text is being made for `print` or for a log."""
    frame = sys._getframe(1)
    while is_library(frame) and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "logging" or line_calls_print(frame)


class Traced(Unknown, Strided):
    """A view of one of the trace's buffers. Its only lookups are of single indices, as in `w[ids[i]]`."""

    __slots__ = ("_view", "captured", "is_scalar", "read_only")

    def __init__(
        self,
        view: View,
        scope: Pass | None = None,
        is_scalar: bool = False,
        read_only: bool = False,
        captured: tuple[Any, Any] | None = None,
    ) -> None:
        self.trace, self.scope, self._view = current(), scope, view
        self.is_scalar = is_scalar  # like a NumPy scalar, as `x[0]` and `rs.sum(x)` are: it never changes
        self.read_only = read_only
        self.captured = captured  # the untraced array that this is a view of, and its contents when frozen

    @classmethod
    def empty(cls, shape: Shape, dtype: DType, is_scalar: bool = False) -> Self:
        trace = current()
        return cls(trace.scratch(shape, dtype), trace.current_pass, is_scalar)

    @property
    def shape(self) -> Shape:
        return self._view.size

    @property
    def strides(self) -> Shape:
        return self._view.strides

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def view(self) -> View:
        """For reading."""
        self.check()
        if self.captured is not None and contents_of(self.captured[0]) != self.captured[1]:
            self._refuse(
                "this is a view of an untraced array that has changed since the view was taken; take the "
                "view after the change, rs.copy it before, or allocate the array with rs.zeros"
            )
        return self._view

    @property
    def target(self) -> View:
        """For writing."""
        self.check_writable()
        return self._view

    def check_writable(self) -> None:
        name = self.view.buffer.name
        if name in self.trace.constants:
            self._refuse("a captured array is frozen; to write it, pass it as an argument")
        if self.is_scalar:
            raise RasterTypeError(
                "a scalar cannot be written, as in NumPy; make a 0-d array with rs.zeros(())"
            )
        if self.read_only:
            raise RasterValueError("a broadcast or windowed view is read-only; write to a .copy() of it")

    def _restrided(self, shape: Shape, strides: Shape, shift: int = 0, read_only: bool = False) -> Self:
        if self.is_scalar and not shape and not read_only:
            return self
        whole = PRIMITIVES["copy"](self) if self.is_scalar else self
        view = replace(whole.view, size=shape, strides=strides, offset=whole.view.offset + shift)
        return type(self)(view, whole.scope, read_only=read_only or self.read_only, captured=self.captured)

    def _reshaped(self, target: Shape) -> Self | None:
        # NumPy decides between a view and a copy by the argument's true strides, which its buffer hides.
        layout = self.trace.layouts.get(self.view.buffer.name)
        if layout is None:
            return super()._reshaped(target)
        if geometry.reshaped_strides(self.shape, layout.place(self._view)[0], target) is None:
            return None
        view = super()._reshaped(target)
        return self._in_span(layout)._reshaped(target) if view is None else view

    def _in_span(self, layout: ArgumentLayout) -> Self:
        """The same elements through another buffer, which is the argument's memory as it lies."""
        trace, name, array = self.trace, self._view.buffer.name, layout.array
        if not array.aligned:
            self._refuse(f"this reshape needs strides that are whole elements; pass a copy of {name!r}")
        if ("span", name) not in trace.shared:
            low, high = array.span
            count = (high - low) // self.dtype.itemsize
            trace.shared["span", name] = span = trace.buffer(f"{name}.memory", count, self.dtype)
            trace.inputs[span.name] = Span(cast(Path, trace.inputs[name]), low, count)
            trace.layouts[span.name] = ArgumentLayout(
                array._replace(address=low, shape=(count,), strides=(self.dtype.itemsize,))
            )
        view = layout.moved(self._view, trace.shared["span", name])
        repeats = overlaps_itself(array._replace(address=self.dtype.itemsize))  # NumPy refuses address 0
        return type(self)(view, self.scope, read_only=self.read_only or repeats)

    def astype(self, dtype: DType | str, *, copy: bool = True) -> Any:
        result = super().astype(dtype, copy=copy)
        result.is_scalar = self.is_scalar
        return result

    def _load(self, key: Any) -> Any:
        self.check()
        return PRIMITIVES["load"](self, key)

    def _store(self, key: Any, value: Any, op: str | None) -> None:
        self.check()
        PRIMITIVES["store"](self, key, value, op)

    def _update(self, op: str, other: Any) -> Any:
        if self.is_scalar:
            return self._apply(op, self, other)
        self._store(..., other, op)
        return self

    def _writes(self) -> int:
        return self.trace.writes[self._view.buffer.name]

    def __getattr__(self, name: str) -> NoReturn:
        hint = f"write rs.{name}(x, ...)" if name in PRIMITIVES else _HINTS.get(name, _ATTRIBUTES)
        raise AttributeError(f"a traced array has no attribute {name!r}; {hint}")

    def __repr__(self) -> str:
        return f"<traced {NAMES[self.dtype]} array of shape {self.shape}>"
