"""The NumPy interpreter that defines every result. It shares nothing with the planner."""

from collections.abc import Mapping
from math import prod

import numpy as np

from raster.errors import RasterIndexError, RasterMemoryError, RasterTypeError, RasterValueError
from raster.ir.checks import Shape
from raster.ir.command_base import Source, kind_of
from raster.ir.commands import Command, Conv2d, MatMul, Region, Select
from raster.ir.custom import expanded
from raster.ir.dtypes import BOOL, NAMES, DType, fold_dtype, promote
from raster.ir.ops import signature
from raster.ir.program import Loop, Program, Step, place
from raster.ir.views import Buffer, Iota, Lookup, View
from raster.ir.windows import Sweep
from raster.reference_math import Array, apply, convert, exact, scalar
from raster.reference_promises import ACTIONS, READ, Touch, check_parallel, check_unique

_MOST_ELEMENTS = 1 << 56  # beyond this NumPy cannot even ask for the addresses


def run(program: Program, arrays: Mapping[str, Array]) -> None:
    """Run the program in place on one array for each argument. They may have any strides, and may alias.

    A stray index raises IndexError once all the valid writes are done. A broken `unique` or `parallel`
    raises ValueError after the step that broke it.
    """
    program = expanded(program)
    memory = {buffer.name: _array_for(buffer, arrays) for buffer in program.buffers}
    faults: list[str] = []
    with np.errstate(all="ignore"):
        for number, step in enumerate(program.steps):
            try:
                _Interpreter(memory, faults, number).run(step)
            except MemoryError as error:
                raise RasterMemoryError(f"{place(number)} is too large for the reference: {error}") from None
    if faults:
        raise RasterIndexError(faults[0])


def _array_for(buffer: Buffer, arrays: Mapping[str, Array]) -> Array:
    if buffer.scratch:
        try:  # all bits set is a NaN, so reading what was never written shows
            return np.full(buffer.count * buffer.dtype.itemsize, 0xFF, np.uint8).view(buffer.dtype)
        except (MemoryError, ValueError):
            raise RasterMemoryError(f"there is no memory for {buffer}") from None
    array = arrays.get(buffer.name)
    if not isinstance(array, np.ndarray) or array.dtype != buffer.dtype:
        raise RasterTypeError(f"buffer {buffer.name!r} needs a NumPy array of {NAMES[buffer.dtype]}")
    if array.size != buffer.count:
        raise RasterValueError(f"buffer {buffer.name!r} has {buffer.count} elements, its array {array.size}")
    return np.atleast_1d(np.asarray(array).squeeze())  # NumPy's flat indexing stops at 32 axes


class _Interpreter:
    """Runs one step. Every operand is a flat array with an entry for each point of a box, in C order."""

    def __init__(self, memory: Mapping[str, Array], faults: list[str], number: int) -> None:
        self.memory, self.faults, self.number = memory, faults, number
        self.iteration = 0
        self.command: int | None = None  # its number within a loop
        self.origin: str | None = None
        self.grids: dict[tuple[Shape, Shape, Shape], Array] = {}
        self.watched: set[str] = set()  # the buffers whose touches `parallel` is checked on
        self.touches: list[Touch] = []
        self.unique_writes: dict[str, list[Touch]] = {}

    def run(self, step: Step) -> None:
        if isinstance(step, Loop):
            self.loop(step)
        else:
            self.execute(step)
        for where, writes in self.unique_writes.items():
            check_unique(writes, where)
        check_parallel(self.touches, self.memory, place(self.number))

    def loop(self, loop: Loop) -> None:
        count = loop.count
        if loop.limit is not None:
            count = min(count, int(self.read(loop.limit, loop.limit.size)[0]))
        if loop.parallel:
            written = [self.memory[name] for name in {command.dst.buffer.name for command in loop.commands}]
            self.watched = {
                name for name, x in self.memory.items() if any(np.may_share_memory(x, y) for y in written)
            }
        commands = [(k, command) for k, command in enumerate(loop.commands) if prod(command.dst.size)]
        for iteration in range(count if commands else 0):
            for k, command in commands:
                self.iteration, self.command = iteration, k
                self.execute(command)

    def execute(self, command: Command) -> None:
        if prod(command.dst.size):
            self.origin = command.origin
            self.write(command.dst, self.compute(command), command.accumulate)

    def compute(self, command: Command) -> Array:
        """The command's result at each point of its destination, before the cast to that."""
        size, dst = command.dst.size, command.dst.dtype
        kinds = tuple(map(kind_of, command.sources))
        if isinstance(command, Region):
            if isinstance(command.src, View | Iota):
                return self.value(command.src, size, command.src.dtype)
            return self.value(command.src, size, promote(dst, *kinds) if command.accumulate else dst)
        if isinstance(command, Select):
            only_scalars = all(isinstance(kind, int | float) for kind in kinds[1:])
            dtype = promote(*kinds[1:], dst if only_scalars else BOOL)
            condition = exact(self.value(command.condition, size, BOOL))
            return np.where(condition, self.value(command.a, size, dtype), self.value(command.b, size, dtype))
        if isinstance(command, MatMul):
            return self.product(command, fold_dtype(dst, *kinds))
        if isinstance(command, Conv2d):
            return self.convolution(command, fold_dtype(dst, *kinds))
        dtype, result = signature(command.op, kinds, dst)
        return apply(command.op, [self.value(source, size, dtype) for source in command.sources], result)

    def product(self, command: MatMul, dtype: DType) -> Array:
        *batch, m, n = command.dst.size
        k = command.a.size[-1]
        a = exact(self.value(command.a, (*batch, m, k), dtype)).reshape(prod(batch), m, k)
        b = exact(self.value(command.b, (*batch, k, n), dtype)).reshape(prod(batch), k, n)
        total = (a @ b).ravel()
        if command.bias is not None:
            total += exact(self.value(command.bias, command.dst.size, dtype))
        return convert(total, dtype)

    def convolution(self, command: Conv2d, dtype: DType) -> Array:
        """One product for each tap of the window."""
        (n, filters, *pixels), groups, depth = command.dst.size, command.groups, command.weight.size[1]
        x, weight = (exact(self.value(v, v.size, dtype)).reshape(v.size) for v in (command.x, command.weight))
        x = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)])  # the zeros that every tap in the padding reads
        total = np.zeros(_count(command.dst.size), x.dtype).reshape(n, groups, -1, prod(pixels))
        for row, column in np.ndindex(weight.shape[2:]):
            seen = x[:, :, _pixels(command.sweeps[0], row)[:, None], _pixels(command.sweeps[1], column)]
            taps = weight[:, :, row, column].reshape(groups, filters // groups, depth)
            total += taps @ seen.reshape(n, groups, depth, prod(pixels))
        if command.bias is not None:
            total += exact(self.value(command.bias, (filters,), dtype)).reshape(groups, -1, 1)
        return convert(total.ravel(), dtype)

    def value(self, source: Source, size: Shape, dtype: DType) -> Array:
        """A source, broadcast to `size` and converted to `dtype`."""
        if isinstance(source, View):
            return convert(self.read(source, size), dtype)
        if isinstance(source, Iota):
            return convert(self.affine(source, size), dtype)
        return scalar(source, dtype).repeat(_count(size))

    def read(self, view: View, size: Shape) -> Array:
        elements, valid = self.locate(view, size)
        self.note(view.buffer, elements, READ)
        values = np.zeros(prod(size), view.dtype)
        values[valid] = self.memory[view.buffer.name].flat[elements]
        return values

    def write(self, view: View, values: Array, accumulate: str | None) -> None:
        elements, valid = self.locate(view, view.size)
        values, flat = values[valid], self.memory[view.buffer.name].flat
        touch = self.note(view.buffer, elements, ACTIONS.index(accumulate or "write"))
        if any(lookup.unique for lookup in view.lookups):
            self.unique_writes.setdefault(self.where(), []).append(touch)
        if accumulate:
            dtype = fold_dtype(view.dtype, values.dtype)
            elements, slots = np.unique(elements, return_inverse=True)
            totals = exact(convert(flat[elements], dtype))
            getattr(np, accumulate).at(totals, slots, exact(convert(values, dtype)))
            values = convert(totals, dtype)
        flat[elements] = convert(values, view.dtype)  # in order, so the last write wins

    def locate(self, view: View, size: Shape) -> tuple[Array, Array | slice]:
        """The elements that the view addresses, and the points of `size` that they belong to."""
        elements = self.affine(view, size)
        if not view.lookups:
            return elements, slice(None)
        valid = np.ones(len(elements), bool)
        for lookup in view.lookups:
            indices, inside = self.indices(view, lookup, size)
            elements += indices * lookup.stride
            valid &= inside
        return elements[valid], valid

    def indices(self, view: View, lookup: Lookup, size: Shape) -> tuple[Array, Array]:
        given = self.read(lookup.indices, size)
        indices = given.astype(np.int64)
        if lookup.bounds == "raise":
            indices[given < 0] += lookup.extent
        inside = (indices >= 0) & (indices < lookup.extent)  # a uint64 too large for int64 is negative here
        if lookup.bounds == "raise" and not self.faults and not inside.all():
            iteration = "" if self.command is None else f", in iteration {self.iteration}"
            self.faults.append(
                f"{self.where()}: index {given[~inside][0]} from {lookup.indices.buffer.name!r} is out of "
                f"range for extent {lookup.extent} of buffer {view.buffer.name!r}{iteration}"
            )
        return indices, inside

    def affine(self, box: View | Iota, size: Shape) -> Array:
        """`offset + i * step + sum(c * strides)` for every point `c` of `size`, wrapping like int64."""
        key = (box.size, box.strides, size)
        if key not in self.grids:
            grid = self.grids[key] = np.zeros(_count(size), np.int64)
            inner = 1  # the points under one step along this axis
            for n, own, stride in zip(size[::-1], box.size[::-1], box.strides[::-1], strict=False):
                if own > 1 and len(grid):
                    grid.reshape(-1, n, inner)[...] += (np.arange(n) * stride)[:, None]
                inner *= n
        start = box.offset + self.iteration * box.step
        return self.grids[key] + ((start + 2**63) % 2**64 - 2**63)

    def note(self, buffer: Buffer, elements: Array, action: int) -> Touch:
        touch = Touch(buffer, elements, self.iteration, action)
        if buffer.name in self.watched:
            self.touches.append(touch)
        return touch

    def where(self) -> str:
        return place(self.number, self.command) + (f" ({self.origin})" if self.origin else "")


def _pixels(sweep: Sweep, tap: int) -> Array:
    """Where one tap lands for each output along an axis; -1 in the padding."""
    at = np.arange(sweep.outputs) * sweep.stride + (tap * sweep.dilation - sweep.before)
    return np.where((at >= 0) & (at < sweep.pixels), at, -1)


def _count(size: Shape) -> int:
    if prod(size) > _MOST_ELEMENTS:
        raise MemoryError(f"it has {prod(size)} elements")
    return prod(size)
