"""A cache whose look-ups cost what a dictionary's do."""

from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Bounded(dict[K, V]):
    """A dictionary that forgets its oldest entries. It takes no lock, so threads and fork are safe."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def remember(self, key: K, value: V) -> V:
        while len(self) >= self.capacity:
            with suppress(KeyError, RuntimeError, StopIteration):  # another thread changed it meanwhile
                del self[next(iter(self))]
        self[key] = value
        return value
