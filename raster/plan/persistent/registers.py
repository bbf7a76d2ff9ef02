"""Which loads leave a loop's critical path for registers."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from raster.plan.exprs import varying_axes
from raster.plan.nodes import Expr, Index, Load, Mode, Node, walk
from raster.plan.persistent.schedule import Carried

_REGISTERS, _MOST_TO_A_THREAD = 1 << 16, 255  # in a multiprocessor
_WORKING = 44  # that a thread needs for everything else


def with_registers(body: Sequence[Node], schedules: Sequence[Carried]) -> list[Carried]:
    """While there is room, folds first: hold what every iteration reads, and fetch other inputs ahead."""
    on_chip = {image.storage for image in schedules[0].team.images}
    room = min(_REGISTERS // schedules[0].threads, _MOST_TO_A_THREAD) - _WORKING
    result = list(schedules)
    for position in sorted(range(len(body)), key=lambda k: body[k].is_map):
        node, schedule = body[position], schedules[position]
        if schedule.turns(node) > 1 or schedule.chunk < node.fold_steps or node.mode is Mode.ORDERED:
            continue
        held, fetched = list[Load](), list[Load]()
        for load in (expr for expr in node.exprs if isinstance(expr, Load)):
            under = walk([load])
            if any(
                e in schedule.changing or (isinstance(e, Load) and e.access.storage in on_chip) for e in under
            ):
                continue
            steps = any(map(_steps, under))
            words = _words(load, node, schedule) * (1 + steps)
            if words <= room:
                room -= words
                (fetched if steps else held).append(load)
        result[position] = replace(schedule, held=tuple(held), fetched=tuple(fetched))
    return result


def _steps(expr: Expr) -> bool:
    return bool(expr.access.step if isinstance(expr, Load) else isinstance(expr, Index) and expr.step)


def _words(load: Load, node: Node, schedule: Carried) -> int:
    axes, rank = varying_axes([load]), len(node.outer)
    elements = prod(node.sizes[axis] for axis in axes if axis >= rank)
    return elements * (schedule.lanes if rank - 1 in axes else 1) * -(-load.dtype.itemsize // 4)
