"""How a call's arrays lie in relation to one another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raster.plan.facts import Placement
from raster.runtime.operands import Operand

_OVERLAP_WORK = 1 << 22  # exact overlap is NP-hard; real layouts take a few steps


def share_bytes(a: Operand, b: Operand) -> bool:
    """Whether any byte belongs to both. True where that is too hard to decide."""
    try:
        return bool(np.shares_memory(a.bits(), b.bits(), max_work=_OVERLAP_WORK))  # type: ignore[arg-type,call-arg,unused-ignore]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def overlaps_itself(operand: Operand) -> bool:
    axes = sorted((abs(stride), size) for size, stride in operand.axes)
    reach = operand.dtype.itemsize
    for count, (stride, size) in enumerate(axes):
        # An axis that steps past all the smaller ones is safe. One that interleaves with them may be too:
        # compare its first slice with the rest.
        if stride < reach:
            strides, shape = tuple(s for s, _ in axes[:count]), tuple(n for _, n in axes[:count])
            first = operand._replace(shape=shape, strides=strides)
            rest = first._replace(
                address=first.address + stride, shape=(*shape, size - 1), strides=(*strides, stride)
            )
            if share_bytes(first, rest):
                return True
        reach += (size - 1) * stride
    return False


class _Group(NamedTuple):
    end: int  # of its members' bytes
    members: list[int]
    writers: list[int]

    def joined(self, other: _Group) -> _Group:
        """The larger one's lists are extended in place."""
        large, small = (self, other) if len(self.members) >= len(other.members) else (other, self)
        large.members.extend(small.members)
        large.writers.extend(small.writers)
        return large._replace(end=max(self.end, other.end))


def alias_groups(
    operands: Sequence[Operand],
    written: Sequence[bool],
    meet: Callable[[Operand, Operand], bool] | None = None,
) -> list[list[int]]:
    """The positions of operands that are tied together because a written one's byte range overlaps another's.

    `meet` may clear a pair whose ranges overlap. Operands that stand apart are in no group.
    """
    reaches = {i: operand.reach for i, operand in enumerate(operands) if operand.size}

    def is_tied(i: int, group: _Group) -> bool:
        return any(
            reaches[j][1] > reaches[i][0] and (meet is None or meet(operands[i], operands[j]))
            for j in reversed(group.members if written[i] else group.writers)
        )

    # One tie joins an operand to a whole group, and a reader looks only at writers.
    # So the columns of one array cost no more than its rows.
    groups: list[_Group] = []  # that have a writer
    readers: list[_Group] = []  # that stand alone so far
    passed: list[_Group] = []
    for i in sorted(reaches, key=reaches.__getitem__):
        own, others = _Group(reaches[i][1], [i], [i] * written[i]), []
        for group in groups + readers if written[i] else groups:
            if group.end <= reaches[i][0]:
                passed.append(group)
            elif is_tied(i, group):
                own = group.joined(own)
            else:
                others.append(group)
        groups = [group for group in others if group.writers]
        if written[i]:
            readers = [group for group in others if not group.writers]
        (groups if own.writers else readers).append(own)
    return sorted(sorted(group.members) for group in passed + groups if len(group.members) > 1)


def placements(operands: Sequence[Operand], written: Sequence[bool]) -> tuple[Placement, ...]:
    """How aligned operands lie. Those on the host must be in the same address space as the written ones,
    or else have one element and overlap nothing."""
    found = [
        Placement(by_value=True)
        if operand.on_host and not writes and operand.size == 1
        else Placement(operand.layout, operand.address % 16 if operand.size else 0)
        for operand, writes in zip(operands, written, strict=True)
    ]
    for number, members in enumerate(alias_groups(operands, written, lambda a, b: a.on_host == b.on_host)):
        for i in members:
            origin = operands[i].address - operands[members[0]].address
            found[i] = Placement(operands[i].layout, operands[i].address % 16, number, origin)
    return tuple(
        placed._replace(image=operand.image_place) if operand.image else placed
        for placed, operand in zip(found, operands, strict=True)
    )
