"""A loop's limit. Guards give it its meaning anywhere; a kernel that runs the whole loop just stops there."""

from dataclasses import replace

from raster.plan.exprs import apply
from raster.plan.nodes import Access, Expr, Index, Load, Node, Repeat, Storage
from raster.plan.rewriting import with_accesses

MANY = 1 << 16  # iterations: so many are taken for a bound that the limit is meant to cut short


def limited(node: Node, limit: Storage) -> Node:
    """The node storing nothing, and reporting no stray index, in iterations from the limit on."""
    still = (0,) * len(node.sizes)
    return _guarded(node, apply("less", Index(0, still, 1), Load(Access(limit, 0, still))))


def unlimited(loop: Repeat) -> list[Node]:
    """The body, for a kernel that reads the limit itself."""
    return [_guarded(node, None) if loop.limit else node for node in loop.body]


def mostly_idle(loop: Repeat) -> bool:
    """Whether stopping at the limit matters more than the speed of an iteration."""
    return loop.limit is not None and loop.count > MANY


def _guarded(node: Node, running: Expr | None) -> Node:
    """The node storing, and reporting stray indices, only where `running` holds; with None, everywhere."""

    def reporting(access: Access) -> Access:
        return access._replace(
            lookups=tuple(x._replace(when=running) if x.fault else x for x in access.lookups)
        )

    return replace(with_accesses(node, reporting), guard=running)
