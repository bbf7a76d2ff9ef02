"""Scratch that stands in for a store's repeated destinations: addresses meet there where the store's do."""

from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

from raster.ir.dtypes import INT64, SIGNED, UINT32, UINT64, DType
from raster.plan.axes import reordered
from raster.plan.compose import with_strides
from raster.plan.exprs import apply, cast, constant, varying_axes, where
from raster.plan.nodes import Access, Expr, Fold, Index, Load, Lookup, Mode, Node, Storage
from raster.plan.overlap import colliding_axes, reach, terms
from raster.plan.scratch import dense_along, temporary

_WORTH_SAVING = 1 << 20  # elements of scratch, at the price of two small launches


def shadow(store: Access, sizes: tuple[int, ...], name: str, dtype: DType) -> Access:
    """New scratch that is laid out like the store, with any common factor of its strides divided out."""
    strides = [stride if n else 0 for stride, n in terms(store, sizes)]
    unit = gcd(*strides) or 1
    access = with_strides(store, 0, [stride // unit for stride in strides])
    low, high = reach(access, sizes)
    return Access(Storage(name, dtype, 0, high - low), -low, access.strides, 0, access.lookups)


class Owners(NamedTuple):
    """For each destination, the highest rank among its writers. Ranks count points along `axes` from 1."""

    nodes: list[Node]  # that fill the table
    axes: list[int]  # along any other the same writer wins throughout, as in a scatter of whole rows
    owner: Expr  # 0 where an index strays
    rank: Expr


def owners(node: Node) -> Owners:
    deciding = varying_axes([*node.store.children, *([node.guard] if node.guard else [])])
    axes = sorted(deciding.union(colliding_axes(node.store, node.sizes)))
    sizes = tuple([size if axis in axes else 1 for axis, size in enumerate(node.sizes)])
    dtype = UINT32 if prod(sizes) < 2**32 else UINT64

    table = shadow(node.store, sizes, "last writers", dtype)
    rank = cast(Index(1, dense_along(axes, sizes), 0), dtype)
    if table.storage.high > max(4 * _WORTH_SAVING, prod(sizes) ** 2 // 4):
        return _by_comparing(node, axes, table, rank)
    claim = reordered(
        Node(node.sizes, table, rank, 0, Mode.ATOMIC, "maximum", node.guard, node.origins), axes
    )
    clear = Node(
        claim.sizes, claim.store, constant(0, dtype), 0, Mode.DISTINCT, None, claim.guard, node.origins
    )
    return Owners([clear, claim], axes, Load(table), rank)


def _by_comparing(node: Node, axes: list[int], table: Access, rank: Expr) -> Owners:
    """A few writers with a vast table to aim at compare their addresses pair by pair instead."""
    strides, count = dense_along(axes, node.sizes), prod(node.sizes[axis] for axis in axes)
    addresses = temporary("addresses", INT64, [count])
    found = temporary("last writers", rank.dtype, [count])

    address = _address(table, node.guard)
    listing = Node(node.sizes, addresses._replace(strides=strides), address, 0, Mode.DISTINCT)
    own, other = (Load(addresses._replace(strides=pair)) for pair in ((1, 0), (0, 1)))
    meets = apply("bitwise_and", apply("equal", own, other), apply("less_equal", constant(0, INT64), own))
    none = constant(0, rank.dtype)
    highest = Fold("maximum", none, where(meets, cast(Index(1, (0, 1), 0), rank.dtype), none))
    comparing = Node((count, count), found._replace(strides=(1, 0)), highest, 1, Mode.DISTINCT)
    nodes = [replace(part, origins=node.origins) for part in (reordered(listing, axes), comparing)]
    return Owners(nodes, axes, Load(found._replace(strides=strides)), rank)


def _address(access: Access, guard: Expr | None) -> Expr:
    """As an int64, which is -1 where nothing is stored."""
    zero = constant(0, INT64)
    address: Expr = Index(access.offset, access.strides, 0)
    conditions = [guard] if guard else []
    for lookup in access.lookups:
        index, extent = cast(lookup.index, INT64), constant(lookup.extent, INT64)
        if lookup.fault and lookup.index.dtype in SIGNED:
            index = where(apply("less", index, zero), apply("add", index, extent), index)
        conditions += [apply("less_equal", zero, index), apply("less", index, extent)]
        address = apply("add", address, apply("multiply", index, constant(lookup.stride, INT64)))
    for condition in conditions:
        address = where(condition, address, constant(-1, INT64))
    return address


def smallest_shadow(node: Node, name: str, dtype: DType, atomics: bool) -> tuple[list[Node], Access]:
    """A shadow, and the nodes that must run before it is used.

    A few rows that go into a large table need only a row each: those that meet share their owner's.
    """
    plain, points = shadow(node.store, node.sizes, name, dtype), prod(node.sizes)
    if not atomics or points >= 2**31 or plain.storage.high < 2 * points + _WORTH_SAVING:
        return [], plain
    found = owners(node)
    if 2 * found.nodes[0].store.storage.high > plain.storage.high:
        return [], plain
    in_row = [axis for axis in range(len(node.sizes)) if axis not in found.axes]
    strides, length = dense_along(in_row, node.sizes), prod(node.sizes[axis] for axis in in_row)
    place = Lookup(apply("subtract", found.owner, constant(1, UINT32)), length, points // length)
    return found.nodes, Access(Storage(name, dtype, 0, points), 0, strides, lookups=(place,))


def twin(access: Access, name: str, dtype: DType) -> Access:
    """The same addresses in new scratch."""
    return access._replace(storage=replace(access.storage, name=name, dtype=dtype))
