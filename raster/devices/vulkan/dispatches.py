"""All that can be worked out about a dispatch before it is called."""

import struct
from collections.abc import Callable, Sequence

from raster.codegen.kernel import ITERATION, ZERO, Kernel, Word
from raster.devices.vulkan.descriptors import uses_images
from raster.devices.vulkan.pipelines import PUSH_BYTES, Pipeline
from raster.errors import UnsupportedError


class Dispatch:
    """A kernel, ready to be recorded."""

    def __init__(self, kernel: Kernel, pipeline: Pipeline, max_groups: tuple[int, int]) -> None:
        words = kernel.words or (Word(ZERO),)  # Vulkan cannot push nothing
        self.pipeline = pipeline
        self.uses_images = uses_images(kernel)
        self.pack = word_packer(words)
        self.table_bytes = 8 * len(words) if 8 * len(words) > PUSH_BYTES else 0
        self.columns, self.rows = fold_groups(kernel.groups, *max_groups)
        self.reads = [(slot, low, high) for slot, low, high in kernel.reads if low < high]
        self.writes = [(slot, low, high) for slot, low, high in kernel.writes if low < high]
        self.touched_bytes = sum(high - low for _, low, high in self.reads + self.writes)


def fold_groups(groups: int, max_columns: int, max_rows: int) -> tuple[int, int]:
    """A grid of at least `groups` workgroups, with less than one to spare in each row."""
    rows = -(-groups // max_columns)
    if rows > max_rows:
        raise UnsupportedError(
            f"a launch of {groups} workgroups is beyond this Vulkan device's {max_columns} x {max_rows}"
        )
    return -(-groups // rows), rows


def word_packer(words: Sequence[Word]) -> Callable[[list[int]], bytes]:
    """From a call's slots to the kernel's arguments. One compiled expression is far quicker than a loop."""
    arguments = ", ".join(map(_word_expression, words))
    return eval(f"lambda slots: pack({arguments})", {"pack": struct.Struct(f"={len(words)}Q").pack})


def _word_expression(word: Word) -> str:
    terms = [f"slots[{word.slot:d}]"] if word.slot != ZERO else []
    if word.add or not terms:
        terms.append(f"{word.add:d}")
    if word.step:
        terms.append(f"{word.step:d} * slots[{ITERATION}]")
    return f"({' + '.join(terms)}) & {2**64 - 1}"
