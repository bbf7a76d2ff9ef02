"""`precision="reduced"`: a float32 product whose factors are rounded for tensor cores.

They are rounded to bfloat16, which CUDA and Vulkan both multiply and which has float32's range. The rounding
is an ordinary prologue, so every product kernel takes it.
"""

from raster.ir.dtypes import BFLOAT16_LIMITS, FLOAT32, bfloat16, is_bfloat16
from raster.plan.exprs import apply, cast, constant, loads_under, where
from raster.plan.facts import Target
from raster.plan.nodes import Expr, Fold, Node, walk
from raster.plan.products import direct, tensor_cores
from raster.plan.products.recognise import Product, Side, product_of
from raster.plan.rewriting import with_replaced

_SHRINKING = 1 - 2**-8  # takes the largest float32 to the largest bfloat16


def reduced(product: Product, target: Target) -> Node:
    """The product's node, with rounded factors if tensor cores then make it faster."""
    node, dtypes = product.node, (product.a.dtype, product.b.dtype)
    if product.fold.dtype != FLOAT32 or FLOAT32 not in dtypes or direct.suits(product):
        return node
    terms = apply("multiply", _rounded(product.a), _rounded(product.b))
    rounded = with_replaced(node, product.fold, Fold("add", product.fold.start, terms))
    return rounded if any(tensor_cores.candidates(product_of(rounded), target)) else node


def unrounded(side: Side) -> Side:
    """The plain load that `reduced` made this side from, or else the side itself."""
    if not any(is_bfloat16(expr.dtype) for expr in walk([side.value])):
        return side  # without importing ml_dtypes
    loads = map(Side, loads_under(side.value))
    return next((load for load in loads if _rounded(load) is cast(side.value, FLOAT32)), side)


def _rounded(side: Side) -> Expr:
    value = cast(side.value, FLOAT32)
    if side.dtype == FLOAT32:  # the few finite values past bfloat16's largest must not round to infinity
        beyond = apply("greater", apply("abs", value), constant(BFLOAT16_LIMITS.largest, FLOAT32))
        value = where(beyond, apply("multiply", value, constant(_SHRINKING, FLOAT32)), value)
    return value if is_bfloat16(side.dtype) else cast(cast(value, bfloat16()), FLOAT32)
