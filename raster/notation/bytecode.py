"""Facts about the calling statement that Python's protocols do not pass on."""

import dis
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import CodeType, FrameType

_CACHE = dis.opmap["CACHE"]
_KEEP_TARGET = bytes((dis.opmap["COPY"], 2) * 2)
_COLLECTING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_LOOP_ENDINGS = ("JUMP", "END_FOR", "POP_TOP", "POP_ITER", "NOP", "EXTENDED_ARG")


def _position(frame: FrameType) -> int:
    code, at = frame.f_code.co_code, frame.f_lasti
    while code[at] == _CACHE:
        at -= 2
    return at


def in_augmented_subscript(frame: FrameType) -> bool:
    """Whether the frame is fetching the `y[key]` of `y[key] += v`, and so has kept `y` and `key` to store."""
    return frame.f_code.co_code.endswith(_KEEP_TARGET, 0, _position(frame))


def starts_for_statement(frame: FrameType) -> bool:
    """Whether the frame is asking for the iterator of a plain `for`, whose whole state is its variables."""
    return _starts_for_statement(frame.f_code, _position(frame))


@lru_cache(maxsize=64)
def _starts_for_statement(code: CodeType, at: int) -> bool:
    if code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR):
        return False
    rest = [x for x in dis.get_instructions(code) if x.offset >= at and x.opname != "EXTENDED_ARG"]
    if [x.opname for x in rest[:2]] != ["GET_ITER", "FOR_ITER"]:
        return False
    body = [x.opname for x in rest if x.offset < rest[1].argval and not x.opname.startswith(_LOOP_ENDINGS)]
    return body[-1] not in _COLLECTING  # how a comprehension ends


def line_calls_print(frame: FrameType) -> bool:
    return any(
        x.opname in ("LOAD_GLOBAL", "LOAD_NAME") and x.argval == "print"
        for x in dis.get_instructions(frame.f_code)
        if x.positions and x.positions.lineno == frame.f_lineno
    )
