"""Planning makes many objects that live until it ends, which Python's cycle collector would scan in vain."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():  # by the user or by another thread, who will start it again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
