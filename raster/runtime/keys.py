"""A call's key: everything about its arguments but the addresses of arrays and the values of scalars."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from raster.runtime.exact import exact_key, has_parts
from raster.runtime.kinds import is_array, kind_of_array, kind_of_type

Path = tuple[Any, ...]  # (0, 3) is args[0][3], and ("out",) is kwargs["out"]
PLAIN = (int, bool, str, type(None))


class Keys(dict[type, Callable[[Any], Hashable]]):
    """For each type of value, the function that gives its key. Those in `run_time` count by type alone."""

    def __init__(self, *run_time: type) -> None:
        super().__init__()
        self._run_time = run_time

    def of_value(self, value: Any) -> Hashable:
        return self[type(value)](value)

    def of_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        key = [self[type(value)](value) for value in args]
        if kwargs:
            key += kwargs
            key += [self[type(value)](value) for value in kwargs.values()]
        return tuple(key)

    def __missing__(self, cls: type) -> Callable[[Any], Hashable]:
        return self.setdefault(cls, self._reader_for(cls))

    def _reader_for(self, cls: type) -> Callable[[Any], Any]:
        if kind := kind_of_type(cls):
            return kind.key
        if issubclass(cls, self._run_time) and not issubclass(cls, str | bytes):
            return type
        if issubclass(cls, list | tuple):
            return lambda items: (cls, *[self[type(item)](item) for item in items])
        if issubclass(cls, dict):
            return lambda items: (cls, names_key(items), *[self[type(item)](item) for item in items.values()])
        if cls is slice:
            return lambda part: (cls, self.of_call((part.start, part.stop, part.step), {}))
        if cls in PLAIN:
            return lambda value: (cls, value)
        key = exact_key if has_parts(cls) else lambda value: (cls, value)
        return lambda value: found.key(value) if (found := kind_of_array(value)) else key(value)


def names_key(items: dict[Any, Any]) -> Hashable:
    return tuple([name if type(name) is str else exact_key(name) for name in items])


TRACED = Keys(float, np.generic)  # ints and bools are part of a trace
BUFFERS = Keys(int, float, np.generic)  # every scalar fills a buffer


def fetch(args: tuple[Any, ...], kwargs: dict[str, Any], path: Path) -> Any:
    value: Any = kwargs if isinstance(path[0], str) else args
    for part in path:
        value = value[part]
    return value


def array_paths(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Path]:
    """Where the call's arrays are, in order."""

    def walk(value: Any, path: Path) -> Iterator[Path]:
        if isinstance(value, dict | list | tuple):
            for part, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk(item, (*path, part))
        elif is_array(value):
            yield path

    yield from walk(args, ())
    yield from walk(kwargs, ())
