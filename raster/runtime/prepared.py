"""A program's plan for one device and one way its arrays lie, and the function that launches it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from raster.codegen.kernel import FAULTS
from raster.devices.base import Launcher
from raster.devices.registry import open_device
from raster.devices.stages import Stage
from raster.errors import RasterValueError
from raster.ir.program import Program
from raster.plan.facts import Options, Placement, Target
from raster.runtime.faults import faults_of, note_places
from raster.runtime.kept import Kept

if TYPE_CHECKING:
    from raster.plan.nodes import Storage
    from raster.plan.report import Plan

_choices = [0]
_libraries = [True]


@contextmanager
def forced_choice(choice: int) -> Iterator[None]:
    """For tests: plans made meanwhile take this candidate schedule in place of the best."""
    _choices.append(choice)
    try:
        yield
    finally:
        _choices.pop()


@contextmanager
def own_kernels() -> Iterator[None]:
    """For the benchmark: plans made meanwhile leave cuBLAS out."""
    _libraries.append(False)
    try:
        yield
    finally:
        _libraries.pop()


def current_options(asked: Options) -> Options:
    return asked._replace(choice=_choices[-1], libraries=_libraries[-1])


def program_key(program: Program) -> str:
    """Names the program on disk."""
    from hashlib import sha256  # slow to import

    try:
        text = program.to_json()
    except RasterValueError:  # too long for the format
        text = ascii(program.steps)
    return sha256(text.encode()).hexdigest()


class Prepared:
    """Planned when first asked for its plan, and compiled when first asked to launch."""

    untuned = False  # its first call is to time the alternatives, and replace it

    def __init__(
        self,
        program: Program,
        device: str,
        placements: tuple[Placement, ...] | None,
        options: Options,
        kept: Kept | None = None,
    ) -> None:
        self.program, self.device, self.placements, self.options = program, device, placements, options
        self.kept = kept

    @cached_property
    def target(self) -> Target:
        target = open_device(self.device).target
        if target.kind != "cuda":
            return target
        from raster.devices.cuda import cards

        return target if cards.is_common(target) else cards.as_planned(program_key(self.program), target)

    @cached_property
    def plan(self) -> Plan:
        from raster.plan.planner import make_plan  # slow to import, and the reference does without

        constants = self.kept.constants if self.kept else ()
        return make_plan(self.program, self.target, self.placements, self.options, constants)

    @cached_property
    def arena(self) -> Mapping[Storage, int]:
        """Where the plan's scratch lies. Asking packs the constants."""
        return self.kept.arena(self.plan, self.device) if self.kept else self.plan.arena

    @cached_property
    def scratch_bytes(self) -> int:
        return self.plan.scratch_bytes

    @cached_property
    def run_on_host(self) -> Launcher:
        """As `launch`, and it raises for a stray index."""
        launch, faults = self.launch, faults_of(self.device)

        def checked(slots: list[int], stream: int) -> None:
            with faults.private() as slots[FAULTS]:
                launch(slots, stream)

        return checked if tuple(self.plan.faults()) else launch

    @cached_property
    def launch(self) -> Launcher:
        from raster.codegen.generate import generate

        device, plan = open_device(self.device), self.plan
        note_places(plan.faults())
        stages = [
            Stage([generate(launch, self.arena, self.target) for launch in stage.launches], stage.count)
            for stage in plan.stages
        ]
        return device.load_program(stages)
