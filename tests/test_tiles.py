"""The tiled map's kinds of tile and stage, each forced on sizes that leave partial tiles at every edge."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from harness import check
from test_maps import BACK, CUDA, copy, gpu, inputs, view  # noqa: F401 - `gpu` is a fixture

import raster as rs
from raster.codegen.generate import generate
from raster.codegen.gpu import launch as gpu_launch
from raster.codegen.gpu import map_tiles
from raster.devices.registry import open_device
from raster.ir.program import as_program
from raster.plan.facts import Target
from raster.plan.lanes import SECTOR, Block
from raster.plan.maps import tile_choices
from raster.plan.maps.tile_cost import TileCosts
from raster.plan.maps.tiles import with_joined
from raster.plan.planner import make_plan


def piece(program, target=CUDA):
    (launch,) = make_plan(as_program(program), target).distinct_launches()
    return launch.pieces[0]


def with_direct_operand():
    a, b = view("a", (61, 19, 45), "uint8"), view("b", (45, 19, 61), "uint16")
    return rs.Binary("add", view("y", (45, 19, 61), "uint16"), a.transpose((2, 1, 0)), b)


def with_broadcast_operand():
    a, b = view("a", (53, 21, 40), "uint16"), view("b", (21, 40), "uint16").T.reshape((40, 21, 1))
    return rs.Binary("subtract", view("y", (40, 21, 53), "uint16"), a.transpose((2, 1, 0)), b)


PROGRAMS = {
    "bytes": copy("uint8", (61, 19, 70), (2, 1, 0)),
    "halves": copy("uint16", (29, 5, 7, 45), (3, 2, 1, 0), key=(BACK, ..., BACK)),
    "words": copy("uint32", (31, 13, 37), (2, 1, 0), key=slice(1, None)),
    "widened": copy("uint8", (43, 17, 51), (2, 1, 0), into="uint32"),
    "narrowed": copy("uint16", (43, 17, 51), (2, 1, 0), into="uint8"),
    "common rows": copy("uint8", (23, 11, 29, 7), (2, 1, 0, 3)),
    "direct operand": with_direct_operand(),
}


def kind_of(tile):
    if isinstance(tile.lanes, Block):
        return "block"
    return "halo" if any(tile.halo) else "bare"


def force(monkeypatch, kind, joined):
    """Leaves only tiles of one kind."""
    ranked = tile_choices._ranked

    def only(*arguments):
        return [(cost, x) for cost, x in ranked(*arguments) if (kind_of(x), bool(x.joined)) == (kind, joined)]

    monkeypatch.setattr(tile_choices, "_ranked", only)


def spoil_guard_on_stray_fetch(printer, *arguments):
    """The kernel, made to write past its source if a tile that it calls steady reads outside that."""
    test = r"bool \w+ = steady \|\| (window_fits\([^,]+, [^,]+, (ARGUMENT\(\w+\))\));"
    code, count = re.subn(test, r"\g<0> if (steady && !\1) store8(\2, 0u);", printer(*arguments))
    assert count
    return code


@pytest.mark.parametrize(("kind", "joined"), [("halo", True), ("bare", True), ("bare", False)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_of_tile(name, kind, joined, gpu, monkeypatch):  # noqa: F811
    force(monkeypatch, kind, joined)
    monkeypatch.setattr(map_tiles, "_fetching", partial(spoil_guard_on_stray_fetch, map_tiles._fetching))
    tile = piece(PROGRAMS[name], open_device(gpu).target).schedule.tile
    assert (kind_of(tile), bool(tile.joined)) == (kind, joined)
    check(PROGRAMS[name], inputs(PROGRAMS[name]), gpu)


@pytest.mark.parametrize("target", [CUDA, Target("vulkan")], ids=lambda target: target.kind)
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_tile_costs_less_than_its_box_promised(name, target, monkeypatch):
    weighed, exactly = [], TileCosts.of

    def weigh(costs, tile):
        weighed.append((costs.at_least(tile.sides), exactly(costs, tile)))
        return weighed[-1][1]

    monkeypatch.setattr(TileCosts, "of", weigh)
    force(monkeypatch, "bare", joined=False)  # which has them all weighed
    piece(PROGRAMS[name], target)
    assert weighed and all(least <= cost for least, cost in weighed)


@pytest.mark.parametrize("name", ["bytes", "narrowed", "common rows"])
def test_tiles_compile_for_cuda(name, nvrtc):
    plan = make_plan(as_program(PROGRAMS[name]), CUDA)
    (launch,) = plan.launches
    assert nvrtc(generate(launch, plan.arena, CUDA).source, "sm_90").startswith(b"\x7fELF")


def test_joined_axes_with_64_bit_indices(gpu, monkeypatch):  # noqa: F811
    force(monkeypatch, "halo", joined=True)
    monkeypatch.setattr(gpu_launch, "_NARROW", 0)
    check(PROGRAMS["bytes"], inputs(PROGRAMS["bytes"]), gpu)


def test_pieces_of_unequal_size_share_a_kernel(gpu, monkeypatch):  # noqa: F811
    force(monkeypatch, "halo", joined=True)
    program = [
        rs.Region(
            view(f"y{n}", (70, n, 61), "uint8"), view(f"x{n}", (61, n, 70), "uint8").transpose((2, 1, 0))
        )
        for n in (19, 23, 29)
    ]
    assert len(make_plan(as_program(program), open_device(gpu).target).launches) == 1
    check(program, inputs(program), gpu)


def test_blocks_along_joined_axes(gpu, monkeypatch):  # noqa: F811
    force(monkeypatch, "block", joined=True)
    program = copy("uint16", (24, 13, 70), (2, 1, 0))
    assert piece(program, open_device(gpu).target).schedule.tile.joined == (1, 2)
    check(program, inputs(program), gpu)


def test_axes_are_not_joined_where_an_operand_stands_still_along_one(gpu):  # noqa: F811
    program = with_broadcast_operand()
    node, _ = piece(program)
    assert not list(tile_choices.joinings(node, tile_choices._crossing_loads(node)))
    check(program, inputs(program), gpu)


@pytest.mark.parametrize("name", ["bytes", "halves", "common rows"])
def test_narrow_elements_are_gathered_where_shared_memory_takes_only_words(name, vulkan, monkeypatch):
    assert piece(PROGRAMS[name]).schedule.stages[0].scattered
    device = open_device(vulkan)
    monkeypatch.setattr(device, "target", replace(device.target, features=frozenset()))
    assert not piece(PROGRAMS[name], device.target).schedule.stages[0].scattered
    check(PROGRAMS[name], inputs(PROGRAMS[name]), vulkan)


@pytest.mark.parametrize("target", [CUDA, Target("vulkan")], ids=["cuda", "vulkan"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_tiles_of_short_odd_rows_meet_between_sectors(dtype, target):
    node, schedule = piece(copy(dtype, (37, 1001, 203), (2, 1, 0)), target)
    tile = schedule.tile
    assert tile.joined and not tile.is_ragged(with_joined(node, tile.joined))
    assert tile.lanes.align * node.store.storage.dtype.itemsize == SECTOR


def test_a_tile_that_no_padding_frees_of_bank_conflicts_gives_way():
    _, schedule = piece(copy("uint8", (64, 4096, 3), (1, 0, 2)))
    assert schedule.stages[0].passes <= 48


def test_neighbouring_workgroups_continue_both_the_store_and_the_source():
    _, schedule = piece(copy("uint32", (512, 9, 11, 512), (3, 2, 1, 0)))
    assert schedule.walk[-2:] == (0, 3)


def test_indices_that_are_overwritten_are_read_only_by_their_own_threads(gpu, monkeypatch):  # noqa: F811
    """A tile fetches past its edges, where a neighbour's results would pass for stray indices."""
    force(monkeypatch, "halo", joined=False)
    y = view("y", (70, 1001), "int32")
    x = rs.View(rs.Buffer("x", 70 * 1001 + 1, "int32"), y.size, (1, 70), lookups=[rs.Lookup(y, 1, 2)])
    arrays = {"x": np.full(x.buffer.count, 100, "int32"), "y": np.zeros(y.buffer.count, "int32")}
    check(rs.Region(y, x), arrays, gpu)
