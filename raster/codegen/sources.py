"""The kernel files: finding them, and taking from them only the definitions that a kernel uses."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_NAME = re.compile(r"\b[A-Za-z_]\w*")
_COMMENT = re.compile(r"^ *//.*\n| *//.*", re.MULTILINE)
# A macro, a table, a function on one line, or a function that ends at a brace in the first column.
_DEFINITION = re.compile(
    r"^(?:#define (\w+).*|const \w+ (\w+)[^;]*;|FUNCTION \w+ (\w+)(?:.*\}$|(?s:.*?)^\}))\n", re.MULTILINE
)
_WIDTH = re.compile(r"(?:(?<=\b[fiu])|(?<=_[fiu])|\b)N(?![A-Za-z0-9])")


@cache
def kernel_file(path: str) -> str:
    """The text of a file such as "common_kernels/floats.inc"."""
    installed = (_PACKAGE / "common_kernels").is_dir()  # a checkout keeps the folders beside the package
    return ((_PACKAGE if installed else _PACKAGE.parent) / path).read_text(encoding="utf-8")


@cache
def definitions(*paths: str) -> Mapping[str, str]:
    """Each definition in the files, by name. A later file's replaces an earlier one's.

    One whose name holds `fN`, `iN` or `uN` stands for two, with `N` as 32 and as 64.
    """
    found = {}
    for path in paths:
        for match in _DEFINITION.finditer(_COMMENT.sub("", kernel_file(path))):
            name = match[1] or match[2] or match[3]
            for width in ("32", "64"):
                found[_WIDTH.sub(width, name)] = _WIDTH.sub(width, match[0])
    return found


def needed(available: Mapping[str, str], code: str) -> str:
    """The definitions that `code` uses, directly or not, each after those that it uses."""
    seen: set[str] = set()
    ordered: list[str] = []

    def visit(text: str) -> None:
        for name in dict.fromkeys(_NAME.findall(text)):
            if name in available and name not in seen:
                seen.add(name)
                visit(available[name])
                ordered.append(available[name])

    visit(code)
    return "".join(ordered)
