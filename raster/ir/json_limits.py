"""Refusing JSON that is past a limit, without the seconds and gigabytes that parsing it would take."""

import re
from collections.abc import Iterator

import numpy as np

from raster.errors import RasterValueError
from raster.ir.checks import MAX_COMMANDS, MAX_JSON_BYTES, MAX_NESTING, MAX_RANK

MAX_BUFFERS = 10 * MAX_COMMANDS
MAX_DEPTH = 7 + 3 * MAX_NESTING  # of brackets: down to a view's size in a loop, and three for each lookup
_QUICK = 1 << 20  # characters that parse in a moment, after which the reader can name the place of an excess
_COMMAND = '"dst":'  # each has this key once, and no string can hold it; those in a definition do not count
_BUFFERS = b"{:,:,:},", b"{:,:,:,:},"  # in outline: no other part of a program has these forms
_COMMAND_DEPTHS = 2, 4  # of the list of steps, and of a loop's commands
_STRING = re.compile(rb'"[^"]*+"?')
_NOT_MARKS = bytes(set(range(256)).difference(b'"{}[],:'))
_NESTING = bytes(1 if byte in b"{[" else 255 if byte in b"}]" else 0 for byte in range(256))  # as int8


def check_size(nbytes: int) -> None:
    if nbytes > MAX_JSON_BYTES:
        raise RasterValueError(f"the JSON is longer than the limit of {MAX_JSON_BYTES >> 20} MiB")


def check_counts(text: str) -> None:
    if len(text) <= _QUICK:
        return
    if '"definition"' not in text and (commands := text.count(_COMMAND)) > MAX_COMMANDS:
        raise RasterValueError(f"the JSON has {commands:,} commands; the limit is {MAX_COMMANDS:,}")
    marks, loops = _marks(text), text.count('"commands"')
    # What is past a limit shows in a part of the text, and the worst floods are nearly all marks.
    for end in len(marks) // 32, len(marks) // 4, len(marks):
        _check_outline(_STRING.sub(b"", marks[:end]), loops)


def _marks(text: str) -> bytes:
    """Its brackets, commas and colons, with the quotes of those strings that hold any."""
    data = text.encode("ascii", "replace")
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    return data.translate(None, _NOT_MARKS).replace(b'""', b"")


def _check_outline(outline: bytes, loops: int) -> None:
    """`outline` is the marks outside strings, and `loops` no fewer than the loops in it."""
    if b"," * MAX_RANK in outline:
        raise _past(MAX_RANK, "values in a list with one for each axis")
    if sum(map(outline.count, _BUFFERS)) > MAX_BUFFERS:
        raise _past(MAX_BUFFERS, "buffers")
    for buffer in _BUFFERS:
        outline = outline.replace(buffer, b"")
    commands = -loops - 1  # the last buffer has no comma, so it is still here
    for depth, level in _levels(outline):
        if b"," * MAX_COMMANDS in level.translate(None, b":]}"):
            raise _past(MAX_COMMANDS, "entries in a list")
        if depth in _COMMAND_DEPTHS:
            commands += level.count(b"[}") + level.count(b",}")
        if commands > MAX_COMMANDS:
            raise _past(MAX_COMMANDS, "commands")


def _levels(outline: bytes) -> Iterator[tuple[int, bytes]]:
    """The marks at each depth, among which an inner list or object shows as its closing bracket."""
    depths = np.frombuffer(outline.translate(_NESTING), np.int8).cumsum(dtype=np.int8)
    deepest = int(depths.max(initial=0))
    if deepest > MAX_DEPTH:
        raise _past(MAX_DEPTH, f"nested brackets, which allows lookups {MAX_NESTING} deep")
    for depth in range(1, deepest + 1):
        yield depth, np.frombuffer(outline, np.uint8)[depths == depth].tobytes()


def _past(limit: int, what: str) -> RasterValueError:
    return RasterValueError(f"the JSON has more than the limit of {limit:,} {what}")
