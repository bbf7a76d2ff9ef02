"""Rewrites that spend one more launch on a product: splitting a long k, and sorting gathered batches."""

from dataclasses import replace
from math import prod

from raster.ir.dtypes import INT32, INT64
from raster.plan.axes import Remap, picking, reordered
from raster.plan.exprs import apply, cast, constant, cost, identity, varying_axes, where
from raster.plan.nodes import Access, Expr, Fold, Index, Load, Lookup, Mode, Node, walk
from raster.plan.product_blocks import reads_of
from raster.plan.products import Product
from raster.plan.scratch import temporary

_ALIGNED_TERMS = 16  # parts of such a length keep their rows aligned
_CACHED_BYTES = 16 << 20  # weights up to this size stay in a cache in any order
_FEW_USES = 128  # of each gathered element; with more, arithmetic hides the memory
_MOST_SORTED = 8192  # ranking compares every pair
_BYTES_TO_A_COMPARISON = 16  # that cost the same to read
_CHEAP_KEY = 8


def part_length(product: Product, parts: int) -> int:
    """Along the outermost k axis, for `parts` parts or up to twice as many; one that divides if any does."""
    size = product.k.sizes[0]
    longest = max(size // parts, 1)
    unit = _ALIGNED_TERMS if longest >= 2 * _ALIGNED_TERMS else 1
    longest -= longest % unit
    nearby = range(longest, longest // 2, -unit)[:256]
    return next((length for length in nearby if size % length == 0), longest)


def split_k(product: Product, length: int) -> list[Node]:
    """Products over `length` steps of the outermost k axis, and the node that sums and finishes them."""
    node, fold = product.node, product.fold
    rank = len(node.outer)
    whole, rest = divmod(node.sizes[rank], length)
    count = whole + bool(rest)
    sums = temporary("partial products", fold.dtype, [count, *node.outer])

    def parts(first: int, number: int, steps: int) -> Node:
        remap = Remap((((rank, length),), *picking(range(len(node.sizes))).moves), ((rank, first * length),))
        store = sums._replace(offset=first * sums.strides[0], strides=sums.strides + (0,) * node.folded)
        sizes = (number, *node.outer, steps, *node.sizes[rank + 1 :])
        return Node(sizes, store, remap.expr(fold), node.folded, Mode.DISTINCT, origins=node.origins)

    total = Fold("add", fold.start, Load(sums._replace(strides=(*sums.strides[1:], sums.strides[0]))))
    finish = reordered(node, range(rank + 1)).rewritten(
        lambda expr: total if isinstance(expr, Fold) else expr, sizes=(*node.outer, count), folded=1
    )
    return [parts(0, whole, length), *([parts(whole, 1, rest)] if rest else []), finish]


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

    changed = node.rewritten(change)
    return replace(changed, store=moved(changed.store))
