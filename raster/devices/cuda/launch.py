"""Launching a kernel: one struct call to pack its arguments, and one driver call."""

import ctypes
import struct
from collections.abc import Callable
from ctypes import addressof, byref, c_void_p
from functools import lru_cache
from typing import Any

from raster.codegen.kernel import ITERATION, ZERO, Kernel, Word
from raster.devices.base import Launcher
from raster.devices.cuda import driver

MAX_WORDS = 4000

# CUlaunchConfig: grid, block, shared bytes, padding, stream, attributes, their number, padding.
_CONFIG = "<I II I II I 4x Q 16x"
_MASK = 2**64 - 1

# Each launch borrows a block, so that threads share none. The driver has copied it when the call returns.
_spare: list[tuple[Any, Any, Any]] = []

_TEMPLATE = """\
def bind(pack, launch, function, retry, spare, new_block, groups, threads, constants):
    ({constants}) = constants
    def run(slots, stream):
        try:
            block = spare.pop()
        except IndexError:
            block = new_block()
        memory, config, parameters = block
        pack(memory, 0, groups, 1, 1, threads, 1, 1, 0, stream, {words})
        if launch(config, function, parameters, None):
            retry(config, parameters)
        spare.append(block)
    return run
"""


def _new_block() -> tuple[Any, Any, Any]:
    """Memory for a launch's configuration and then its one parameter, and the driver's pointers to them."""
    header = struct.calcsize(_CONFIG)
    memory = (ctypes.c_uint64 * (header // 8 + MAX_WORDS))()
    return memoryview(memory).cast("B"), byref(memory), byref(c_void_p(addressof(memory) + header))


def launcher(kernel: Kernel, function: int, context: c_void_p) -> Launcher:
    """`function` is the kernel's CUfunction in `context`."""
    handle, launch = c_void_p(function), driver.library().cuLaunchKernelEx

    def retry(config: Any, parameters: Any) -> None:
        # Asking which context is current would cost every launch, and the driver refuses a wrong one anyway.
        with driver.current(context):
            driver.call("cuLaunchKernelEx", config, handle, parameters, None)

    constants: list[int] = []
    words = [_expression(word, constants) for word in kernel.words or (Word(ZERO),)]
    pack = struct.Struct(f"{_CONFIG}{len(words)}Q").pack_into
    bind = _binder(", ".join(words), len(constants))
    return bind(pack, launch, handle, retry, _spare, _new_block, kernel.groups, kernel.threads, constants)


def _expression(word: Word, constants: list[int]) -> str:
    """Source for one word. Its numbers go to `constants`, so that new sizes reuse the compiled Python."""

    def named(value: int) -> str:
        constants.append(value)
        return f"c{len(constants) - 1}"

    if word.slot == ZERO and not word.step:
        return named(word.add & _MASK)
    terms = [f"slots[{word.slot}]"]
    terms += [named(word.add)] if word.add else []
    terms += [f"{named(word.step)} * slots[{ITERATION}]"] if word.step else []
    return terms[0] if len(terms) == 1 else f"({' + '.join(terms)}) & {_MASK}"


@lru_cache(maxsize=512)
def _binder(words: str, constants: int) -> Callable[..., Launcher]:
    scope: dict[str, Any] = {}
    source = _TEMPLATE.format(words=words, constants="".join(f"c{i}, " for i in range(constants)))
    exec(compile(source, "<raster launch>", "exec"), scope)
    return scope["bind"]
