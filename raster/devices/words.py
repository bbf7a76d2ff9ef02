"""The arguments of many dispatches, worked out together by NumPy."""

from array import array
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from raster.codegen.kernel import ITERATION, PART, ZERO, Kernel, Word
from raster.devices.stages import Stage


def padded_words(kernel: Kernel, multiple: int = 1) -> tuple[Word, ...]:
    """At least one."""
    words = kernel.words or (Word(ZERO),)
    return words + (Word(ZERO),) * (-len(words) % multiple)


class Words:
    """Those of every dispatch of the stages, one after another."""

    def __init__(
        self, stages: Sequence[Stage], words_of: Callable[[Kernel], Sequence[Word]] = padded_words
    ) -> None:
        columns, lengths = [], [0]
        for kernels, count in stages:
            body = [(words_of(kernel), part) for kernel in kernels for part in range(kernel.parts)]
            rows = [_terms(word, part) for words, part in body for word in words]
            tiled = np.tile(np.array(rows, np.uint64).reshape(-1, 3), (count, 1))
            tiled[:, 1] += tiled[:, 2] * np.arange(count, dtype=np.uint64).repeat(len(rows))
            columns.append(tiled)
            lengths += [len(words) for words, _ in body] * count
        slots, self._adds, self._steps = np.concatenate(columns).T.copy()
        self.slots = slots.view(np.int64)
        self.starts = np.cumsum(lengths)[:-1]  # of each dispatch's words

    def values(self, slots: list[int]) -> NDArray[np.uint64]:
        """Words that count their slot from the end are left for the device to fill in."""
        values = np.frombuffer(array("Q", slots), np.uint64).take(self.slots, mode="clip")
        values += self._adds
        if slots[ITERATION]:
            values += self._steps * np.uint64(slots[ITERATION])
        return values


def _terms(word: Word, part: int) -> tuple[int, int, int]:
    slot = ZERO if word.slot in (PART, ITERATION) else word.slot
    add, step = word.add + part * (word.slot == PART), word.step + (word.slot == ITERATION)
    return slot % 2**64, add % 2**64, step % 2**64
