"""Faults that engines of this kind are known for, and the corners of the rules, on every device."""

import itertools
from functools import partial
from importlib import import_module

import numpy as np
import pytest
from harness import FULL, assert_matches, check

import raster as rs
from raster.devices.registry import HOSTS, open_device
from raster.ir.dtypes import BFLOAT16, DTYPES


class Setup:
    """Names arrays as buffers, runs steps on them, and gives back the one called "out"."""

    def __init__(self, device):
        self.device, self.arrays = device, {}

    def view(self, values, dtype="float32", name=None):
        name = name or f"x{len(self.arrays)}"
        array = self.arrays[name] = np.asarray(values, dtype)
        return rs.Buffer(name, array.size, dtype).view(array.shape)

    def out(self, shape, dtype="float32", fill=77):
        return self.view(np.full(shape, fill), dtype, "out")

    def run(self, *steps, **options):
        program = rs.Program(steps)
        arrays = {buffer.name: self.arrays[buffer.name] for buffer in program.arguments}
        return check(program, arrays, self.device, **options)["out"]


@pytest.fixture
def s(device):
    return Setup(device)


def counting(*shape):
    return np.arange(np.prod(shape)).reshape(shape)


def scratch(*shape, name="t"):
    return rs.Buffer(name, np.prod(shape), "float32", scratch=True).view(shape)


def taking(view, indices, **options):
    """`view[indices]`."""
    spread = indices.reshape(*indices.size, *[1] * (len(view.size) - 1))
    lookup = rs.Lookup(spread, view.strides[0], view.size[0], **options)
    strides = (0,) * len(indices.size) + view.strides[1:]
    return rs.View(view.buffer, indices.size + view.size[1:], strides, view.offset, lookups=[lookup])


def test_negative_steps(s):
    assert s.run(rs.Region(s.out(4), s.view(counting(4))[::-1])).tolist() == [3, 2, 1, 0]
    assert s.run(rs.Region(s.out(2), s.view(counting(5))[3:0:-2])).tolist() == [3, 1]


def test_a_pad_edge_inside_a_row_of_the_reshaped_result(s):
    padded = scratch(6)
    steps = [rs.Region(padded, 0), rs.Region(padded[:4], s.view([1, 2, 3, 4]))]
    assert s.run(*steps, rs.Region(s.out((2, 3)), padded.reshape(2, 3))).tolist() == [[1, 2, 3], [4, 0, 0]]
    assert s.run(*steps, rs.Region(s.out((3, 2)), padded.reshape(2, 3).T)).tolist() == [
        [1, 4],
        [2, 0],
        [3, 0],
    ]


def test_fused_and_separate_copies_agree(device):
    def padded(x):
        return rs.copy(rs.pad(x, (0, 2)).reshape(2, 3))

    x = rs.to_device(np.float32([1, 2, 3, 4]), device)
    for result in rs.jit(padded)(x), padded(x):
        assert_matches(result.numpy(), np.float32([[1, 2, 3], [4, 0, 0]]))


def test_gaps_on_the_host_stay_untouched_by_a_copy_from_the_device(device):
    x, out = rs.to_device(counting(2, 3) + 1, device), np.full((2, 3), 77)
    rs.copy(x[:, 1:], out=out[:, :2])
    assert out.tolist() == [[2, 3, 77], [5, 6, 77]]


def test_gaps_in_a_strided_destination_stay_untouched(s):
    copy = rs.Region(s.out((2, 3))[:, :2], s.view(counting(2, 3) + 1)[:, 1:])
    assert s.run(copy).tolist() == [[2, 3, 77], [5, 6, 77]]


def test_operands_with_different_layouts(s):
    turned, plain = s.view(counting(2, 3)).T, s.view(counting(3, 2))
    for a, b in (turned, plain), (plain, turned):
        assert s.run(rs.Binary("add", s.out((3, 2)), a, b)).tolist() == [[0, 4], [3, 7], [6, 10]]
    assert s.run(rs.Binary("add", s.out((2, 3)).T, turned, plain)).tolist() == [[0, 3, 6], [4, 7, 10]]


@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (2, 5, 2, 3)])
def test_channels_pack_by_four_with_zero_lanes_and_come_back(s, shape):
    n, c, h, w = shape
    x, blocks = counting(*shape) + 1, -(-c // 4)
    padded = scratch(n, 4 * blocks, h, w)
    lanes = padded.reshape(n, blocks, 4, h, w).transpose(0, 1, 3, 4, 2)
    packed = s.run(
        rs.Region(padded, 0), rs.Region(padded[:, :c], s.view(x)), rs.Region(s.out(lanes.size), lanes)
    )
    expected = np.pad(x, [(0, 0), (0, -c % 4), (0, 0), (0, 0)]).reshape(n, blocks, 4, h, w)
    assert np.array_equal(packed, expected.transpose(0, 1, 3, 4, 2))
    assert np.array_equal(s.run(rs.Region(lanes, s.view(packed)), rs.Region(s.out(shape), padded[:, :c])), x)


def test_the_packing_operators_show_no_pad_lane(device):
    packed = rs.pack_nc4hw4(rs.to_device(np.float32([[[[1, 2]]]]), device))
    assert packed.numpy().ravel().tolist() == [1, 0, 0, 0, 2, 0, 0, 0]
    assert rs.unpack_nc4hw4(packed, 1).tolist() == [[[[1, 2]]]]


def test_every_pattern_of_broadcast_axes(s):
    x, shapes = counting(2, 3, 4) + 1, list(itertools.product((1, 2), (1, 3), (1, 4)))
    pairs = [(x, counting(*shape) + 2)[::side] for shape in shapes for side in (1, -1)]
    out = s.out((len(pairs), 2, 3, 4))
    result = s.run(*(rs.Binary("subtract", out[k], s.view(a), s.view(b)) for k, (a, b) in enumerate(pairs)))
    assert np.array_equal(result, [a - b for a, b in pairs])


def test_a_command_reads_everything_before_it_writes(s):
    x = s.view(counting(100, 100), name="out")
    assert np.array_equal(s.run(rs.Binary("add", x, x, x.T)), counting(100, 100) + counting(100, 100).T)
    assert np.array_equal(s.run(rs.Region(x, x.T, "add")), counting(100, 100) + counting(100, 100).T)
    a = s.view(counting(20, 20) % 7, name="out")
    assert np.array_equal(s.run(rs.MatMul(a, a, a)), np.linalg.matrix_power(counting(20, 20) % 7, 2))


def test_a_scatter_may_overwrite_its_own_indices(s):
    x = s.view(np.roll(counting(1000), 1), "int32", "out")
    assert np.array_equal(s.run(rs.Region(taking(x, x), rs.Iota((1000,), (1,)))), np.roll(counting(1000), -1))


def test_arguments_that_share_memory_see_each_others_writes(s):
    memory = np.arange(1001, dtype="float32")
    x, out = s.view(memory[:-1]), s.view(memory[1:], name="out")
    assert s.run(rs.Region(out, x), rs.Region(out, x)).tolist() == [0, *range(999)]


def test_empty_tensors(s):
    out = s.out((2, 1))
    steps = rs.Region(out[:, :0], s.view(np.zeros((2, 0)))), rs.Region(out, s.view(np.ones((2, 1))))
    assert s.run(*steps).tolist() == [[1], [1]]
    assert not s.run(rs.MatMul(s.out((2, 3)), s.view(np.ones((2, 0))), s.view(np.ones((0, 3))))).any()
    nothing = taking(s.view(np.ones((0, 3))), s.view([0, 1], "int32"), bounds="skip")
    assert not s.run(rs.Region(s.out((2, 3)), nothing)).any()


def test_a_view_that_starts_off_alignment(s):
    add = rs.Binary("add", s.out(8, "float16"), s.view(counting(9), "float16")[1:], 1)
    assert s.run(add).tolist() == list(range(2, 10))


@pytest.mark.parametrize("index", [10, -11, 2**32, -(2**63)])
def test_an_index_out_of_range_raises_and_names_the_place(s, index):
    gather = rs.Region(
        s.out((2, 2)), taking(s.view(counting(10, 2), name="table"), s.view([index, 1], "int64"))
    )
    assert s.run(gather).tolist() == [[0, 0], [2, 3]]
    with pytest.raises(IndexError, match=rf"(?=.*step 0)(?=.*'table')(?=.*{index})"):
        rs.Executor(gather, s.device)(**s.arrays)
        rs.synchronize()


@pytest.mark.parametrize(("row", "expected"), [(-1, [[0, 0, 0], [0, 0, 9]]), (-3, [[0, 0, 0], [0, 0, 0]])])
def test_each_negative_index_wraps_by_its_own_axis(s, row, expected):
    lookups = [rs.Lookup(s.view([row], "int32"), 3, 2), rs.Lookup(s.view([-1], "int8"), 1, 3)]
    assert (
        s.run(rs.Region(rs.View(s.out((2, 3), fill=0).buffer, (1,), (0,), lookups=lookups), 9)).tolist()
        == expected
    )


def test_a_negative_index_does_not_wrap_into_the_whole_array(device):
    x = rs.zeros((2, 3), device=device)
    with pytest.raises(IndexError, match="-3"):
        x[np.int32([-3]), np.int32([2])] = 9
        rs.synchronize()
    assert not x.numpy().any()


def test_a_skipped_inner_index_reads_as_index_zero(s):
    pages = taking(s.view([2, 1], "int32"), s.view([0, 5, 1], "int32"), bounds="skip")
    assert s.run(rs.Region(s.out(3), taking(s.view([10, 20, 30]), pages))).tolist() == [30, 10, 20]


@pytest.mark.parametrize("count", [3, 5000])
def test_repeated_indices(s, count):
    dst, values = taking(s.out(3, fill=0), s.view(np.ones(count), "int32")), counting(count) + 5
    source = s.view(values)
    for _ in range(3):
        assert s.run(rs.Region(dst, source)).tolist() == [0, values[-1], 0]
        assert s.run(rs.Region(dst, source, "add")).tolist() == [0, values.sum(), 0]


def test_a_deterministic_scatter_gives_the_same_bits_every_time(s):
    random = np.random.default_rng(0)
    dst = taking(s.out(7, fill=0), s.view(random.integers(0, 7, 5000), "int32"))
    scatter = rs.Region(dst, s.view(random.random(5000)), "add")
    assert len({s.run(scatter, deterministic=True).tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize(("limit", "done"), [(-5, 0), (2, 2), (2**40, 4)])
def test_a_limit_is_clipped_and_read_once_and_what_lies_beyond_raises_nothing(s, limit, done):
    n, ids = s.view([limit], "int64"), s.view([1, 1, 1, 1] if done == 4 else [1, 1, 99, 99], "int32")
    element = rs.View(
        s.view([4, 5]).buffer, (), (), lookups=[rs.Lookup(rs.View(ids.buffer, (), (), step=1), 1, 2)]
    )
    body = [rs.Region(rs.View(s.out(4).buffer, (), (), step=1), element), rs.Region(n, 0)]
    assert s.run(rs.Loop(4, body, limit=n)).tolist() == [5] * done + [77] * (4 - done)


def test_rank_64(s):
    shape = (2, 1, 1, 1, 1, 1, 1, 1) * 8
    result = s.run(rs.Region(s.out(256).reshape(shape).T, s.view(counting(256)).reshape(shape[::-1])))
    assert np.array_equal(result, counting(*[2] * 8).T.ravel())


def test_more_workgroups_than_fit_one_axis(device):
    if device == "reference" and not FULL:
        pytest.skip("the reference needs gigabytes for this")
    per_group = 1024 if device in HOSTS else 4096  # a GPU's 256 threads store 16 bytes each
    out = np.zeros(65536 * per_group + 1, np.uint8)
    rs.Executor(rs.Region(rs.Buffer("out", out.size, "uint8").view(), 1), device)(out=out)
    assert out.min() == out.max() == 1


def test_every_family_runs_in_rows_of_workgroups(vulkan, monkeypatch):
    """A last row has workgroups to spare, which must do nothing."""

    def work(x, w, ids, xp):
        counts = xp.zeros(7, "int32")
        if xp is rs:
            counts[ids] += 1
        else:
            np.add.at(counts, ids, 1)
        folds = xp.max(x, axis=1), xp.cumulative_sum(x, axis=1), xp.cumulative_sum(x, axis=0)
        return x + 1, x.T.copy(), x @ w, counts, *folds

    monkeypatch.setattr(open_device(vulkan), "max_groups", (2, 65535))
    x, w = (np.float32(counting(*shape) % 11) for shape in ((1301, 260), (260, 40)))
    ids = np.int32(counting(30_001) % 7)
    got = rs.jit(partial(work, xp=rs), device=vulkan)(x, w, ids)
    for result, expected in zip(got, work(x, w, ids, np), strict=True):
        assert_matches(result, expected)


def test_a_buffer_larger_than_one_vulkan_binding(device):
    if device == "reference" and not FULL:
        pytest.skip("the reference needs gigabytes for this")
    x = np.arange(2**25 + 2, dtype="int32")
    src, dst = (rs.Buffer(name, x.size, "int32") for name in ("x", "out"))
    out = np.zeros((2, x.size // 2), "int32")
    rs.Executor(rs.Region(dst.view(2, -1), src.view(-1, 2).T), device)(x=x, out=out)
    assert np.array_equal(out, x.reshape(-1, 2).T)


def test_a_buffer_past_a_binding_is_refused_where_buffers_are_bound(kompute, monkeypatch):
    monkeypatch.setattr(open_device(kompute)._limits, "maxStorageBufferRange", 1 << 16)
    x = np.arange(2**14 + 2, dtype="int32").reshape(-1, 2)
    turned = rs.jit(lambda x: x.T.copy(), device=kompute)
    assert np.array_equal(turned(x[:64]), x[:64].T)
    with pytest.raises(rs.UnsupportedError, match="maxStorageBufferRange"):
        turned(x)


def test_a_long_call_is_cut_into_short_submissions(vulkan, monkeypatch):
    """A driver resets a GPU on which one submission runs for seconds."""

    def stepped(x):
        for k in range(1, len(x)):
            x[k] = x[k - 1, ::-1] + 1

    x, timeline = rs.zeros((6, 4096), "int32", device=vulkan), open_device(vulkan).queue.timeline
    rs.synchronize()
    monkeypatch.setattr(import_module("raster.devices.vulkan.queue"), "BATCH_BYTES", 8 * 4096)  # one step's
    before = timeline.submitted
    rs.jit(stepped)(x)
    rs.synchronize()
    assert timeline.submitted - before >= 5 and x[:, 0].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.skipif(not FULL, reason="needs 5 GB; set RASTER_TEST_FULL=1")
def test_more_than_two_to_the_31_outputs(device):
    if device == "reference":
        pytest.skip("the reference would list every address")
    h, w = 32768, 16385
    x, out = np.ones((h, w), np.uint8), np.zeros((2 * h, 2 * w), np.uint8)
    x[-1, -1] = 7
    src, dst = rs.Buffer("x", x.size, "uint8"), rs.Buffer("out", out.size, "uint8")
    try:
        rs.Executor(rs.Region(dst.view(h, 2, w, 2), src.view(h, 1, w, 1)), device)(x=x, out=out)
    except MemoryError as error:
        pytest.skip(str(error))
    assert (out[-2:, -2:] == 7).all() and out.sum(dtype=np.int64) == out.size + 24


def test_tanh_does_not_overflow_inside(s):
    out = s.out((2, 2))
    steps = rs.Unary("tanh", out[0], s.view([-100, 100])), rs.Unary("gelu_tanh", out[1], s.view([-14, 14]))
    assert s.run(*steps).tolist() == [[-1, 1], [0, 14]]


def test_nan_passes_through_a_clamp(s):
    x, out = s.view([np.nan, 1, 2]), s.out((3, 3))
    steps = [rs.Binary("maximum", out[0], x, -100), rs.Binary("minimum", out[1], 100, x)]
    np.testing.assert_array_equal(
        s.run(*steps, rs.Binary("minimum", out[2], out[0], 100)), [[np.nan, 1, 2]] * 3
    )


def test_nan_passes_through_clip_with_either_bound(device):
    clipped = rs.jit(
        lambda x: rs.stack([rs.clip(x, -9, 9), rs.clip(x, min=-9), rs.clip(x, max=9)]), device=device
    )
    np.testing.assert_array_equal(clipped(np.float32([np.nan, 1, 2])), [[np.nan, 1, 2]] * 3)


def test_sums_are_not_kept_in_float16(s):
    a, b, out = s.view([[200, 200, -200]], "float16"), s.view([[200]] * 3, "float16"), s.out(2, "float16", 0)
    ones = rs.Region(out[1].broadcast_to(4096), s.view(np.ones(4096), "float16"), "add")
    assert s.run(rs.MatMul(out[:1, None], a, b), ones).tolist() == [40000, 4096]


def test_bfloat16_rounds_to_nearest_even(s):
    cast = rs.Region(s.out(3, BFLOAT16), s.view([1.005859375, 1.00390625, 1.01171875]))
    assert s.run(cast).astype(float).tolist() == [1.0078125, 1.0, 1.015625]


def test_a_cast_rounds_even_through_scratch(s):
    half = rs.Buffer("half", 2, "float16", scratch=True).view()
    assert s.run(rs.Region(half, s.view([2049, 1e6])), rs.Region(s.out(2), half)).tolist() == [2048, np.inf]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "float32", "float64"])
def test_no_compiler_cancels_a_cast_there_and_back(dtype, device):
    values = [2**24 + 1, 2**31 - 65, 2**53 + 1, 2**62 + 513, 2**63 + 1025, -(2**24) - 1, -7]
    x = np.array([*values, 0.5, -2.5, 1e30], dtype) if "float" in dtype else np.array(values, object) % 2**64
    x = x if "float" in dtype else x.astype("uint64").astype(dtype)
    source, steps, arrays = rs.Buffer("x", len(x), dtype).view(), [], {"x": x}
    for other in (other for other in DTYPES if other.itemsize > 1 and other != dtype):
        between = rs.Buffer(f"as {other}", len(x), other, scratch=True).view()
        steps += [rs.Region(between, source), rs.Region(rs.Buffer(other.name, len(x), dtype).view(), between)]
        arrays[other.name] = np.zeros_like(x)
    check(steps, arrays, device, tolerance=0)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_neighbouring_64_bit_remainders_stay_apart(dtype, device):
    """NVIDIA's Vulkan driver has taken (i + 1) % d for i % d + 1 in a kernel's own indices."""

    def digits(x, d, xp):
        near = [x, x + 1, xp.arange(len(x)).astype(x.dtype), xp.arange(1, len(x) + 1).astype(x.dtype)]
        parts = [part for y in near for part in (y % 13, y - y // 7 * 7, y % d)]
        return sum(part * 16**k for k, part in enumerate(parts))

    x = np.concatenate([np.arange(4096), 2**40 + np.arange(4096)]).astype(dtype)
    d = np.array([11], dtype)
    assert_matches(rs.jit(lambda x, d: digits(x, d, rs), device=device)(x, d), digits(x, d, np))


@pytest.mark.parametrize("dtype", DTYPES[:1] + DTYPES[-4:], ids=str)
def test_select_keeps_every_bit(s, dtype):
    bits = np.random.default_rng(0).integers(0, 256, (2, 600 * dtype.itemsize), np.uint8)
    bits[:, ::3] = 0xFF  # many NaNs, quiet and signalling
    (a, b), condition = bits.view(dtype), counting(600) % 3 - 1
    result = s.run(rs.Select(s.out(600, dtype), s.view(condition), s.view(a, dtype), s.view(b, dtype)))
    assert_matches(result, np.where(condition, a, b))


def test_nearest_upsampling_by_computed_indices(s):
    ids = rs.Buffer("ids", 5, "int64", scratch=True).view()
    steps = (
        rs.Binary("floor_divide", ids, rs.Iota((5,), (3,)), 5),
        rs.Region(s.out(5), taking(s.view([0, 1, 2]), ids)),
    )
    assert s.run(*steps).tolist() == [0, 0, 1, 1, 2]


def test_nearest_upsampling_goes_by_sizes_and_not_by_the_scale(device):
    x = rs.to_device(np.float32([[[[1, 2, 3]]]]), device)
    assert rs.upsample_nearest2d(x, size=(1, 5)).tolist() == [[[[1, 1, 2, 2, 3]]]]
    assert rs.upsample_nearest2d(x[..., :2], scale=1.00001).tolist() == [[[[1, 2]]]]


def window_sums(s, x, stride=1, dilation=1):
    """A depthwise convolution with a 3 by 3 kernel of ones."""
    channels, side, _ = x.shape
    n = (side - 2 * dilation - 1) // stride + 1
    strides = (side * side, side * stride, stride, side * dilation, dilation)
    windows = rs.View(s.view(x).buffer, (channels, n, n, 3, 3), strides)
    totals = s.out((channels, n, n), fill=0)[..., None, None].broadcast_to(windows.size)
    return s.run(rs.Region(totals, windows, "add")).tolist()


def test_stride_and_dilation_are_independent(s):
    assert window_sums(s, counting(2, 5, 5), stride=2) == [[[54, 72], [144, 162]], [[279, 297], [369, 387]]]
    assert window_sums(s, counting(2, 5, 5), dilation=2) == [[[108]], [[333]]]


def test_no_plan_goes_stale_when_a_shape_changes(device):
    convolve, ones = rs.jit(rs.conv2d, device=device), np.ones((1, 1, 3, 3), "float32")
    for side in 4, 6, 4:
        assert convolve(np.ones((1, 1, side, side), "float32"), ones).tolist() == [
            [[[9] * (side - 2)] * (side - 2)]
        ]


def test_no_cache_confuses_scalars_that_are_nearly_or_nominally_equal(s):
    for bound in 0.0, 1e-7:
        assert s.run(rs.Binary("maximum", s.out(1), s.view([0]), bound))[0] == np.float32(bound)
    assert [np.signbit(s.run(rs.Region(s.out(1), zero))[0]) for zero in (0.0, -0.0)] == [False, True]


def test_no_trace_confuses_bounds_that_are_nearly_equal(device):
    x = rs.zeros(1, device=device)
    for bound in 0, 0.0, 1e-7, 0.0:
        assert rs.clip(x, min=bound).numpy()[0] == np.float32(bound)


def test_an_argument_with_signed_strides(s):
    x = np.arange(6, dtype="int32").reshape(2, 3)[:, ::-1].T
    assert s.run(rs.Region(s.out((3, 2), "int32"), s.view(x, "int32"))).tolist() == [[2, 5], [1, 4], [0, 3]]
