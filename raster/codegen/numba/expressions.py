"""A node's expressions and addresses as statements of a nest."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from raster.codegen.kernel import FAULTS, ZERO, Word, fault_site, storage_word
from raster.codegen.numba.scopes import Axes, Scopes
from raster.ir.dtypes import NAMES
from raster.ir.ops import OPS
from raster.plan.nests.accesses import SHORT, axes_by_expr, moving_axes
from raster.plan.nests.schedules import Nest
from raster.plan.nodes import Access, Apply, Argument, Const, Expr, Index, Load, Lookup, Node, Storage

# The table's own spelling: a caller's name may be a subclass of str, such as NumPy's, with another repr.
QUOTED = {name: repr(name) for name in OPS}


class Place(NamedTuple):
    """Where an access lies, as the arguments of Array.load and Array.store."""

    array: str
    offset: str
    stride: str  # from lane to lane
    valid: str  # "None" where it always is


class ExpressionPrinter:
    """Axis `a` has the coordinate `i{a}`; along the nest's inner axis, that of the first of `lanes`."""

    def __init__(self, node: Node, nest: Nest, arena: Mapping[Storage, int]) -> None:
        self.node, self.nest, self.arena = node, nest, arena
        self.scopes = Scopes()
        self.words: list[Word] = []
        self.varying = axes_by_expr(node)
        self.unrolled = nest.unrolled  # an axis whose coordinates are constants
        self.staged: dict[Expr, str] = {}  # loads that a tile serves, and how to read each

    def number(self, number: int, prefix: str = "n", key: Hashable = None) -> str:
        """A number that is passed rather than printed, so that another one compiles nothing."""
        return self.scopes.find(key) or self.scopes.define(prefix, self._passed(Word(ZERO, number)), key=key)

    def value(self, expr: Expr) -> str:
        return self.scopes.find(expr) or self.scopes.define("v", self._spelt(expr), self.varying[expr], expr)

    def truth(self, expr: Expr) -> str:
        return f"k.truth({self.value(expr)}, {NAMES[expr.dtype]!r})"

    def lanes(self, axes: Axes) -> str:
        return "lanes" if self.nest.inner in axes else "1"

    def place(self, access: Access, without: int | None = None) -> Place:
        """`without` is an axis whose coordinate is taken as 0."""
        terms, stride = self.affine(access.strides, without)
        checks = []
        for lookup in access.lookups:
            position = self.position(lookup)
            terms.append(f"{position}[0] * {1 if lookup.stride == 1 else self.number(lookup.stride, 's')}")
            checks.append(f"{position}[1]")
        valid = " & ".join(checks) or "None"
        if access.layout is None:
            return Place(self.array(access), " + ".join(terms) or "0", stride, valid)
        axes = moving_axes(access, self.varying)
        terms.append(self._passed(Word(ZERO, access.offset, access.step)))
        position = f"k.index({' + '.join(terms)}, {stride}, {self.lanes(axes)})"
        array = self.array(access._replace(offset=0, step=0))
        return Place(array, self._laid_out(position, access.layout, axes), "0", valid)

    def array(self, access: Access) -> str:
        address = self._passed(storage_word(access.storage, self.arena, access.offset, access.step))
        uncached = (
            ", uncached=True" if self.nest.uncached and access.storage is self.node.store.storage else ""
        )
        return self.scopes.define("a", f"k.array({NAMES[access.storage.dtype]!r}, {address}{uncached})")

    def affine(self, strides: Sequence[int], without: int | None = None) -> tuple[list[str], str]:
        """The terms of `sum(coordinate * stride)`, and the stride along the inner axis."""
        spelt = {a: self.stride(a, stride) for a, stride in enumerate(strides) if stride and a != without}
        terms = [f"i{axis} * {stride}" for axis, stride in spelt.items()]
        return terms, "0" if self.nest.inner is None else spelt.get(self.nest.inner, "0")

    def stride(self, axis: int, stride: int) -> str:
        pays = axis in (self.nest.inner, self.unrolled) and abs(stride) <= SHORT
        return str(stride) if pays else self.number(stride, "s")

    def _passed(self, word: Word) -> str:
        self.words.append(word)
        reader = "number" if word.slot == ZERO and not word.step else "word"
        return f"k.{reader}(at + {len(self.words) - 1})"

    def _spelt(self, expr: Expr) -> str:
        dtype, lanes = repr(NAMES[expr.dtype]), self.lanes(self.varying[expr])
        match expr:
            case Load() if expr in self.staged:
                return self.staged[expr]
            case Load(access):
                array, offset, stride, valid = self.place(access)
                return f"{array}.load({offset}, {stride}, {lanes}, {valid})"
            case Index(offset, strides, step):
                terms, stride = self.affine(strides)
                start = self.scopes.define("n", self._passed(Word(ZERO, offset, step)))
                return f"k.index({' + '.join([start, *terms])}, {stride}, {lanes})"
            case Const(bits, _, literal):
                return f"k.scalar({dtype}, {hex(bits) if literal else self._passed(Word(ZERO, bits))})"
            case Argument(storage):
                return f"k.scalar({dtype}, {self._passed(storage_word(storage, self.arena))})"
            case Apply("cast", (source,)):
                return f"k.cast({self.value(source)}, {NAMES[source.dtype]!r}, {dtype})"
            case Apply("where", (condition, a, b)):
                return f"k.where({self.truth(condition)}, {self.value(a)}, {self.value(b)})"
            case Apply(op, args):
                return f"k.apply({QUOTED[op]}, {NAMES[args[0].dtype]!r}, {', '.join(map(self.value, args))})"
        raise AssertionError(f"a {type(expr).__name__} is printed by the nest, before what uses it")

    def position(self, lookup: Lookup) -> str:
        """The name of a pair: the index as an int64, and whether it is inside the extent."""
        key = lookup._replace(stride=0)
        if found := self.scopes.find(key):
            return found
        index, extent = self.value(lookup.index), self.number(lookup.extent)
        axes = self.varying[lookup.index] | (self.varying[lookup.when] if lookup.when else frozenset())
        pair = self.scopes.define(
            "p", f"k.position({index}, {extent}, {lookup.fault is not None})", axes, key
        )
        if lookup.fault is not None:
            stray = f"~{pair}[1] & {self.truth(lookup.when)}" if lookup.when else f"~{pair}[1]"
            record = self.scopes.define("n", self._passed(Word(FAULTS)))
            site = self.number(fault_site(lookup.fault))
            self.scopes.add(f"k.report({record}, {site}, {index}, {stray})", axes)
        return pair

    def _laid_out(self, position: str, layout: Sequence[tuple[int, int]], axes: Axes) -> str:
        """The offset of a position in a strided array's C order."""
        terms = []
        for size, stride in reversed(layout):
            rest, length = self.scopes.define("r", position, axes), self.number(size)
            terms.append(f"{rest} % {length} * {self.number(stride, 's')}")
            position = f"{rest} // {length}"
        return " + ".join(terms) or "0"
