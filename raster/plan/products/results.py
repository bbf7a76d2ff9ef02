"""How a tensor-core kernel's sums leave it: through shared memory, in items of neighbours along a row."""

from math import gcd

from raster.ir.dtypes import is_half
from raster.plan.lanes import CHUNK, alignment
from raster.plan.nodes import Apply, Expr, Node
from raster.plan.products.recognise import Product


def total_of(product: Product) -> Expr:
    """What the epilogue starts from: the fold, or its rounding to 16 bits if nothing else is used."""
    users = [expr for expr in product.node.exprs if product.fold in expr.children]
    if len(users) == 1 and isinstance(users[0], Apply) and users[0].op == "cast":
        return users[0] if is_half(users[0].dtype) else product.fold
    return product.fold


def store_width(node: Node, axis: int) -> int:
    """How many neighbours along `axis` every row of the store is aligned for."""
    store = node.store
    if store.strides[axis] != 1 or store.layout:
        return 1
    others = (stride for other, stride in enumerate(store.strides) if other != axis)
    return gcd(max(alignment(store, others) // store.storage.dtype.itemsize, 1), node.sizes[axis], CHUNK // 2)
