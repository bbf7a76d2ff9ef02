"""The linear map: threads take the node's points in the order of the destination's memory."""

from dataclasses import dataclass
from math import prod

from raster.plan.arithmetic import ceil_div, round_up
from raster.plan.lanes import Block, Lanes
from raster.plan.nodes import Node

BAND = 32  # threads that make their trips side by side


@dataclass(frozen=True)
class Linear:
    lanes: Lanes
    threads: int
    unroll: int  # items that a thread loads before it stores any
    # Neighbouring workgroups take turns among so many equal stretches of the items.
    stretches: int = 1
    trips: int = 1  # a thread takes its `unroll` items so many times over
    kernel = "map"
    parts = 1
    shared_bytes = 0

    @property
    def points_to_a_thread(self) -> int:
        return self.unroll * self.lanes.count_of_lanes

    def items(self, node: Node) -> int:
        return prod(item_counts(node.sizes, self.lanes))

    def groups(self, node: Node) -> int:
        return round_up(ceil_div(self.items(node), self.threads * self.unroll * self.trips), self.stretches)

    def describe(self, node: Node) -> str:
        turns = f", {self.stretches} stretches in turn" if self.stretches > 1 else ""
        trips = f", {self.trips} trips" if self.trips > 1 else ""
        return f"linear, {describe_lanes(node, self.lanes)}, unrolled {self.unroll}{trips}{turns}"


def item_counts(extent: tuple[int, ...], lanes: Lanes, slack: bool = True) -> list[int]:
    """The shape of the items that cover a box: each axis in blocks, or the other axes and then the run."""
    if isinstance(lanes, Block):
        return [size // side for size, side in zip(extent, lanes.sides, strict=True)]
    length = prod(extent[axis] for axis in lanes.axes) + (lanes.slack if slack else 0)
    return [
        *(size for axis, size in enumerate(extent) if axis not in lanes.axes),
        ceil_div(length, lanes.width),
    ]


def describe_lanes(node: Node, lanes: Lanes) -> str:
    count = lanes.count_of_lanes
    shape = str(count)
    if isinstance(lanes, Block) and max(lanes.sides, default=1) < count:
        shape = "x".join(str(side) for side in lanes.sides if side > 1)
    realigned = ", realigned" if not isinstance(lanes, Block) and lanes.slack else ""
    return f"vector {shape} ({count * node.store.storage.dtype.itemsize} bytes{realigned})"
