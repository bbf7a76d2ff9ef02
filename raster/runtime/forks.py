"""A forked child inherits locks without the threads that held them, and must not wait for those."""

import os
import sys
import threading
from functools import cached_property
from weakref import WeakSet


class Guard:
    """Its `lock` is reentrant, and free in a forked child."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _guards.add(self)


_guards: WeakSet[Guard] = WeakSet()


def _free_locks() -> None:
    for guard in _guards:
        guard.lock = threading.RLock()
    if sys.version_info < (3, 12):
        _free_cached_properties()


def _free_cached_properties() -> None:
    """Python 3.11 computes each under a lock that all instances share, and planning is one of them."""
    modules = [module for name, module in sys.modules.items() if name.startswith("raster.")]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    for attribute in (x for each in classes for x in vars(each).values()):
        if isinstance(attribute, cached_property):
            vars(attribute)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)
