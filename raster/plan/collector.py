"""Planning and importing make many lasting objects, which Python's cycle collector would scan in vain."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    global _paused
    if not gc.isenabled():  # by the user or by another thread, who will start it again
        yield
        return
    try:
        _paused = True
        gc.disable()
        yield
    finally:
        gc.enable()
        _paused = False


def _resume_in_child() -> None:
    """The thread that paused it is not there to do it."""
    global _paused
    if _paused:
        gc.enable()
        _paused = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
