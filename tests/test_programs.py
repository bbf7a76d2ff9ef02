"""Programs are values, and are checked when they are built."""

import copy
import dataclasses
import itertools
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import random_programs

import raster as rs
from raster.ir.program import as_program

X, Y = rs.Buffer("x", 12, "float32"), rs.Buffer("y", 12, "float32")
IDS, BYTES, FLAGS = (
    rs.Buffer("ids", 4, "int32"),
    rs.Buffer("bytes", 12, "uint8"),
    rs.Buffer("flags", 12, "bool"),
)
EACH_ID = rs.View(IDS, (), (), step=1)


def copying(src):
    return rs.Region(rs.View(Y, src.size, (0,) * len(src.size)), src)


def nested(depth):
    view = EACH_ID
    for _ in range(depth):
        view = rs.View(IDS, (), (), lookups=[rs.Lookup(view, 1, 4)])
    return view


def test_programs_are_frozen_values():
    for seed in range(26):
        program = random_programs.case(seed).program
        rebuilt = eval(repr(program), vars(rs))
        for twin in pickle.loads(pickle.dumps(program)), copy.deepcopy(program), rebuilt:
            assert twin == program and hash(twin) == hash(program) and twin.buffers == program.buffers
    for value, field in (program, "steps"), (X, "count"), (EACH_ID, "step"), (copying(EACH_ID), "src"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, field, 0)


def test_a_pickled_program_is_hashed_afresh_in_another_process():
    program = rs.Program([rs.Region(Y.view(), X.view())])
    hash(program)
    script = "import pickle, sys; p = pickle.load(sys.stdin.buffer); assert p in {type(p)(p.steps)}"
    environment = {**os.environ, "PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(program), env=environment, check=True)


def test_scalars_are_equal_only_with_the_same_type_and_bits():
    def fills():
        scalars = [0, False, 0.0, -0.0, 1, True, 1.0, float("nan"), -float("nan"), float("inf")]
        return [rs.Program([rs.Region(Y.view(), scalar)]) for scalar in scalars]

    assert fills() == fills()
    assert len({*fills(), *fills()}) == 10


def test_numpy_scalars_become_python_scalars():
    for given, plain in (np.float64(0.5), 0.5), (np.float16(0.5), 0.5), (np.int8(3), 3), (np.True_, True):
        assert rs.Region(Y.view(), given) == rs.Region(Y.view(), plain)


def test_the_origin_is_named_in_errors_but_is_no_part_of_the_value():
    assert rs.Region(Y.view(), 0, origin="f.py:3") == rs.Region(Y.view(), 0)
    with pytest.raises(ValueError, match=r"step 0 \(f.py:3\)"):
        rs.Program([rs.Region(rs.View(Y, (13,), (1,)), 0, origin="f.py:3")])


def test_buffers_come_in_order_of_first_use():
    scratch = rs.Buffer("t", 1, "float32", scratch=True)
    gather = rs.Region(scratch.view(()), rs.View(X, (), (), lookups=[rs.Lookup(EACH_ID, 1, 12)]))
    program = as_program(rs.Loop(4, [gather, rs.Region(Y.view(), scratch.view())], limit=BYTES.view(())))
    assert program.buffers == (BYTES, scratch, X, IDS, Y)
    assert program.arguments == (BYTES, X, IDS, Y)
    assert program.written == {"t", "y"}


def test_what_addresses_nothing_may_point_anywhere():
    nowhere = rs.Lookup(rs.View(IDS, (), (), offset=99), stride=99, extent=99)
    steps = [
        copying(rs.View(X, (0, 99), (1, 1), offset=-5, lookups=[nowhere])),
        rs.Loop(0, [copying(rs.View(X, (99,), (1,), step=7))]),
        copying(rs.View(X, (), (), offset=99, lookups=[rs.Lookup(EACH_ID, 1, extent=0)])),
        copying(rs.View(X, (12,), (1,), step=99)),  # outside a loop, this is iteration 0
    ]
    assert rs.Program(steps).steps == tuple(steps)


def test_the_limits_themselves_are_allowed():
    assert len(rs.View(X, (1,) * 64, (0,) * 64).size) == 64
    assert rs.Loop(2**62, [copying(X.view())]).count == 2**62
    assert as_program(copying(nested(4))).buffers == (Y, IDS)
    assert len(rs.Loop(1, [rs.Region(Y.view(), 0)] * 100_000).commands) == 100_000


WRONG_VALUES = {
    "must not be empty": lambda: rs.Buffer("", 1, "int8"),
    "'x' must be at least 0, but is -1": lambda: rs.Buffer("x", -1, "int8"),
    "offset must fit a signed 64-bit": lambda: rs.View(X, (), (), offset=2**63),
    "'x': size, axis 1, must be at least 0": lambda: rs.View(X, (2, -3), (1, 1)),
    "has 2 axes, but strides .* has 1": lambda: rs.View(X, (2, 3), (1,)),
    "more elements than 64 bits": lambda: rs.View(X, (2**32, 2**32), (0, 0)),
    "rank.* limit of 64": lambda: rs.View(X, (1,) * 65, (0,) * 65),
    "nest 5 deep; the limit is 4": lambda: nested(5),
    "limit of 100,000": lambda: rs.Program(itertools.repeat(rs.Region(Y.view(), 0))),
    "100,002 commands": lambda: rs.Program([rs.Loop(0, [rs.Region(Y.view(), 0)] * 2)] * 50_001),
    "'raise' or 'skip', not 'clip'": lambda: rs.Lookup(EACH_ID, 1, 4, bounds="clip"),
    r"'ids' have size \(4,\).* \(3,\)": lambda: rs.View(X, (3,), (1,), lookups=[rs.Lookup(IDS.view(), 1, 2)]),
    "step 1: .* 1 to 12, outside buffer 'x' of 12": lambda: rs.Program(
        [copying(X.view()), copying(rs.View(X, (12,), (1,), offset=1))]
    ),
    "-1 to 2, outside buffer 'x'": lambda: as_program(copying(rs.View(X, (4,), (-1,), offset=2))),
    "command 0 .* 0 to 14.* step 3 over 5": lambda: rs.Loop(5, [copying(rs.View(X, (3,), (1,), step=3))]),
    "0 to 14.* extent 5 and stride 3": lambda: as_program(
        copying(rs.View(X, (3,), (1,), lookups=[rs.Lookup(EACH_ID, 3, 5)]))
    ),
    "0 to 4, outside buffer 'ids' of 4": lambda: rs.Loop(5, [copying(nested(2))]),
    "0 to 18446744073709551616": lambda: as_program(copying(rs.View(X, (5,), (2**62,)))),
    "int64 does not hold": lambda: as_program(copying(rs.Iota((3,), (2**62,)))),
    "step 1: two buffers are named 'x'": lambda: rs.Program(
        [copying(X.view()), copying(rs.Buffer("x", 12, "int32").view())]
    ),
    r"'y': b \(view of 'x'\) has size \(3,\).* \(3, 4\)": lambda: rs.Binary(
        "add", Y.view(3, 4), 1, X.view(3)
    ),
    "unknown op 'tanhh'; did you mean 'tanh'": lambda: rs.Unary("tanhh", Y.view(), X.view()),
    "use Binary": lambda: rs.Unary("add", Y.view(), X.view()),
    "accumulate must be .* not 'sum'": lambda: rs.Region(Y.view(), X.view(), accumulate="sum"),
    "256 does not fit uint8": lambda: rs.Region(BYTES.view(), 256),
    "-1 does not fit uint8": lambda: rs.Binary("add", Y.view(), BYTES.view(), -1),
    "300 does not fit uint8": lambda: rs.Select(Y.view(), FLAGS.view(), BYTES.view(), 300),
    "of 1329 bits does not fit float32": lambda: rs.Region(Y.view(), 10**400),
    "lengths 4 and 3 differ": lambda: rs.MatMul(Y.view(3, 4), X.view(3, 4), X.view(3, 4)),
    r"matrices are \(3, 3\)": lambda: rs.MatMul(Y.view(3, 4), X.view(3, 4), X.view(4, 3)),
    "at least two axes": lambda: rs.MatMul(Y.view(3), X.view(3, 4), X.view(4)),
    "leading axes": lambda: rs.MatMul(Y.view(2, 2, 2), X.view(3, 2, 2), X.view(2, 2)),
    r"bias .* \(3,\)": lambda: rs.MatMul(Y.view(2, 2), X.view(2, 2), X.view(2, 2), X.view(3)),
    r"one element, but has size \(4,\)": lambda: rs.Loop(1, [], limit=IDS.view()),
    "limit: .* 4 to 4": lambda: rs.Loop(1, [], limit=rs.View(IDS, (), (), offset=4)),
}

WRONG_TYPES = {
    "'z': unsupported dtype 'complex64'": lambda: rs.Buffer("z", 1, "complex64"),
    "unsupported dtype '>f4'": lambda: rs.Buffer("z", 1, ">f4"),
    "must be an integer, not 2.0": lambda: rs.View(X, (2.0,), (1,)),
    "must be an integer, not True": lambda: rs.Loop(True, []),
    "size .* list or tuple, not 3": lambda: rs.View(X, 3, 1),
    "must be a Buffer": lambda: rs.View("x", (), ()),
    "indices must be integers, not float32": lambda: rs.Lookup(X.view(), 1, 1),
    r"the Buffer 'x'; take its \.view": lambda: rs.Region(Y.view(), X),
    "not an array": lambda: rs.Region(Y.view(), np.zeros(12)),
    "dst must be a View": lambda: rs.Region(rs.Iota((), ()), 0),
    "not None": lambda: rs.Binary("add", Y.view(), X.view(), None),
    "'y': bitwise_and takes integers or bool": lambda: rs.Binary("bitwise_and", Y.view(), X.view(), 1),
    "loops do not nest": lambda: rs.Loop(2, [rs.Loop(2, [])]),
    "step 0 must be a command or a Loop": lambda: rs.Program([[copying(X.view())]]),
    "must be an integer, not float32": lambda: rs.Loop(1, [], limit=X.view(())),
    "must be True or False, not 'no'": lambda: rs.Loop(1, [], parallel="no"),
}


@pytest.mark.parametrize("message", [*WRONG_VALUES, *WRONG_TYPES])
def test_a_wrong_program_is_refused_with_the_names_and_numbers(message):
    with pytest.raises(ValueError if message in WRONG_VALUES else TypeError, match=message) as caught:
        (WRONG_VALUES | WRONG_TYPES)[message]()
    assert isinstance(caught.value, rs.RasterError)
