"""The base of every part of a program."""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, Self, TypeVar, dataclass_transform


class Record:
    """A frozen value that checks and tidies its own fields, and prints as the shortest call that builds it.

    Its `__init__` puts them in `vars(self)`.
    """

    __dataclass_fields__: Any
    _values: Callable[[Any], Any]

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self, name: str) -> None:
        raise FrozenInstanceError(f"cannot delete field {name!r}")

    def __eq__(self, other: object) -> bool:
        return (
            bool(self._values(self) == self._values(other)) if type(other) is type(self) else NotImplemented
        )

    def __hash__(self) -> int:
        return hash(self._values(self))

    def _but(self, **values: Any) -> Self:
        """A copy with other values, which the caller knows to be valid and tidy."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **values)
        return copy

    def __repr__(self) -> str:
        parts = []
        for each in fields(self):  # type: ignore[arg-type]
            value = getattr(self, each.name)
            if each.default is MISSING:
                parts.append(repr(value))
            elif each.compare and value != each.default:
                parts.append(f"{each.name}={value!r}")
        return f"{type(self).__name__}({', '.join(parts)})"


R = TypeVar("R", bound=Record)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[R]) -> type[R]:
    """Make it a dataclass without generating its methods, which would be a fifth of `import raster`."""
    cls = dataclass(init=False, repr=False, eq=False)(cls)
    cls._values = attrgetter(*(each.name for each in fields(cls)))  # type: ignore[arg-type]
    return cls
