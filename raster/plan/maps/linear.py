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
    layer_axis: int | None = None  # an item has its lanes at every step along it
    layers: int = 1  # that axis's size
    kernel = "map"
    parts = 1
    shared_bytes = 0

    @property
    def points_to_a_thread(self) -> int:
        return self.unroll * self.layers * self.lanes.count_of_lanes

    def extent(self, node: Node) -> tuple[int, ...]:
        """Of one layer."""
        if self.layer_axis is None:
            return node.sizes
        return tuple([1 if axis == self.layer_axis else size for axis, size in enumerate(node.sizes)])

    def items(self, node: Node) -> int:
        return prod(item_counts(self.extent(node), self.lanes))

    def groups(self, node: Node) -> int:
        return round_up(ceil_div(self.items(node), self.threads * self.unroll * self.trips), self.stretches)

    def describe(self, node: Node) -> str:
        counts = {"layers": self.layers, "trips": self.trips, "stretches in turn": self.stretches}
        more = "".join(f", {count} {name}" for name, count in counts.items() if count > 1)
        return f"linear, {describe_lanes(node, self.lanes)}, unrolled {self.unroll}{more}"


def item_counts(extent: tuple[int, ...], lanes: Lanes, slack: bool = True) -> list[int]:
    """The shape of the items that cover a box: each axis in blocks, or the other axes and then the run."""
    if isinstance(lanes, Block):
        return [size // side for size, side in zip(extent, lanes.sides, strict=True)]
    length = prod([extent[axis] for axis in lanes.axes]) + (lanes.slack if slack else 0)
    across = [size for axis, size in enumerate(extent) if axis not in lanes.axes]
    return [*across, ceil_div(length, lanes.width)]


def describe_lanes(node: Node, lanes: Lanes) -> str:
    count = lanes.count_of_lanes
    shape = str(count)
    if isinstance(lanes, Block) and max(lanes.sides, default=1) < count:
        shape = "x".join(str(side) for side in lanes.sides if side > 1)
    realigned = ", realigned" if not isinstance(lanes, Block) and lanes.slack else ""
    return f"vector {shape} ({count * node.store.storage.dtype.itemsize} bytes{realigned})"
