"""What the printers of all kernel families share."""

from raster.codegen import scalars
from raster.codegen.gpu import accesses, texels
from raster.codegen.gpu.accesses import Place
from raster.codegen.gpu.points import Points, RunPoints
from raster.codegen.gpu.text import Body, with_constants
from raster.codegen.gpu.values import Values
from raster.codegen.sources import kernel_file
from raster.ir.dtypes import is_float
from raster.plan.nodes import Apply, Fold, Node
from raster.plan.rewriting import with_replaced


def family(file: str, functions: str, **constants: object) -> str:
    """A piece's code: its constants and generated functions, and then the kernel file that calls them."""
    return with_constants(constants, functions + kernel_file(f"common_kernels/{file}"))


def getter(name: str, value: str) -> str:
    """A function by which the kernel file gets a number that may be an argument."""
    return f"FUNCTION Index OWN({name})(ROW_PARAMETER) {{ return {value}; }}\n"


def values_at(body: Body, node: Node, at: Points) -> Values:
    return Values(body, at, (*node.store.children, *filter(None, [node.guard]), node.value), node.store)


def store_places(node: Node, values: Values) -> list[Place]:
    places = []
    for lane, (offset, valid) in enumerate(values.places(node.store)):
        guard = [values.value(node.guard, lane)] if node.guard else []
        places.append(Place(offset, values.body.all_of([*values.points.active, *guard, *valid])))
    return places


def store(node: Node, values: Values) -> None:
    at = values.points
    bits = [values.bits(node.value, lane) for lane in range(at.count)]
    if node.store.storage.image:
        texels.store(values.body, node, store_places(node, values), bits)
    elif isinstance(at, RunPoints) and at.loose:
        accesses.store_overhanging(values.body, node.store, at, bits)
    else:
        accesses.store(values.body, node.store, store_places(node, values), bits)


def folded_in(fold: Fold, total: str, values: Values, lane: int) -> str:
    """The total with one lane's term folded in, by a fused multiply-add if it can be."""
    term = fold.body
    if fold.op == "add" and isinstance(term, Apply) and term.op == "multiply" and is_float(fold.dtype):
        return f"fma({', '.join(values.value(factor, lane) for factor in term.args)}, {total})"
    return scalars.apply(fold.op, fold.dtype, [total, values.value(term, lane)])


def epilogue_of(node: Node) -> tuple[Node, Fold]:
    """The node with a stand-in for its fold that has none of the fold's loads, and that stand-in."""
    (fold,) = node.folds
    total = Fold(fold.op, fold.start, fold.start)
    return with_replaced(node, fold, total), total
