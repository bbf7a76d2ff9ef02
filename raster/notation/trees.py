"""Arguments and results, nested in lists, tuples and dicts."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from raster.errors import RasterTypeError
from raster.runtime.keys import Path


def items_of(tree: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and children, or None for a leaf."""
    if isinstance(tree, dict):
        return list(tree.items())
    return list(enumerate(tree)) if isinstance(tree, list | tuple) else None


def builder_of(tree: Any) -> Callable[[list[Any]], Any]:
    """A function from new children to a container like this one. It keeps none of the old children."""
    kind: Any = type(tree)
    if kind in (dict, OrderedDict, defaultdict):
        keys, first = list(tree), (tree.default_factory,) if kind is defaultdict else ()
        return lambda children: kind(*first, zip(keys, children, strict=True))
    if isinstance(tree, dict):
        keys = list(tree)
        return lambda children: kind(dict(zip(keys, children, strict=True)))
    if hasattr(tree, "_make"):
        return kind._make  # type: ignore[no-any-return]
    return kind


def mapped(change: Callable[[Any, Path], Any], tree: Any, path: Path = ()) -> Any:
    """The tree with each leaf replaced by `change(leaf, path)`."""
    items = items_of(tree)
    if items is None:
        return change(tree, path)
    children = [mapped(change, child, (*path, key)) for key, child in items]
    try:
        return builder_of(tree)(children)
    except TypeError as error:
        raise RasterTypeError(
            f"a {type(tree).__name__} cannot be rebuilt from its items; use a plain list, tuple or dict"
        ) from error


def nodes(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every container and leaf, in order."""
    yield path, tree
    for key, child in items_of(tree) or ():
        yield from nodes(child, (*path, key))
