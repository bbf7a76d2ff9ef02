"""Programs that apply many ops to the same inputs, for the tests and for bench/accuracy.py."""

import numpy as np

import raster as rs
from raster.ir.dtypes import FLOAT64, widen
from raster.ir.ops import OPS, signature
from raster.ir.program import as_program

BATCH = 4000  # so few elements get one lane a thread, and many ops in one kernel then compile quickly


def ops_on(dtype):
    """Each op that takes the dtype, with its result's dtype."""
    found = {}
    for name, op in OPS.items():
        try:
            found[name] = signature(name, (dtype,) * op.arity, dtype)[1]
        except TypeError:
            continue
    return found


def op_program(ops, dtype, count=BATCH):
    a, b = (rs.Buffer(name, count, dtype).view() for name in "ab")
    outputs = {name: rs.Buffer(name, count, result).view() for name, result in ops.items()}
    return as_program(
        [rs.Unary(op, y, a) if OPS[op].arity == 1 else rs.Binary(op, y, a, b) for op, y in outputs.items()]
    )


def results(program, inputs, device):
    """What the program writes, called once for each buffer's worth of the inputs."""
    total, batch = max(map(len, inputs.values())), max(buffer.count for buffer in program.arguments)
    calls = -(-total // batch)
    arrays = {
        x.name: np.resize(inputs[x.name], (calls, x.count))
        if x.name in inputs
        else np.zeros((calls, x.count), x.dtype)
        for x in program.arguments
    }
    run = rs.Executor(program, device=device)
    for call in range(calls):
        run(**{name: array[call] for name, array in arrays.items()})
    return {name: array.ravel()[:total] for name, array in arrays.items() if name in program.written}


def flushed(x):
    with np.errstate(invalid="ignore"):
        tiny = np.abs(x.astype(FLOAT64)) < np.finfo(widen(x.dtype)).smallest_normal
        return np.where(tiny, np.copysign(np.zeros_like(x), x), x)
