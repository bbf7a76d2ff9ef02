"""The commands: each reads its sources and then writes one destination view."""

from dataclasses import field
from typing import Any, ClassVar

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.box import Box
from raster.ir.checks import Shape, broadcasts, integer
from raster.ir.command_base import CommandBase, Source, kind_of
from raster.ir.dtypes import BOOL, promote
from raster.ir.record import record
from raster.ir.views import Iota, View
from raster.ir.windows import Padding, Sweep, as_padding, as_pair, output_shape, sweeps


@record
class Region(CommandBase):
    """`dst = src`, with a cast where the dtypes differ. `accumulate` folds into `dst` instead."""

    dst: View
    src: Source
    accumulate: str | None = None

    source_fields = ("src",)

    def __init__(
        self, dst: View, src: Source, accumulate: str | None = None, *, origin: str | None = None
    ) -> None:
        vars(self).update(dst=dst, src=src, accumulate=accumulate, origin=origin)
        self._check_elementwise(dst, accumulate)
        if type(self.src) is int:
            self._check_fit(
                promote(self.dst.dtype, self.src) if self.accumulate else self.dst.dtype, self.src
            )


@record
class Unary(CommandBase):
    """`dst = op(src)`, where `op` is a name such as "tanh"."""

    op: str
    dst: View
    src: Source
    accumulate: str | None = None
    definition: Any = field(default=None, kw_only=True)  # of a registered op: see custom.py

    source_fields = ("src",)

    def __init__(
        self,
        op: str,
        dst: View,
        src: Source,
        accumulate: str | None = None,
        *,
        origin: str | None = None,
        definition: Any = None,
    ) -> None:
        vars(self).update(
            op=op, dst=dst, src=src, accumulate=accumulate, origin=origin, definition=definition
        )
        self._check_elementwise(dst, accumulate)
        self._check_op(op, dst)


@record
class Binary(CommandBase):
    """`dst = op(a, b)`, where `op` is a name such as "add"."""

    op: str
    dst: View
    a: Source
    b: Source
    accumulate: str | None = None
    definition: Any = field(default=None, kw_only=True)  # of a registered op: see custom.py

    source_fields = ("a", "b")

    def __init__(
        self,
        op: str,
        dst: View,
        a: Source,
        b: Source,
        accumulate: str | None = None,
        *,
        origin: str | None = None,
        definition: Any = None,
    ) -> None:
        vars(self).update(
            op=op, dst=dst, a=a, b=b, accumulate=accumulate, origin=origin, definition=definition
        )
        self._check_elementwise(dst, accumulate)
        self._check_op(op, dst)


@record
class Select(CommandBase):
    """`dst = a` where `condition` is not zero, and `b` elsewhere."""

    dst: View
    condition: Source
    a: Source
    b: Source

    accumulate: ClassVar[None] = None
    source_fields = ("condition", "a", "b")

    def __init__(
        self, dst: View, condition: Source, a: Source, b: Source, *, origin: str | None = None
    ) -> None:
        vars(self).update(dst=dst, condition=condition, a=a, b=b, origin=origin)
        self._check_elementwise(dst, None)
        self._check_fit(BOOL, self.condition)
        only_scalars = not isinstance(self.a, Box) and not isinstance(self.b, Box)
        dtype = promote(kind_of(self.a), kind_of(self.b), self.dst.dtype if only_scalars else BOOL)
        self._check_fit(dtype, self.a, self.b)


@record
class MatMul(CommandBase):
    """`dst = a @ b + bias`: (..., m, k) @ (..., k, n). The leading axes and the bias broadcast to `dst`."""

    dst: View
    a: View | Iota
    b: View | Iota
    bias: Source | None = None
    accumulate: str | None = None

    source_fields = ("a", "b", "bias")

    def __init__(
        self,
        dst: View,
        a: View | Iota,
        b: View | Iota,
        bias: Source | None = None,
        accumulate: str | None = None,
        *,
        origin: str | None = None,
    ) -> None:
        vars(self).update(dst=dst, a=a, b=b, bias=bias, accumulate=accumulate, origin=origin)
        self._check_destination(dst, accumulate)
        self._check_matrices()
        if self.bias is not None:
            self._check_bias(dst)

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
            self._message(f"{a} ({self.a.label}) @ {b} ({self.b.label}) cannot give {dst}: {problem}")
        )


@record
class Conv2d(CommandBase):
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

    def __init__(
        self,
        dst: View,
        x: View | Iota,
        weight: View | Iota,
        bias: Source | None = None,
        stride: Shape = (1, 1),
        padding: tuple[Padding, ...] = (0, 0),
        dilation: Shape = (1, 1),
        groups: int = 1,
        *,
        origin: str | None = None,
    ) -> None:
        vars(self).update(
            dst=dst,
            x=x,
            weight=weight,
            bias=bias,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            origin=origin,
        )
        self._check_destination(dst, None)
        self._check_boxes("x", "weight")
        try:
            self._check_geometry()
        except (RasterTypeError, RasterValueError) as error:
            raise type(error)(self._message(str(error))) from None
        if self.bias is not None and not isinstance(self.bias, Box):
            self._check_bias(dst)

    @property
    def sweeps(self) -> tuple[Sweep, ...]:
        return sweeps(self.x.size, self.weight.size, self.stride, self.padding, self.dilation)

    def _key(self) -> tuple[Any, ...]:
        return (*super()._key(), self.stride, self.padding, self.dilation, self.groups)

    def _check_geometry(self) -> None:
        vars(self).update(
            stride=as_pair(self.stride, "stride", 1), dilation=as_pair(self.dilation, "dilation", 1)
        )
        vars(self).update(padding=as_padding(self.padding), groups=integer(self.groups, "groups", 1))
        x, weight = self.x.size, self.weight.size
        shape = output_shape(x, weight, self.stride, self.padding, self.dilation, self.groups)
        if shape != self.dst.size:
            operands = f"{x} ({self.x.label}) convolved with {weight} ({self.weight.label})"
            raise RasterValueError(f"{operands} gives {shape}, but the destination has size {self.dst.size}")
        if isinstance(self.bias, Box) and not broadcasts(self.bias.size, shape[1:2]):
            raise RasterValueError(f"bias ({self.bias.label}) has size {self.bias.size}, not {shape[1:2]}")


Command = Region | Unary | Binary | Select | MatMul | Conv2d
