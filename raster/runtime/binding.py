"""Which of a call's values feed which buffers, and what the call returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from raster.devices.registry import ANY_MANAGER, open_device
from raster.ir.dtypes import DType
from raster.runtime.arguments import choose_device
from raster.runtime.images import IMAGE
from raster.runtime.keys import Path, array_paths, fetch
from raster.runtime.kinds import TENSOR, Kind, describe
from raster.runtime.memory import allocated
from raster.runtime.operands import Operand, Shape

if TYPE_CHECKING:
    from raster.runtime.executor import Executor
    from raster.runtime.runner import Observer

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(eq=False, repr=False)
class Span:
    """All the memory that the array at `path` lies in, gaps included, as a flat array."""

    path: Path
    start: int  # in bytes from the array's element 0
    count: int

    def of(self, array: Any) -> Operand:
        whole = describe(array, _label(self.path))
        return whole._replace(
            address=whole.address + self.start, shape=(self.count,), strides=(whole.dtype.itemsize,)
        )


# Where a buffer's value is in a call, or a function that computes its scalar.
Input = Path | Span | Callable[[Args, Kwargs], Any]


class Recipe(NamedTuple):
    """What calls with one key do."""

    executor: Executor
    inputs: Mapping[str, Input]
    # The buffers that each call allocates: dense, uninitialised, and of the caller's kind.
    results: Mapping[str, tuple[Shape, DType]] = MappingProxyType({})
    # Makes the return value from the results. None: return the only one, if there is one.
    finish: Callable[[Args, Kwargs, tuple[Any, ...]], Any] | None = None


class Binding:
    """A recipe, with the device and the kind of result that its key implies. It keeps none of the arrays."""

    def __init__(self, recipe: Recipe, args: Args, kwargs: Kwargs) -> None:
        from raster.runtime.runner import is_borrowed  # slow to import; opening a device does it

        self.recipe, self.runner = recipe, recipe.executor._runner
        paths = list(array_paths(args, kwargs))
        arrays = [(_label(path), describe(fetch(args, kwargs, path), _label(path))) for path in paths]
        self.device = choose_device(self.runner.device, [*arrays, *self.runner.operands_of_constants()])
        self.constants = self.runner.constants_on(self.device)
        self.kind: Kind = TENSOR
        self.like: Path | None = None
        self.result_device, self.waits = self.device, False
        if arrays:
            ranks = [
                (operand.on_host, operand.on_host and operand.kind is not TENSOR) for _, operand in arrays
            ]
            first = ranks.index(min(ranks))
            like = arrays[first][1]
            self.kind, self.like, self.result_device = like.kind or TENSOR, paths[first], like.device
            self.waits = is_borrowed(like)
            if like.device == ANY_MANAGER:
                self.result_device = self.device
            if any(operand.image for _, operand in arrays):
                self.kind = IMAGE
        self.allocators = [
            self.kind.allocator(shape, dtype, self.result_device) for shape, dtype in recipe.results.values()
        ]

    def gather(self, args: Args, kwargs: Kwargs, results: Args) -> list[Operand]:
        """The program's operands, checked."""
        values = {**self.constants, **dict(zip(self.recipe.results, results, strict=True))}
        for buffer in self.runner.program.arguments:
            if buffer.name not in values:
                values[buffer.name] = _supplied(self.recipe.inputs[buffer.name], args, kwargs)
        return self.runner.operands(values)

    def allocate(self) -> Args:
        return tuple([allocated(self.kind, self.result_device, allocate) for allocate in self.allocators])

    def run(self, args: Args, kwargs: Kwargs, observe: Observer | None = None) -> Any:
        open_device(self.device)  # refuses after fork, before an allocator calls the driver
        results = self.allocate()
        operands = self.gather(args, kwargs, results)
        self.runner.run(self.device, operands, self.recipe.results, self.waits, observe)
        return self.finish(args, kwargs, results)

    def finish(self, args: Args, kwargs: Kwargs, results: Args) -> Any:
        if self.like is not None:
            like = fetch(args, kwargs, self.like)
            results = tuple(self.kind.adopt(result, like) for result in results)
        if self.recipe.finish is not None:
            return self.recipe.finish(args, kwargs, results)
        return results[0] if results else None


def _supplied(source: Input, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(source, Span):
        return source.of(fetch(args, kwargs, source.path))
    return source(args, kwargs) if callable(source) else fetch(args, kwargs, source)


def _label(path: Path) -> str:
    return f"argument {path[0]!r}" + "".join(f"[{part!r}]" for part in path[1:])
