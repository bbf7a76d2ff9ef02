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
from raster.devices.cuda.handles import Function

# A block is a CUlaunchConfig followed by the kernel's one parameter.
_GEOMETRY = struct.Struct("<3I 3I I 4x")  # grid, threads and dynamic shared bytes: the same for every launch
_STREAM = "<3Q "  # and the address and number of the attributes
_COOPERATIVE = (ctypes.c_uint64 * 9)(2, 1)  # a CUlaunchAttribute: all blocks run at once, or the launch fails
_MASK = 2**64 - 1

# Each launch borrows a block, so that threads share none. The driver has copied it when the call returns.
_TEMPLATE = """\
def bind(pack, launch, function, retry, new_block, constants, may_unload, launched_on):
    ({constants}) = constants
    spare = []
    def run(slots, stream):
        try:
            memory, config, parameters = block = spare.pop()
        except IndexError:
            memory, config, parameters = block = new_block()
        pack(memory, {start}, stream, {words})
        if launch(config, function, parameters, None):
            retry(config, parameters)
        spare.append(block)
        if stream and may_unload:
            launched_on(stream)
    return run
"""


def launcher(kernel: Kernel, function: Function, context: c_void_p) -> Launcher:
    driver.settle_in(context)  # or this thread's first launch is refused, which a sanitizer reports
    handle = function.handle
    constants: list[int] = []
    words = [_expression(word, constants) for word in kernel.words or (Word(ZERO),)]
    attributes = f"{addressof(_COOPERATIVE)}, 1" if kernel.cooperative else "0, 0"
    header = _GEOMETRY.size + struct.calcsize(_STREAM)
    geometry = (kernel.groups, 1, 1, kernel.threads, 1, 1, kernel.dynamic_shared_bytes)

    def new_block() -> tuple[Any, Any, Any]:
        memory = (ctypes.c_uint64 * (header // 8 + len(words)))()
        _GEOMETRY.pack_into(memory, 0, *geometry)
        return memoryview(memory).cast("B"), byref(memory), byref(c_void_p(addressof(memory) + header))

    def retry(config: Any, parameters: Any) -> None:
        # Asking which context is current would cost every launch, and the driver refuses a wrong one anyway.
        driver.settle_in(context)
        with driver.current(context):
            driver.call("cuLaunchKernelEx", config, handle, parameters, None)

    pack = struct.Struct(f"{_STREAM}{len(words)}Q").pack_into
    bind = _binder(", ".join([attributes, *words]), len(constants))
    launch = driver.library().cuLaunchKernelEx
    return bind(pack, launch, handle, retry, new_block, constants, function.may_unload, function.launched_on)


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
    names = "".join(f"c{i}, " for i in range(constants))
    source = _TEMPLATE.format(words=words, constants=names, start=_GEOMETRY.size)
    exec(compile(source, "<raster launch>", "exec"), scope)
    return scope["bind"]
