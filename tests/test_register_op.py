"""rs.register_op: a named op on every device, whose definition travels with its program."""

import dataclasses
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from harness import check

import raster as rs

mish = rs.register_op("mish", lambda x: x * rs.tanh(rs.softplus(x)))
gap = rs.register_op("gap", lambda a, b: rs.where(a > b, a - b, b - a))
X = np.linspace(-4, 4, 12, dtype=np.float32)
MISH = X * np.tanh(np.logaddexp(X, 0))


def mish_program():
    x, y = rs.Buffer("x", 12, "float32"), rs.Buffer("y", 12, "float32")
    return rs.Program([rs.Unary("mish", y.view(), x.view())])


def test_it_is_an_operator_that_fuses(device):
    f = rs.jit(lambda x, k: gap(mish(x), k) + 1, device=device)
    np.testing.assert_allclose(f(X, 0.5), np.abs(MISH - 0.5) + 1, rtol=1e-5)
    executor = f.executor(X, 0.5)
    assert [step.op for step in executor.program.steps] == ["mish", "gap", "add"]
    assert (len(executor.plan.launches), executor.plan.scratch_bytes) == (1, 0)


def test_it_is_a_command_with_lookups_and_accumulate(device):
    y, x, ids = rs.Buffer("y", 6, "int32"), rs.Buffer("x", 9, "int8"), rs.Buffer("ids", 3, "int32")
    row = rs.View(y, (3,), (1,), lookups=[rs.Lookup(rs.View(ids, (), (), step=1), 3, 2)])
    loop = rs.Loop(
        3, [rs.Binary("gap", row, rs.View(x, (3,), (1,), step=3), 4, accumulate="add")], parallel=True
    )
    arrays = {"y": np.zeros(6, np.int32), "x": np.arange(9, dtype=np.int8), "ids": np.int32([1, 0, 1])}
    assert check(loop, arrays, device)["y"].tolist() == [1, 0, 1, 6, 6, 6]


def test_dtypes():
    run = rs.jit(device="reference")
    cube = rs.register_op("cube_over_square", lambda x: x * x * x / (x * x))
    assert run(cube)(np.float16([1000])).tolist() == [1000]  # it computes in float32
    assert run(cube)(np.float16([1])).dtype == np.float16 and run(cube)(np.int8([2])).dtype == np.float32
    odd = rs.register_op("odd", lambda x: x & 1 == 1)
    assert run(odd)(np.uint8([1, 2])).tolist() == [True, False]
    assert run(gap)(np.uint8([1]), np.int8([-3])).dtype == np.int16


def test_one_op_may_use_another():
    twice = rs.register_op("mish_twice", lambda x: mish(mish(x)))
    np.testing.assert_array_equal(
        twice(rs.to_device(X, "reference")), mish(mish(rs.to_device(X, "reference")))
    )


def test_it_runs_in_a_process_that_never_registered_it(tmp_path):
    (tmp_path / "p.json").write_text(mish_program().to_json())
    (tmp_path / "p.pickle").write_bytes(pickle.dumps(mish_program()))
    script = """
import pathlib, pickle, sys, numpy as np, raster as rs
folder = pathlib.Path(sys.argv[1])
program = rs.Program.from_json((folder / "p.json").read_text())
assert program == pickle.loads((folder / "p.pickle").read_bytes())
y = np.empty(12, np.float32)
rs.Executor(program, "reference")(x=np.linspace(-4, 4, 12, dtype=np.float32), y=y)
np.save(folder / "y.npy", y)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), MISH, rtol=1e-5)


def test_a_loaded_definition_wins_over_the_registry():
    program = rs.Program.from_json(mish_program().to_json().replace('"tanh"', '"sin"'))
    y = np.empty_like(X)
    rs.Executor(program, "reference")(x=X, y=y)
    assert program != mish_program()
    np.testing.assert_allclose(y, X * np.sin(np.logaddexp(X, 0)), rtol=1e-5)


def test_a_name_is_only_text(device):
    name = 'x"); */ #error\n'
    assert rs.register_op(name, lambda x: x + 1)(rs.zeros(2, device=device)).numpy().tolist() == [1, 1]


def test_a_name_keeps_its_meaning():
    assert rs.register_op("mish", lambda y: y * rs.tanh(rs.softplus(y))) is not None
    with pytest.raises(ValueError, match="already registered"):
        rs.register_op("mish", lambda x: x)


@pytest.mark.parametrize(
    ("name", "function", "error", "message"),
    [
        ("tanh", lambda x: x, ValueError, "built-in"),
        ("rs_mish", lambda x: x, ValueError, "built-in"),
        ("", lambda x: x, ValueError, "empty"),
        ("bad", 3, TypeError, "a name and a function"),
        ("bad", lambda a, b, c: a, TypeError, "one or two"),
        ("bad", lambda x: x if x > 0 else -x, TypeError, "rs.where"),
        ("bad", lambda x: x + np.ones(3), ValueError, "not elementwise"),
        ("bad", lambda x: x - rs.mean(x), ValueError, "not elementwise"),
        ("bad", lambda x: rs.max(x), ValueError, "not elementwise"),
        ("bad", lambda a, b: a + rs.flip(b), ValueError, "not elementwise"),
        ("bad", lambda x: x.T, ValueError, "not elementwise"),
        ("bad", lambda x: x / x.size, ValueError, "not elementwise"),
        ("bad", lambda x: None, TypeError, "an array or a number"),
    ],
)
def test_bad_registrations(name, function, error, message):
    with pytest.raises(error, match=message):
        rs.register_op(name, function)
    view = rs.Buffer("x", 1, "float32").view()
    with pytest.raises(ValueError, match="unknown op"):
        rs.Unary("bad", view, view)


def test_bad_commands():
    (command,) = mish_program().steps
    with pytest.raises(ValueError, match="use Unary"):
        rs.Binary("mish", command.dst, command.src, 1)
    with pytest.raises(ValueError, match="is for float32"):
        dataclasses.replace(command, src=rs.Buffer("x", 12, "float64").view())
    with pytest.raises(ValueError, match="built-in"):
        dataclasses.replace(command, op="tanh")


@pytest.mark.parametrize(
    "damage",
    [
        lambda step: step.update(definition=3),
        lambda step: step["definition"].update(steps=[]),
        lambda step: step["definition"]["steps"][1].update(definition={}),
        lambda step: step["definition"]["steps"][1].update(op="mish"),
    ],
)
def test_damaged_definitions(damage):
    data = json.loads(mish_program().to_json())
    damage(data["steps"][0])
    with pytest.raises(rs.RasterError, match=r"steps\[0\]"):
        rs.Program.from_json(json.dumps(data))
