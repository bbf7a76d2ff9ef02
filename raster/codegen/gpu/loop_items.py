"""Which points of a loop's node a thread takes."""

from collections.abc import Sequence
from math import prod

from raster.codegen.gpu.points import Points
from raster.codegen.gpu.text import Affine, Body, Row, variable
from raster.plan.nodes import Node
from raster.plan.persistent.schedule import Carried
from raster.plan.persistent.team import Team


def block(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]


def slices_present(team: Team, row: Row) -> str:
    """The last team may have fewer."""
    if team.slices == 1:
        return "Index(1)"
    left = f"{row.number(prod(team.axes), 'slices')} - group / {team.blocks} * {team.slices}"
    return f"min({left}, Index({team.slices}))"


def each_item(limit: str, most: int, threads: int, lines: Sequence[str]) -> list[str]:
    """The lines, for each `item` below `limit` that falls to this thread, of the first `threads`."""
    if most <= threads:
        return block(f"if (Index(THREAD) < {limit})", ["Index item = Index(THREAD);", *lines])
    loop = block(f"for (Index item = Index(THREAD); item < {limit}; item += {threads})", lines)
    return block(f"if (THREAD < {threads}u)", loop)


def team_place(body: Body, team: Team, member: Affine) -> tuple[list[Affine], Affine]:
    """The coordinates of the team's slice of this number, and the workgroup's number within the team."""
    number, place = body.unravel(variable("group"), [0, team.blocks])
    return body.unravel(number.times(team.slices).plus(member), team.axes), place


class Item:
    """`item` of a node.

    A point's coordinates are the iteration and the node's own. Three more follow, for shared memory: the
    slice within the team, the unit within the workgroup, and the part of the fold.
    """

    def __init__(self, body: Body, node: Node, schedule: Carried) -> None:
        self.body, self.node, self.team, self.share = body, node, schedule.team, schedule.share
        extents, share = self.team.extents(node), self.share
        counts, sets = share.counts(extents), self.team.slices // share.rows
        digits = [sets, *counts, share.parts] if share.parts_inside else [sets, share.parts, *counts]
        found = iter(body.unravel(variable("item"), [count for count in digits if count > 1]))
        self.first, *inner = (next(found) if count > 1 else Affine() for count in digits)
        self.part = inner.pop(-1 if share.parts_inside else 0)
        self.corner = {
            axis: digit.times(share.lanes if axis == share.axis else 1)
            for axis, digit in zip(extents, inner, strict=True)
        }

    def _origin(self, axis: int) -> Affine:
        """Of the workgroup's part of the axis."""
        if self.team.blocks == 1 or axis != self.team.depth:
            return Affine()
        return team_place(self.body, self.team, Affine())[1].times(self.team.units(self.node))

    def exists(self) -> str | None:
        """The condition, where the dealt axis ends before the last workgroup's part of it does."""
        team, axis = self.team, self.team.depth
        if team.blocks == 1 or team.units(self.node) * team.blocks == self.node.sizes[axis]:
            return None
        return f"{self.body.index(self._origin(axis).plus(self.corner[axis]))} < {self.node.sizes[axis]}"

    def _lane(self, lane: int) -> dict[int, Affine]:
        """Within the workgroup's part. A lane past the end does the last one's work again."""
        axis = self.share.axis
        if not lane:
            return self.corner
        place, size = self.corner[axis].plus(lane), self.node.sizes[axis]
        if 0 < size % self.share.lanes <= lane:
            last = self.body.index(self._origin(axis).times(-1).plus(size - 1))
            place = variable(self.body.let("Index", f"min({self.body.index(place)}, {last})"))
        return self.corner | {axis: place}

    def term(self, first: Affine, step: int) -> tuple[Affine, str | None]:
        """The term that this part takes so many steps after `first`, and if it may lack one, the test.

        `first` counts steps too, and is a whole number of runs that are all there.
        """
        parts, run, terms = self.share.parts, self.share.run, self.node.fold_steps
        place = first.times(parts).plus(self.part.times(run)).plus(step // run * parts * run + step % run)
        if step < self.share.full_steps(terms):
            return place, None
        wanted = self.body.index(place)
        held = self.body.let("Index", f"min({wanted}, Index({terms - 1}))")
        return variable(held), self.body.let("bool", f"{wanted} < {terms}")

    def points(self, iteration: Affine, terms: Sequence[Affine]) -> Points:
        """Every output, at each of these terms in turn."""
        body, node, team, outputs = self.body, self.node, self.team, []
        for row in range(self.share.rows):
            member = self.first.times(self.share.rows).plus(row)
            leading, _ = team_place(body, team, member)
            for local in map(self._lane, range(self.share.lanes)):
                inner = [self._origin(axis).plus(local[axis]) for axis in sorted(local)]
                unit = local[team.depth] if team.blocks > 1 else Affine()
                outputs.append(([iteration, *leading, *inner], [member, unit, self.part]))
        folded = [body.unravel(term, node.sizes[len(node.outer) :]) for term in terms]
        return Points([[*outer, *term, *extra] for term in folded for outer, extra in outputs])


def each_of(node: Node, schedule: Carried, row: Row, lines: Sequence[str], once: bool = False) -> list[str]:
    """The lines, for each of this thread's items or just its first."""
    deal, body = schedule.deal(node), Body(row)
    if exists := Item(body, node, schedule).exists():
        lines = block("", [*body.lines, *block(f"if ({exists})", lines)])
    limit = f"{slices_present(schedule.team, row)} / {schedule.share.rows} * {deal.places}"
    if once and deal.turns > 1:
        return each_item(f"min({limit}, Index({deal.threads}))", deal.threads, deal.threads, lines)
    return each_item(limit, deal.items, deal.threads, lines)
