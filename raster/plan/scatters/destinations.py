"""Rule 2: rewrites that give repeated destinations their meaning, using only nodes."""

from dataclasses import replace
from math import prod

from raster.ir.dtypes import fold_dtype, is_float
from raster.plan.axes import reordered
from raster.plan.exprs import apply, cast, constant, identity, varying_axes, where
from raster.plan.facts import Options, Target
from raster.plan.nodes import Expr, Fold, Load, Mode, Node
from raster.plan.overlap import colliding_axes, stores_distinctly
from raster.plan.scatters.exact_sums import MAX_TERMS, exact_sums
from raster.plan.scatters.shadows import owners, smallest_shadow
from raster.plan.scratch import spill, without_fold_axes

# An ordered walk does well if it is this short, or if this many threads each take one.
_SHORT_WALK, _MANY_WALKERS = 128, 1 << 15


def resolved(node: Node, target: Target, options: Options) -> list[Node]:
    """Nodes with the same effect, none of them Mode.REPEATED."""
    if stores_distinctly(node) or not all(lookup.extent for lookup in node.store.lookups):
        return [_updating(node, Mode.DISTINCT)]
    if longer := _with_longer_fold(node):
        return resolved(longer, target, options)
    if node.folded:
        writer, value = spill(node, node.value, "products", folds=True)
        return [writer, *resolved(without_fold_axes(node, value), target, options)]

    still = _still_axes(node)
    if still:
        return resolved(_reducing(node, still) if node.accumulate else _last_of(node, still), target, options)
    if not node.accumulate:
        atomics = _has_atomics(target, 4 if prod(node.sizes) < 2**32 else 8)
        return _by_owner(node) if atomics else [_ordered(node)]
    return _accumulated(node, target, options)


def _accumulated(node: Node, target: Target, options: Options) -> list[Node]:
    """For destinations that repeat in a way that only the indices tell."""
    dst = node.store.storage.dtype
    dtype = fold_dtype(dst, node.value.dtype)
    atomic = _has_atomics(target, dtype.itemsize)
    if options.deterministic and is_float(dtype) and node.accumulate not in ("minimum", "maximum"):
        atomic, steps = False, prod(node.sizes[axis] for axis in colliding_axes(node.store, node.sizes))
        summed = node.accumulate != "multiply" and "float64" in target.features
        slow = _SHORT_WALK < steps <= MAX_TERMS and prod(node.sizes) < steps * _MANY_WALKERS
        if summed and slow and _has_atomics(target, 8):
            return exact_sums(node, steps)
    before, node, after = _through_wide_copy(node, target) if dtype != dst else ([], node, [])
    folding = replace(node, value=cast(node.value, dtype), mode=Mode.ATOMIC) if atomic else _ordered(node)
    return [*before, folding, *after]


def spelt_out(node: Node) -> Node | None:
    """An accumulation as a node that loads each destination once and stores it once, if it can be."""
    if not stores_distinctly(node) and not node.folded and (still := _still_axes(node)):
        node = _reducing(node, still)
    node = _with_longer_fold(node) or node
    return _updating(node, node.mode) if stores_distinctly(node) else None


def _has_atomics(target: Target, width: int) -> bool:
    return target.kind != "cpu" and (width == 4 or "atomic64" in target.features)


def stored_value(node: Node) -> Expr:
    """What a point leaves in its destination, with `accumulate` spelt out as a load from there."""
    if not node.accumulate:
        return node.value
    dst = node.store.storage.dtype
    dtype = fold_dtype(dst, node.value.dtype)
    return cast(apply(node.accumulate, cast(Load(node.store), dtype), cast(node.value, dtype)), dst)


def _updating(node: Node, mode: Mode) -> Node:
    return replace(node, value=stored_value(node), accumulate=None, mode=mode)


def _still_axes(node: Node) -> list[int]:
    """The axes along which the destination stays put, and which can be folded or cut to their last point."""
    deciding = list(node.store.children)
    if not node.accumulate:
        deciding += [node.guard] if node.guard else []
        deciding += [e for x in node.lookups if x.fault for e in (x.index, x.when) if e]
    moving = varying_axes(deciding)
    strides = node.store.strides
    return [
        axis for axis, size in enumerate(node.sizes) if size > 1 and not strides[axis] and axis not in moving
    ]


def _last_of(node: Node, still: list[int]) -> Node:
    others = [axis for axis in range(len(node.sizes)) if axis not in still]
    return reordered(node, others, start=tuple((axis, node.sizes[axis] - 1) for axis in still))


def _reducing(node: Node, still: list[int]) -> Node:
    """The accumulation with these axes as a Fold, whose total it accumulates."""
    assert node.accumulate
    op = "add" if node.accumulate == "subtract" else node.accumulate
    dtype = fold_dtype(node.store.storage.dtype, node.value.dtype)
    start, body, guard = identity(op, dtype), cast(node.value, dtype), node.guard
    if guard and varying_axes([guard]).intersection(still):
        # Subtracting -0.0 would turn a destination of -0.0 into 0.0.
        start = constant(0, dtype) if node.accumulate == "subtract" else start
        body, guard = where(guard, body, start), None
    others = [axis for axis in range(len(node.sizes)) if axis not in still]
    return reordered(
        replace(node, value=Fold(op, start, body), guard=guard), others + still, folded=len(still)
    )


def _with_longer_fold(node: Node) -> Node | None:
    """Sums that add into one destination, such as the products of `c += a[i] @ b[i]`, are one longer sum."""
    value, rank = node.value, len(node.outer)
    if not (isinstance(value, Fold) and value.op == node.accumulate):
        return None
    if value.dtype != fold_dtype(node.store.storage.dtype, value.dtype):
        return None
    guarded = varying_axes(filter(None, [node.guard]))
    still = [axis for axis in _still_axes(node) if axis < rank and axis not in guarded]
    order = [*(axis for axis in range(rank) if axis not in still), *still, *range(rank, len(node.sizes))]
    return reordered(node, order, folded=node.folded + len(still)) if still else None


def _ordered(node: Node) -> Node:
    colliding = colliding_axes(node.store, node.sizes)
    others = [axis for axis in range(len(node.sizes)) if axis not in colliding]
    return _updating(reordered(node, others + colliding, folded=len(colliding)), Mode.ORDERED)


def _through_wide_copy(node: Node, target: Target) -> tuple[list[Node], Node, list[Node]]:
    """Fold into a copy of the touched elements in the fold's own dtype, and cast back once."""
    store = node.store
    dtype = fold_dtype(store.storage.dtype, node.value.dtype)
    preparing, wide = smallest_shadow(node, "wide sums", dtype, _has_atomics(target, 4))
    copying = replace(node, accumulate=None, mode=Mode.DISTINCT)
    before = replace(copying, store=wide, value=cast(Load(store), dtype))
    after = replace(copying, value=cast(Load(wide), store.storage.dtype))
    return [*preparing, before], replace(node, store=wide), [after]


def _by_owner(node: Node) -> list[Node]:
    """Last write wins: each destination first learns the highest rank among its writers."""
    found = owners(node)
    wins = apply("equal", found.owner, found.rank)
    guard = apply("bitwise_and", node.guard, wins) if node.guard else wins
    return [*found.nodes, replace(node, guard=guard, mode=Mode.DISTINCT)]
