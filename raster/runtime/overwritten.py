"""Which outputs need no upload."""

from raster.ir.coverage import covers
from raster.ir.program import Loop, Program, Step, commands_of, views_of
from raster.ir.views import View


def overwritten(program: Program) -> frozenset[str]:
    """The buffers whose first use replaces every element, so that what they held cannot matter."""
    seen: set[str] = set()
    found: set[str] = set()
    for step in program.steps:
        seen.update(view.buffer.name for view in _reads(step))
        runs = 1 if not isinstance(step, Loop) else step.count if step.limit is None else 0
        for command in commands_of(step):
            name = command.dst.buffer.name
            if name not in seen and command.accumulate is None and _covers(command.dst, runs):
                found.add(name)
            seen.add(name)
    return frozenset(found)


def _reads(step: Step) -> list[View]:
    commands = commands_of(step)
    sources = [source for command in commands for source in command.sources if isinstance(source, View)]
    sources += [lookup.indices for view in views_of(step) for lookup in view.lookups]
    return [*sources, step.limit] if isinstance(step, Loop) and step.limit is not None else sources


def _covers(view: View, runs: int) -> bool:
    every_run = view.offset, (runs, *view.size), (view.step, *view.strides)
    return not view.lookups and covers([every_run], view.buffer.count)
