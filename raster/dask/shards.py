"""A range of a loop's iterations as a loop of its own, on packed copies of what it touches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raster.dask.boxes import Box, box_around, in_packed
from raster.dask.parts import Part, Role
from raster.ir.commands import Command
from raster.ir.dtypes import BOOL, DType, is_float
from raster.ir.program import Loop
from raster.ir.views import Buffer, Iota, View
from raster.runtime.executor import Executor

Array = NDArray[Any]


class Piece(NamedTuple):
    """What one shard holds of a part."""

    part: Part
    box: Box
    packed: Buffer


class Shard:
    def __init__(self, loop: Loop, parts: Sequence[Part], iterations: range) -> None:
        self.iterations = iterations
        self._names: set[str] = set()
        self.pieces = [self._piece(part) for part in parts]
        self._holder = {view: piece for piece in self.pieces for view in piece.part.views}
        self.loop = Loop(len(iterations), map(self._command, loop.commands), parallel=True)

    def _piece(self, part: Part) -> Piece:
        box = box_around(part.views, self.iterations)
        return Piece(part, box, Buffer(self._name(part.buffer), box.count, part.dtype, part.buffer.scratch))

    def _name(self, buffer: Buffer) -> str:
        """As near the caller's name as it can be, since a worker's errors show it."""
        name = buffer.name
        while name in self._names:
            name = f"{name} ({len(self._names)})"
        self._names.add(name)
        return name

    def _command(self, command: Command) -> Command:
        fields = {name: self._moved(getattr(command, name)) for name in ("dst", *command.source_fields)}
        return replace(command, **fields)

    def _moved(self, source: Any) -> Any:
        if isinstance(source, Iota) and 0 not in source.size:
            return replace(source, offset=source.offset + self.iterations.start * source.step)
        if not isinstance(source, View):
            return source
        if piece := self._holder.get(source):
            view = in_packed(source, self.iterations, piece.box, piece.packed)
        else:  # it is empty, or no index can be in range
            view = replace(source, buffer=Buffer(self._name(source.buffer), 0, source.dtype, scratch=True))
        lookups = () if 0 in view.size else view.lookups
        return replace(view, lookups=tuple(replace(x, indices=self._moved(x.indices)) for x in lookups))

    def task(self, device: str) -> "Task":
        written = [x for x in self.pieces if x.part.role not in (Role.READ, Role.SCRATCH)]
        return Task(self.loop, device, {x.packed.name: x.part.fold for x in written})


class Task:
    """What a worker runs. Arrays travel as unsigned integers, since Dask does not know bfloat16."""

    def __init__(self, loop: Loop, device: str, written: Mapping[str, str | None]) -> None:
        self.loop, self.device, self.written = loop, device, written

    def __call__(self, given: Mapping[str, Array]) -> dict[str, Array] | Exception:
        """An error is returned, so that one raised means that the cluster lost the work."""
        try:
            executor = Executor(self.loop, self.device)
            arrays = {x.name: self._array(x, given.get(x.name)) for x in executor.program.arguments}
            executor(**arrays)
        except Exception as error:
            return error
        return {name: bits(arrays[name]) for name in self.written}

    def _array(self, buffer: Buffer, given: Array | None) -> Array:
        if given is not None:  # which a second try may need again, unchanged
            return (given.copy() if buffer.name in self.written else given).view(buffer.dtype)
        if fold := self.written[buffer.name]:
            return np.full(buffer.count, identity(fold, buffer.dtype))
        return np.empty(buffer.count, buffer.dtype)


def bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def identity(fold: str, dtype: DType) -> Array:
    if fold in ("minimum", "maximum"):
        if is_float(dtype) or dtype == BOOL:
            low, high = (False, True) if dtype == BOOL else (-np.inf, np.inf)
        else:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array(high if fold == "minimum" else low, dtype)
    return np.array(1 if fold == "multiply" else -0.0).astype(dtype)  # adding +0.0 would change -0.0
