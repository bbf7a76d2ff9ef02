"""A call's key: everything about its arguments but the addresses of arrays and the values of floats."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from raster.runtime.kinds import is_array, kind_of, kind_of_array

Path = tuple[Any, ...]  # (0, 3) is args[0][3], and ("out",) is kwargs["out"]


class _Readers(dict[type, Callable[[Any], Hashable]]):
    def __missing__(self, cls: type) -> Callable[[Any], Hashable]:
        return self.setdefault(cls, _reader_for(cls))


_readers = _Readers()


def call_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    key = [_readers[type(value)](value) for value in args]
    if kwargs:
        key += kwargs
        key += [_readers[type(value)](value) for value in kwargs.values()]
    return tuple(key)


def _reader_for(cls: type) -> Callable[[Any], Hashable]:
    if kind := kind_of(cls):
        return kind.key
    if issubclass(cls, float | np.generic) and not issubclass(cls, str | bytes):
        return type
    if issubclass(cls, list | tuple):
        return lambda items: (cls, *[_readers[type(item)](item) for item in items])
    if issubclass(cls, dict):
        return lambda items: (cls, *[(type(k), k, _readers[type(v)](v)) for k, v in items.items()])
    if cls is slice:
        return lambda part: (cls, call_key((part.start, part.stop, part.step), {}))
    if cls in (int, bool, str, type(None)):
        return lambda value: (cls, value)
    return lambda value: kind.key(value) if (kind := kind_of_array(value)) else (cls, value)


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
