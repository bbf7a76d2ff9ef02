"""Finding scans: a Repeat's body is run once on expressions, with what it carries as State."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, combinations, pairwise
from math import prod
from operator import mul

from raster.plan.axes import reordered, split
from raster.plan.compose import Box, access_axes, fits
from raster.plan.exprs import constant
from raster.plan.facts import Options, Target
from raster.plan.fusion.fuse import MAX_EXPRS, MAX_READS, Item, nodes_of
from raster.plan.nodes import Access, Const, Expr, Index, Load, Node, Repeat, Storage, rewriter, walk
from raster.plan.overlap import Footprint, colliding_axes, footprint, meet, memory
from raster.plan.rewriting import joined_origins
from raster.plan.scans.choices import ways
from raster.plan.scans.node import Carry, Output, Scan, State
from raster.plan.scatters.destinations import stored_value

_MAX_BODY = 16  # nodes
_MAX_LAG = 4  # steps that a loop may look back along its own output
_LOOK_BACK = 16  # items searched for the fill that gives a state its start


def with_scans(items: Sequence[Item], target: Target) -> list[Item]:
    """The items with a Scan for each Repeat that is one, less the fills that only such a Repeat read."""
    if not any(isinstance(item, Repeat) for item in items):
        return list(items)
    # Rewriting and printing a step recurse, and the CPU's printer takes the most frames for a level.
    deepest = MAX_EXPRS if target.kind == "cpu" else 2 * MAX_EXPRS
    kept: list[Item] = []
    read: set[Storage] = set()
    for position, item in reversed(list(enumerate(items))):
        if isinstance(item, Repeat):
            scan = _scan_of(item, items[max(position - _LOOK_BACK, 0) : position], read, deepest)
            if scan and ways(scan, target, Options()):
                item = scan
        elif isinstance(item, Node) and _is_fill(item) and not _wanted(item.store.storage, read):
            continue
        kept.append(item)
        read.update(access.storage for node in nodes_of(item) for access in node.reads)
    return kept[::-1]


def _scan_of(repeat: Repeat, before: Sequence[Item], read_later: set[Storage], deepest: int) -> Scan | None:
    """The loop as a scan, if each point of its body depends only on that same point in earlier steps."""
    if not 0 < len(repeat.body) <= _MAX_BODY or any(map(_is_irregular, repeat.body)):
        return None
    body = _over_one_box(repeat.body)
    if body is None:
        return None
    step = _Step([_with_time(node, repeat.count) for node in body])
    if not step.is_private():
        return None
    if _depth(step.written.values()) > deepest:
        return None
    carries = [Carry(_filled(start, step.sizes, before), update) for start, update in step.carries()]
    outputs, finals = step.outputs(read_later)
    if not (outputs or finals):
        return None
    scan = _without_idle_carries(Scan.of(step.sizes, carries, outputs, finals, joined_origins(*body)))
    # A value that is never stored could still have had a stray index to report.
    complete = _raising(scan.sources) == _raising(step.loads)
    fits_registers = len(scan.exprs) <= 2 * MAX_EXPRS and len(scan.reads) <= MAX_READS
    return scan.simplified() if complete and fits_registers else None


def _depth(roots: Iterable[Expr]) -> int:
    level, depth = set(roots), 0
    while level:
        level, depth = {child for expr in level for child in expr.children}, depth + 1
    return depth


def _is_irregular(node: Node) -> bool:
    return bool(node.folded or not node.is_map or node.guard or node.store.lookups)


def _is_fill(node: Node) -> bool:
    return isinstance(node.value, Const) and not (_is_irregular(node) or node.accumulate)


def _wanted(storage: Storage, read_later: set[Storage]) -> bool:
    return storage.argument is not None or storage in read_later


def _raising(reads: Sequence[Access]) -> set[tuple[str, int, tuple[int, ...]]]:
    """What identifies each lookup that can report a stray index."""
    return {(x.fault, read.offset, read.strides) for read in reads for x in read.lookups if x.fault}


def _over_one_box(body: Sequence[Node]) -> list[Node] | None:
    """The nodes with equal sizes, where splitting axes gives them that."""
    body = [reordered(node, [k for k, size in enumerate(node.sizes) if size > 1]) for node in body]
    cuts = sorted({cut for node in body for cut in accumulate(reversed(node.sizes), mul, initial=1)})
    if len({prod(node.sizes) for node in body}) > 1 or any(high % low for low, high in pairwise(cuts)):
        return None
    for place, (low, high) in enumerate(pairwise(cuts), 1):
        side = high // low
        body = [x if x.sizes[-place] == side else split(x, len(x.sizes) - place, side) for x in body]
    return body


def _with_time(node: Node, count: int) -> Node:
    def timed(access: Access) -> Access:
        return access._replace(strides=(*access.strides, access.step), step=0)

    def change(expr: Expr) -> Expr:
        if isinstance(expr, Index):
            return Index(expr.offset, (*expr.strides, expr.step), 0)
        return Load(timed(expr.access)) if isinstance(expr, Load) else expr

    return node.rewritten(change, store=timed(node.store), sizes=(*node.sizes, count))


class _Step:
    """One pass through a body whose last axis is time."""

    def __init__(self, body: Sequence[Node]) -> None:
        self.sizes = body[0].sizes
        self.lags = dict.fromkeys((node.store for node in body), 0)  # how far back each place is read
        self.states: dict[tuple[Access, int], State] = {}  # by place and lag
        self.first_reads: dict[tuple[Access, int], Access] = {}  # perhaps through another argument
        self.written: dict[Access, Expr] = {}
        self.loads: list[Access] = []  # that still go to memory
        for node in body:
            self.written[node.store] = rewriter(self._forwarded)(stored_value(node))
        for place in self.lags:
            if not place.strides[-1]:
                self._state(place, 1)  # the last step's value may be stored, though no step reads it
        self.indices = walk(child for access in self.loads for child in access.children)

    def _forwarded(self, expr: Expr) -> Expr:
        if not isinstance(expr, Load):
            return expr
        for place in self.lags:
            lag = _lag(expr.access, place)
            if lag == 0 and place in self.written:
                return self.written[place]
            if lag or (lag == 0 and not place.strides[-1]):
                self.first_reads[place, lag or 1] = expr.access
                return self._state(place, lag or 1)
        self.loads.append(expr.access)
        return expr

    def _state(self, place: Access, lag: int) -> State:
        self.lags[place] = max(self.lags[place], lag)
        for each in range(1, lag + 1):
            self.states.setdefault((place, each), State(len(self.states), place.storage.dtype))
        return self.states[place, lag]

    def is_private(self) -> bool:
        """Whether every element that is written belongs to one point, and is touched in no other way."""
        touched: dict[Access, Footprint] = {}
        for place, lag in self.lags.items():
            sizes = (*self.sizes[:-1], self.sizes[-1] + lag if place.strides[-1] else 1)
            if colliding_axes(place, sizes):
                return False
            touched[place] = footprint(_earlier(place, lag), sizes)
        if any(meet(a, b) for a, b in combinations(touched.values(), 2)):
            return False
        # A point may load what it is about to overwrite, unless an address is made from that.
        return not any(
            meet(footprint(load, self.sizes), area) and (_lag(load, place) != 0 or Load(load) in self.indices)
            for load in self.loads
            for place, area in touched.items()
        )

    def carries(self) -> list[Carry]:
        found = []
        for place, lag in self.states:
            start = self.first_reads.get((place, lag), _earlier(place, lag))
            start = start._replace(strides=(*place.strides[:-1], 0))
            found.append(Carry(Load(start), self.states[place, lag - 1] if lag > 1 else self.written[place]))
        return found

    def outputs(self, read_later: set[Storage]) -> tuple[list[Output], list[Output]]:
        """What is stored at every step, and what only at the end."""
        wanted = [place for place in self.lags if _wanted(place.storage, read_later)]
        outputs = [Output(Load(place), self.written[place]) for place in wanted if place.strides[-1]]
        finals = [Output(Load(place), self.states[place, 1]) for place in wanted if not place.strides[-1]]
        return outputs, finals


def _lag(read: Access, place: Access) -> int | None:
    """How many steps earlier each point stored what it now reads, if that is what it reads."""
    here, there = read.storage, place.storage
    if memory(here) != memory(there) or here.dtype != there.dtype:
        return None
    if read._replace(storage=there, offset=place.offset) != place:
        return None
    if read.layout and here.origin != there.origin:
        return None
    width = here.dtype.itemsize
    gap, step = there.origin - here.origin + (place.offset - read.offset) * width, place.strides[-1] * width
    most = _MAX_LAG if here is there else 1
    return next((lag for lag in range(most + 1) if lag * step == gap), None)


def _earlier(place: Access, lag: int) -> Access:
    return place._replace(offset=place.offset - lag * place.strides[-1])


def _filled(start: Expr, sizes: Sequence[int], before: Sequence[Item]) -> Expr:
    """The constant that a start reads, where the last thing to write its memory was a fill."""
    assert isinstance(start, Load)
    access = start.access
    for item in reversed(before):
        if any(memory(node.store.storage) == memory(access.storage) for node in nodes_of(item)):
            if not (isinstance(item, Node) and _is_fill(item) and item.store.storage is access.storage):
                break
            box = Box.of(item.store, item.sizes)
            alike = item.store.layout == access.layout
            if box and alike and fits(access.offset, access_axes(access, sizes), box):
                return item.value
            break
    return start


def _without_idle_carries(scan: Scan) -> Scan:
    """Only the carries that reach a store, and only the starts that a step reads."""
    recurrence = scan.recurrence
    live = [output.value for output in (*recurrence.outputs, *recurrence.finals)]
    for _ in recurrence.carries:
        states = [expr for expr in walk(live) if isinstance(expr, State)]
        live = [*states, *(recurrence.carries[state.number].update for state in states)]
    numbers = sorted({expr.number for expr in live if isinstance(expr, State)})
    read = walk(scan.stepped)
    carries = [
        carry if state in read else carry._replace(start=constant(0, state.dtype))
        for state, carry in zip(scan.states, recurrence.carries, strict=True)
        if state.number in numbers
    ]
    kept = Scan.of(scan.sizes, carries, recurrence.outputs, recurrence.finals, scan.origins)
    renumber = rewriter(lambda e: State(numbers.index(e.number), e.dtype) if isinstance(e, State) else e)
    return replace(kept, value=renumber(kept.value))
