"""How the reference checks `unique` and `parallel`: it looks for clashes among all elements touched."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raster.errors import RasterValueError
from raster.ir.ops import FOLDS
from raster.ir.views import Buffer

Array = NDArray[Any]

ACTIONS = ("read", "write", *FOLDS)
READ, WRITE = 0, 1


class Touch(NamedTuple):
    """Elements that one command touched in one iteration."""

    buffer: Buffer
    elements: Array
    iteration: int
    action: int  # an index into ACTIONS


def check_unique(writes: list[Touch], where: str) -> None:
    """Rule 2, given all that one command wrote."""
    elements, counts = np.unique(np.concatenate([write.elements for write in writes]), return_counts=True)
    if (counts > 1).any():
        k = np.argmax(counts > 1)
        raise RasterValueError(
            f"{where}: unique=True promises that no destination repeats, "
            f"but element {elements[k]} of {writes[0].buffer.name!r} is written {counts[k]} times"
        )


def check_parallel(touches: list[Touch], arrays: Mapping[str, Array], where: str) -> None:
    """Rule 3, given all that a loop touched, in order."""
    if not any(len(touch.elements) for touch in touches):
        return
    cell, touch, element = _cells(touches, arrays)
    order = np.argsort(cell, kind="stable")  # each cell's history, oldest first
    cell, touch, element = cell[order], touch[order], element[order]
    facts = np.array([(t.iteration, t.action, t.buffer.scratch) for t in touches])
    iteration, action, scratch = facts[touch].T

    new_cell = np.r_[True, cell[1:] != cell[:-1]]
    new_iteration = new_cell | np.r_[True, iteration[1:] != iteration[:-1]]
    starts = np.flatnonzero(new_cell)
    lowest, highest = np.minimum.reduceat(action, starts), np.maximum.reduceat(action, starts)
    shared = np.logical_or.reduceat(new_iteration & ~new_cell, starts)
    only_folded = (lowest == highest) & (lowest > WRITE)
    private = np.logical_and.reduceat((scratch == 1) & ((action == WRITE) | ~new_iteration), starts)
    broken = shared & (highest != READ) & ~only_folded & ~private
    if broken.any():
        history = cell == cell[starts[np.argmax(broken)]]
        clash = _describe([touches[k] for k in touch[history]], element[history])
        raise RasterValueError(f"{where}: parallel=True promises independent iterations, but {clash}")


def _cells(touches: list[Touch], arrays: Mapping[str, Array]) -> tuple[Array, Array, Array]:
    """The memory under every touched element, in cells so small that aliases of any dtype share whole ones.

    Returns each cell's address, the number of its Touch and its element.
    """
    names = {name: k for k, name in enumerate(dict.fromkeys(touch.buffer.name for touch in touches))}
    touch = np.repeat(np.arange(len(touches)), [len(t.elements) for t in touches])
    element = np.concatenate([t.elements for t in touches])
    owner = np.array([names[t.buffer.name] for t in touches])[touch]
    address, width = np.zeros_like(element), np.zeros_like(element)
    for name, k in names.items():
        array, mine = arrays[name], owner == k
        if mine.any():
            coordinates = np.unravel_index(element[mine], array.shape)
            address[mine] = array.ctypes.data + np.dot(array.strides, coordinates)
            width[mine] = array.itemsize
    grain = np.gcd(np.gcd.reduce(address), np.gcd.reduce(width))
    entry, part = np.nonzero(np.arange(width.max() // grain) < (width // grain)[:, None])
    return address[entry] + part * grain, touch[entry], element[entry]


def _describe(history: list[Touch], elements: Array) -> str:
    """Two touches of one cell, from different iterations, of which at least one changes it."""

    def says(k: int) -> str:
        buffer, _, iteration, action = history[k]
        verb = f"accumulates ({ACTIONS[action]}) into" if action > WRITE else f"{ACTIONS[action]}s"
        return f"iteration {iteration} {verb} element {elements[k]} of {buffer.name!r}"

    change = next(k for k, touch in enumerate(history) if touch.action != READ)
    others = [k for k, touch in enumerate(history) if touch.iteration != history[change].iteration]
    other = next((k for k in others if history[k].action != history[change].action), others[0])
    alias = ", the same memory" if history[change].buffer != history[other].buffer else ""
    return f"{says(min(change, other))} and {says(max(change, other))}{alias}"
