"""Recording many iterations of a loop's body into a command buffer, with no Python for each.

NumPy works out all their arguments at once, and chained iterators make the driver's calls.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from raster.codegen.kernel import ITERATION, PART, ZERO, Kernel, Word
from raster.devices.vulkan.api import Handle, lib
from raster.devices.vulkan.batches import BETWEEN_COMMANDS, TABLE_ALIGNMENT, Batch
from raster.devices.vulkan.pipelines import Dispatch


class LoopBody:
    """The dispatches of one iteration, each after a barrier."""

    def __init__(self, kernels: Sequence[Kernel], dispatches: Sequence[Dispatch]) -> None:
        self.entries = [
            (dispatch, part, np.array([_step(word) for word in kernel.words or (Word(ZERO),)], np.uint64))
            for kernel, dispatch in zip(kernels, dispatches, strict=True)
            for part in range(kernel.parts)
        ]
        each = [dispatch for dispatch, _, _ in self.entries]
        self.touched_bytes = sum(dispatch.touched_bytes for dispatch in each)
        self.table_bytes = sum(_padded(dispatch.table_bytes) for dispatch in each)
        self.reads = [span for dispatch in dispatches for span in dispatch.reads]
        self.writes = [span for dispatch in dispatches for span in dispatch.writes]

    def record(self, batch: Batch, layout: Handle, slots: list[int], iterations: range) -> None:
        commands, calls = repeat(batch.commands), list[Iterator[Any]]()
        slots = slots.copy()
        slots[ITERATION] = 0
        numbers = np.arange(iterations.start, iterations.stop, dtype=np.uint64)[:, None]
        for dispatch, slots[PART], steps in self.entries:
            words = np.frombuffer(dispatch.pack(slots), np.uint64) + numbers * steps
            if dispatch.table_bytes:
                width = _padded(dispatch.table_bytes)
                tables = np.pad(words, ((0, 0), (0, width // 8 - len(steps)))).tobytes()
                first = np.frombuffer(batch.add_table(tables), np.uint64)
                words = first + (numbers - numbers[0]) * np.uint64(width)
            size = 8 * words.shape[1]
            batch.pipelines.append(dispatch.pipeline)
            pushed = words.view(f"V{size}").ravel().tolist()
            for function, *constants in (
                (lib.vkCmdPipelineBarrier2, BETWEEN_COMMANDS.info),
                (lib.vkCmdBindPipeline, lib.VK_PIPELINE_BIND_POINT_COMPUTE, dispatch.pipeline.handle),
            ):
                calls.append(map(function, commands, *(repeat(x, len(iterations)) for x in constants)))
            stage = map(repeat, (layout, lib.VK_SHADER_STAGE_COMPUTE_BIT, 0, size))
            calls.append(map(lib.vkCmdPushConstants, commands, *stage, pushed))
            grid = (repeat(x, len(iterations)) for x in (dispatch.columns, dispatch.rows, 1))
            calls.append(map(lib.vkCmdDispatch, commands, *grid))
        deque(zip(*calls, strict=True), maxlen=0)


def _step(word: Word) -> int:
    return (word.step + (word.slot == ITERATION)) % 2**64


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % TABLE_ALIGNMENT
