"""Reading dicts that came from a file, so that every complaint names its place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.checks import MAX_COMMANDS, brief, sequence, suggest


class DamagedError(RasterValueError):
    """An error that already says where it is."""


@contextmanager
def at(path: str) -> Iterator[None]:
    """Turn any refusal in the block into a ValueError that names `path`."""
    try:
        yield
    except DamagedError:
        raise
    except (RasterTypeError, RasterValueError) as error:
        raise DamagedError(f"{path}: {error}") from None


def table(value: Any, path: str, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, Any]:
    """A copy of a mapping that has all the `required` keys, and no others but `optional` ones."""
    if not isinstance(value, Mapping):
        raise DamagedError(f"{path}: expected an object with keys, not {brief(value)}")
    for key in value:
        if key not in required and key not in optional:
            raise DamagedError(f"{path}: unknown key {brief(key)}{suggest(key, required + optional)}")
    for key in required:
        if key not in value:
            raise DamagedError(f"{path}: the key {key!r} is missing")
    return dict(value)


def entries(values: Any, path: str, most: int = MAX_COMMANDS) -> list[tuple[Any, str]]:
    """Each entry of a list, with its path."""
    with at(path):
        return [(value, f"{path}[{k}]") for k, value in enumerate(sequence(values, "it", most))]
