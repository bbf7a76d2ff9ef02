"""Scalar values as expression text that is both CUDA and GLSL.

Arguments are variable names or literals, so they may be repeated. A result needs no further parentheses.
A function that the text calls is named for its op and register, as in `tanh_f32`; `library` defines it.
"""

import math
import re
import struct
from collections.abc import Sequence

from raster.codegen.sources import definitions, kernel_file, needed
from raster.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    NAMES,
    SIGNED,
    DType,
    is_bfloat16,
    is_float,
    is_half,
    is_integer,
    widen,
)
from raster.plan.facts import Target

_HALVES = {"float16": "f16", "bfloat16": "bf16"}

_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*"}
_BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_ON_BOOL = {
    **dict.fromkeys(("abs", *_ROUNDINGS), "{0}"),
    **dict.fromkeys(("add", "maximum", "bitwise_or"), "({0} || {1})"),
    **dict.fromkeys(("multiply", "minimum", "bitwise_and"), "({0} && {1})"),
    **dict.fromkeys(("not_equal", "bitwise_xor"), "({0} != {1})"),
    "bitwise_invert": "(!{0})",
    "equal": "({0} == {1})",
    "less": "(!{0} && {1})",
    "less_equal": "(!{0} || {1})",
}
_ON_UNSIGNED = {"floor_divide": "trunc_divide", "remainder": "fmod"}  # nothing negative to tell them apart
_SHORT_FORMS = ("exp", "tanh")  # cheaper, and good enough for a 16-bit result

_COMMON_FILES = ("common_kernels/integers.inc", "common_kernels/floats.inc", "common_kernels/casts.inc")
_CUDA_FILES = ("cuda_kernels/numbers.cuh",)
_GLSL_FILES = tuple(
    f"vk_kernels/{name}.glsl" for name in ("numbers", "series", "exponential", "trigonometric", "erf")
)
_HARDWARE_HALF = frozenset({"float16", "rte16", "denorm16", "preserve16"})
# For each feature: the type it concerns, and SPIR-V's capability and execution mode.
_FLOAT_TYPE = re.compile(r"\b(?:f32|f64|float16_t)\b")
_FLOAT_CONTROLS = {
    "denorm16": ("float16_t", 4464, 4459),  # DenormPreserve
    "rte16": ("float16_t", 4467, 4462),  # RoundingModeRTE
    "preserve16": ("float16_t", 4466, 4461),  # SignedZeroInfNanPreserve
    "preserve32": ("f32", 4466, 4461),
    "preserve64": ("f64", 4466, 4461),
}


def register(dtype: DType) -> str:
    """The type that a value of `dtype` lives in."""
    wide = widen(dtype)
    return "bool" if dtype == BOOL else f"{wide.kind}{8 * wide.itemsize}"


def decode(dtype: DType, bits: str) -> str:
    """The value of an element, from a u32 (a u64 for 8 bytes) that holds it and is zero above it."""
    if dtype == BOOL:
        return f"({bits} != 0u)"
    if is_float(dtype):
        return f"decode_{_HALVES.get(NAMES[dtype]) or register(dtype)}({bits})"
    return narrow(dtype, f"{register(dtype)}({bits})") if dtype in SIGNED else bits


def encode(dtype: DType, value: str) -> str:
    """The reverse of `decode`. It rounds or wraps, so `value` need not be narrowed."""
    if is_float(dtype):
        return f"encode_{_HALVES.get(NAMES[dtype]) or register(dtype)}({value})"
    if dtype == BOOL or dtype.itemsize >= 4:
        return f"{_unsigned(dtype)}({value})"
    return f"(u32({value}) & {_mask(dtype)})"


def narrow(dtype: DType, value: str) -> str:
    """A register's value, wrapped or rounded to one that `dtype` holds."""
    if dtype == BOOL or dtype.itemsize >= 4:
        return value
    if is_half(dtype):
        return f"narrow_{_HALVES[NAMES[dtype]]}({value})"
    spare = 32 - 8 * dtype.itemsize
    return f"(i32(u32({value}) << {spare}) >> {spare})" if dtype in SIGNED else f"({value} & {_mask(dtype)})"


def apply(op: str, dtype: DType, args: Sequence[str]) -> str:
    """A primitive on arguments of `dtype`: a bool for a predicate, else a value that is not yet narrowed."""
    if dtype == BOOL:
        return _ON_BOOL[op].format(*args)
    if op in _COMPARISONS:
        return f"({args[0]} {_COMPARISONS[op]} {args[1]})"
    if is_integer(dtype):
        return _apply_to_integers(op, dtype, args)
    suffix = register(dtype)
    if is_half(dtype) and op == "nextafter":
        suffix = _HALVES[NAMES[dtype]]
    elif is_half(dtype) and op in _SHORT_FORMS:
        suffix = "short"
    return f"{op}_{suffix}({', '.join(args)})"


def _apply_to_integers(op: str, dtype: DType, args: Sequence[str]) -> str:
    own, unsigned, a, b = register(dtype), _unsigned(dtype), args[0], args[-1]
    if op in _ROUNDINGS or (op == "abs" and own == unsigned):
        return a
    if op in _WRAPPING:  # signed overflow is undefined
        return f"{own}({unsigned}({a}) {_WRAPPING[op]} {unsigned}({b}))"
    if op in _BITWISE:
        return f"({a} {_BITWISE[op]} {b})"
    if op == "negative":
        return f"{own}({unsigned}(0) - {unsigned}({a}))"
    if op == "bitwise_invert":
        return f"(~{a})"
    if op in ("minimum", "maximum"):
        return f"{op[:3]}({a}, {b})"
    return f"{_ON_UNSIGNED.get(op, op) if own == unsigned else op}_{own}({', '.join(args)})"


def cast(source: DType, dtype: DType, value: str) -> str:
    """A value of `source` as one of `dtype`, narrowed. Every conversion rounds once."""
    have, want = register(source), register(dtype)
    if source == dtype:
        return value
    if dtype == BOOL:
        return f"nonzero_{have}({value})" if is_float(source) else f"({value} != {have}(0))"
    if source == BOOL:
        return f"({value} ? {want}(1) : {want}(0))"
    if is_float(dtype):
        return _to_float(source, dtype, value)
    if is_float(source):
        # Adding zero hides the float's origin: Mesa takes an integer through a float and back for unchanged.
        return _saturate(dtype, f"{want}_from_{have}(add_{have}({value}, {have}(0)))")
    return narrow(dtype, f"{want}({value})")


def _to_float(source: DType, dtype: DType, value: str) -> str:
    have, want = register(source), register(dtype)
    if is_integer(source) and source.itemsize == 1:
        return f"{want}({value})"  # exact in every float
    # An integer that float32 would round is infinite in float16 anyway.
    wide_integer = is_integer(source) and source.itemsize >= 4
    if (source == FLOAT64 and is_half(dtype)) or (wide_integer and is_bfloat16(dtype)):
        value = f"sticky_{have}({value})"
    if have != want:
        value = f"{want}_from_{have}({value})" if is_float(source) else f"{want}({value})"
    return narrow(dtype, value)


def _saturate(dtype: DType, value: str) -> str:
    if dtype.itemsize >= 4:
        return value
    top = 1 << 8 * dtype.itemsize - 1
    return f"max(min({value}, {top - 1}), {-top})" if dtype in SIGNED else f"min({value}, {_mask(dtype)})"


def literal(dtype: DType, bits: int) -> str:
    """The exact value of the element whose bits, as an unsigned number, these are."""
    if dtype == BOOL:
        return "true" if bits else "false"
    if dtype.itemsize == 8:
        return decode(dtype, f"u64({bits:#x}ul)")
    if is_float(dtype):
        return _float_literal(dtype, bits)
    if dtype not in SIGNED:
        return f"{bits}u"
    value = int.from_bytes(bits.to_bytes(dtype.itemsize), signed=True)
    return str(value) if value >= 0 else f"i32({value % 2**32:#x}u)"


def operand(dtype: DType, bits: int) -> str:
    """A literal for arithmetic, whose NaNs and signs a compiler must not simplify away."""
    negative, magnitude = divmod(bits, 1 << 8 * dtype.itemsize - 1)
    if widen(dtype) == FLOAT32 and not magnitude:
        return f"zero_f32({negative << 31:#x}u)"
    return literal(dtype, bits)


def _float_literal(dtype: DType, bits: int) -> str:
    if is_bfloat16(dtype):
        dtype, bits = FLOAT32, bits << 16
    (value,) = struct.unpack(f">{dtype.char}", bits.to_bytes(dtype.itemsize))
    if bits == 0 or 2.0**-126 <= abs(value) < math.inf:
        return f"{value!r}f" if value >= 0 else f"({value!r}f)"
    return decode(dtype, f"{bits:#x}u")  # a compiler may not read the others back from decimal


def _unsigned(dtype: DType) -> str:
    return "u64" if dtype.itemsize == 8 else "u32"


def _mask(dtype: DType) -> str:
    return f"{(1 << 8 * dtype.itemsize) - 1:#x}u"


def library(target: Target, code: str) -> str:
    """What goes before `code`: the prelude, and those number functions that it needs."""
    if target.kind == "cuda":
        available = definitions(*_COMMON_FILES, *_CUDA_FILES)
        return kernel_file("cuda_kernels/prelude.cuh") + needed(available, code)
    half = ("vk_kernels/half.glsl",) if target.features >= _HARDWARE_HALF else ()
    nans = ("vk_kernels/nans.glsl",) if "preserve32" in target.features else ()
    functions = needed(definitions(*_COMMON_FILES, *_GLSL_FILES, *half, *nans), code)
    return kernel_file("vk_kernels/prelude.glsl") + _float_controls(target, functions + code) + functions


def _float_controls(target: Target, code: str) -> str:
    """The execution modes that forbid a driver to assume that every float is finite and every zero alike."""
    used = set(_FLOAT_TYPE.findall(code))
    return "".join(
        f"spirv_execution_mode(capabilities = [{capability}], {mode}, {feature[-2:]});\n"
        for feature, (name, capability, mode) in _FLOAT_CONTROLS.items()
        if name in used and feature in target.features
    )
