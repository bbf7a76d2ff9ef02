"""Whether the rules allow a program only one result, so that a device can be compared exactly."""

import numpy as np
from harness import Guarded

import raster as rs
from raster import reference
from raster.ir.dtypes import is_float, promote


class Unpredictable(Exception):
    """The rules allow more than one result."""


class Trial(reference._Interpreter):
    """The reference, watching for anything on which a device may differ from it."""

    def __init__(self, memory, defined, number):
        super().__init__(memory, [], number)
        self.defined = defined  # a mask for each scratch buffer
        self.writers = {name: np.full(len(mask), -1) for name, mask in defined.items()}  # -2: several
        self.doublings = 0.0

    def run(self, step):
        super().run(step)
        if isinstance(step, rs.Loop) and step.parallel:
            for name, writers in self.writers.items():
                self.defined[name][writers == -2] = False

    def note(self, buffer, elements, action):
        if buffer.scratch:
            defined, writers = self.defined[buffer.name], self.writers[buffer.name]
            if reference.ACTIONS[action] == "write":
                defined[elements] = True
                alone = np.isin(writers[elements], (-1, self.iteration))
                writers[elements] = np.where(alone, self.iteration, -2)
            elif not defined[elements].all():
                raise Unpredictable
        return super().note(buffer, elements, action)

    def write(self, view, values, accumulate):
        super().write(view, values, accumulate)
        # A fold of integers may be in floats too: uint64 and int8 give float64.
        folded = promote(values.dtype, view.dtype) if accumulate else view.dtype
        if is_float(values.dtype) or is_float(folded):
            stored = self.memory[view.buffer.name].flat[self.locate(view, view.size)[0]]
            for numbers in values, stored:
                wide = numbers.astype(np.float64)
                if not np.all((abs(wide) < (256 if numbers.itemsize == 2 else 2048)) & (wide % 1 == 0)):
                    raise Unpredictable
            if accumulate == "multiply":  # in another order, a product could overflow before it meets a zero
                self.doublings += np.log2(np.maximum(abs(values.astype(np.float64)), 1)).sum()
                if self.doublings > 100:
                    raise Unpredictable


def try_out(steps, arrays):
    program = rs.Program(steps)
    copies = Guarded({buffer.name: arrays[buffer.name] for buffer in program.arguments}).arrays
    memory = {buffer.name: reference._array_for(buffer, copies) for buffer in program.buffers}
    defined = {buffer.name: np.zeros(buffer.count, bool) for buffer in program.buffers if buffer.scratch}
    with np.errstate(all="ignore"):
        for number, step in enumerate(steps):
            Trial(memory, defined, number).run(step)
