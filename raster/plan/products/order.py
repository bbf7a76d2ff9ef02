"""Sorting the batches of a gathered product by the weights that they pick, for one more launch."""

from dataclasses import replace
from math import prod

from raster.ir.dtypes import INT32, INT64
from raster.plan.axes import picking
from raster.plan.exprs import apply, cast, constant, cost, identity, varying_axes, where
from raster.plan.nodes import Access, Expr, Fold, Index, Load, Lookup, Mode, Node, walk
from raster.plan.products.blocks import reads_of
from raster.plan.products.recognise import Product
from raster.plan.scratch import temporary

_CACHED_BYTES = 16 << 20  # weights up to this size stay in a cache in any order
_FEW_USES = 128  # of each gathered element; with more, arithmetic hides the memory
_MOST_SORTED = 8192  # ranking compares every pair
_BYTES_TO_A_COMPARISON = 16  # that cost the same to read
_CHEAP_KEY = 8


def in_lookup_order(product: Product) -> list[Node] | None:
    """A node that sorts the batches by the weights they pick, and the product visiting them in that order.

    Batches that pick the same weights then run together, and all but one find them in the cache.
    """
    for side, uses in (product.b, product.m.size), (product.a, product.n.size):
        for read in reads_of(side) if uses <= _FEW_USES else ():
            for lookup in read.lookups:
                axes = varying_axes([lookup.index])
                if len(axes) == 1 and _worth_sorting(product, read, lookup, min(axes)):
                    sorting = _sorting(product.node, lookup.index, min(axes))
                    return [sorting, _visiting(product.node, min(axes), sorting)]
    return None


def _worth_sorting(product: Product, read: Access, lookup: Lookup, axis: int) -> bool:
    sizes = product.node.sizes
    if axis not in product.batch.numbers or read.strides[axis] or cost(walk([lookup.index])) > _CHEAP_KEY:
        return False
    matrix = prod(size for size, stride in zip(sizes, read.strides, strict=True) if stride)
    matrix *= read.storage.dtype.itemsize
    repeats = lookup.extent <= sizes[axis] <= min(_MOST_SORTED, matrix // _BYTES_TO_A_COMPARISON)
    return repeats and lookup.extent * matrix > _CACHED_BYTES


def _sorting(node: Node, key: Expr, axis: int) -> Node:
    """Each batch stores its own number at its rank, which is how many batches come before it."""
    count = node.sizes[axis]
    mine, other = picking([axis, None]).expr(key), picking([None, axis]).expr(key)
    me, them = (cast(Index(0, strides, 0), INT32) for strides in ((1, 0), (0, 1)))
    before = where(apply("equal", other, mine), apply("less", them, me), apply("less", other, mine))
    rank = Fold("add", identity("add", INT32), cast(before, INT32))
    order = temporary("order of lookups", INT32, [count])
    store = order._replace(strides=(0, 0), lookups=(Lookup(rank, 1, count),))
    return Node((count, count), store, me, 1, Mode.DISTINCT, origins=node.origins)


def _visiting(node: Node, axis: int, sorting: Node) -> Node:
    """The node with its coordinate along `axis` read from the table that `sorting` stores."""
    along = tuple(int(k == axis) for k in range(len(node.sizes)))
    position = Load(Access(sorting.store.storage, 0, along))

    def without_axis(strides: tuple[int, ...]) -> tuple[int, ...]:
        return (*strides[:axis], 0, *strides[axis + 1 :])

    def moved(access: Access) -> Access:
        if not access.strides[axis]:
            return access
        lookups = (*access.lookups, Lookup(position, access.strides[axis], node.sizes[axis]))
        return access._replace(strides=without_axis(access.strides), lookups=lookups)

    def change(expr: Expr) -> Expr:
        if isinstance(expr, Index) and expr.strides[axis]:
            distance = apply("multiply", cast(position, INT64), constant(expr.strides[axis], INT64))
            return apply("add", Index(expr.offset, without_axis(expr.strides), expr.step), distance)
        return Load(moved(expr.access)) if isinstance(expr, Load) else expr

    changed = node.rewritten(change)  # first, or the store's new lookup would be moved too
    return replace(changed, store=moved(changed.store))
