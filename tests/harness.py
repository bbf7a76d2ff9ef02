"""`check` runs a program on a device, inside guard zones, and compares all that memory with the reference."""

import os
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

import raster as rs
from raster import reference
from raster.ir.command_base import kind_of
from raster.ir.dtypes import is_float, promote
from raster.ir.program import as_program, commands_of

FULL = os.environ.get("RASTER_TEST_FULL") == "1"
GUARD = 256  # bytes on either side of each array
GUARD_BYTE = 0xA5

# For float arithmetic: abs(got - expected) <= tolerance * (1 + abs(expected)).
TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-12}


def check(program, arrays, device, *, tolerance=None, choice=0, **options):
    """Assert that `device` agrees with the reference. Returns what it left in the arrays, as copies.

    `arrays` may be strided and may alias; they are not changed. On a GPU the program runs twice: on host
    arrays, and on device memory that starts off a 16-byte boundary. If the reference raises IndexError the
    device must too, having made the same writes.

    Integers, and programs that only copy, must match bit for bit. Float arithmetic is allowed `tolerance`,
    by default that of its narrowest dtype. `choice` forces a schedule; `options` go to the Executor.
    """
    from raster.runtime.prepared import forced_choice

    program = as_program(program)
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    expected = Guarded(arrays)
    expects_fault = raises_index_error(lambda: reference.run(program, expected.arrays))
    tolerance = default_tolerance(program) if tolerance is None else tolerance

    with forced_choice(choice) if choice else nullcontext():
        executor = rs.Executor(program, device=device, **options)
        for run in [_on_host] if device in ("reference", "cpu") else [_on_host, _on_device]:
            got = Guarded(arrays)
            faulted = run(executor, got, device)
            label = f"{device}, {run.__name__.strip('_').replace('_', ' ')}"
            assert faulted == expects_fault, f"{label}: IndexError is {faulted}, expected {expects_fault}"
            compare(got, expected, program.written, tolerance, label)
    return {name: array.copy() for name, array in got.arrays.items()}


def default_tolerance(program):
    """None where nothing but bits may be compared, 0 where floats are only cast."""
    rounded, casts = set(), False
    for command in (command for step in program.steps for command in commands_of(step)):
        moves = isinstance(command, rs.Region | rs.Select) and not command.accumulate
        kinds = list(map(kind_of, command.sources[isinstance(command, rs.Select) :]))
        if moves:
            casts |= any(isinstance(kind, np.dtype) and kind != command.dst.dtype for kind in kinds)
        else:
            working = promote(*kinds)
            rounded |= {command.dst.dtype, working if is_float(working) else np.dtype("float32")}
    return max((TOLERANCE.get(dtype.name, 0) for dtype in rounded), default=0 if casts else None)


def assert_matches(got, expected, tolerance=None, label=""):
    """Bit for bit; or, for floats with a tolerance (0 too), by value, where any NaN matches any other."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), label
    got, expected = got.ravel(), expected.ravel()
    same = got.view(f"u{got.itemsize}") == expected.view(f"u{got.itemsize}")
    if tolerance is not None and is_float(got.dtype) and not same.all():
        with np.errstate(all="ignore"):
            x, y = got.astype(np.float64), expected.astype(np.float64)
            same |= np.isclose(x, y, rtol=tolerance, atol=tolerance, equal_nan=True)
    wrong = np.flatnonzero(~same)
    if len(wrong):
        first = wrong[:8]
        raise AssertionError(
            f"{label}: {len(wrong)} of {got.size} elements differ, first at {first.tolist()}:\n"
            f"     got {got[first].tolist()}\nexpected {expected[first].tolist()}"
        )


class Spot(NamedTuple):
    block: int
    start: int  # the byte of element 0


class Guarded:
    """A copy of some arrays, with their strides, aliasing and alignment, between guard zones."""

    def __init__(self, arrays):
        self.blocks, self.spots, self.arrays = [], {}, {}
        for low, high, names in _overlapping(arrays):
            lead = GUARD + low % 16
            block = _aligned_bytes(lead + high - low + GUARD)
            for name in names:
                array = arrays[name]
                self.spots[name] = Spot(len(self.blocks), lead + array.ctypes.data - low)
                self.arrays[name] = self.like(array, block, self.spots[name].start)
                self.arrays[name][...] = array
            self.blocks.append(block)

    @staticmethod
    def like(array, block, start):
        return np.ndarray(array.shape, array.dtype, block, start, array.strides if array.size else None)


def _aligned_bytes(count):
    raw = np.full(count + 64, GUARD_BYTE, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:count]


def _overlapping(arrays):
    """(low, high, names) for each run of overlapping byte ranges, in an order that needs no addresses."""
    bounds = {name: byte_bounds(x) if x.size else (x.ctypes.data,) * 2 for name, x in arrays.items()}
    groups = []
    for name in sorted(bounds, key=bounds.get):
        low, high = bounds[name]
        if groups and low < groups[-1][1]:
            first, last, names = groups.pop()
            groups.append((first, max(last, high), [*names, name]))
        else:
            groups.append((low, high, [name]))
    return sorted(groups, key=lambda group: min(group[2]))


def raises_index_error(call):
    try:
        call()
    except IndexError as error:
        if not isinstance(error, rs.RasterError):
            raise
        return True
    return False


def _call(executor, arrays):
    return raises_index_error(lambda: (executor(**arrays), rs.synchronize()))


def _on_host(executor, memory, device):
    return _call(executor, memory.arrays)


def _on_device(executor, memory, device):
    from raster.runtime.arrays import DeviceArray

    uploads, shifts, tensors = [], [], {}
    for k, block in enumerate(memory.blocks):
        # Moving a block by its widest element keeps every element aligned, but no vector of them.
        shifts.append(max(memory.arrays[name].itemsize for name, s in memory.spots.items() if s.block == k))
        uploads.append(rs.to_device(np.concatenate([block[: shifts[k]], block]), device))
    for name, (k, start) in memory.spots.items():
        array, upload = memory.arrays[name], uploads[k]
        strides = tuple(stride // array.itemsize for stride in array.strides)
        address = upload.address + shifts[k] + start
        tensors[name] = DeviceArray.public(upload.device, upload, address, array.shape, strides, array.dtype)
    faulted = _call(executor, tensors)
    for block, upload, shift in zip(memory.blocks, uploads, shifts, strict=True):
        block[...] = upload.numpy()[shift:]
    return faulted


def compare(got, expected, written, tolerance, label):
    blocks = [block.copy() for block in got.blocks]
    for name in written & set(got.arrays):
        array, (k, start) = expected.arrays[name], got.spots[name]
        assert_matches(got.arrays[name], array, tolerance, f"{label}, buffer {name!r}")
        Guarded.like(array, blocks[k], start)[...] = array
    for k, (block, wanted) in enumerate(zip(blocks, expected.blocks, strict=True)):
        names = [name for name, spot in got.spots.items() if spot.block == k]
        assert_matches(block, wanted, None, f"{label}, bytes in or around {names} that must not change")
