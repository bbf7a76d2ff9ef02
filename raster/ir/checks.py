"""The limits on a program, and the small checks that its parts share."""

import operator
import reprlib
from collections.abc import Iterable, Mapping, Set
from itertools import islice
from typing import Any

import numpy as np

from raster.errors import RasterTypeError, RasterValueError

MAX_RANK = 64
MAX_NESTING = 4
MAX_COMMANDS = 100_000
MAX_JSON_BYTES = 64 << 20
INT64_MIN, INT64_MAX = -(1 << 63), (1 << 63) - 1

Shape = tuple[int, ...]


def brief(value: Any) -> str:
    """A repr that is short enough for a message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    return repr(value[:200]) if isinstance(value, str) else reprlib.repr(value)


def suggest(word: Any, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the likeliest meaning, or else the choices."""
    from difflib import get_close_matches  # only an error pays for it

    by_lower_case = {name.lower(): name for name in known}
    close = get_close_matches(word[:50].lower(), by_lower_case, 1) if isinstance(word, str) else []
    if close:
        return f"; did you mean {by_lower_case[close[0]]!r}?"
    return f"; expected one of {', '.join(by_lower_case.values())}" if 0 < len(by_lower_case) <= 12 else ""


def integer(value: Any, what: str, least: int = INT64_MIN) -> int:
    """A Python or NumPy integer as an int, which must fit 64 bits."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise RasterTypeError(f"{what} must be an integer, not {brief(value)}")
        value = operator.index(value)
    if not least <= value <= INT64_MAX:
        wanted = f"be at least {least}" if INT64_MIN <= value < least else "fit a signed 64-bit integer"
        raise RasterValueError(f"{what} must {wanted}, but is {brief(value)}")
    return value


def flag(value: Any, what: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise RasterTypeError(f"{what} must be True or False, not {brief(value)}")
    return bool(value)


def sequence(values: Any, what: str, most: int) -> tuple[Any, ...]:
    """Any ordered iterable as a tuple. One that is too long is refused without being read to its end."""
    if type(values) is not tuple:
        unordered = isinstance(values, str | bytes | Mapping | Set)
        if unordered or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
            raise RasterTypeError(f"{what} must be a list or tuple, not {brief(values)}")
        values = tuple(islice(values, most + 1))
    if len(values) > most:
        raise RasterValueError(f"{what} has more than the limit of {most:,} entries")
    return values


def per_axis(values: Any, what: str, least: int = INT64_MIN) -> Shape:
    """One integer for each axis."""
    if type(values) is not tuple or len(values) > MAX_RANK:
        values = sequence(values, f"{what} (one entry for each axis of the rank)", MAX_RANK)
    for value in values:
        if type(value) is not int or not least <= value <= INT64_MAX:
            return tuple(integer(value, f"{what}, axis {k},", least) for k, value in enumerate(values))
    return values


def broadcasts(size: Shape, target: Shape) -> bool:
    """Whether NumPy would broadcast `size` to exactly `target`."""
    if size == target:
        return True
    extra = len(target) - len(size)
    return extra >= 0 and all(n in (1, m) for n, m in zip(size, target[extra:], strict=True))
