"""What the processor that kernels are compiled for can do."""

from functools import cache

from numba.core.registry import cpu_target


@cache
def has(feature: str) -> bool:
    """By LLVM's name for it."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")


@cache
def converts_float16() -> bool:
    """Without the instructions, LLVM would call a run-time library that the process may not hold."""
    triple, _, _ = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or has("f16c")
