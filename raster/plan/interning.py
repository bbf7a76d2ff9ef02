"""Objects that exist once for each value, so that they hash and compare by identity."""

from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from typing import Any
from weakref import ref

Key = tuple[Any, ...]


class _Entry(ref[Any]):
    __slots__ = ("key",)
    key: Key


# A WeakValueDictionary would take a fifth of the planner's time. Each change to this is one atomic call.
_instances: dict[Key, _Entry] = {}


def _forget(entry: _Entry, instances: Any = _instances, remove: Any = _remove_dead_weakref) -> None:
    """The defaults outlive this module's globals at exit."""
    remove(instances, entry.key)


class Interned(type):
    """A metaclass. Calling the class with equal positional arguments gives one object, in every thread."""

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        entry = _instances.get(key)
        if entry is not None and (found := entry()) is not None:
            return found
        made = super().__call__(*fields)
        new = _Entry(made, _forget)
        new.key = key
        while (entry := _instances.setdefault(key, new)) is not new:
            if (found := entry()) is not None:  # another thread made the same one meanwhile
                return found
            _forget(entry)
        return made
