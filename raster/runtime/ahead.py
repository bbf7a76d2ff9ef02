"""Compiling ahead of time: every kernel that a program can need on dense, separate arrays, into a folder."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from raster.codegen.generate import generate
from raster.codegen.kernel import Fixed, Kernel
from raster.devices import disk
from raster.devices.cuda import cards, nvrtc
from raster.devices.registry import open_device
from raster.errors import RasterValueError
from raster.ir.commands import Region
from raster.ir.program import Program
from raster.ir.views import Buffer
from raster.plan.decisions import Picks
from raster.plan.facts import Options, Placement, Target
from raster.plan.planner import make_plan
from raster.plan.report import Plan
from raster.runtime import choices
from raster.runtime.prepared import Prepared, program_key
from raster.runtime.progress import Progress

_MIXED_SCALARS = 4  # with more than these, either all come from the host or none do


def precompile(
    program: Program,
    folder: Path,
    device: str | Target,
    options: Options,
    constants: Collection[str] = (),
) -> int:
    """Returns how many kernels that took. `device` may be a CUDA card that is not here."""
    if device == "reference":
        raise RasterValueError("the 'reference' device compiles nothing")
    target = device if isinstance(device, Target) else open_device(device).target
    store: Callable[[str], object]
    if target.kind == "cuda":
        targets, store = cards.relatives(target), lambda source: nvrtc.cubin(source, target.capability)
    else:
        targets, store = [target], open_device(str(device)).precompile
    kernels = (kernel for each in targets for kernel in _needed(program, each, options, constants))
    sources = dict.fromkeys(kernel.source for kernel in kernels if not kernel.library_call)
    with disk.filling(folder), Progress("Compiling", "kernels") as progress:
        for done, source in enumerate(sources):
            progress.show(done, len(sources))
            store(source)
        if target.kind == "cuda":
            cards.note_planned(program_key(program), target)
    return len(sources)


def precompile_tuned(tuned: Prepared, level: str, folder: Path) -> None:
    """The choices that tuning made on this device, and their kernels."""
    taken = tuned.options.picks.taken if tuned.options.picks else {}
    constants = tuned.kept.constants if tuned.kept else ()
    precompile(tuned.program, folder, tuned.device, tuned.options._replace(picks=Picks(taken)), constants)
    with disk.filling(folder):
        for placed in placements(tuned.program, tuned.target, constants):
            choices.store(
                Prepared(tuned.program, tuned.device, placed, tuned.options, tuned.kept), level, taken
            )


def placements(
    program: Program, target: Target, constants: Collection[str]
) -> Iterator[tuple[Placement, ...]]:
    """A one-element input is passed by value if it comes from the host, and by address otherwise."""
    scalars = [b.name for b in program.arguments if b.count == 1 and b.name not in program.written]
    if target.kind == "cpu":
        ways = [[True] * len(scalars)]
    else:
        scalars = [name for name in scalars if name not in constants]
        mixed = product((True, False), repeat=len(scalars))
        uniform = ([on_host] * len(scalars) for on_host in (True, False))
        ways = list(map(list, mixed if len(scalars) <= _MIXED_SCALARS else uniform))
    for way in ways:
        by_value = dict(zip(scalars, way, strict=True))
        yield tuple(Placement(by_value=by_value.get(buffer.name, False)) for buffer in program.arguments)


def _needed(
    program: Program, target: Target, options: Options, constants: Collection[str]
) -> Iterator[Kernel]:
    for placed in placements(program, target, constants):
        yield from _kernels(make_plan(program, target, placed, options, constants), target)
    # Binding a constant that is on the device copies it, and a profile runs on copies of the outputs.
    copied = (x for x in program.arguments if x.name in constants or x.name in program.written)
    for source in dict.fromkeys(Buffer("source", x.count, x.dtype) for x in copied if target.kind != "cpu"):
        copy = Region(replace(source, name="destination").view(), source.view())
        yield from _kernels(make_plan(Program([copy]), target), target)


def _kernels(plan: Plan, target: Target) -> Iterator[Kernel]:
    # Addresses are arguments, so any will do for the packed constants.
    packed = {x.storage: Fixed((n + 1) << 40) for n, x in enumerate(plan.packings)}
    for part in (plan, *(packing.plan for packing in plan.packings)):
        yield from (generate(launch, {**part.arena, **packed}, target) for launch in part.distinct_launches())
