"""Nested loops as text, where each statement goes in the outermost loop that can hold it."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

Axes = frozenset[int]


@dataclass
class _Scope:
    axes: Axes  # whose coordinates are known here
    lines: list[str] = field(default_factory=list)
    names: dict[Hashable, str] = field(default_factory=dict)


class Scopes:
    """The body of one function."""

    def __init__(self) -> None:
        self._open = [_Scope(frozenset())]
        self._numbers = count()

    @property
    def axes(self) -> Axes:
        return self._open[-1].axes

    @contextmanager
    def nested(self, header: str, axes: Iterable[int] = ()) -> Iterator[None]:
        """A block. It joins its parent only as it closes, so after whatever was hoisted out of it."""
        self._open.append(_Scope(self.axes.union(axes)))
        yield
        lines = self._open.pop().lines
        self._open[-1].lines += [f"{header}:", *(f"    {line}" for line in lines)]

    def add(self, line: str, axes: Axes | None = None) -> None:
        """A statement that depends on these axes (None: it stays in the innermost block)."""
        self._holding(axes).lines.append(line)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def define(self, prefix: str, text: str, axes: Axes | None = frozenset(), key: Hashable = None) -> str:
        """Assign `text` to a new name, by which `find(key)` knows it while its block is open."""
        name, scope = self.fresh(prefix), self._holding(axes)
        scope.lines.append(f"{name} = {text}")
        if key is not None:
            scope.names[key] = name
        return name

    def find(self, key: Hashable) -> str | None:
        return next((scope.names[key] for scope in self._open if key in scope.names), None)

    def text(self) -> str:
        return "".join(f"    {line}\n" for line in self._open[0].lines)

    def _holding(self, axes: Axes | None) -> _Scope:
        """The first loop that knows the axes, or the last condition directly inside it."""
        known = self.axes if axes is None else next(s.axes for s in self._open if axes <= s.axes)
        return next(scope for scope in reversed(self._open) if scope.axes == known)
