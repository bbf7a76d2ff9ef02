"""The text that the scalar printer makes: what it takes from the kernel files, and what it leaves."""

import re
from array import array

import numpy as np
import pytest
from op_values import edges

from raster import UnsupportedError
from raster.codegen import scalars
from raster.devices.vulkan.glslang import compile_spirv, find_compiler
from raster.ir.dtypes import DTYPES, FLOAT16, FLOAT32, FLOAT64
from raster.ir.ops import OPS, Domain
from raster.plan.facts import Target

FEATURES = frozenset({"float16", "float64", "rte16", "denorm16", "preserve16", "preserve32", "preserve64"})
VULKAN, CUDA = Target("vulkan", features=FEATURES), Target("cuda")
OP_CAPABILITY, OP_EXECUTION_MODE, FLOAT64_CAPABILITY, PRESERVE_SPECIALS = 17, 16, 10, 4461


def stores(values):
    """Statements that store each (dtype, expression)."""
    return "".join(f"o[{k}] = u32({scalars.encode(*value)});\n" for k, value in enumerate(values))


def instructions(body):
    """The compiled shader, as (opcode, operands)."""
    try:
        find_compiler()
    except UnsupportedError as error:
        pytest.skip(str(error))
    code = f"layout(binding = 0) buffer B {{ u32 o[]; }};\nvoid main() {{\nf32 a = f32(o[0]);\n{body}}}"
    words, found = array("I", compile_spirv(scalars.library(VULKAN, code) + code))[5:].tolist(), []
    while words:
        found.append((words[0] & 0xFFFF, words[1 : words[0] >> 16]))
        del words[: words[0] >> 16]
    return found


@pytest.mark.parametrize("target", [VULKAN, CUDA], ids=lambda target: target.kind)
def test_a_kernel_gets_only_the_functions_that_it_calls(target):
    def functions(code):
        return re.findall(r"^FUNCTION \w+ (\w+)", scalars.library(target, code), re.MULTILINE)

    assert functions("u32 bits = 0u;") == []
    called = functions(scalars.apply("tanh", FLOAT16, ["a"]))
    assert called == ["rough_reciprocal", "rough_exp2", "tanh_short"]


def test_float32_math_asks_for_no_float64():
    ops = [name for name, op in OPS.items() if not op.define and op.domain not in (Domain.BITS, Domain.SHIFT)]
    values = [(FLOAT32, f"f32({scalars.apply(op, FLOAT32, ['a'] * OPS[op].arity)})") for op in ops]
    for dtype in DTYPES[:-1]:
        values.append((dtype, scalars.cast(FLOAT32, dtype, "a")))
        values.append((FLOAT16, scalars.cast(dtype, FLOAT16, f"{scalars.register(dtype)}(o[1])")))
    assert (OP_CAPABILITY, [FLOAT64_CAPABILITY]) not in instructions(stores(values))


def test_every_float_width_keeps_its_infinities():
    body = stores((dtype, scalars.cast(FLOAT32, dtype, "a")) for dtype in (FLOAT16, FLOAT64))
    modes = [operands[1:] for opcode, operands in instructions(body) if opcode == OP_EXECUTION_MODE]
    assert sorted(mode[1] for mode in modes if mode[0] == PRESERVE_SPECIALS) == [16, 32, 64]


def literals():
    return stores(
        (dtype, scalars.literal(dtype, bits))
        for dtype in DTYPES
        for bits in edges(dtype).view(f"u{dtype.itemsize}").tolist()
    )


def test_literals_are_glsl():
    assert instructions(literals())


def test_literals_are_cuda(nvrtc):
    code = f'extern "C" __global__ void raster_kernel(u32* o) {{\n{literals()}}}'
    assert nvrtc(scalars.library(CUDA, code) + code, "sm_80").startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", DTYPES[9:12], ids=str)
def test_a_decimal_literal_is_exact(dtype):
    values = edges(dtype)
    for value, bits in zip(values, values.view(f"u{dtype.itemsize}").tolist(), strict=True):
        text = scalars.literal(dtype, bits)
        if not text.startswith("decode"):
            assert float(text.strip("()f")) == float(value)
            assert np.signbit(value) == text.startswith("(-")
