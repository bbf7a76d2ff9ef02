"""One body of straight-line code as several functions, which a kernel calls at different times."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from raster.codegen.gpu.text import function_text

_DECLARATION = re.compile(r"(\w+) (v\d+) = ")
_NAME = re.compile(r"\w+")


class Phase(NamedTuple):
    signature: str
    lines: Sequence[str]
    # The struct in which later phases receive its values. Its parameter has the same name in lower case.
    struct: str | None = None


def hoisted(lines: Sequence[str], counter: str) -> tuple[list[str], list[str]]:
    """The lines that do not depend on a loop's counter, and those that do."""
    fixed, varying, changing = [], [], {counter}
    for line in lines:
        if changing.isdisjoint(_NAME.findall(line)):
            fixed.append(line)
            continue
        varying.append(line)
        if declared := _DECLARATION.match(line):
            changing.add(declared[2])
    return fixed, varying


def phased(*phases: Phase) -> str:
    """The functions, each after the struct that it fills."""
    used = [set(_NAME.findall(" ".join(phase.lines))) for phase in phases]
    text, carried = "", list[tuple[str, str, str]]()
    for number, (signature, lines, struct) in enumerate(phases):
        recalled = [f"{kind} {name} = {held}.{name};" for held, kind, name in carried if name in used[number]]
        kept = []
        if struct:
            later = set().union(*used[number + 1 :])
            made = [found for found in map(_DECLARATION.match, lines) if found and found[2] in later]
            fields = "".join(f"{found[1]} {found[2]}; " for found in made) or "u32 nothing; "
            text += f"struct OWN({struct}) {{ {fields}}};\n"
            kept = [f"{struct.lower()}.{found[2]} = {found[2]};" for found in made]
            carried += [(struct.lower(), found[1], found[2]) for found in made]
        text += function_text(signature, [*recalled, *lines, *kept])
    return text
