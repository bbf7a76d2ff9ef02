"""The base of every part of a program."""

from dataclasses import MISSING, fields
from typing import Any


class Record:
    """A frozen dataclass that tidies its own fields, and prints as the shortest call that builds it."""

    __dataclass_fields__: Any

    def _settle(self, **values: Any) -> None:
        """Set attributes while the frozen object is being built."""
        self.__dict__.update(values)

    def __repr__(self) -> str:
        parts = []
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if field.default is MISSING:
                parts.append(repr(value))
            elif field.compare and value != field.default:
                parts.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(parts)})"
