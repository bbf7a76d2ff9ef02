"""Deciding once for all the nodes that differ only in their buffers, as a model's repeated layers do."""

from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np

from raster.plan.nodes import Access, Apply, Argument, Expr, Fold, Load, Lookup, Node, Storage
from raster.plan.rewriting import with_accesses

T = TypeVar("T")
_Copier = Callable[[Node], Any]
_PLAIN = (type(None), int, float, str, range, Enum, np.dtype)
_facts = attrgetter(*(field.name for field in fields(Storage) if field.name not in ("name", "argument")))


class OnceForAlike(Generic[T]):
    """Wraps a function of a node, and calls it only for the first node of each structure.

    Later ones get a copy of that answer, which holds their own expressions and storages.
    """

    def __init__(self, function: Callable[[Node], T]) -> None:
        self._function = function
        self._firsts: dict[Hashable, tuple[Node, T]] = {}
        self._copiers: dict[Node, _Copier | None] = {}

    def __call__(self, node: Node) -> T:
        key = _structure(node)
        if (known := self._firsts.get(key)) is None:
            return self._firsts.setdefault(key, (node, self._function(node)))[1]
        first, answer = known
        if first not in self._copiers:
            try:
                self._copiers[first] = _answer_copier(answer, first)
            except _TooParticular:
                self._copiers[first] = None
        copier = self._copiers[first]
        return copier(node) if copier else self._function(node)  # type: ignore[no-any-return]


class _TooParticular(Exception):
    """The answer holds something of its own node that has no counterpart in another."""


def _answer_copier(answer: Any, first: Node) -> _Copier:
    if not isinstance(answer, list):
        return _copier(answer, first) or (lambda node: answer)
    # These would keep the first node's description of a stray index, or its argument.
    if first.may_fault or any(isinstance(expr, Argument) for expr in first.exprs):
        raise _TooParticular
    return partial(_nodes_for, answer, first)


def _nodes_for(parts: list[Node], first: Node, node: Node) -> list[Node]:
    """The nodes that run in place of `first`, moved to the storages of `node` and to scratch of their own."""
    storages = {x.storage: replace(x.storage) for part in parts for x in part.accesses}
    storages |= {old.storage: new.storage for old, new in zip(first.accesses, node.accesses, strict=True)}

    def moved(access: Access) -> Access:
        return access._replace(storage=storages[access.storage])

    return [with_accesses(part, moved, origins=node.origins) for part in parts]


def _copier(value: Any, first: Node) -> _Copier | None:
    """From a node like `first` to its own version of `value`; None if that is the value itself."""
    if value is first:
        return lambda node: node
    if isinstance(value, Access) and value in first.reads:
        place = first.reads.index(value)
        return lambda node: node.reads[place]
    if value is first.store:
        return lambda node: node.store
    if isinstance(value, Expr) and value in first.exprs:
        place = first.exprs.index(value)
        return lambda node: node.exprs[place]
    if isinstance(value, _PLAIN):
        return None
    # Anything else that cannot be taken apart might hide the first node's buffers.
    if isinstance(value, Expr | Storage | Node) or not (isinstance(value, tuple) or is_dataclass(value)):
        raise _TooParticular
    parts = value if isinstance(value, tuple) else [getattr(value, field.name) for field in fields(value)]
    copiers = [_copier(part, first) for part in parts]
    if not any(copiers):
        return None
    build: Any = (lambda *items: items) if type(value) is tuple else type(value)
    return lambda node: build(*[copy(node) if copy else x for x, copy in zip(parts, copiers, strict=True)])


@lru_cache(maxsize=1)  # staging asks, and then scheduling
def _structure(node: Node) -> Hashable:
    """All that the node is, with numbers in place of its storages and expressions, and without its labels."""
    numbers: dict[Expr | None, int] = {expr: k for k, expr in enumerate(node.exprs)}
    storages: dict[Storage, Hashable] = {}

    def of_storage(storage: Storage) -> Hashable:
        if storage not in storages:
            storages[storage] = len(storages), storage.argument is None, _facts(storage)
        return storages[storage]

    def of_access(access: Access) -> Hashable:
        storage, offset, strides, step, lookups, layout = access
        found = of_storage(storage), offset, strides, step, layout
        return (found, *map(of_lookup, lookups)) if lookups else found

    def of_lookup(x: Lookup) -> Hashable:
        return numbers[x.index], x.stride, x.extent, x.fault is None, numbers.get(x.when), x.unique

    def of_expr(expr: Expr) -> Hashable:
        if type(expr) is Load:
            return of_access(expr.access)
        if isinstance(expr, (Apply, Fold)):
            return type(expr), expr.op, expr.dtype, *map(numbers.get, expr.children)
        return of_storage(expr.storage) if type(expr) is Argument else expr

    roots = numbers[node.value], numbers.get(node.guard), of_access(node.store)
    return node.sizes, node.folded, node.mode, node.accumulate, roots, *map(of_expr, node.exprs)
