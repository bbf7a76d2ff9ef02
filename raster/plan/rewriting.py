"""The commonest ways to change a node."""

from collections.abc import Callable
from typing import Any

from raster.plan.nodes import Access, Expr, Load, Node


def with_accesses(node: Node, change: Callable[[Access], Access], **fields: Any) -> Node:
    """The node with `change` applied to its store and to every load, and with `fields` replaced."""

    def visit(expr: Expr) -> Expr:
        return Load(change(expr.access)) if isinstance(expr, Load) else expr

    return node.rewritten(visit, store=change(node.store), **fields)


def with_replaced(node: Node, old: Expr, new: Expr, **fields: Any) -> Node:
    """The node with `new` wherever it had `old`, and with `fields` replaced."""
    return node.rewritten(lambda expr: new if expr is old else expr, **fields)


def joined_origins(*nodes: Node) -> tuple[str, ...]:
    """For a node that does the work of all these."""
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))
