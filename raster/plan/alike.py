"""Deciding once for all the nodes that differ only in their buffers, as a model's repeated layers do."""

from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass
from operator import attrgetter
from typing import Any, Generic, TypeVar

from raster.plan.nodes import Access, Apply, Argument, Expr, Fold, Load, Node, Storage

T = TypeVar("T")
_facts = attrgetter(*(field.name for field in fields(Storage) if field.name not in ("name", "argument")))


class OnceForAlike(Generic[T]):
    """A function of a node. An answer that names none of the node's own values serves its likes too."""

    def __init__(self, function: Callable[[Node], T]) -> None:
        self._function = function
        self._answers: dict[Hashable, T] = {}
        self._general: dict[Hashable, bool] = {}

    def __call__(self, node: Node) -> T:
        key = _structure(node)
        if key not in self._answers:
            return self._answers.setdefault(key, self._function(node))
        if key not in self._general:
            self._general[key] = _is_general(self._answers[key])
        return self._answers[key] if self._general[key] else self._function(node)


def _is_general(answer: Any) -> bool:
    if isinstance(answer, Expr | Storage | Node):
        return False
    if isinstance(answer, tuple | list | frozenset):
        return all(map(_is_general, answer))
    if is_dataclass(answer):
        return all(map(_is_general, vars(answer).values()))
    return not isinstance(answer, dict | set)


def _structure(node: Node) -> Hashable:
    """All that the node is, with numbers in place of its storages and expressions, and without its labels."""
    numbers: dict[Expr | None, int] = {expr: k for k, expr in enumerate(node.exprs)}
    storages: dict[Storage, int] = {}

    def of_storage(storage: Storage) -> Hashable:
        return storages.setdefault(storage, len(storages)), storage.argument is None, _facts(storage)

    def of_access(access: Access) -> Hashable:
        lookups = (
            (numbers[x.index], x.stride, x.extent, x.fault is None, numbers.get(x.when), x.unique)
            for x in access.lookups
        )
        return of_storage(access.storage), access.offset, access.strides, access.step, access.layout, *lookups

    def of_expr(expr: Expr) -> Hashable:
        if isinstance(expr, Apply | Fold):
            return type(expr), expr.op, expr.dtype, *[numbers[child] for child in expr.children]
        if isinstance(expr, Load):
            return of_access(expr.access)
        return of_storage(expr.storage) if isinstance(expr, Argument) else expr

    roots = numbers[node.value], numbers.get(node.guard), of_access(node.store)
    return node.sizes, node.folded, node.mode, node.accumulate, roots, *map(of_expr, node.exprs)
