"""The geometry of a convolution: where its window goes, and which shapes are possible."""

from typing import Any, NamedTuple

from raster.errors import RasterValueError
from raster.ir.checks import INT64_MAX, Shape, brief, integer, sequence

Padding = int | tuple[int, int]  # of one axis: on both sides, or before and after


class Sweep(NamedTuple):
    """Along one axis, tap `t` of output `i` reads pixel `i * stride + t * dilation - before`."""

    pixels: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.before + self.pixels + self.after

    @property
    def outputs(self) -> int:
        return (self.padded - self.span) // self.stride + 1

    @property
    def stays_inside(self) -> bool:
        """Whether no tap ever lands in the padding."""
        return not self.before and (self.outputs - 1) * self.stride + self.span <= self.pixels


def _two(value: Any, what: str) -> tuple[Any, ...]:
    values = sequence(value, what, 64) if hasattr(value, "__len__") else (value, value)
    if len(values) != 2:
        raise RasterValueError(f"{what} must be one integer or two, not {brief(value)}")
    return values


def as_pair(value: Any, what: str, least: int) -> Shape:
    return tuple(integer(each, what, least) for each in _two(value, what))


def as_padding(value: Any) -> tuple[Padding, ...]:
    """For rows and columns; a pair only where the two sides differ."""
    sides = (as_pair(each, "padding", 0) for each in _two(value, "padding"))
    return tuple(before if before == after else (before, after) for before, after in sides)


def sweeps(x: Shape, weight: Shape, stride: Shape, padding: Any, dilation: Shape) -> tuple[Sweep, ...]:
    """For rows and columns."""
    return tuple(
        Sweep(x[2 + k], weight[2 + k], stride[k], dilation[k], *_two(padding[k], "padding")) for k in (0, 1)
    )


def output_shape(x: Shape, weight: Shape, stride: Shape, padding: Any, dilation: Shape, groups: int) -> Shape:
    """Raises ValueError, with the numbers that disagree, for a convolution that is impossible."""
    if len(x) != 4 or len(weight) != 4:
        problem: str | None = "the image must be (N, C, H, W) and the weight (O, C / groups, KH, KW)"
    else:
        rows, columns = sweeps(x, weight, stride, padding, dilation)
        problem = _channel_problem(x[1], weight, groups) or _window_problem(rows, columns)
    if problem:
        raise RasterValueError(f"cannot convolve an image of shape {x} with a weight of {weight}: {problem}")
    return (x[0], weight[0], rows.outputs, columns.outputs)


def _channel_problem(channels: int, weight: Shape, groups: int) -> str | None:
    if channels % groups:
        return f"groups={groups} does not divide the image's {channels} channels"
    if weight[0] % groups:
        return f"groups={groups} does not divide the {weight[0]} output channels"
    if weight[1] * groups != channels:
        return (
            f"with groups={groups}, each filter needs {channels // groups} of the image's {channels} "
            f"channels, but has {weight[1]}"
        )
    return None


def _window_problem(rows: Sweep, columns: Sweep) -> str | None:
    if not (rows.pixels and columns.pixels):
        return "the image has no pixels"
    if not (rows.taps and columns.taps):
        return "the window is empty"
    if max(rows.padded, columns.padded) > INT64_MAX:
        return "the padded image's sizes must fit a signed 64-bit integer"
    if rows.span > rows.padded or columns.span > columns.padded:
        return (
            f"the window spans {rows.span} by {columns.span} pixels, "
            f"but the padded image has only {rows.padded} by {columns.padded}"
        )
    return None
