"""From what a traced function returned to output buffers, and to what each call returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raster.ir.checks import Shape, brief
from raster.ir.custom import with_views
from raster.ir.dtypes import DType
from raster.ir.program import Loop, Program, Step
from raster.ir.views import Buffer, View
from raster.notation.arguments import is_plain
from raster.notation.compute import as_array, cast
from raster.notation.numbers import Number
from raster.notation.trace import Trace
from raster.notation.traced import Traced, Unknown
from raster.notation.trees import builder_of, items_of, nodes
from raster.runtime.binding import Args, Kwargs, Span
from raster.runtime.keys import Path, fetch
from raster.runtime.kinds import is_array
from raster.runtime.views import view_of

# From the call's arguments and its freshly allocated results to one part of its return value.
Getter = Callable[[Args, Kwargs, tuple[Any, ...]], Any]


class Results:
    """A temporary that is returned becomes an output buffer, so nothing is copied to get it out."""

    def __init__(self, trace: Trace, returned: Any, arguments: Any) -> None:
        self.trace = trace
        self.allocated: dict[str, tuple[Shape, DType]] = {}
        self._outputs: dict[Buffer, Buffer] = {}
        self._places: dict[Buffer, int] = {}  # of those temporaries, among the call's results
        self._arguments = {id(value): path for path, value in nodes(arguments) if isinstance(value, Traced)}
        leaves = {id(value): value for _, value in nodes(returned) if items_of(value) is None}
        self._users = Counter(x.view.buffer for x in leaves.values() if isinstance(x, Traced))
        getters = [self._getter(value) for value in leaves.values()]
        assemble = _assembler(returned, {key: k for k, key in enumerate(leaves)})
        self.finish: Getter | None = lambda args, kwargs, results: assemble(
            [get(args, kwargs, results) for get in getters]
        )
        if returned is None or (items_of(returned) is None and getters[0] is _first):
            self.finish = None  # what the runtime does by itself, and fastest

    def program(self) -> Program:
        return Program(map(self._renamed, self.trace.steps) if self._outputs else self.trace.steps)

    def _renamed(self, step: Step) -> Step:
        if isinstance(step, Loop):
            limit = step.limit and self._moved(step.limit)
            return replace(
                step, commands=tuple(with_views(x, self._moved) for x in step.commands), limit=limit
            )
        return with_views(step, self._moved)

    def _moved(self, view: View) -> View:
        if view.buffer not in self._outputs and not view.lookups:
            return view
        lookups = tuple(replace(x, indices=self._moved(x.indices)) for x in view.lookups)
        return replace(view, buffer=self._outputs.get(view.buffer, view.buffer), lookups=lookups)

    def _getter(self, value: Any) -> Getter:
        if isinstance(value, Number):
            value.check()
            evaluate = value.evaluator()
            return lambda args, kwargs, results: evaluate(args, kwargs)
        if not isinstance(value, Unknown) and not is_array(value):
            if not is_plain(value) or callable(value):
                raise self.trace.refuse(
                    f"the function returns {brief(value)}; return arrays, numbers, strings and None, "
                    "in lists, tuples and dicts"
                )
            return lambda args, kwargs, results: value
        array = as_array(value)
        if id(array) in self._arguments:
            path = self._arguments[id(array)]
            return lambda args, kwargs, results: fetch(args, kwargs, path)
        if not self._can_be_view(array):
            array = cast(array, array.dtype)
        return self._of_temporary(array) if array.view.buffer.scratch else self._of_argument(array)

    def _can_be_view(self, array: Traced) -> bool:
        view = array.view
        if view.lookups:
            return False
        if view.buffer.name in self.trace.layouts:
            strides, offset = self.trace.layouts[view.buffer.name].place(view)
            return not any(n % array.dtype.itemsize for n in (*strides, offset))
        if not view.buffer.scratch:
            return False
        # A copy fuses with the one command before it, which then computes only what is returned,
        # in an order that every framework can hold.
        awkward = array.size < view.buffer.count or min(view.strides, default=0) < 0
        return not (awkward and self._users[view.buffer] == 1 and self.trace.writes[view.buffer.name] == 1)

    def _of_argument(self, array: Traced) -> Getter:
        name = array.view.buffer.name
        source: Any = self.trace.inputs[name]
        path: Path = source.path if isinstance(source, Span) else source
        strides, offset = self.trace.layouts[name].place(array.view)
        size = array.dtype.itemsize
        part = _part(array, tuple(stride // size for stride in strides), offset // size)
        return lambda args, kwargs, results: part(fetch(args, kwargs, path))

    def _of_temporary(self, array: Traced) -> Getter:
        view, buffer = array.view, array.view.buffer
        whole = array.size == buffer.count and not array.read_only and _is_dense(view)
        k = self._places.setdefault(buffer, len(self._places))
        if buffer in self._outputs:
            whole = False  # another array may have been made for it, with another shape
        else:
            self._outputs[buffer] = output = self.trace.buffer("result", buffer.count, buffer.dtype)
            # Its shape decides whether it can be an image, and a view counts in C order whatever that is.
            shape = array.shape if array.size == buffer.count else (buffer.count,)
            self.allocated[output.name] = shape, buffer.dtype
        if whole:
            return (lambda args, kwargs, results: results[k]) if k else _first
        part = _part(array, view.strides, view.offset if array.size else 0)
        return lambda args, kwargs, results: part(results[k])


def _first(args: Args, kwargs: Kwargs, results: tuple[Any, ...]) -> Any:
    return results[0]


def _is_dense(view: View) -> bool:
    axes = zip(view.size, view.strides, view.buffer.view(view.size).strides, strict=True)
    return 0 in view.size or all(size == 1 or stride == dense for size, stride, dense in axes)


def _part(array: Traced, strides: Shape, offset: int) -> Callable[[Any], Any]:
    shape, read_only = array.shape, array.read_only
    return lambda whole: view_of(whole, shape, strides, offset, read_only)


def _assembler(tree: Any, places: dict[int, int]) -> Callable[[list[Any]], Any]:
    """A function that builds the tree afresh from its distinct leaves."""
    items = items_of(tree)
    if items is None:
        place = places[id(tree)]
        return lambda leaves: leaves[place]
    build, parts = builder_of(tree), [_assembler(child, places) for _, child in items]
    return lambda leaves: build([part(leaves) for part in parts])
