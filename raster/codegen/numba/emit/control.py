"""Loops and variables. The Python body of each loop runs once, and the code that it emits repeats."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from raster.codegen.numba.emit.values import Value


def on_stack(builder: Any, kind: Any, count: int = 1) -> Any:
    """Room in the function's frame. LLVM keeps it in registers where it can."""
    entry = ir.IRBuilder()
    entry.position_at_start(builder.function.entry_basic_block)
    return entry.alloca(kind, count)


class Variable:
    def __init__(self, start: Value) -> None:
        self._start, self._cell = start, on_stack(start.builder, start.llvm.type)
        self.set(start)

    def get(self) -> Value:
        return self._start.made(self._start.builder.load(self._cell))

    def set(self, value: Value | int) -> None:
        self._start.builder.store(self._start.like(value).llvm, self._cell)


class Loop:
    """`with Loop(builder) as loop:` repeats its block until a `loop.only_while` in it fails."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self._top, self._after = builder.append_basic_block("loop"), builder.append_basic_block("after")

    def __enter__(self) -> "Loop":
        self._builder.branch(self._top)
        self._builder.position_at_end(self._top)
        return self

    def only_while(self, condition: Value) -> None:
        rest = self._builder.append_basic_block("body")
        self._builder.cbranch(condition.llvm, rest, self._after)
        self._builder.position_at_end(rest)

    def __exit__(self, *error: object) -> None:
        self._builder.branch(self._top).set_metadata("llvm.loop", _left_as_written(self._builder.module))
        self._builder.position_at_end(self._after)


def _left_as_written(module: Any) -> Any:
    """A loop's metadata. The schedule has chosen its vectors, and LLVM's own attempts only cost time."""
    hints = [
        module.add_metadata(["llvm.loop.unroll.disable"]),
        module.add_metadata(["llvm.loop.isvectorized", ir.IntType(32)(1)]),
    ]
    node = ir.MDValue(module, hints, name=str(len(module.metadata)))
    node.operands = (node, *node.operands)  # LLVM knows a loop's node by its reference to itself
    return node


def counted(start: Value, stop: Value | int, step: int = 1) -> Iterator[Value]:
    counter = Variable(start)
    with Loop(start.builder) as loop:
        i = counter.get()
        loop.only_while(i < stop)
        yield i
        counter.set(i + step)


@contextmanager
def when(condition: Value | None, likely: bool | None = None) -> Iterator[None]:
    """The block runs only where a scalar mask holds. None always holds."""
    if condition is None:
        yield
    else:
        with condition.builder.if_then(condition.llvm, likely):
            yield
