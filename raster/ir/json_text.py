"""JSON text as people save it: parsed to plain data, or refused with the cause and the place."""

import json
import re
from typing import Any

from raster.errors import RasterTypeError, RasterValueError
from raster.ir.checks import brief
from raster.ir.json_limits import MAX_DEPTH, check_counts, check_size

_MAX_DIGITS = 400  # the largest float has 309
_SPACE = " \t\r\n"  # JSON allows no other, such as a no-break space
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"\s*+:?|[{}\[\]]|[0-9]++')


class _Irregular(Exception):
    """Python's parser met something that it cannot give a position for."""


def parse(source: str | bytes) -> Any:
    text = _decode(source).removeprefix("\ufeff")
    check_counts(text)
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        position, cause = error.pos, _explain(error)
    except (_Irregular, RecursionError, ValueError):
        position, cause = _find_irregularity(text)
    line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
    raise RasterValueError(f"invalid JSON at line {line}, column {column}: {cause}")


def _decode(source: Any) -> str:
    if not isinstance(source, str | bytes | bytearray):
        raise RasterTypeError(f"a program's JSON is text, as str or bytes, not {brief(source)}")
    check_size(len(source))
    if isinstance(source, str):
        check_size(len(source) if source.isascii() else len(source.encode(errors="replace")))
        return source
    try:
        return source.decode(json.detect_encoding(source))
    except UnicodeDecodeError as error:
        raise RasterValueError(
            f"invalid JSON at byte {error.start}: it is not Unicode; save it as UTF-8"
        ) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise _Irregular
    return result


def _explain(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(_SPACE), error.doc[error.pos :].lstrip(_SPACE)
    if not after or error.msg.startswith("Unterminated"):
        return "the text ends too early" if before else "the text is empty"
    if after.startswith(("//", "/*", "#")):
        return "JSON does not allow comments"
    if "trailing comma" in error.msg or (before.endswith(",") and after[0] in "]}"):
        return "JSON does not allow a trailing comma"
    return f"{error.msg.removesuffix(' at').lower()} at {after[:20]!r}"


def _find_irregularity(text: str) -> tuple[int, str]:
    keys: list[set[str]] = []  # of each bracket that is open
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in "{[":
            keys.append(set())
            if len(keys) > MAX_DEPTH:
                return match.start(), f"brackets are nested more than {MAX_DEPTH} deep"
        elif token in "}]":
            keys.pop()
        elif token.endswith(":"):
            key = json.loads(token[:-1])
            if key in keys[-1]:
                return match.start(), f"duplicate key {brief(key)}"
            keys[-1].add(key)
        elif token.isdigit() and len(token) > _MAX_DIGITS:
            return match.start(), f"a number has {len(token):,} digits"
    return 0, "brackets are nested too deep for what is left of Python's stack"
