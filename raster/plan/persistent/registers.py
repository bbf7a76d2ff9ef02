"""Which loads leave a loop's critical path for registers."""

from collections.abc import Sequence
from dataclasses import replace

from raster.plan.arithmetic import round_up
from raster.plan.nodes import Load, Mode
from raster.plan.persistent.schedule import Carried
from raster.plan.persistent.work import Work

_REGISTERS, _MOST_TO_A_THREAD = 1 << 16, 255  # in a multiprocessor
_WORKING = 44  # that a thread needs for everything else
_TOGETHER = 128  # threads: each of four schedulers has its own registers


def spare_registers(threads: int) -> int:
    """For each thread of a workgroup that has a multiprocessor to itself."""
    return min(_REGISTERS // (round_up(threads, _TOGETHER)), _MOST_TO_A_THREAD) - _WORKING


def with_registers(works: Sequence[Work], schedules: Sequence[Carried]) -> tuple[list[Carried], int]:
    """While there is room, folds first: hold what every iteration reads, and fetch other inputs ahead.

    Also returns how many such workgroups the registers of a multiprocessor can take.
    """
    threads, result = schedules[0].threads, list(schedules)
    room = spare_registers(threads)
    for position in sorted(range(len(works)), key=lambda k: works[k].node.is_map):
        work, schedule = works[position], schedules[position]
        steps, deal = schedule.share.steps(work.terms), schedule.deal(work.node)
        if schedule.chunk < steps or work.node.mode is Mode.ORDERED:
            continue
        held, fetched = list[Load](), list[Load]()
        for operand in work.far:
            words = operand.registers(schedule.share, steps)
            if operand.may_be_early(deal) and words <= room:
                room -= words
                (fetched if operand.by_iteration else held).append(operand.load)
        result[position] = replace(schedule, held=tuple(held), fetched=tuple(fetched))
    return result, max(_REGISTERS // (threads * (spare_registers(threads) - room + _WORKING)), 1)
