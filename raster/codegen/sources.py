"""The kernel files: finding them, and taking from them only the definitions that a kernel uses."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parent.parent
# A checkout keeps the folders beside the package.
_ROOT = _PACKAGE if (_PACKAGE / "common_kernels").is_dir() else _PACKAGE.parent
_NAME = re.compile(r"\b[A-Za-z_]\w*")
# A macro, a table, a function on one line, or a function that ends at a brace in the first column.
_DEFINITION = re.compile(
    r"^(?:#define (\w+).*|const \w+ (\w+)[^;]*;|FUNCTION \w+ (\w+)(?:.*\}$|(?:.*\n)+?\}))\n", re.MULTILINE
)
_WIDTH = re.compile(r"N(?![A-Za-z0-9])(?:(?<=\b[fiu]N)|(?<=_[fiu]N)|(?<=\bN))")


@cache
def kernel_file(path: str) -> str:
    """The text of a file such as "common_kernels/floats.inc"."""
    with open(f"{_ROOT}/{path}", encoding="utf-8") as file:
        return file.read()


class Definition(NamedTuple):
    """Most are never used, so `N` is filled in only for those that are."""

    template: str
    width: str  # what `N` stands for in it


@cache
def definitions(*paths: str) -> Mapping[str, Definition]:
    """Each definition in the files, by name. A later file's replaces an earlier one's.

    One whose name holds `fN`, `iN` or `uN` stands for two, with `N` as 32 and as 64.
    """
    found = {}
    for path in paths:
        for match in _DEFINITION.finditer(_without_comments(kernel_file(path))):
            name = match[1] or match[2] or match[3]
            for width in ("32", "64"):
                found[_WIDTH.sub(width, name)] = Definition(match[0], width)
    return found


def _without_comments(text: str) -> str:
    lines = [line.partition("//") for line in text.splitlines()]
    return "".join([f"{code.rstrip()}\n" for code, mark, _ in lines if not mark or code.strip()])


def needed(available: Mapping[str, Definition], code: str) -> str:
    """The definitions that `code` uses, directly or not, each after those that it uses."""
    seen: set[str] = set()
    ordered: list[str] = []

    def visit(text: str) -> None:
        for name in dict.fromkeys(_NAME.findall(text)):
            if name in available and name not in seen:
                seen.add(name)
                template, width = available[name]
                visit(own := _WIDTH.sub(width, template))
                ordered.append(own)

    visit(code)
    return "".join(ordered)
