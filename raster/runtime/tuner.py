"""Choosing schedules by timing them.

The search goes in rounds. Each takes decisions that shape separate launches and varies them all at once, so a
long program needs few more plans than a short one. What wins must then beat the untuned plan as a whole.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from math import inf
from statistics import median
from typing import NamedTuple

from raster.errors import DeviceError, RasterMemoryError, UnsupportedError
from raster.plan.decisions import Decision, Picks
from raster.plan.launches import Launch
from raster.runtime import choices
from raster.runtime.kept import Kept
from raster.runtime.operands import Operand
from raster.runtime.prepared import Prepared
from raster.runtime.progress import Progress
from raster.runtime.rehearsal import Rehearsal, Timed, is_captured, rehearsing

NORMAL_CANDIDATES = 4  # of each decision
_GAIN = 0.985  # a time must be under this share of the cost model's to count as better
_HEATS, _HEAT_SECONDS = 4, 1e-3  # each candidate is timed so often and for so long, while it stays close
_CLOSE, _COLD_SECONDS = 1.2, 1e-3  # what a first run may lose to empty caches
# A plan that gives one thread so many points, and so many times more than need be, takes seconds to lose.
_LONG_THREAD, _HOPELESS = 1 << 20, 256
_FINALS, _FINAL_SECONDS = 5, 3e-3


class _Contest(NamedTuple):
    """Decisions that take the same place in their lists, and are judged by the launches of these commands."""

    names: tuple[str, ...]
    candidates: int
    origins: frozenset[str]


def tuned(
    untuned: Prepared, level: str, operands: Sequence[Operand], slots: list[int], stream: int
) -> Prepared:
    """The plan to use from now on, given a call that is about to launch."""
    if is_captured(stream):
        return untuned
    progress = Progress(f"Tuning on {untuned.device}", "decisions")
    try:
        with progress, rehearsing(untuned, operands, slots) as rehearsal:
            taken = _search(untuned, level, rehearsal, progress)
            if taken and not _beats(_trial(untuned, taken, _own_packings(untuned)), untuned, rehearsal):
                taken = {}
    except (RasterMemoryError, UnsupportedError) as error:  # no room for the copies, or no compiler
        warnings.warn(f"raster runs this program untuned: {error}", RuntimeWarning, stacklevel=1)
        return choices.with_picks(untuned, {})
    choices.store(untuned, level, taken)
    return choices.with_picks(untuned, taken)


def _search(untuned: Prepared, level: str, rehearsal: Rehearsal, progress: Progress) -> dict[str, int]:
    taken: dict[str, int] = {}
    settled: set[str] = set()
    while True:
        kept = _own_packings(untuned)
        current = _trial(untuned, taken, kept, listing := Picks(taken, listing=True))
        launches = list(current.plan.distinct_launches())
        left = {name: x for name, x in listing.decisions.items() if name not in settled and x.candidates > 1}
        contests = _contests(left, launches)
        if not contests:
            return taken
        count = max(contest.candidates for contest in contests)
        count = count if level == "wide" else min(count, NORMAL_CANDIDATES)
        entrants = {0: Timed(current, rehearsal)}
        for place in range(1, count):
            progress.show(len(settled), len(settled) + len(left), f", candidate {place + 1} of {count}")
            varied = {name: place for x in contests if place < x.candidates for name in x.names}
            with suppress(UnsupportedError, DeviceError, RasterMemoryError):  # the driver may refuse one
                timed = Timed(_trial(untuned, taken | varied, kept), rehearsal)
                if timed.most_points <= max(_LONG_THREAD, _HOPELESS * entrants[0].most_points):
                    entrants[place] = timed
        for contest, times in zip(contests, _race(entrants, contests, rehearsal, untuned), strict=True):
            best = min(times, key=times.__getitem__)
            if times[best] < _GAIN * times[0]:
                taken |= dict.fromkeys(contest.names, best)
            settled.update(contest.names)


def _own_packings(untuned: Prepared) -> Kept | None:
    """For trials to pack their constants in, since an executor keeps whatever it has packed."""
    return untuned.kept and Kept(
        untuned.program, untuned.kept.constants_on(untuned.device), untuned.kept.options
    )


def _trial(
    untuned: Prepared, taken: Mapping[str, int], kept: Kept | None, picks: Picks | None = None
) -> Prepared:
    options = untuned.options._replace(picks=picks or Picks(dict(taken)))
    return Prepared(untuned.program, untuned.device, untuned.placements, options, kept)


def _origins(launch: Launch) -> frozenset[str]:
    return frozenset(origin for node, _ in launch.pieces for origin in node.origins)


def _contests(decisions: Mapping[str, Decision], launches: Sequence[Launch]) -> list[_Contest]:
    """The earliest decisions that share no launch. Regions that share a kernel go together, as one."""
    sharing: dict[str, set[frozenset[str]]] = {}
    for origins in map(_origins, launches):
        for origin in origins:
            sharing.setdefault(origin, set()).add(origins)
    contests: list[_Contest] = []
    busy: set[str] = set()
    for name, decision in decisions.items():
        reach = decision.origins.union(*(x for origin in decision.origins for x in sharing.get(origin, ())))
        if busy.isdisjoint(reach):
            busy |= reach
            beside = reach - decision.origins
            names = (name, *(other for other, x in decisions.items() if beside and x.origins <= beside))
            contests.append(_Contest(names, max(decisions[x].candidates for x in names), reach))
    return contests


def _race(
    entrants: Mapping[int, Timed], contests: Sequence[_Contest], rehearsal: Rehearsal, untuned: Prepared
) -> list[dict[int, float]]:
    """For each contest, each place's best time. Entrants take turns, so a drifting clock favours none."""
    rehearsal.warm_up(untuned)
    results = [{place: inf for place in entrants if place < x.candidates} for x in contests]
    running: Collection[int] = entrants
    for heat in range(_HEATS):
        for place in running:
            with suppress(RasterMemoryError):  # its scratch does not fit
                launches = map(_origins, entrants[place].prepared.plan.distinct_launches())
                timed = list(zip(launches, entrants[place].seconds(_HEAT_SECONDS), strict=True))
                for contest, times in zip(contests, results, strict=True):
                    if place in times:
                        own = sum(seconds for origins, seconds in timed if origins & contest.origins)
                        times[place] = min(times[place], own)
        slack = 0 if heat else _COLD_SECONDS
        close = {p for times in results for p in times if times[p] <= _CLOSE * min(times.values()) + slack}
        running = sorted({0} | close) if close != {0} else ()
    return results


def _beats(challenger: Prepared, untuned: Prepared, rehearsal: Rehearsal) -> bool:
    """By the wall clock, since a plan that saves the device's time may cost more of the host's."""
    try:
        rehearsal.call_seconds(challenger, 1)
        rehearsal.warm_up(untuned)
        calls = max(1, int(_FINAL_SECONDS / rehearsal.call_seconds(untuned, 2)))
        ratios = [
            rehearsal.call_seconds(challenger, calls) / rehearsal.call_seconds(untuned, calls)
            for _ in range(_FINALS)
        ]
    except RasterMemoryError:
        return False
    return median(ratios) < _GAIN
