"""What generated kernels import.

A loop nest is a Python function of an Emitter. Numba runs it once, as an intrinsic, and it emits the
LLVM code of its loops. That gives what Numba's own types lack, such as vectors and 16-bit floats, and
spares it inferring a type for every operation, which is most of the time it takes to compile.
"""

from collections.abc import Callable
from typing import Any

from numba import cfunc, types
from numba.extending import intrinsic

from raster.codegen.numba.emit.emitter import Emitter
from raster.codegen.numba.emit.values import Value
from raster.ir.dtypes import INT64

# The addresses of the table of words and of the slots, then the first unit of work and one past the last.
_SIGNATURE = types.void(types.int64, types.int64, types.int64, types.int64)

entry_point = cfunc(_SIGNATURE, error_model="numpy")


def emitted(body: Callable[[Emitter, Value, Value], None]) -> Any:
    """Make `body(k, first, last)` callable from an entry point."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, slots, first, last = (Value(builder, argument, INT64) for argument in arguments)
        Emitter(builder, table, slots).call(body, first, last)
        return context.get_dummy_value()

    def declare(context: Any, table: Any, slots: Any, first: Any, last: Any) -> Any:
        return _SIGNATURE, emit

    return intrinsic(declare)
