"""Straight-line code under construction: each value is named once, and addresses stay affine if they can.

A size or stride is printed as a hole, such as «128», for holes.py to fill in.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raster.codegen.kernel import FIRST_ARGUMENT, ZERO, TensorMap, Word, storage_word
from raster.plan.nodes import Storage

_VARIABLE = re.compile(r"\bv\d+\b")


class Affine(NamedTuple):
    """`constant + sum(variable * factor)`. Lanes that differ only in the constant share one address."""

    terms: tuple[tuple[str, int], ...] = ()
    constant: int = 0

    def plus(self, other: "Affine | int") -> "Affine":
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        return Affine(self.terms + other.terms, self.constant + other.constant)

    def times(self, factor: int) -> "Affine":
        terms = tuple((name, own * factor) for name, own in self.terms) if factor else ()
        return Affine(terms, self.constant * factor)

    def over(self, divisor: int) -> "Affine | None":
        """The floor of the quotient, if that is affine too."""
        if any(factor % divisor for _, factor in self.terms):
            return None
        return Affine(
            tuple((name, factor // divisor) for name, factor in self.terms), self.constant // divisor
        )


def variable(name: str) -> Affine:
    return Affine(((name, 1),))


def dot(coordinates: Sequence[Affine], strides: Sequence[int]) -> Affine:
    total = Affine()
    for coordinate, stride in zip(coordinates, strides, strict=False):
        if stride:
            total = total.plus(coordinate.times(stride))
    return total


class Row:
    """The arguments of one piece."""

    def __init__(self, arena: Mapping[Storage, int], reserved: Sequence[Word]) -> None:
        self.arena = arena
        self.words = list(reserved)
        self.tensor_maps: list[TensorMap] = []
        self._places: dict[object, int] = {}

    def word(self, word: Word, key: object = None) -> str:
        """Asking again with the same `key` gives the same argument. Equal values alone do not: which
        ones happen to be equal must not change the code."""
        place = self._places.setdefault(key or word, len(self.words))
        if place == len(self.words):
            self.words.append(word)
        return f"ARGUMENT({place}u)"

    def number(self, value: int, key: object) -> str:
        return f"Index({self.word(Word(ZERO, value), key)})"

    def address(self, storage: Storage, element: int, step: int = 0, key: object = None) -> str:
        return self.word(storage_word(storage, self.arena, element, step), key)

    def by_value(self, storage: Storage) -> str:
        assert storage.argument is not None
        return self.word(Word(FIRST_ARGUMENT + storage.argument))


class Body:
    """The statements of one function, or of a loading function and the storing one that follows it."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.lines: list[str] = []
        self.away_from_ends = ""  # a condition under which every window is known to lie in its buffer
        self.tests_ends = False  # whether any load has had to ask if it does
        self._loading: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._types: dict[str, str] = {}
        self._said: set[str] = set()

    def let(self, kind: str, text: str) -> str:
        """A name for the value."""
        if text.isidentifier():
            return text
        name = self._names.get((kind, text))
        if name is None:
            name = self._names[kind, text] = f"v{len(self._names)}"
            self._types[name] = kind
            self.lines.append(f"{kind} {name} = {text};")
        return name

    def parameter(self, name: str) -> Affine:
        """A parameter of the function as a value of its own, which can be carried on to a later function."""
        return variable(self.let("Index", f"Index({name})"))

    def do(self, statement: str, when: Sequence[str] = ()) -> None:
        """Add the statement, unless the very same one is there already."""
        line = conditional(statement, when)
        if line not in self._said:
            self._said.add(line)
            self.lines.append(line)

    def all_of(self, conditions: Sequence[str]) -> tuple[str, ...]:
        """The conditions as one name, or as none."""
        return (self.let("bool", " && ".join(conditions)),) if conditions else ()

    def index(self, value: Affine) -> str:
        terms = [name if factor == 1 else f"{name} * «{factor}»" for name, factor in value.terms]
        if value.constant or not terms:
            terms.append(f"«{value.constant}»")
        return self.let("Index", " + ".join(terms))

    def quotient(self, value: Affine, divisor: int) -> Affine:
        """For a value that is not negative."""
        return value.over(divisor) or variable(self.let("Index", f"«{self.index(value)}/{divisor}»"))

    def unravel(self, position: Affine, sizes: Sequence[int]) -> list[Affine]:
        """Coordinates from a position in C order. The first size is never used, so it may vary."""
        coordinates = []
        for size in reversed(sizes[1:]):
            outer = self.quotient(position, size)
            rest = Affine() if size == 1 else variable(self.index(position.plus(outer.times(-size))))
            coordinates.append(Affine((), position.constant % size) if position.over(size) else rest)
            position = outer
        return [position, *reversed(coordinates)] if sizes else []

    def end_loads(self) -> None:
        """What follows goes in the storing function."""
        self._loading, self.lines = self.lines, []

    def function(self, signature: str) -> str:
        return function_text(signature, self.lines)

    def two_functions(self, held: str, loading: str, storing: str) -> str:
        """Both functions, and the struct that carries values from the first to the second."""
        made = {line.split()[1] for line in self._loading}
        carried = [name for name in dict.fromkeys(_VARIABLE.findall("".join(self.lines))) if name in made]
        fields = "".join(f"{self._types[name]} {name}; " for name in carried) or "u32 nothing; "
        keep = [f"held.{name} = {name};" for name in carried]
        recall = [f"{self._types[name]} {name} = held.{name};" for name in carried]
        return (
            f"struct OWN({held}) {{ {fields}}};\n"
            + function_text(loading.format(held=f"OUT(OWN({held})) held"), self._loading + keep)
            + function_text(storing.format(held=f"OWN({held}) held"), recall + self.lines)
        )


def function_text(signature: str, lines: Sequence[str]) -> str:
    return f"FUNCTION {signature} {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def conditional(statement: str, when: Sequence[str]) -> str:
    return f"if ({' && '.join(when)}) {statement};" if when else f"{statement};"


def defines(constants: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in constants.items())


def with_constants(constants: Mapping[str, object], code: str) -> str:
    """The code, with macros that are defined only for it."""
    return defines(constants) + code + "".join(f"#undef {name}\n" for name in constants)
