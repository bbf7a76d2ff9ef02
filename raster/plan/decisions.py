"""Where the planner has several candidates: it takes the best, unless a test or the tuner says otherwise."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from raster.ir.dtypes import NAMES, is_float
from raster.plan.nodes import Apply, Fold, Node

if TYPE_CHECKING:
    from raster.plan.facts import Options

T = TypeVar("T")


class Decision(NamedTuple):
    candidates: int
    origins: frozenset[str]  # the commands whose launches it shapes


class Picks:
    """Which candidate to take at each decision, by name; the best at any other.

    Nodes of one structure share a name, so a model's repeated layers are decided once.
    With `listing`, planning fills `decisions` with those that the tuner may vary, in order.
    """

    def __init__(self, taken: Mapping[str, int], listing: bool = False) -> None:
        self.taken, self.listing = taken, listing
        self.decisions: dict[str, Decision] = {}


def decide(kind: str, nodes: Sequence[Node], candidates: Iterable[T], options: Options) -> T:
    """One of the ways to run `nodes`, which are listed best first."""
    index = position(kind, nodes, options)
    picks = options.picks
    if picks and picks.listing and not (options.deterministic and any(map(_rounds, nodes))):
        candidates, name = list(candidates), _name(kind, nodes)
        origins = frozenset(origin for node in nodes for origin in node.origins)
        earlier = picks.decisions.get(name, Decision(0, origins))
        picks.decisions[name] = Decision(max(len(candidates), earlier.candidates), origins | earlier.origins)
    if not index:
        return next(iter(candidates))
    every = list(candidates)
    return every[index % len(every)]


def position(kind: str, nodes: Sequence[Node], options: Options) -> int:
    """The place of the candidate that `decide` takes, modulo their number."""
    if not options.picks or not options.picks.taken or (options.deterministic and any(map(_rounds, nodes))):
        return options.choice
    return options.picks.taken.get(_name(kind, nodes), options.choice)


def _rounds(node: Node) -> bool:
    """Whether another schedule could give other bits, by the order of a sum or by a fused multiply-add."""
    return any(
        isinstance(expr, Apply | Fold) and is_float(expr.dtype) and expr.op not in ("cast", "where")
        for expr in node.exprs
    )


def _name(kind: str, nodes: Sequence[Node]) -> str:
    """The same in every process. Two decisions that share one by chance still each take a valid way."""
    structure = [
        (
            node.sizes,
            node.folded,
            [(NAMES[a.storage.dtype], a.strides, len(a.lookups)) for a in node.accesses],
            [expr.op for expr in node.exprs if isinstance(expr, Apply | Fold)],
        )
        for node in nodes
    ]
    return f"{kind} {sha256(repr(structure).encode()).hexdigest()[:12]}"
