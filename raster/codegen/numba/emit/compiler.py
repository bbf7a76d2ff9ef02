"""Generated source to an object file, by Numba's code generator."""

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
    symbol: str  # of `void kernel(int64 *table, int64 *slots, int64 later, int64 first, int64 last)`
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
        entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 5), name)
        builder = ir.IRBuilder(entry.append_basic_block())
        table, slots, later, first, last = (Value(builder, argument, INT64) for argument in entry.args)
        Emitter.later_by(later, table, slots).call(functions["kernel"], first, last)
        builder.ret_void()
        library.add_ir_module(module)
        _, _, (code, _) = library.serialize_using_object_code()
        return Compiled(name, code)
