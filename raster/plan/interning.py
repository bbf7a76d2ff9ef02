"""Objects that exist once for each value, so that they hash and compare by identity."""

import os
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_adding = Lock()


class Interned(type):
    """A metaclass. Calling the class with equal positional arguments gives one object, in every thread."""

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        found = _instances.get(key)
        if found is not None:
            return found
        made = super().__call__(*fields)
        with _adding:  # another thread may have made the same one meanwhile
            return _instances.setdefault(key, made)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_adding.acquire, after_in_parent=_adding.release, after_in_child=_adding.release
    )
