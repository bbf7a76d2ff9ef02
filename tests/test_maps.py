"""The GPU kernels under every candidate schedule, around the edges of their vectors and tiles."""

import re
from dataclasses import replace
from math import prod

import numpy as np
import pytest
from harness import FULL, check

import raster as rs
from raster.codegen.generate import generate
from raster.codegen.gpu import launch as gpu_launch
from raster.devices.registry import open_device
from raster.ir.program import as_program
from raster.plan.facts import Placement, Target
from raster.plan.folds import choices as folds
from raster.plan.maps import choices as maps
from raster.plan.maps import layers
from raster.plan.planner import make_plan
from raster.plan.schedule import candidates

CUDA = Target("cuda")
ALL, BACK = slice(None), slice(None, None, -1)


@pytest.fixture
def gpu(device):
    if device in ("reference", "cpu"):
        pytest.skip("these schedules are for GPUs")
    return device


def view(name, shape, dtype):
    return rs.Buffer(name, prod(shape), dtype).view(shape)


def copy(dtype, shape, axes=None, key=ALL, margin=0, into=None):
    """A copy of a slice, permuted, into rows that have `margin` elements to spare on each side."""
    source = view("x", shape, dtype)[key]
    source = source.transpose(axes) if axes else source
    *outer, last = source.size
    return rs.Region(
        view("y", (*outer, last + 2 * margin), into or dtype)[..., margin : margin + last], source
    )


def two_crossing_sources():
    a, b, c = view("a", (70, 3, 66), "int16"), view("b", (66, 70), "uint8"), view("c", (3, 70, 66), "int32")
    t = rs.Buffer("t", 3 * 66 * 70, "int32", scratch=True).view((3, 66, 70))
    return [
        rs.Binary("add", t, a.transpose((1, 2, 0)), c.transpose((0, 2, 1))[:, ::-1]),
        rs.Binary("multiply", view("y", (3, 66, 70), "int32"), t, b),
    ]


def gather(dtype, width, transposed=False):
    lookup = rs.Lookup(view("ids", (90, 1), "uint8"), stride=width, extent=200, bounds="skip")
    rows = rs.View(rs.Buffer("x", 200 * width, dtype), (90, width), (0, 1), lookups=[lookup])
    return rs.Region(view("y", (width, 90), dtype).T if transposed else view("y", (90, width), dtype), rows)


def outer_sum(dtype, first, second, into=None, margin=0):
    shape = np.broadcast_shapes(first, second)
    y = view("y", (margin + prod(shape),), into or dtype)[margin:].reshape(shape)
    return rs.Binary("add", y, view("a", first, dtype), view("b", second, dtype))


def pad():
    x, y = view("x", (5, 20, 140), "uint16"), view("y", (5, 26, 146), "uint16")
    rows, columns = (
        [
            (slice(0, 3), slice(3, 0, -1)),
            (slice(3, n + 3), ALL),
            (slice(n + 3, None), slice(n - 2, n - 5, -1)),
        ]
        for n in (20, 140)
    )
    return [rs.Region(y[:, i, j], x[:, k, m]) for i, k in rows for j, m in columns]


def concat(widths):
    y, ends = view("y", (700, sum(widths)), "uint8"), np.cumsum(widths).tolist()
    parts = [view(f"x{k}", (700, width), "uint8") for k, width in enumerate(widths)]
    return [rs.Region(y[:, end - part.size[1] : end], part) for part, end in zip(parts, ends, strict=True)]


CASES = {
    "shifted bytes": copy("uint8", (5003,), key=slice(3, None), margin=5),
    "reversed rows": copy("uint16", (33, 151), key=(ALL, BACK), margin=1),
    "reversed pairs": copy("uint64", (4099,), key=BACK),
    "widening": copy("uint8", (17, 301), key=(ALL, slice(1, None)), into="int64"),
    "narrowing": copy("int32", (17, 301), key=(BACK, BACK), margin=3, into="uint8"),
    "every other": copy("uint16", (40, 260), key=(ALL, slice(None, None, 2))),
    "transposed bytes": copy("uint8", (144, 132), (1, 0)),
    "odd transposed bytes": copy("uint8", (259, 131), (1, 0), margin=1),
    "odd transposed halves": copy("uint16", (129, 67), (1, 0), key=(BACK, BACK)),
    "odd transposed words": copy("uint32", (131, 65), (1, 0)),
    "transposed pairs": copy("uint64", (67, 66), (1, 0), margin=1),
    "from three channels": copy("uint8", (2, 48, 48, 3), (0, 3, 1, 2), key=(..., BACK)),
    "from three odd channels": copy("uint8", (2, 47, 91, 3), (0, 3, 1, 2), into="float16"),
    "to three channels": copy("uint8", (2, 3, 47, 97), (0, 2, 3, 1)),
    "short common rows": copy("uint16", (50, 37, 4), (1, 0, 2)),
    "six axes": copy("uint32", (6, 5, 3, 2, 4, 7), (5, 4, 3, 2, 1, 0)),
    "long pair of short axes": copy("uint16", (90, 7, 5, 9), (3, 2, 0, 1)),
    "two crossing sources": two_crossing_sources(),
    "gathered rows": gather("uint16", 64),
    "gathered odd rows": gather("uint8", 301),
    "gathered short bytes": gather("uint8", 37),
    "gathered bytes, four rows to a chunk": gather("uint8", 5),
    "gathered short halves": gather("uint16", 13),
    "gathered short words": gather("uint32", 7),
    "short rows of a slice": copy("uint8", (19, 23, 22), key=(ALL, slice(1, None), slice(3, None))),
    "short rows, widened": copy("uint8", (301, 22), key=(ALL, slice(3, None)), into="uint32"),
    "short rows, narrowed": copy("uint64", (301, 22), key=(ALL, slice(3, None)), into="uint8"),
    "broadcast bytes": outer_sum("uint8", (19, 18, 1, 13), (1, 18, 11, 1), margin=3),
    "broadcast halves": outer_sum("int16", (31, 1, 9, 1, 11), (1, 5, 9, 3, 11)),
    "broadcast words": outer_sum("int32", (31, 5, 1), (31, 1, 41), margin=1),
    "broadcast pairs, narrowed": outer_sum("int64", (31, 5, 1), (31, 1, 41), into="int16"),
    "gathered and transposed": gather("uint32", 70, transposed=True),
    "pad": pad(),
    "equal regions": concat([10] * 20),
    "single columns": concat([1, 1, 1]),
    "wide regions": concat([700, 1, 1030]),
    "unequal regions": concat([300, 7, 33, 1, 270, 64, 5, 9]),
}


def inputs(program):
    rng = np.random.default_rng(1)
    arguments = as_program(program).arguments
    return {b.name: np.frombuffer(rng.bytes(b.count * b.dtype.itemsize), b.dtype).copy() for b in arguments}


def choices(program, target):
    pieces = (piece for launch in make_plan(as_program(program), target).launches for piece in launch.pieces)
    return max(len(set(candidates(piece.node, target))) for piece in pieces)


@pytest.mark.parametrize("name", CASES)
def test_every_candidate(name, gpu):
    program = CASES[name]
    count = choices(program, open_device(gpu).target)
    sample = range(count) if FULL else {0, len(name) % count}
    for choice in sample:
        check(program, inputs(program), gpu, choice=choice)


@pytest.mark.parametrize(
    "name", ["shifted bytes", "odd transposed words", "gathered rows", "unequal regions"]
)
def test_64_bit_indices(name, gpu, monkeypatch):
    monkeypatch.setattr(gpu_launch, "_NARROW", 0)
    check(CASES[name], inputs(CASES[name]), gpu)


@pytest.mark.parametrize("name", ["transposed bytes", "odd transposed halves", "transposed pairs"])
def test_tiles_on_a_plain_vulkan_device(name, vulkan, monkeypatch):
    device = open_device(vulkan)
    plain = replace(device.target, features=frozenset(), max_threads=128, shared_bytes=16 << 10)
    monkeypatch.setattr(device, "target", plain)
    check(CASES[name], inputs(CASES[name]), vulkan)


@pytest.mark.parametrize(("first", "second"), [((3, 7001), (1, 7001)), ((2, 1, 3001), (2, 5, 3001))])
def test_stretches_that_read_the_same_operand_advance_together(first, second, gpu, monkeypatch):
    monkeypatch.setattr(maps, "_WORTH_KEEPING", 1000)
    monkeypatch.setattr(maps, "_FORGOTTEN_AFTER", 1000)
    program = outer_sum("int32", first, second)
    assert "stretches in turn" in str(make_plan(as_program(program), CUDA))
    check(program, inputs(program), gpu)


LAYERED = {
    "whole layers": outer_sum("uint8", (5, 1, 1, 13), (1, 16, 11, 1)),
    "layers of several rows, and a rest": outer_sum("uint8", (1003, 1), (1, 25)),
    "layers inside an axis": outer_sum("int16", (2, 1, 7), (2, 2003, 1)),
    "layers off alignment": outer_sum("uint8", (3, 1, 5), (3, 3001, 1), margin=3),
    "layers, narrowed": outer_sum("int32", (300, 1), (1, 37), into="int16"),
}


@pytest.mark.parametrize("name", LAYERED)
def test_a_thread_takes_the_same_chunk_of_several_layers(name, gpu, monkeypatch):
    monkeypatch.setattr(layers, "_LARGE", 0)
    assert " layers" in str(make_plan(as_program(LAYERED[name]), CUDA))
    check(LAYERED[name], inputs(LAYERED[name]), gpu)


@pytest.mark.parametrize("seed", range(12))
def test_random_broadcasts_in_layers(seed, gpu, monkeypatch):
    monkeypatch.setattr(layers, "_LARGE", 0)
    monkeypatch.setattr(layers, "_LEAST_LAYER", 32)
    rng = np.random.default_rng(seed)
    shape = [*rng.integers(2, 30, 3).tolist(), int(rng.choice([3, 5, 13]))]
    side = rng.permutation([0, 1, *rng.integers(0, 3, 2)])
    first, second = (tuple(1 if s == k else n for n, s in zip(shape, side, strict=True)) for k in (0, 1))
    program = outer_sum(["uint8", "int16"][seed % 2], first, second, margin=seed % 3)
    check(program, inputs(program), gpu)


@pytest.mark.parametrize(("dtype", "width"), [("uint8", 301), ("uint16", 73)])
def test_a_large_gather_of_odd_rows_makes_several_trips(dtype, width, gpu, monkeypatch):
    monkeypatch.setattr(maps, "_LARGE", 0)
    program = gather(dtype, width)
    assert "4 trips" in str(make_plan(as_program(program), CUDA))
    check(program, inputs(program), gpu)


def test_short_odd_axes_still_get_a_tile_and_tiles_are_mostly_full():
    def filled(dtype, shape, axes):
        (launch,) = make_plan(as_program(copy(dtype, shape, axes)), CUDA).distinct_launches()
        node, schedule = launch.pieces[0]
        return prod(node.sizes) / (schedule.groups(node) * prod(schedule.tile.staged_extent))

    assert filled("uint8", (34, 3, 16, 9, 61, 5, 45), (1, 6, 4, 5, 2, 3, 0)) > 0.9
    assert filled("float32", (127, 188, 2048), (2, 1, 0)) > 0.9


@pytest.mark.parametrize("axes", [(2, 1, 0), (2, 0, 1)])
def test_a_tile_holds_each_of_its_gathered_matrices(axes, device):
    x, ids = np.arange(5 * 300 * 4, dtype="int32").reshape(5, 4, 300), np.int32([4, 1, 0, 2, 3, 1])
    lookup = rs.Lookup(view("ids", (6, 1, 1), "int32"), stride=1200, extent=5)
    source = rs.View(rs.Buffer("x", x.size, "int32"), (6, 4, 300), (0, 300, 1), lookups=[lookup])
    expected = x[ids].transpose(axes)
    program = rs.Region(view("y", expected.shape, "int32"), source.transpose(axes))
    got = check(program, {"x": x, "ids": ids, "y": np.zeros(expected.shape, "int32")}, device)
    assert np.array_equal(got["y"], expected)


@pytest.mark.parametrize("shape", [(3, 1000), (2, 7, 5, 11, 3)])
def test_a_fold_past_the_step_limit_goes_in_stages(shape, device, monkeypatch):
    monkeypatch.setattr(folds, "MAX_STEPS", 12)
    x = view("x", (*shape[:-1], shape[-1] + 1), "int32")[..., 1:]
    sums = rs.View(rs.Buffer("y", shape[0], "int32"), shape, (1,) + (0,) * (len(shape) - 1))
    program = rs.Region(sums, x, accumulate="add")
    small_teams = Target("cuda", max_threads=32)
    assert len(make_plan(as_program(program), small_teams).launches) > 1
    check(program, inputs(program), device)


def test_ordered_stores_past_the_step_limit_go_in_parts(gpu, monkeypatch):
    monkeypatch.setattr(folds, "MAX_STEPS", 16)
    lookup = rs.Lookup(view("ids", (100, 1), "int32"), stride=4, extent=5)
    rows = rs.View(rs.Buffer("y", 20, "float32"), (100, 4), (0, 1), lookups=[lookup])
    rng = np.random.default_rng(3)
    ids, x = rng.integers(0, 5, 100, np.int32), rng.standard_normal((100, 4), np.float32)
    got, expected = np.zeros((5, 4), np.float32), np.zeros((5, 4), np.float32)
    np.add.at(expected, ids, x)
    run = rs.Executor(rs.Region(rows, view("x", (100, 4), "float32"), "add"), gpu, deterministic=True)
    run(y=got, ids=ids, x=x)
    assert len(run.plan.launches) == 7
    np.testing.assert_array_equal(got, expected)


def generated(program, target=CUDA, placements=None):
    """The functions that were written for a one-launch program, without the kernel files' shared part."""
    plan = make_plan(as_program(program), target, placements)
    (launch,) = plan.launches
    source = generate(launch, plan.arena, target).source
    return source[source.index("#define OWN") :]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.parametrize("key", [ALL, BACK, slice(1, None), slice(-2, None, -1)])
@pytest.mark.parametrize("misalignment", [0, 8])
def test_long_rows_move_16_bytes_at_a_time(dtype, key, misalignment):
    placement = Placement(misalignment=misalignment)
    code = generated(copy(dtype, (64, 4096), key=(ALL, key)), placements=[placement] * 2)
    assert re.search(r"load128|load_window", code) and re.search(r"store128|store_part", code)
    assert not re.search(r"(load|store)(8|16|32|64)\(", code)


def test_a_short_broadcast_row_is_not_read_in_windows():
    """Each row would meet both ends of its buffer, where a window goes byte by byte."""
    y, wider, row = view("y", (4000, 509), "f2"), view("a", (4000, 515), "f2"), view("b", (509,), "f2")
    code = generated(rs.Binary("add", y, wider[:, :509], row))
    assert "store_part" in code and code.count("load_end(") == 1
    assert "realigned" not in str(make_plan(as_program(outer_sum("float16", (4000, 509), (1, 509))), CUDA))


@pytest.mark.parametrize(
    "name", [name for name in CASES if re.search("transposed [bhwp]|channels|axes", name)]
)
def test_operands_that_disagree_meet_in_shared_memory(name):
    assert "bytes of shared memory" in str(make_plan(as_program(CASES[name]), CUDA))


def test_a_gather_loads_an_index_once_for_a_whole_chunk():
    assert generated(CASES["gathered rows"]).count("load8(") == 1
    assert generated(CASES["gathered short bytes"]).count("load8(") == 2  # one for each row that it spans


@pytest.mark.parametrize("name", CASES)
def test_nothing_divides_by_a_variable(name):
    code = re.sub(r"//.*", "", generated(CASES[name]))
    divisors = re.findall(r"[/%] (\w+(?:\(Index\(\d|\(BAND)?)", code)
    assert all(re.fullmatch(r"\d+u|[A-Z]+|Count\(Index\(\d|Count\(BAND", divisor) for divisor in divisors)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("target", [CUDA, Target("vulkan")], ids=["cuda", "vulkan"])
def test_a_new_batch_size_offset_or_scalar_gives_the_same_kernel(axes, target):
    def scaled(batch, skipped, factor):
        x = view("x", (batch + skipped, 128, 256), "float32")[skipped:].transpose(axes)
        return rs.Binary("multiply", view("y", x.size, "float32"), x, factor)

    assert generated(scaled(3, 0, 0.5), target) == generated(scaled(17, 2, 0.1), target)


def test_a_new_integer_gives_the_same_kernel_unless_it_divides():
    def kernels(op):
        return {
            generated(rs.Binary(op, view("y", (9,), "int32"), view("x", (9,), "int32"), k)) for k in (3, 7)
        }

    assert (len(kernels("add")), len(kernels("floor_divide"))) == (1, 2)


def test_a_buffers_name_never_reaches_the_source():
    name = "*/ evil"
    lookup = rs.Lookup(view(name + "s", (4,), "int32"), stride=1, extent=4)
    source = rs.View(rs.Buffer(name, 4, "float32"), (4,), (0,), lookups=[lookup])
    assert "evil" not in generated(rs.Region(view("y", (4,), "float32"), source))
