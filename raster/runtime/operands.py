"""An array of any kind as plain geometry, and how a call's arrays lie in relation to one another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raster.devices.registry import HOSTS
from raster.ir import geometry
from raster.ir.dtypes import DType
from raster.plan.facts import DESCRIPTOR_SHIFT, ImagePlace, Layout, Placement

if TYPE_CHECKING:
    from raster.runtime.kinds import Kind

Shape = tuple[int, ...]

_OVERLAP_WORK = 1 << 22  # exact overlap is NP-hard; real layouts take a few steps


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape, itemsize: int = 1) -> Shape:
    """As frameworks give them, which count an empty axis as 1."""
    return tuple(itemsize * stride for stride in geometry.dense_strides(tuple(size or 1 for size in shape)))


class _Window:
    """Shows NumPy some memory, and keeps its owner alive."""

    def __init__(self, operand: Operand) -> None:
        self.owner = operand.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (operand.address, False),
            "shape": operand.shape,
            "strides": operand.strides,
            "typestr": f"u{operand.dtype.itemsize}",
        }


class Operand(NamedTuple):
    device: str
    address: int  # of element 0
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    owner: Any = None  # keeps the memory alive
    kind: Kind | None = None
    frozen: str | None = None  # why it cannot be written
    image: Shape | None = None  # the shape of the image that it is a view of

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def on_host(self) -> bool:
        return self.device in HOSTS

    @property
    def axes(self) -> Layout:
        """The fewest (size, byte stride) axes that visit the same elements in the same order."""
        merged: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 0:
                return ()
            if merged and merged[-1][1] == size * stride:
                merged[-1] = (merged[-1][0] * size, stride)
            elif size > 1:
                merged.append((size, stride))
        return tuple(merged)

    @property
    def layout(self) -> Layout | None:
        """The axes in elements, or None if it is dense in C order."""
        layout = tuple((size, stride // self.dtype.itemsize) for size, stride in self.axes)
        return None if not layout or layout == ((self.size, 1),) else layout

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape, self.dtype.itemsize) or self.layout is None

    @property
    def aligned(self) -> bool:
        """Whether every element starts at a multiple of its own size."""
        itemsize = self.dtype.itemsize
        return not self.size or not (self.address % itemsize or any(s % itemsize for _, s in self.axes))

    @property
    def span(self) -> tuple[int, int]:
        """The first byte that it covers, and one past the last."""
        low = high = self.address
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 0:
                return self.address, self.address
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high + self.dtype.itemsize

    @property
    def image_place(self) -> ImagePlace | None:
        if self.image is None or not self.size:
            return None
        return ImagePlace(self.image, self.address % (1 << DESCRIPTOR_SHIFT) // self.dtype.itemsize)

    @property
    def reach(self) -> tuple[int, int]:
        """The span that writing it may disturb. Texels hold channels that lie far apart: so a whole image."""
        if (place := self.image_place) is None:
            return self.span
        low = self.address - place.start * self.dtype.itemsize
        return low, low + prod(place.shape) * self.dtype.itemsize

    def bits(self) -> NDArray[Any]:
        """A NumPy view as unsigned integers. Of GPU memory, only its geometry may be used."""
        if not self.size:
            return np.empty(self.shape, f"u{self.dtype.itemsize}")
        return np.asarray(_Window(self))

    def values(self) -> NDArray[Any]:
        return self.bits().view(self.dtype)


def host_operand(array: NDArray[Any]) -> Operand:
    return Operand("cpu", array.ctypes.data, array.shape, array.strides, array.dtype, array)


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
