"""The one kind of work that every command is lowered to: for each point of a box, store an expression."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from math import prod
from typing import Any, NamedTuple, TypeVar, dataclass_transform

from raster.ir.dtypes import INT64, DType
from raster.plan.facts import ImagePlace, Layout
from raster.plan.interning import Interned
from raster.plan.once import once

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False)
def immutable(cls: type[T]) -> type[T]:
    """A dataclass that compares by identity. Only mypy holds it frozen: Python's way slows planning by 8%."""
    return dataclass(eq=False)(cls)


@immutable
class Storage:
    """A buffer as one call supplies it. Addresses count elements from the array's first element."""

    name: str
    dtype: DType
    low: int  # the lowest address that may be touched; negative where the array runs backwards
    high: int  # one past the highest
    argument: int | None = None  # its place among the call's arrays; None for scratch
    misalignment: int = 0  # the byte address of element 0, modulo 16
    group: int | None = None  # equal for arguments whose bytes overlap
    origin: int = 0  # where element 0 lies within that group, in bytes
    constant: bool = False  # one of the executor's constants, or scratch that is computed from those alone
    image: ImagePlace | None = None  # its addresses then count along rows of texels; see texels.py
    history: bool = False  # scratch with a part for each iteration of a sequential loop


class Expr(metaclass=Interned):
    """A value at each point of a node. Equal ones are one object, so pass arguments by position only."""

    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    def rebuilt(self, visit: Callable[[Expr], Expr]) -> Expr:
        """The same expression with `visit` applied to each child."""
        return self


class Lookup(NamedTuple):
    """Adds `stride * index` to an address. Outside `0..extent-1` a load gives zero and a store is dropped."""

    index: Expr  # type: ignore[assignment]  # of any integer dtype
    stride: int
    extent: int
    # bounds="raise": negative indices count from the end, and any other stray index is reported with this
    # description of the place, wherever `when` holds (None: everywhere).
    fault: str | None = None
    when: Expr | None = None
    unique: bool = False  # on a store: the program promises that no destination repeats


class Access(NamedTuple):
    """The address `offset + iteration * step + sum(coordinate * stride) + lookups` in a storage.

    With a `layout` that sum is a position in the array's C order, still to be split into the layout's
    coordinates and multiplied by its strides. That is rare: most strided arrays compose into `strides`.
    """

    storage: Storage
    offset: int
    strides: tuple[int, ...]  # one for each of the node's axes, fold axes included
    step: int = 0  # for each iteration of the enclosing Repeat
    lookups: tuple[Lookup, ...] = ()
    layout: Layout | None = None

    @property
    def children(self) -> tuple[Expr, ...]:
        found: tuple[Expr, ...] = ()
        for lookup in self.lookups:
            found += (lookup.index, lookup.when) if lookup.when else (lookup.index,)
        return found

    def rebuilt(self, visit: Callable[[Expr], Expr]) -> Access:
        if not self.lookups:
            return self
        lookups = [
            Lookup(visit(index), stride, extent, fault, when and visit(when), unique)
            for index, stride, extent, fault, when, unique in self.lookups
        ]
        return Access(self.storage, self.offset, self.strides, self.step, tuple(lookups), self.layout)


@immutable
class Load(Expr):
    access: Access

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.access.storage.dtype

    @once
    def children(self) -> tuple[Expr, ...]:  # type: ignore[override]
        return self.access.children

    def rebuilt(self, visit: Callable[[Expr], Expr]) -> Expr:
        return Load(self.access.rebuilt(visit)) if self.access.lookups else self


@immutable
class Index(Expr):
    """`offset + iteration * step + sum(coordinate * stride)`, as an int64."""

    offset: int
    strides: tuple[int, ...]
    step: int
    dtype = INT64


@immutable
class Const(Expr):
    bits: int  # as stored in memory, unsigned
    dtype: DType
    literal: bool  # False: passed as an argument, so that another value compiles nothing


@immutable
class Argument(Expr):
    """A one-element buffer whose bits the call passes by value, where another passes its address."""

    storage: Storage

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.storage.dtype


@immutable
class Apply(Expr):
    """A primitive of the op table on arguments of one dtype, or "cast", or "where" (condition, a, b).

    Dtypes under 32 bits compute wide, and the result is then wrapped or rounded to `dtype`.
    "where" keeps the chosen value's bits.
    """

    op: str
    args: tuple[Expr, ...]
    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    def rebuilt(self, visit: Callable[[Expr], Expr]) -> Expr:
        return Apply(self.op, tuple(map(visit, self.args)), self.dtype)


@immutable
class Fold(Expr):
    """`start` combined with `body` at every point of the node's fold axes, in any order.

    Only under Mode.ROWS has a node more than one.
    """

    op: str  # add, multiply, minimum or maximum
    start: Const  # the op's identity
    body: Expr  # at least 32 bits wide

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.body.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.start, self.body)

    def rebuilt(self, visit: Callable[[Expr], Expr]) -> Expr:
        return Fold(self.op, self.start, visit(self.body))


class Mode(Enum):
    """How a node's stores may meet one another."""

    REPEATED = "repeated"  # points may share a destination; the planner resolves this before scheduling
    DISTINCT = "distinct"  # they do not, or those that do store the same value
    ORDERED = "ordered"  # only points that differ along the fold axes do: walk those in C order, storing each
    ATOMIC = "atomic"  # any may: `accumulate` atomically, into 32 or 64 bits
    ROWS = "rows"  # as DISTINCT, with any number of Folds; the store too may move along the fold axes

    __hash__ = object.__hash__  # Enum's own is written in Python


@immutable
class Node:
    """For every point of `sizes`: `store = value`, unless `guard` is false.

    Stray indices are reported wherever their lookup's `when` holds, even if nothing is stored there.
    A node never reads what another of its points writes. By the time it is scheduled, `value` has the
    store's dtype and `accumulate` is set only under Mode.ATOMIC: otherwise `value` loads the destination.
    """

    sizes: tuple[int, ...]
    store: Access
    value: Expr
    folded: int = 0  # this many trailing axes belong to the Fold in `value`, or to Mode.ORDERED
    mode: Mode = Mode.REPEATED
    accumulate: str | None = None
    guard: Expr | None = None
    origins: tuple[str, ...] = ()  # the commands it came from

    @property
    def outer(self) -> tuple[int, ...]:
        """The sizes of the axes that run in parallel."""
        return self.sizes[: len(self.sizes) - self.folded]

    @property
    def fold_steps(self) -> int:
        return prod(self.sizes[len(self.sizes) - self.folded :])

    @once
    def exprs(self) -> tuple[Expr, ...]:
        """Every expression that the node evaluates, each once, children first."""
        return walk((*self.store.children, *([self.guard] if self.guard else []), self.value))

    @once
    def reads(self) -> tuple[Access, ...]:
        return tuple([expr.access for expr in self.exprs if type(expr) is Load])

    @once
    def accesses(self) -> tuple[Access, ...]:
        return (self.store, *self.reads)

    @once
    def folds(self) -> tuple[Fold, ...]:
        """Each after those that it uses."""
        return tuple([expr for expr in self.exprs if type(expr) is Fold])

    @property
    def stores(self) -> tuple[Access, ...]:
        """Only a scan has several. It lists them among its `reads` too, but not among its `sources`."""
        return (self.store,)

    @property
    def sources(self) -> tuple[Access, ...]:
        return self.reads

    @property
    def is_map(self) -> bool:
        """Whether each point is one evaluation and one store."""
        return self.mode is not Mode.ORDERED and not self.folds

    @once
    def lookups(self) -> tuple[Lookup, ...]:
        return tuple([lookup for access in self.accesses for lookup in access.lookups])

    @property
    def may_fault(self) -> bool:
        return any(lookup.fault for lookup in self.lookups)

    def rewritten(self, change: Callable[[Expr], Expr], **fields: Any) -> Node:
        """Apply `change` to every expression, children first, and replace `fields`."""
        visit = rewriter(change)
        store = fields.pop("store", self.store).rebuilt(visit)
        return replace(
            self, store=store, value=visit(self.value), guard=self.guard and visit(self.guard), **fields
        )


@dataclass(frozen=True)
class Repeat:
    """A loop whose iterations depend on one another, so its body runs once for each, in order."""

    count: int
    body: tuple[Node, ...]
    private: frozenset[Storage] = frozenset()  # scratch that carries nothing into an iteration or out of it
    limit: Storage | None = None  # one int64, by which every node of the body is guarded


def walk(roots: Iterable[Expr]) -> tuple[Expr, ...]:
    """The roots and everything under them, each once, children first."""
    seen: dict[Expr, None] = {}
    _visit(roots, seen)
    return tuple(seen)


def _visit(exprs: Iterable[Expr], seen: dict[Expr, None]) -> None:
    for expr in exprs:
        if expr not in seen:
            if children := expr.children:
                _visit(children, seen)
            seen[expr] = None


def rewriter(change: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that applies `change` throughout an expression, children first and once to each."""
    return _Rewriter(change).visit


class _Rewriter:
    """A closure that called itself would be a cycle, and keep every old expression until a collection."""

    def __init__(self, change: Callable[[Expr], Expr]) -> None:
        self._change = change
        self._done: dict[Expr, Expr] = {}

    def visit(self, expr: Expr) -> Expr:
        if expr not in self._done:
            self._done[expr] = self._change(expr.rebuilt(self.visit))
        return self._done[expr]
