"""Fusion: a node that only fills scratch is computed inside its readers instead, and disappears."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from math import prod

from raster.plan.axes import Remap
from raster.plan.compose import Box, Split, access_axes, fits, locate, split_to_fit, with_strides
from raster.plan.exprs import cost
from raster.plan.fusion.epilogues import with_epilogue
from raster.plan.nodes import Access, Expr, Load, Node, Repeat, Storage, walk
from raster.plan.overlap import (
    Footprint,
    colliding_axes,
    footprint,
    meet,
    memory,
    racing_reads,
    reach,
    stores_collide,
)
from raster.plan.rewriting import joined_origins
from raster.plan.scatters.destinations import spelt_out
from raster.plan.simplify import simplified

Item = Node | Repeat

MAX_EXPRS, MAX_READS = 200, 32  # in one node, to bound registers and compile time
_HORIZON = 160  # later nodes examined for one writer, which keeps planning linear
_CHEAP, _CHEAP_IN_FOLD = 16, 2  # costs that are worth paying at every use to save a trip through memory
_REUSE = 4  # how many times over anything else may be recomputed
_NEGLIGIBLE = 1 << 16  # instructions in all that cost less than a launch


def nodes_of(item: Item) -> Sequence[Node]:
    return item.body if isinstance(item, Repeat) else (item,)


def count_users(items: Iterable[Item]) -> Counter[Storage]:
    """How many of the items touch each storage."""
    touched = ({access.storage for node in nodes_of(item) for access in node.accesses} for item in items)
    return Counter(chain.from_iterable(touched))


def fuse(items: Sequence[Item], removable: Callable[[Storage], bool], count: int = 1) -> list[Item]:
    """Fuse through the storages that nothing reads after `items`, which run `count` times."""
    return _Fusion(_without_unread(items, removable), removable, count).run(folds=False)


def fuse_epilogues(items: Sequence[Item], removable: Callable[[Storage], bool], count: int = 1) -> list[Item]:
    """After `fuse`: move each fold or product into the one elementwise node that reads its results."""
    if not any(isinstance(item, Node) and item.folded for item in items):
        return list(items)
    return _Fusion(items, removable, count).run(folds=True)


def is_plain(node: Node) -> bool:
    """Whether each parallel point of the node just defines an element of its own."""
    return not (node.accumulate or node.guard or node.store.lookups or stores_collide(node))


def is_allowed(fused: Node, count: int) -> bool:
    """Whether the node is small enough for one kernel, and none of its points reads what another writes."""
    return len(fused.exprs) <= MAX_EXPRS and len(fused.reads) <= MAX_READS and not racing_reads(fused, count)


def _without_unread(items: Sequence[Item], removable: Callable[[Storage], bool]) -> list[Item]:
    kept: list[Item] = []
    read: set[Storage] = set()
    for item in reversed(items):
        nodes = nodes_of(item)
        if any(n.store.storage in read or not removable(n.store.storage) or n.may_fault for n in nodes):
            kept.append(item)
            read.update(access.storage for node in nodes for access in node.reads)
    return kept[::-1]


class _Fusion:
    def __init__(self, items: Sequence[Item], removable: Callable[[Storage], bool], count: int) -> None:
        self.items: list[Item | None] = list(items)
        self.removable, self.count = removable, count
        # The positions of the items that touch each storage, and of those that write each memory.
        self.users: dict[Storage, list[int]] = defaultdict(list)
        self.writers: dict[Hashable, list[int]] = defaultdict(list)
        # The range that each user stores to, which fusing into it does not change. Filled on demand.
        self.stored: dict[Storage, list[tuple[int, int]]] = {}
        for position, item in enumerate(items):
            nodes = nodes_of(item)
            for storage in {access.storage for node in nodes for access in node.accesses}:
                self.users[storage].append(position)
            for key in {memory(node.store.storage) for node in nodes}:
                self.writers[key].append(position)

    def run(self, folds: bool) -> list[Item]:
        for position, item in enumerate(self.items):
            if isinstance(item, Node) and bool(item.folded) == folds and self._is_transient(position, item):
                self._try_removing(position, simplified(item))
        return [item for item in self.items if item is not None]

    def _is_transient(self, position: int, writer: Node) -> bool:
        """Whether the writer's values are gone by the end: scratch, or a fill that is accumulated into."""
        storage = writer.store.storage
        if self.removable(storage):
            return is_plain(writer)
        users = self.users[storage]
        following = bisect_right(users, position)
        later = self.items[users[following]] if following < len(users) else None
        if storage.group is not None or not isinstance(later, Node) or later.store.storage is not storage:
            return False
        return bool(later.accumulate or writer.folded) and is_plain(writer) and _overwrites(later, writer)

    def _try_removing(self, position: int, writer: Node) -> None:
        """Substitute the writer into all of its readers, or into none."""
        readers = self._readers(position, writer)
        if readers is None or not self._sources_unchanged(position, writer, max(readers, default=position)):
            return
        fused = (self._epilogue if writer.folded else self._substituted)(writer, readers)
        if fused is not None:
            self.items[position] = None
            for at, node in fused.items():
                self.items[at] = node

    def _substituted(self, writer: Node, readers: dict[int, Node]) -> dict[int, Node] | None:
        substitution = _Substitution(writer, self.count)
        fused = {}
        for at, reader in readers.items():
            node = substitution.into(reader)
            if node is None:
                return None
            fused[at] = node
        return fused if substitution.pays() and (substitution.complete or not writer.may_fault) else None

    def _epilogue(self, writer: Node, readers: dict[int, Node]) -> dict[int, Node] | None:
        if len(readers) != 1:
            return None
        ((at, reader),) = readers.items()
        node = with_epilogue(writer, reader, self.count)
        return {at: node} if node and is_allowed(node, self.count) else None

    def _readers(self, position: int, writer: Node) -> dict[int, Node] | None:
        """The nodes that see the writer's values; None if any also sees another's, or if it is unclear."""
        storage, written = writer.store.storage, footprint(writer.store, writer.sizes)
        users = self.users[storage]
        first = bisect_right(users, position)
        if len(users) - first > _HORIZON and not self._may_be_overwritten(writer, first):
            return None  # it outlives the horizon
        readers: dict[int, Node] = {}
        overwritten: list[Footprint] = []
        for at in users[first : first + _HORIZON]:
            node = self.items[at]
            if not isinstance(node, Node):
                return None
            if node.accumulate and node.store.storage is storage and _overwrites(node, writer):
                node = spelt_out(node) or node
            for read in node.reads:
                if read.storage is storage and meet(seen := footprint(read, node.sizes), written, self.count):
                    if any(meet(seen, other, self.count) for other in overwritten):
                        return None
                    readers[at] = node
            new = footprint(node.store, node.sizes)
            if node.store.storage is storage and meet(new, written, self.count):
                if node.accumulate:
                    return None
                if _overwrites(node, writer):
                    return readers
                overwritten.append(new)
        return readers if len(users) - first <= _HORIZON else None

    def _may_be_overwritten(self, writer: Node, first: int) -> bool:
        """Whether one of the storage's users from `first` to the horizon stores all round the writer."""
        storage = writer.store.storage
        if storage not in self.stored:
            self.stored[storage] = [_stored_range(self.items[at], storage) for at in self.users[storage]]
        low, high = reach(writer.store, writer.sizes)
        return any(
            start <= low and high <= end for start, end in self.stored[storage][first : first + _HORIZON]
        )

    def _sources_unchanged(self, position: int, writer: Node, until: int) -> bool:
        """Whether what the writer reads is unchanged when item `until` starts."""
        for read in writer.reads:
            writers = self.writers.get(memory(read.storage), [])
            first, end = bisect_right(writers, position), bisect_right(writers, until - 1)
            if end - first > _HORIZON:
                return False
            for at in writers[first:end]:
                node = self.items[at]
                if not isinstance(node, Node):
                    return False
                if meet(footprint(read, writer.sizes), footprint(node.store, node.sizes), self.count):
                    return False
        return True


def _stored_range(item: Item | None, storage: Storage) -> tuple[int, int]:
    return (
        reach(item.store, item.sizes) if isinstance(item, Node) and item.store.storage is storage else (0, 0)
    )


def _overwrites(later: Node, writer: Node) -> bool:
    """Whether `later` surely replaces everything that `writer` stored."""
    alike = later.store.step == writer.store.step and later.store.layout == writer.store.layout
    if later.guard or later.store.lookups or not alike:
        return False
    box = Box.of(later.store, later.sizes)
    return box is not None and fits(writer.store.offset, access_axes(writer.store, writer.sizes), box)


class _Substitution:
    """Puts one writer's value in place of the loads that would read it, and counts what that costs."""

    def __init__(self, writer: Node, count: int) -> None:
        self.writer, self.count = writer, count
        self.box = Box(writer.store.offset, tuple(zip(writer.sizes, writer.store.strides, strict=True)))
        self.written = footprint(writer.store, writer.sizes)
        self.evaluations = 0
        self.in_fold = False
        self.complete = False  # some reader evaluates every point, so no stray index goes unseen

    def pays(self) -> bool:
        if self.evaluations <= _REUSE * prod(self.writer.sizes):
            return True
        price = cost(self.writer.exprs) + 2 * max(len(self.writer.reads) - 1, 0)
        return (
            price <= (_CHEAP_IN_FOLD if self.in_fold else _CHEAP) or self.evaluations * price <= _NEGLIGIBLE
        )

    def into(self, reader: Node) -> Node | None:
        fitted = split_to_fit(reader, lambda n: [self._locate(r, n) for r in n.reads if self._wants(r, n)])
        if fitted is None:
            return None
        # Under a lookup a stray index must still read zero, which only a copy's own load would give.
        is_copy = isinstance(self.writer.value, Load) and not self.writer.value.access.lookups
        if not is_copy and any(read.lookups and self._wants(read, fitted) for read in fitted.reads):
            return None

        def change(expr: Expr) -> Expr:
            if isinstance(expr, Load) and self._wants(expr.access, fitted):
                return self._value_at(expr.access, fitted)
            return expr

        fused = fitted.rewritten(change, origins=joined_origins(self.writer, reader))
        return fused if is_allowed(fused, self.count) else None

    def _wants(self, read: Access, reader: Node) -> bool:
        """Whether the read may see the writer's values."""
        same = read.storage is self.writer.store.storage
        return same and meet(footprint(read, reader.sizes), self.written, self.count)

    def _locate(self, read: Access, reader: Node) -> Remap | Split | None:
        if read.step != self.writer.store.step:
            return None
        return locate(read.offset, access_axes(read, reader.sizes), self.box)

    def _value_at(self, read: Access, reader: Node) -> Expr:
        remap = self._locate(read, reader)
        assert isinstance(remap, Remap)
        in_fold = Load(read) in walk(reader.folds)
        self.evaluations += prod(reader.sizes if in_fold else reader.outer)
        self.in_fold |= in_fold
        value = self.writer.value
        if read.lookups:
            assert isinstance(value, Load)
            source = value.access
            moved = with_strides(read, *remap.affine(source.offset, source.strides))
            return Load(moved._replace(storage=source.storage, step=source.step, layout=source.layout))
        moving = [size if stride else 1 for size, stride in zip(reader.sizes, read.strides, strict=True)]
        self.complete |= prod(moving) == prod(self.writer.sizes) and not colliding_axes(read, moving)
        return value if remap.keeps(len(self.writer.sizes)) else remap.expr(value)
