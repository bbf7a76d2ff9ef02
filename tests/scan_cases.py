"""Loops that should become scans. Values are small whole numbers, which floats add exactly in any order."""

from math import prod

import numpy as np

import raster as rs
from raster.ir.dtypes import is_float, widen


def view(name, shape, dtype, scratch=False):
    return rs.Buffer(name, prod(shape), dtype, scratch).view(shape)


def rows(whole, axis, first=0, backwards=False):
    """Row `first + i` along the axis in iteration i, counted from the end if `backwards`."""
    stride, sign = whole.strides[axis], -1 if backwards else 1
    offset = whole.offset + stride * (whole.size[axis] - 1 - first if backwards else first)
    size, strides = (x[:axis] + x[axis + 1 :] for x in (whole.size, whole.strides))
    return rs.View(whole.buffer, size, strides, offset=offset, step=sign * stride)


def state(name, shape, axis, dtype, scratch=False):
    return view(name, shape[:axis] + shape[axis + 1 :], dtype, scratch)


def running(shape, axis, dtype="float32", op="add", backwards=False, exclusive=False, into=None):
    """The state is an argument, so its first and last values count too."""
    x, y = (rows(view(*v), axis, 0, backwards) for v in (("x", shape, dtype), ("y", shape, into or dtype)))
    h = state("h", shape, axis, widen(np.dtype(dtype)) if is_float(np.dtype(dtype)) else into or dtype)
    commands = [rs.Region(h, x, accumulate=op), rs.Region(y, h)]
    return rs.Loop(shape[axis], commands[:: -1 if exclusive else 1])


def from_previous_row(shape, axis, dtype="int32", op="add", backwards=False, in_place=False):
    y = view("y", shape, dtype)
    term = rows(y if in_place else view("x", shape, dtype), axis, 1, backwards)
    step = rs.Binary(op, rows(y, axis, 1, backwards), rows(y, axis, 0, backwards), term)
    return rs.Loop(shape[axis] - 1, [step])


def linear(shape, axis, dtype="int32"):
    a, b, y = (rows(view(name, shape, dtype), axis) for name in "aby")
    h, t = (state(name, shape, axis, dtype, scratch=True) for name in "ht")
    commands = [rs.Binary("multiply", t, a, h), rs.Binary("add", h, t, b), rs.Region(y, h)]
    return [rs.Region(h, 3), rs.Loop(shape[axis], commands)]


def second_order(shape, axis):
    y = view("y", shape, "int16")
    return rs.Loop(shape[axis] - 2, [rs.Binary("subtract", *(rows(y, axis, k) for k in (2, 0, 1)))])


def two_states(shape, axis):
    x, y, z = (
        rows(view(name, shape, dtype), axis) for name, dtype in zip("xyz", ("i1", "i8", "u1"), strict=True)
    )
    total, peak = state("total", shape, axis, "int64"), state("peak", shape, axis, "int64")
    commands = [
        rs.Region(total, x, accumulate="add"),
        rs.Binary("maximum", peak, peak, total),
        rs.Binary("subtract", y, peak, total),
        rs.Region(z, peak),
    ]
    return rs.Loop(shape[axis], commands)


def two_outputs(shape, axis):
    """The second is transposed, and the term holds the iteration's number."""
    x, y = (rows(view(name, shape, "int32"), axis) for name in "xy")
    z = rows(view("z", shape[::-1], "int8").T, axis)
    h, t = state("h", shape, axis, "int32"), state("t", shape, axis, "int32", scratch=True)
    turn = rs.Iota((), (), step=1)
    commands = [
        rs.Binary("multiply", t, x, turn),
        rs.Region(z, h),
        rs.Binary("add", h, t, h),
        rs.Region(y, h),
    ]
    return rs.Loop(shape[axis], commands)


def gathered(shape, axis, extent):
    """Indices are -2..2, so they stray if the extent is under 3."""
    ids, y = (rows(view(name, shape, "int32"), axis) for name in ("ids", "y"))
    h = state("h", shape, axis, "int32")
    lookup = rs.Lookup(ids, stride=1, extent=extent, bounds="raise")
    term = rs.View(rs.Buffer("table", extent, "int32"), h.size, (0,) * len(h.size), lookups=[lookup])
    return rs.Loop(shape[axis], [rs.Region(h, term, accumulate="add"), rs.Region(y, h)])


def automaton(shape, axis):
    """The state chooses what is loaded next."""
    x, y = (rows(view(name, shape, "int8"), axis) for name in "xy")
    h = state("h", shape, axis, "int8")
    lookups = [rs.Lookup(h, stride=5, extent=5, bounds="raise"), rs.Lookup(x, 1, 5, bounds="raise")]
    following = rs.View(rs.Buffer("table", 25, "int8"), h.size, (0,) * len(h.size), lookups=lookups)
    return rs.Loop(shape[axis], [rs.Region(h, following), rs.Region(y, h)])


def only_the_end(shape, axis):
    h = state("h", shape, axis, "int16")
    return rs.Loop(shape[axis], [rs.Binary("subtract", h, h, rows(view("x", shape, "int16"), axis))])


FORMS = {
    "sum": running,
    "backwards": lambda *a: running(*a, "float64", backwards=True),
    "exclusive": lambda *a: running(*a, "int8", "subtract", exclusive=True, into="int64"),
    "narrowed": lambda *a: running(*a, "float16", backwards=True, exclusive=True),
    "peak": lambda *a: running(*a, "uint8", "maximum"),
    "previous_row": lambda *a: from_previous_row(*a, "int16", backwards=True),
    "in_place": lambda *a: from_previous_row(*a, in_place=True),
    "product": lambda *a: from_previous_row(*a, "uint32", "multiply"),
    "two_outputs": two_outputs,
    "gathered": lambda *a: gathered(*a, 3),
    "straying": lambda *a: gathered(*a, 2),
    "only_the_end": only_the_end,
    "linear": linear,
    "second_order": second_order,
    "two_states": two_states,
    "automaton": automaton,
}


def random_loop(rng):
    """Elementwise commands on a few rows and states, at offsets that make about half of them scans."""
    count, width = int(rng.choice([2, 3, 9, 40])), int(rng.choice([1, 4, 6]))
    sign, (along, across) = int(rng.choice([1, -1])), [(width + 1, 1), (1, count + 4)][rng.integers(2)]
    dtypes = rng.choice(["int8", "uint8", "int32", "int64", "bool"], 5, p=[0.2, 0.1, 0.5, 0.15, 0.05])
    size = (count + 4) * (width + 1)
    buffers = [rs.Buffer(f"b{k}", size, dtype, scratch=k in (2, 4)) for k, dtype in enumerate(dtypes)]

    def operand(number, lags):
        first = across * (rng.random() < 0.03)
        if number > 2:
            return rs.View(buffers[number], (width,), (1,), offset=int(first > 0))
        row = 3 - int(rng.choice(lags))
        offset = first + along * (row if sign > 0 else count + 3 - row)
        return rs.View(buffers[number], (width,), (across,), offset=offset, step=sign * along)

    commands = []
    for number in rng.integers(1, 5, rng.integers(1, 4)):
        dst, op = operand(number, [0]), str(rng.choice(["add", "add", "multiply", "maximum", "minimum"]))
        a, b = (operand(k, [0, 0, 1, 1, 1, 2, 3, -1]) for k in (rng.choice([number, 3]), rng.integers(5)))
        forms = [rs.Binary(op, dst, a, b), rs.Region(dst, b), rs.Region(dst, b, accumulate=op)]
        commands.append(forms[rng.choice(3, p=[0.5, 0.25, 0.25])])
    fills = [rs.Region(x.view((size,)), int(rng.integers(2))) for x in buffers if x.scratch]
    after = [rs.Region(view("kept", (size,), "int64"), buffers[rng.choice([1, 2, 4])].view((size,)))]
    return rs.Program([*fills, rs.Loop(count, commands), *after])


def arrays_for(program, seed=0):
    rng = np.random.default_rng(seed)
    arrays = {b.name: rng.integers(-2, 3, b.count).astype(b.dtype) for b in program.arguments}
    return {name: x | 1 if x.dtype == np.uint32 else x for name, x in arrays.items()}  # products stay odd
