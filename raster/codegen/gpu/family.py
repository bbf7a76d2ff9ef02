"""What the printers of all kernel families share."""

from raster.codegen.gpu import accesses, texels
from raster.codegen.gpu.accesses import Place
from raster.codegen.gpu.points import Points, RunPoints
from raster.codegen.gpu.text import Body
from raster.codegen.gpu.values import Values
from raster.codegen.sources import kernel_file
from raster.plan.nodes import Node


def family(file: str, functions: str, **constants: object) -> str:
    """A piece's code: its constants and generated functions, and then the kernel file that calls them."""
    defined = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return (
        defined
        + functions
        + kernel_file(f"common_kernels/{file}")
        + "".join(f"#undef {name}\n" for name in constants)
    )


def getter(name: str, value: str) -> str:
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
