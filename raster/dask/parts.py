"""A loop's memory in parts that can travel alone, and what the shards do to each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from raster.dask.boxes import box_around, exact_box, interval
from raster.errors import RasterValueError
from raster.ir.bounds import reach
from raster.ir.command_base import kind_of
from raster.ir.commands import Binary, Command, Unary
from raster.ir.custom import RESULT
from raster.ir.dtypes import BOOL, NAMES, DType, fold_dtype, is_float, is_integer, promote
from raster.ir.ops import signature
from raster.ir.program import Loop
from raster.ir.views import Buffer, View


class Role(Enum):
    READ = "sent"
    SCRATCH = "made by the worker"
    OVERWRITTEN = "returned"
    FOLDED = "returned as what the shard adds to it"
    UPDATED = "sent and returned"


@dataclass(frozen=True, eq=False)
class Part:
    """Views of one buffer. No view outside the part touches an element that one inside writes."""

    buffer: Buffer
    views: tuple[View, ...]
    role: Role
    dtype: DType  # on a worker: a fold stays wide until the shards are joined
    fold: str | None = None


class Use(NamedTuple):
    view: View
    writer: Command | None


def cannot_shard(reason: str) -> RasterValueError:
    return RasterValueError(f"the loop cannot be sharded: {reason}")


def parts_of(loop: Loop) -> list[Part]:
    uses: dict[Buffer, list[Use]] = defaultdict(list)
    for use in _uses(loop):
        if reach(use.view, loop.count):
            uses[use.view.buffer].append(use)
    iterations = range(loop.count)
    groups = [group for found in uses.values() for group in _overlapping(found, iterations)]
    return [part for group in groups for part in _parts(group, iterations)]


def _uses(loop: Loop) -> Iterator[Use]:
    """In the order in which an iteration makes them."""
    for command in loop.commands:
        for source in command.sources:
            if isinstance(source, View):
                yield from _reads(source)
        for lookup in command.dst.lookups:
            yield from _reads(lookup.indices)
        yield Use(command.dst, command)


def _reads(view: View) -> Iterator[Use]:
    if 0 not in view.size:
        for lookup in view.lookups:
            yield from _reads(lookup.indices)
        yield Use(view, None)


def _overlapping(uses: list[Use], iterations: range) -> Iterable[list[Use]]:
    """Groups whose intervals do not meet, each in its original order."""
    intervals = {use.view: interval([use.view], iterations) for use in uses}
    group_of, start, end = {}, 0, 0
    for view, box in sorted(intervals.items(), key=lambda item: item[1]):
        start = box.start if box.start >= end else start
        group_of[view], end = start, max(end, box.start + box.count)
    groups = defaultdict(list)
    for use in uses:
        groups[group_of[use.view]].append(use)
    return groups.values()


def _parts(uses: list[Use], iterations: range) -> list[Part]:
    views = tuple(dict.fromkeys(use.view for use in uses))
    buffer, writers = views[0].buffer, [use.writer for use in uses if use.writer]
    if buffer.scratch:
        return [Part(buffer, views, Role.SCRATCH, buffer.dtype)]
    if not writers:
        return [Part(buffer, x, Role.READ, buffer.dtype) for x in _cheapest_split(views, iterations)]
    for command in writers:
        _check_writer(command, iterations)
    folds = {use.writer.accumulate if use.writer else None for use in uses}
    if len(folds) == 1 and None not in folds and all(map(_folds_in_any_order, writers)):
        wide = fold_dtype(buffer.dtype, *map(_value_dtype, writers))
        return [Part(buffer, views, Role.FOLDED, wide if is_float(wide) else buffer.dtype, folds.pop())]
    first = uses[0].writer
    fills = first and not first.accumulate and len(views) == 1 and _is_own(first.dst, iterations)
    return [Part(buffer, views, Role.OVERWRITTEN if fills else Role.UPDATED, buffer.dtype)]


def _cheapest_split(views: tuple[View, ...], iterations: range) -> list[tuple[View, ...]]:
    """Views that are only read may have a copy each, which pays when they are sparse or one is shared."""
    half = iterations[: (len(iterations) + 1) // 2]
    apart = sum(box_around([view], half).count for view in views)
    return [(view,) for view in views] if apart < box_around(views, half).count else [views]


def _is_own(view: View, iterations: range) -> bool:
    """Whether each iteration is known to have its own elements."""
    moves = view.step != 0 or len(iterations) == 1
    return moves and not view.lookups and exact_box(view, iterations) is not None


def _check_writer(command: Command, iterations: range) -> None:
    dst, name = command.dst, command.dst.buffer.name
    if command.accumulate and not _folds_in_any_order(command) and not _is_own(dst, iterations):
        raise cannot_shard(
            f"iterations accumulate {NAMES[_value_dtype(command)]} values into {name!r}, which is "
            f"{NAMES[dst.dtype]}, so the result depends on their order"
        )
    if not command.accumulate and len(iterations) > 1 and not dst.step and not dst.lookups:
        raise cannot_shard(f"every iteration writes the same elements of {name!r}")


def _folds_in_any_order(command: Command) -> bool:
    """Floats may. Integers do unless the cast after each iteration changes what the next one sees."""
    dst, value = command.dst.dtype, _value_dtype(command)
    if is_float(dst):
        return True
    if command.accumulate in ("minimum", "maximum"):
        return promote(dst, value) == dst
    if dst == BOOL:
        return value == BOOL and command.accumulate != "subtract"
    return is_integer(promote(dst, value))


def _value_dtype(command: Command) -> DType:
    """Of what the command folds into its destination."""
    kinds = tuple(map(kind_of, command.sources))
    if not isinstance(command, Unary | Binary):
        return promote(command.dst.dtype, *kinds)
    if command.definition is None:
        return signature(command.op, kinds, command.dst.dtype)[1]
    return next(x.dtype for x in command.definition.buffers if x.name == RESULT)
