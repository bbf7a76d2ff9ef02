"""Tuning choices on disk, for each program, each way its arrays lie, and each device and driver."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace

from raster.devices import disk
from raster.devices.registry import open_device, split_name
from raster.plan.decisions import Picks
from raster.plan.facts import Placement
from raster.runtime.prepared import Prepared, program_key


def with_picks(prepared: Prepared, taken: Mapping[str, int]) -> Prepared:
    options = prepared.options._replace(picks=Picks(taken))
    return Prepared(prepared.program, prepared.device, prepared.placements, options, prepared.kept)


def recalled(prepared: Prepared, level: str) -> Prepared:
    """With the stored choices; or, if there are none, itself and marked as still to be tuned."""
    for searched in dict.fromkeys(("wide", level)):
        key = _key(prepared, searched)
        if found := disk.read("tuning", key) or disk.read("tuning", key, precompiled=True):
            return with_picks(prepared, json.loads(found))
    prepared.untuned = True
    return prepared


def store(prepared: Prepared, level: str, taken: Mapping[str, int]) -> None:
    disk.write("tuning", _key(prepared, level), json.dumps(taken).encode())


def _key(prepared: Prepared, level: str) -> disk.Key:
    facts, target = open_device(prepared.device).describe(), prepared.target
    return (
        level,
        program_key(prepared.program),
        prepared.placements or (Placement(),) * len(prepared.program.arguments),
        sorted(prepared.kept.constants if prepared.kept else ()),
        prepared.options._replace(picks=None),
        (split_name(prepared.device)[0], facts["model"], facts.get("driver")),
        (replace(target, features=frozenset()), sorted(target.features)),
        disk.fingerprint("plan/**/*.py"),  # a choice is a place in the planner's lists
    )
