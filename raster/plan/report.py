"""A finished plan, and how it prints."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from raster.plan.exprs import touched_bytes
from raster.plan.launches import Launch, Piece, Sequence
from raster.plan.nodes import Access, Mode, Node, Storage

_SHOWN = 3  # of the pieces of one launch
_SHOWN_COMMANDS = 6  # of one piece
_PLACE = re.compile(r".*? \(step .*? at (.*)\)")


@dataclass(frozen=True)
class Dispatches:
    """Each kernel that one call dispatches, in order. A long loop is counted, never listed out."""

    stages: tuple[Sequence, ...]

    def __len__(self) -> int:
        return sum(stage.count * _parts(launch) for stage in self.stages for launch in stage.launches)

    def __iter__(self) -> Iterator[Launch]:
        for stage in self.stages:
            for _ in range(stage.count):
                yield from (launch for launch in stage.launches for _ in range(_parts(launch)))


class Packing(NamedTuple):
    """Scratch that is filled from constants before the first call, and lies outside the arena."""

    storage: Storage
    plan: "Plan"  # which may read the packings before this one
    recipe: Hashable  # equal for the packings of one program that hold the same values


@dataclass(frozen=True, repr=False)
class Plan:
    """The launches of one call. Print it to read them."""

    stages: tuple[Sequence, ...]
    arena: Mapping[Storage, int]  # where each scratch storage starts in the call's one allocation, in bytes
    scratch_bytes: int
    packings: tuple[Packing, ...] = ()

    @property
    def launches(self) -> Dispatches:
        return Dispatches(self.stages)

    def distinct_launches(self) -> Iterator[Launch]:
        return (launch for stage in self.stages for launch in stage.launches)

    def faults(self) -> list[str]:
        """The description of each place at which a stray index can be reported."""
        nodes = (node for launch in self.distinct_launches() for node, _ in launch.pieces)
        return list(dict.fromkeys(x.fault for node in nodes for x in node.lookups if x.fault))

    def __repr__(self) -> str:
        count = self.launches.__len__()  # len() refuses a number past 2**63
        scratch = f"{_bytes(self.scratch_bytes)} of scratch" if self.scratch_bytes else "no scratch"
        lines, number = [f"{count} launch{'' if count == 1 else 'es'}, {scratch}"], 0
        for stage in self.stages:
            indent = ""
            if stage.count > 1:
                lines.append(f"{stage.count} times, in order:")
                indent = "  "
            for launch in stage.launches:
                number += 1
                lines += [indent + line for line in _describe(number, launch)]
        if self.packings:
            kept = sum(x.storage.high * x.storage.dtype.itemsize for x in self.packings)
            lines.append(f"once, from constants, {_bytes(kept)} that are kept:")
            pieces = (p for x in self.packings for launch in x.plan.launches for p in launch.pieces)
            lines += [f"     {_describe_piece(piece)}" for piece in pieces]
        return "\n".join(lines)


def _parts(launch: Launch) -> int:
    return launch.pieces[0].schedule.parts


def kernel_name(launch: Launch) -> str:
    if launch.count > 1 or launch.in_order:
        return f"loop of {launch.count} iterations" if launch.count > 1 else "one iteration"
    regions = f" of {len(launch.pieces)} regions" if len(launch.pieces) > 1 else ""
    return launch.pieces[0].schedule.kernel + regions + (", woven" if launch.weave else "")


def traffic(launch: Launch) -> tuple[int, int]:
    """The bytes that it reads and writes. What a whole loop touches in every iteration counts once."""

    def total(accesses: Iterable[tuple[Access, Node]]) -> int:
        return sum(touched_bytes(x, node.sizes) * (launch.count if x.step else 1) for x, node in accesses)

    read = total((access, node) for node, _ in launch.pieces for access in node.sources)
    return read, total((access, node) for node, _ in launch.pieces for access in node.stores)


def _describe(number: int, launch: Launch) -> Iterator[str]:
    if launch.count > 1 or launch.in_order:
        whole = f"loop of {launch.count} iterations, each:"
        yield f"{number}. {whole if launch.count > 1 else 'one iteration:'}"
        for piece in launch.pieces:
            yield f"     {_describe_piece(piece)}"
            yield f"       from {_origins(piece.node)}"
        return
    nodes = [piece.node for piece in launch.pieces]
    read, written = traffic(launch)
    yield f"{number}. {kernel_name(launch)}: reads {_bytes(read)}, writes {_bytes(written)}"
    largest = sorted(launch.pieces, key=lambda piece: -prod(piece.node.sizes))
    for piece in largest[:_SHOWN]:
        yield f"     {_describe_piece(piece)}"
        yield f"       from {_origins(piece.node)}"
    if len(nodes) > _SHOWN:
        origins = list(dict.fromkeys(origin for node, _ in largest[_SHOWN:] for origin in node.origins))
        ends = origins if len(origins) <= 2 else [origins[0], "...", origins[-1]]
        yield f"     and {len(nodes) - _SHOWN} more, from {', '.join(ends)}"


def _origins(node: Node) -> str:
    """Its commands. Many are shown by the lines or labels that they came from, each once."""
    if len(node.origins) <= _SHOWN_COMMANDS:
        return ", ".join(node.origins)
    places = (found[1] if (found := _PLACE.fullmatch(x)) else x for x in node.origins)
    return ", ".join(dict.fromkeys(places))


def _describe_piece(piece: Piece) -> str:
    node = piece.node
    sources = ", ".join(dict.fromkeys(repr(read.storage.name) for read in node.sources))
    atomic = f", atomic {node.accumulate}" if node.mode is Mode.ATOMIC else ""
    flow = ", ".join(dict.fromkeys(repr(store.storage.name) for store in node.stores))
    flow += f" <- {sources}" if sources else ""
    return f"{flow} over {list(node.sizes)}: {piece.schedule.describe(node)}{atomic}"


def _bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count} bytes"
