"""Stores that fold atomically: by one instruction where the device has it, else by swapping."""

from raster.codegen import scalars
from raster.codegen.gpu import accesses
from raster.codegen.gpu.family import family, store_places
from raster.codegen.gpu.text import Body
from raster.codegen.gpu.values import Values
from raster.ir.dtypes import FLOAT32, UINT32, is_integer
from raster.plan.facts import Target
from raster.plan.nodes import Node


def fold_atomically(node: Node, values: Values, target: Target) -> str:
    """Returns the code that the statement needs before it, if any."""
    assert node.accumulate
    body, dtype, op = values.body, node.value.dtype, node.accumulate
    ((offset, valid),) = store_places(node, values)
    at, term, width = (
        accesses.address(body, node.store, offset),
        values.value(node.value, 0),
        8 * dtype.itemsize,
    )
    sign = "-" if op == "subtract" else ""
    if op in ("add", "subtract") and is_integer(dtype):
        body.do(f"atomic_add{width}({at}, {sign}u{width}({term}))", valid)
    elif (
        op in ("add", "subtract")
        and dtype == FLOAT32
        and (target.kind == "cuda" or "atomic_add_f32" in target.features)
    ):
        body.do(f"atomic_add_float({at}, {sign}{term})", valid)
    elif op == "maximum" and dtype == UINT32:
        body.do(f"atomic_max32({at}, {term})", valid)
    else:
        body.do(f"fold_by_swapping({at}, {term})", valid)
        combine = Body(body.row)
        old = combine.let("Total", scalars.decode(dtype, "(bits)"))
        combine.do(
            f"return {scalars.encode(dtype, combine.let('Total', scalars.apply(op, dtype, [old, 'term'])))}"
        )
        names = {
            "Bits": f"u{width}",
            "Total": scalars.register(dtype),
            "compare_and_swap": f"compare_and_swap{width}",
        }
        return family("swap.inc", combine.function("Bits combine(Bits bits, Total term)"), **names)
    return ""
