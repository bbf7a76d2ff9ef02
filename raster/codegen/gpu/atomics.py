"""Stores that fold atomically: by one instruction where the device has it, else by swapping."""

from collections.abc import Sequence

from raster.codegen import scalars
from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Place
from raster.codegen.gpu.family import family, store_places
from raster.codegen.gpu.text import Body
from raster.codegen.gpu.values import Values
from raster.ir.dtypes import DType, is_integer
from raster.plan.facts import Target
from raster.plan.maps.choices import adds_vectors
from raster.plan.nodes import Node


def fold_atomically(node: Node, values: Values, target: Target) -> str:
    """Returns the code that the statements need before them, if any."""
    assert node.accumulate
    body, dtype, op = values.body, node.value.dtype, node.accumulate
    places = store_places(node, values)
    terms = [values.value(node.value, lane) for lane in range(len(places))]
    native = _instruction(op, dtype, target)
    if native and op == "subtract":
        terms = [body.let(scalars.register(dtype), scalars.apply("negative", dtype, [x])) for x in terms]
    for lanes in _together(node, places, target):
        offset, valid = places[lanes[0]]
        name = (native or "fold_by_swapping") + (f"x{len(lanes)}" if len(lanes) > 1 else "")
        arguments = ", ".join([accesses.address(body, node.store, offset), *(terms[k] for k in lanes)])
        body.do(f"{name}({arguments}) /* lane {lanes[0]} */", valid)  # equal lanes must each be folded in
    return "" if native else _by_swapping(Body(body.row), op, dtype)


def _instruction(op: str, dtype: DType, target: Target) -> str | None:
    kind = scalars.register(dtype)
    if op in ("add", "subtract"):
        if is_integer(dtype):
            return f"atomic_add{8 * dtype.itemsize}"
        if target.kind == "cuda" or f"atomic_add_{kind}" in target.features:
            return f"atomic_add_{kind}"
    return f"atomic_{op[:3]}_{kind}" if op in ("minimum", "maximum") and is_integer(dtype) else None


def _together(node: Node, places: Sequence[Place], target: Target) -> list[list[int]]:
    """The lanes of each instruction."""
    if adds_vectors(node, target) and len(set(places)) == len(places):
        return accesses.aligned_runs(node.store, places)
    return [[lane] for lane in range(len(places))]


def _by_swapping(combine: Body, op: str, dtype: DType) -> str:
    width = 8 * dtype.itemsize
    old = combine.let("Total", scalars.decode(dtype, "(bits)"))

    def folded(*args: str) -> str:
        return scalars.encode(dtype, combine.let("Total", scalars.apply(op, dtype, args)))

    bits = folded(old, "term")
    if op in ("minimum", "maximum"):  # the bits settle a tie between zeros or NaNs, so order never shows
        bits = f"max({bits}, {folded('term', old)})"
    combine.do(f"return {bits}")
    names = {
        "Bits": f"u{width}",
        "Total": scalars.register(dtype),
        "compare_and_swap": f"compare_and_swap{width}",
    }
    return family("swap.inc", combine.function("Bits combine(Bits bits, Total term)"), **names)
