"""The schedules of folds and ordered stores on a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import loop_trips
from raster.plan.facts import Target
from raster.plan.folds import reductions, rows
from raster.plan.nodes import Mode, Node, walk

# Some Vulkan drivers silently end a thread's loops after 65,535 trips in all. The same bound keeps the
# rounding error of a long float32 sum small.
MAX_STEPS = 16_384
_SMALL, _FEW_STEPS = 4096, 64  # points, and terms to an output: within both, the plainest kernel does as well


@dataclass(frozen=True)
class Serial:
    """The plain schedule: one thread walks the fold axes of each output."""

    threads: int
    steps: int  # in each part
    parts: int
    kernel = "fold"
    shared_bytes = 0

    def groups(self, node: Node) -> int:
        return ceil_div(prod(node.outer), self.threads)

    def describe(self, node: Node) -> str:
        walk = "stores in order" if node.mode is Mode.ORDERED else "terms"
        parts = f", in {self.parts} parts" if self.parts > 1 else ""
        return f"{node.fold_steps} {walk} to a thread{parts}"


def serial(node: Node, target: Target) -> Serial:
    steps = min(node.fold_steps, _max_steps(node, target))
    return Serial(min(128, target.max_threads), steps, ceil_div(node.fold_steps, steps))


def _max_steps(node: Node, target: Target) -> int:
    # An epilogue runs only once.
    trips = loop_trips(walk(node.folds) or node.exprs) if target.kind == "vulkan" else 0
    return max(MAX_STEPS // trips, 2) if trips else MAX_STEPS


def most_terms(node: Node, target: Target) -> int:
    """For one of a team's threads. Each unaligned load holds a loop, whose trips count too."""
    return max(_max_steps(node, target) // (1 + len(node.reads) // 4), 2)


def candidates(node: Node, target: Target) -> Iterator[Serial | reductions.Reduction | rows.Rows]:
    """For a GPU, best first."""
    if node.mode is Mode.ROWS:
        yield from rows.resident(node, target)
        return
    plain = serial(node, target)
    if not node.folds or (prod(node.sizes) < _SMALL and node.fold_steps <= _FEW_STEPS and plain.parts == 1):
        yield plain
    if node.folds:
        yield from reductions.streaming(node, target, most_terms(node, target))
        if plain.parts == 1:
            yield plain
