"""Clearing the board of a loop whose workgroups wait for one another."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from raster.plan.launches import Launch, Sequence
from raster.plan.nodes import Mode, Node
from raster.plan.scratch import clearing


def with_boards_cleared(
    stages: Iterable[Sequence], scheduled: Callable[[list[Node]], tuple[Launch, ...]]
) -> list[Sequence]:
    """To save a launch, the clearing joins the maps just before the loop, which usually set up its state."""
    result: list[Sequence] = []
    for stage in stages:
        for board, launch in ((x.board, x) for x in stage.launches if x.board):
            clear = clearing(board, launch.pieces[0].node.origins)
            earlier = result[-1].launches if result and result[-1].count == 1 else ()
            at = next((k for k, each in enumerate(earlier) if _is_maps(each)), None)
            if at is None:
                result.append(Sequence(1, scheduled([clear])))
                continue
            joined = scheduled([*(node for node, _ in earlier[at].pieces), clear])
            result[-1] = replace(result[-1], launches=(*earlier[:at], *joined, *earlier[at + 1 :]))
        result.append(stage)
    return result


def _is_maps(launch: Launch) -> bool:
    return all(schedule.kernel == "map" and node.mode is Mode.DISTINCT for node, schedule in launch.pieces)
