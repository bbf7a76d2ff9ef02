"""Keys that tell apart values which Python calls equal: 1, 1.0 and True, or 0.0 and -0.0."""

import sys
from collections.abc import Hashable
from enum import Enum
from typing import Any

import numpy as np

_BY_REPR = (float, complex, range, np.generic)
_OPAQUE = (int, str, bytes, Enum, np.dtype)


def _goes_by_repr(cls: type) -> bool:
    decimal = sys.modules.get("decimal")  # slow to import, and nobody can hold a Decimal without it
    return issubclass(cls, _BY_REPR) or issubclass(cls, getattr(decimal, "Decimal", ()))


def has_parts(cls: type) -> bool:
    """Whether two equal values of this very class may still differ."""
    return _goes_by_repr(cls) or not (issubclass(cls, _OPAQUE) or cls.__hash__ is object.__hash__)


def exact_key(value: Any) -> Hashable:
    """For a hashable value, such as a frozen dataclass or a dict's key."""
    return value, _details(value, ())


def _details(value: Any, within: tuple[int, ...]) -> Any:
    """The types and numbers in a value. It may have attributes that equality ignores, and cycles."""
    cls = type(value)
    if _goes_by_repr(cls):
        return cls, repr(value)
    if not has_parts(cls):
        return cls, value if isinstance(value, _OPAQUE) else None
    if id(value) in within:
        return cls
    if isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, tuple | list | frozenset | set):
        parts = list(value)
    else:
        parts = [object.__getstate__(value)]  # its attributes, in slots too
    within = (*within, id(value))
    return cls, *[_details(part, within) for part in parts]
