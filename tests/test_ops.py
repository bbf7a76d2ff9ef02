"""Every op and every cast against the reference. A failure lists each op that is wrong, with its inputs."""

import itertools
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import devices_to_test
from harness import FULL
from op_accuracy import BIT_EXACT, acceptable, measured_table, table
from op_programs import BATCH, flushed, op_program, ops_on, results
from op_values import cast_sources, operands

import raster as rs
from raster.codegen import scalars
from raster.codegen.generate import generate
from raster.devices.registry import open_device
from raster.ir.custom import with_views
from raster.ir.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, FLOATS, is_float
from raster.ir.ops import OPS, signature
from raster.ir.program import as_program
from raster.plan.facts import Target
from raster.plan.planner import make_plan

COUNT = 30_000 if FULL else 3000  # random inputs, besides the edge values
THOROUGH = ("bool", "int8", "uint32", "int64", "float32", "float64")
each_engine = pytest.mark.parametrize(
    "device", [x for x in devices_to_test() if x != "reference"], indirect=True
)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def seeded(dtype):
    return np.random.default_rng(DTYPES.index(dtype))


def sampled_ops(dtype):
    """For the THOROUGH dtypes, every op that computes in them. For the others, a few."""
    ops, rng = ops_on(dtype), seeded(dtype)
    if FULL:
        return ops
    direct = [name for name in ops if is_float(dtype) or signature(name, (dtype,), dtype)[0] != FLOAT32]
    chosen = direct if dtype.name in THOROUGH else [*rng.permutation(direct)[:8], "nextafter"]
    return {name: ops[name] for name in (*chosen, rng.choice(list(ops)))}


def cast_program(source, dtypes=DTYPES):
    a = rs.Buffer("a", BATCH, source).view()
    return as_program([rs.Region(rs.Buffer(dtype.name, BATCH, dtype).view(), a) for dtype in dtypes])


def round_trip(dtype, through):
    x, y = (rs.Buffer(name, BATCH, dtype).view() for name in ("a", "round trip"))
    between = rs.Buffer("between", BATCH, through, scratch=True).view()
    return as_program([rs.Region(between, x), rs.Region(y, between)])


def assert_right(program, inputs, device):
    """Each output is named for its op, or else is a cast."""
    got, expected = results(program, inputs, device), results(program, inputs, "reference")
    right = {name: acceptable(name if name in OPS else "cast", got[name], expected[name]) for name in got}
    arithmetic = [name for name in got if name in OPS and name not in BIT_EXACT]
    if arithmetic and is_float(inputs["a"].dtype):
        # Arithmetic may take either input's subnormals as zeros.
        for choice in list(itertools.product(*((x, flushed(x)) for x in inputs.values())))[1:]:
            other = results(program, dict(zip(inputs, choice, strict=True)), "reference")
            for name in arithmetic:
                right[name] |= acceptable(name, got[name], other[name])
    report = []
    for name in got:
        wrong = np.flatnonzero(~right[name])
        sources = list(inputs.values())[: OPS[name].arity if name in OPS else 1]
        if len(wrong):
            report.append(f"{name}: {len(wrong)} of {len(got[name])} wrong")
        for k in wrong[:: -(-len(wrong) // 4) or 1]:
            shown = ", ".join(repr(x[k].item()) for x in sources)
            report.append(f"    ({shown}) gave {got[name][k].item()!r}, not {expected[name][k].item()!r}")
    if report:
        pytest.fail("\n".join([f"from {inputs['a'].dtype} on {device}:", *report]), pytrace=False)


def check_ops(ops, dtype, device):
    a, b = operands(dtype, COUNT, seeded(dtype))
    assert_right(op_program(ops, dtype), {"a": a, "b": b}, device)


def check_casts(source, device, dtypes=DTYPES):
    a = cast_sources(source, COUNT, seeded(source))
    assert_right(cast_program(source, dtypes), {"a": a}, device)


@each_dtype
@each_engine
def test_ops(device, dtype):
    check_ops(sampled_ops(dtype), dtype, device)


@pytest.mark.parametrize("dtype", DTYPES if FULL else [FLOAT32, FLOAT64, np.dtype("int32")], ids=str)
@pytest.mark.parametrize("zeros", ["a", "b", "ab"])
@each_engine
def test_ops_of_a_zero_that_the_compiler_can_see(device, dtype, zeros):
    inputs = {
        name: x[:: len(x) // 500 + 1]
        for name, x in zip("ab", operands(dtype, 100, seeded(dtype)), strict=True)
    }
    ops = {op: result for op, result in ops_on(dtype).items() if OPS[op].arity == (1 if zeros == "ab" else 2)}
    zero = rs.Buffer("zero", 1, dtype, scratch=True).view(())
    steps = [
        with_views(step, lambda view: zero if view.buffer.name in tuple(zeros) else view)
        for step in op_program(ops, dtype, len(inputs["a"])).steps
    ]
    assert_right(as_program([rs.Region(zero, 0), *steps]), inputs, device)


@each_dtype
@each_engine
def test_casts(device, dtype):
    check_casts(dtype, device)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@each_engine
def test_activations_on_every_16_bit_value(device, dtype):
    a = cast_sources(dtype, 0, None)
    ops = dict.fromkeys(("exp", "tanh", "silu"), dtype)
    assert_right(op_program(ops, dtype, len(a)), {"a": a}, device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@each_engine
def test_ordinary_quotients_and_roots_are_correctly_rounded(device, dtype):
    a, b = (2 ** seeded(dtype).uniform(-7, 7, (2, 2048))).astype(dtype)
    program = op_program(dict.fromkeys(("divide", "sqrt"), dtype), dtype, len(a))
    got, expected = (results(program, {"a": a, "b": b}, name) for name in (device, "reference"))
    for name in got:
        np.testing.assert_array_equal(got[name], expected[name], name)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
@each_engine
def test_a_cast_rounds_even_inside_a_fused_chain(device, dtype):
    a = cast_sources(FLOAT64, COUNT, seeded(dtype))
    assert_right(round_trip(FLOAT64, dtype), {"a": a}, device)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="the reference needs a long double")
def test_large_arguments_that_are_nearly_quarter_turns(device):
    a = np.array([563416747700.2246, 2 * 563416747700.2246, 1.5986289000543612e74])
    ops = dict.fromkeys(("sin", "cos", "tan"), FLOAT64)
    for op, got in results(op_program(ops, FLOAT64, len(a)), {"a": a}, device).items():
        assert acceptable(op, got, getattr(np, op)(a.astype(np.longdouble)).astype(FLOAT64)).all(), op


@each_engine
def test_fused_arithmetic_is_not_reassociated(device):
    x, big, y = (rs.Buffer(name, 4, FLOAT32).view() for name in ("a", "big", "y"))
    total = rs.Buffer("total", 4, FLOAT32, scratch=True).view()
    program = as_program([rs.Binary("add", total, x, big), rs.Binary("subtract", y, total, big)])
    inputs = {"a": np.float32([0.25, 1.75, 1, 1]), "big": np.float32([2**23, 2**23, 1e30, math.inf])}
    np.testing.assert_array_equal(results(program, inputs, device)["y"], [0, 2, 0, math.nan])


KNOWN = [  # op, dtype, the sources, the result
    ("tanh", "float32", [[-100, 100, 1e-6]], [-1, 1, 1e-6]),
    ("gelu_tanh", "float32", [[-14, 14]], [0, 14]),
    ("softplus", "float32", [[-1000, 1000, math.inf]], [0, 1000, math.inf]),
    ("sin", "float64", [[1e22]], [-0.8522008497671888]),
    ("pow", "float32", [[-2, -2, -8, math.nan], [2, 3, 0.5, 0]], [4, -8, math.nan, 1]),
    ("maximum", "float32", [[math.nan, 1], [1, math.nan]], [math.nan, math.nan]),
    ("floor_divide", "float32", [[-2.17e-38, 3.7e-38], [-1.18e-38, -1.4e-38]], [1, -3]),
    ("floor_divide", "int32", [[-7, 7, -(2**31)], [2, 0, -1]], [-4, 0, -(2**31)]),
    ("remainder", "int32", [[-7, 7, 7], [2, -2, 0]], [1, -1, 0]),
    ("bitwise_right_shift", "int8", [[-8, 8, -8], [8, 100, -1]], [-1, 0, -1]),
    ("pow", "int32", [[2, -1, 3], [-1, -3, 21]], [0, -1, 3**21 % 2**32]),
]


def test_known_values(device):
    commands, inputs = [], {}
    for k, (op, dtype, sources, wanted) in enumerate(KNOWN):
        named = {f"{k} {place}": np.array(values, dtype) for place, values in enumerate(sources)}
        views = [rs.Buffer(name, len(wanted), dtype).view() for name in (str(k), *named)]
        commands.append((rs.Unary if len(sources) == 1 else rs.Binary)(op, *views))
        inputs |= named
    got = results(as_program(commands), inputs, device)
    for k, (op, dtype, _, wanted) in enumerate(KNOWN):
        np.testing.assert_allclose(
            got[str(k)], np.array(wanted, dtype), 4e-7 * ("float" in dtype), err_msg=op
        )


def test_float16_in_integer_code(vulkan, monkeypatch):
    """What a device that lacks float16, or that would round it wrongly, runs instead."""
    device = open_device(vulkan)
    monkeypatch.setattr(device, "target", replace(device.target, features=device.target.features - {"rte16"}))
    check_casts(FLOAT16, vulkan, [FLOAT32])
    check_casts(FLOAT32, vulkan, [FLOAT16])
    check_ops(dict.fromkeys(("add", "divide", "nextafter", "tanh"), FLOAT16), FLOAT16, vulkan)


def test_float16_in_hardware(vulkan, monkeypatch):
    """Even on a driver that does not promise to keep subnormals, the code must be right for the rest."""
    needed = scalars._HARDWARE_HALF - {"denorm16"}
    if not open_device(vulkan).target.features >= needed:
        pytest.skip("the device cannot round to float16")
    monkeypatch.setattr(scalars, "_HARDWARE_HALF", needed)
    a = cast_sources(FLOAT32, COUNT, seeded(FLOAT32))
    a = a[~((np.abs(a) < 2**-14) & (a != 0))]
    assert_right(round_trip(FLOAT32, FLOAT16), {"a": a}, vulkan)
    assert_right(cast_program(FLOAT32, [FLOAT16]), {"a": a}, vulkan)


@each_dtype
def test_cuda_compiles(nvrtc, dtype):
    archs = ["sm_75", "sm_80", "sm_90"]
    target, k = Target("cuda"), DTYPES.index(dtype)
    for program in (op_program(sampled_ops(dtype), dtype), cast_program(dtype)):
        plan = make_plan(program, target)
        for launch in plan.distinct_launches():
            source = generate(launch, plan.arena, target).source
            for arch in archs if FULL else [archs[k % 3]]:
                assert nvrtc(source, arch).startswith(b"\x7fELF")


def test_the_manual_gives_these_tolerances_and_measurements():
    root = Path(__file__).parent.parent
    manual = (root / "docs/numbers.md").read_text(encoding="utf-8")
    assert table() in manual
    assert measured_table(json.loads((root / "bench/accuracy.json").read_text(encoding="utf-8"))) in manual
