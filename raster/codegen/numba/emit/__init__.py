"""Compiling generated source. This package is the only part of raster that imports Numba.

A loop nest is a Python function of an Emitter. It runs once, and emits the LLVM code of its loops for
Numba's code generator to optimise and compile. Going around Numba's bytecode front end gives what its types
lack, such as vectors and 16-bit floats, and saves the time it takes to start and to infer types.
"""

from itertools import count
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from raster.codegen.numba.emit.emitter import Emitter
from raster.codegen.numba.emit.values import I64, Value
from raster.ir.dtypes import INT64

_numbers = count()  # all of a process's kernels share one table of symbols


class Compiled(NamedTuple):
    symbol: str  # of `void kernel(int64 *table, int64 *slots, int64 first, int64 last)`
    code: bytes  # an object file


def compile_kernel(source: str) -> Compiled:
    """`source` defines `kernel(k, first, last)`."""
    functions: dict[str, Any] = {}
    exec(compile(source, "<raster kernel>", "exec"), functions)
    name = f"raster_kernel_{next(_numbers)}"
    with global_compiler_lock:
        library = cpu_target.target_context.codegen().create_library(name)
        library.enable_object_caching()
        module = library.create_ir_module(name)
        entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 4), name)
        builder = ir.IRBuilder(entry.append_basic_block())
        table, slots, first, last = (Value(builder, argument, INT64) for argument in entry.args)
        Emitter(builder, table, slots).call(functions["kernel"], first, last)
        builder.ret_void()
        library.add_ir_module(module)
        _, _, (code, _) = library.serialize_using_object_code()
        return Compiled(name, code)
