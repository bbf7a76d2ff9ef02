"""Tensors that Vulkan holds as images: conversions, every operator, the ownership of texels, and limits."""

import gc
import pickle
import random

import numpy as np
import pytest
import random_programs
from harness import FULL, assert_matches
from image_cases import check_on_images, image, in_image
from test_operators import LIKE_NUMPY, assert_same, in_numpy, sample

import raster as rs
from raster.devices.registry import open_device
from raster.ir.ops import LATER, OPS
from raster.runtime.prepared import forced_choice

pytestmark = pytest.mark.usefixtures("vulkan_images")

DTYPES = ("float32", "float16", "int8", "uint8", "int16", "uint16", "int32", "uint32")


def some(items, count):
    """All in a full run, else a seeded sample."""
    items = list(items)
    return items if FULL else random.Random(0).sample(items, count)


@pytest.mark.parametrize("dtype", DTYPES)
def test_conversions_keep_every_bit_and_show_no_pad_lane(dtype):
    random_bytes = np.random.default_rng(0).bytes
    for shape in [(2, 5, 2, 3), *[(1, 1, 1, 2), (1, 8, 3, 3), (3, 3, 40, 37)] * FULL]:
        values = np.frombuffer(random_bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)
        tensor = image(rs.to_device(image(image(values)), "vulkan"))
        assert (tensor.storage, tensor.device, tensor.shape) == ("image", "vulkan", shape)
        assert_matches(tensor.numpy(), values)


def moved(value):
    if isinstance(value, list | tuple):
        return type(value)(map(moved, value))
    return in_image(value) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_operators_on_views_of_images(name):
    for args, kwargs in LIKE_NUMPY[name][: 3 if FULL else 1]:
        assert_same(getattr(rs, name)(*moved(args), **kwargs), in_numpy(name, args, kwargs))


def accumulate_rows(xp, x):
    y = xp.zeros(x.shape, x.dtype)
    for t in range(3) if xp is np else rs.loop(3):
        y[:, :, t + 1] = y[:, :, t] * 2 + x[:, :, t]
    return y


# Each takes `rs` or `np`, and gives a 4-d result.
FOUR_D = {
    "chain": lambda xp, x: xp.maximum(x * x - 3, x),
    "channel_bias": lambda xp, x: x + x[:1, :, :1, :1],
    "channel_slice": lambda xp, x: x[:, 1:] - x[:, :-1],
    "channel_flip": lambda xp, x: xp.flip(x, 1) + x,
    "every_other_channel": lambda xp, x: x[:, ::2].copy(),
    "to_nhwc": lambda xp, x: x.transpose(0, 2, 3, 1).copy(),
    "transposed_result": lambda xp, x: (x + 1).transpose(0, 1, 3, 2),
    "reshaped": lambda xp, x: x.reshape(1, 4, -1, 3) * 2,
    "concat_channels": lambda xp, x: xp.concat([x[:, :1], x, x[:, :2]], axis=1),
    "concat_columns": lambda xp, x: xp.concat([x, x[..., :1]], axis=3),
    "pad": lambda xp, x: xp.pad(x, 1),
    "roll": lambda xp, x: xp.roll(x, 1, 1),
    "take": lambda xp, x: xp.take(x, np.int32([2, 0, 0, 1, 2]), axis=1),
    "sum_channels": lambda xp, x: xp.sum(x, axis=1, keepdims=True, dtype=x.dtype),
    "max_pixels": lambda xp, x: xp.max(x, axis=(2, 3), keepdims=True),
    "centred": lambda xp, x: x - xp.max(x, axis=3, keepdims=True),
    "matmul": lambda xp, x: x @ x.transpose(0, 1, 3, 2),
    "cumulative_sum": lambda xp, x: xp.cumulative_sum(x, axis=1, dtype=x.dtype),
    "cast": lambda xp, x: x.astype("int16"),
    "loop": accumulate_rows,
}


@pytest.mark.parametrize("name", FOUR_D)
def test_a_4d_result_is_an_image(name):
    forms = [(3, "float32"), (6, "float16"), (8, "int8"), (9, "int32")]
    for channels, dtype in random.Random(name).sample(forms, 2 if FULL else 1):
        x = sample(2, channels, 4, 3, dtype=dtype)
        got = rs.jit(lambda x: FOUR_D[name](rs, x))(image(x))
        assert got.storage == "image"
        assert_same(got, FOUR_D[name](np, x))


# NumPy has none of these.
OUR_OWN = {
    "pack_nc4hw4": rs.pack_nc4hw4,
    "unpack_nc4hw4": lambda x: rs.unpack_nc4hw4(x.reshape(2, 2, 4, 4, 4), 7),
    "depth_to_space": lambda x: rs.depth_to_space(x, 2),
    "space_to_depth": lambda x: rs.space_to_depth(x, 2),
    "upsample_nearest2d": lambda x: rs.upsample_nearest2d(x, size=(7, 8)),
    "softmax": lambda x: rs.softmax(x, axis=1),
    "scaled": lambda x: rs.subtract(x, x[:, :1], alpha=0.5),
}


@pytest.mark.parametrize("name", OUR_OWN)
def test_our_own_operators(name):
    x = sample(2, 8, 4, 4)
    got, expected = OUR_OWN[name](image(x)), OUR_OWN[name](rs.to_device(x, "reference"))
    assert got.storage == ("image" if got.ndim == 4 else "buffer")
    assert_matches(got.numpy(), expected.numpy(), 1e-5)


def test_every_elementwise_op():
    """Many to a kernel. Values that every op is defined on, and that round to no tie."""
    x = np.random.default_rng(0).uniform(0.1, 0.4, (1, 5, 2, 3)).astype("float32")
    names = some(sorted(set(OPS) - {"acosh"}), 12)

    def every(floats, ints):
        arrays = (ints if name.startswith("bitwise") else floats for name in names)
        return [
            getattr(rs, name.removeprefix(LATER))(*[a, a[:, :1]][: OPS[name].arity])
            for name, a in zip(names, arrays, strict=True)
        ]

    ints = (x * 20).astype("int32")
    pairs = zip(rs.jit(every)(image(x), image(ints)), rs.jit(every, device="reference")(x, ints), strict=True)
    for name, (got, expected) in zip(names, pairs, strict=True):
        assert_matches(got.numpy(), expected, 1e-5, name)


def test_a_result_that_cannot_be_an_image_is_a_buffer():
    x = sample(1, 2, 2, 3)
    wide = open_device("vulkan").images.max_side // 3 + 1
    for function in (
        lambda xp, x: x[0] + 1,
        lambda xp, x: x > 0,
        lambda xp, x: x.astype("int64"),
        lambda xp, x: xp.tile(x, wide),
    ):
        got = function(rs, image(x))
        assert got.storage == "buffer"
        assert_same(got, function(np, x))


def test_images_mix_with_buffers_and_host_arrays():
    x = sample(1, 5, 2, 3)
    got = rs.jit(lambda a, b, c: a + b * c)(x, rs.to_device(x, "vulkan"), image(x))
    assert got.storage == "image"
    assert_same(got, x + x * x)


def set_channels(x):
    x[:, 1] = 7
    x[:, 2:] = x[:, :-2] * 2
    x[:, 0] += x[:, 1, ::-1]


def scatter_twice(x):
    x[:, np.int32([1, 4, 1])] = x[:, :3] + 1


def add_diagonal(x):
    for i in range(3) if isinstance(x, np.ndarray) else rs.loop(3):
        x[:, i, i] += 1


@pytest.mark.parametrize("change", [set_channels, scatter_twice, add_diagonal])
def test_writing_some_lanes_keeps_the_others(change):
    expected = sample(2, 6, 30, 20)
    tensor = image(expected)
    rs.jit(change)(tensor)
    change(expected)
    assert_same(tensor, expected)


def test_a_store_that_goes_a_lane_down_and_a_texel_on():
    """Its stride is 3, as is that from the first lane of a texel to the last."""
    expected = sample(2, 8, 1, 2)
    tensor = image(expected)
    for x in tensor, expected:
        x.reshape(4, 8)[:, 6:2:-1] += 1
    assert_same(tensor, expected)


def test_views_that_share_texels_are_written_in_turn():
    def both(a, b):
        a += 1
        b *= 2

    expected = sample(2, 7, 30, 20)
    tensor, jitted = image(expected), rs.jit(both)
    for split in (1, 2, 1):  # the same shapes as an earlier call, in other lanes
        jitted(tensor[:, split - 1 : split], tensor[:, split : split + 2])
        both(expected[:, split - 1 : split], expected[:, split : split + 2])
    assert len(jitted.executor(tensor[:, :1], tensor[:, 1:3]).plan.launches) > 1
    assert_same(tensor, expected)


def test_accumulating_into_repeated_channels():
    expected, ids, terms = sample(1, 6, 5, 5), np.int32([1, 2, 1, 5] * 20), sample(1, 80, 5, 5)
    tensor = image(expected)
    rs.scatter(tensor, ids, image(terms), axis=1, accumulate="add")
    np.add.at(expected, (slice(None), ids), terms)
    assert_same(tensor, expected)


@pytest.mark.parametrize("dtype", some(["float32", "float16", "uint8"], 1))
def test_every_schedule_of_a_conversion(dtype):
    x = sample(2, 7, 33, 20, dtype=dtype)
    for choice in range(1, 6 if FULL else 3):
        with forced_choice(choice):
            twice = rs.jit(lambda x: x + x)
            tensor = image(x)
            assert_same(twice(tensor), x + x)


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "dtype"),
    some([(3, 8, 1, "float32"), (16, 10, 1, "float16"), (8, 8, 8, "float32"), (6, 12, 6, "float16")], 2),
)
def test_convolutions(channels, filters, groups, dtype):
    x, w = sample(2, channels, 20, 18, dtype=dtype), sample(filters, channels // groups, 3, 3, dtype=dtype)
    options = {"bias": sample(filters, dtype=dtype), "padding": 1, "groups": groups, "clamp": (-9, 20)}
    got = rs.conv2d(image(x), w, **options)
    assert got.storage == "image"
    assert_same(got, rs.conv2d(rs.to_device(x, "reference"), w, **options))


@pytest.mark.parametrize("seed", range(45 if FULL else 10), ids=random_programs.name)
def test_random_program(seed):
    program, arrays, options = random_programs.case(seed)
    check_on_images(program, arrays, seed, **options)


def random_part(generator, shape, sizes):
    """A key that picks `sizes` from `shape`, from any start and by any step that fits."""
    key = []
    for whole, size in zip(shape, sizes, strict=True):
        step = generator.choice([s for s in (1, 1, 1, -1, 2, -2, 3, 5) if (size - 1) * abs(s) < whole])
        low = generator.randint(0, whole - 1 - (size - 1) * abs(step))
        start = low if step > 0 else low - (size - 1) * step
        key.append(slice(start, stop if (stop := start + size * step) >= 0 else None, step))
    return tuple(key)


@pytest.mark.parametrize("seed", range(40 if FULL else 6))
def test_random_slices_under_any_schedule(seed):
    generator = random.Random(seed)
    sizes = [generator.randint(1, most) for most in (3, 13, 45, 45)]
    order = generator.choice([(0, 1, 2, 3), (0, 1, 2, 3), tuple(generator.sample(range(4), 4))])
    dtype = generator.choice(["float32", "float16", "int8"])
    wanted = sizes, [sizes[axis] for axis in np.argsort(order)]
    arrays = [sample(*(n + generator.choice([0, 0, 1, 6]) for n in each), dtype=dtype) for each in wanted]
    storages = generator.choice([("image", "image"), ("image", "buffer"), ("buffer", "image")])
    tensors = [
        rs.to_device(array, "vulkan", storage) for array, storage in zip(arrays, storages, strict=True)
    ]
    into, source = (random_part(generator, x.shape, each) for x, each in zip(arrays, wanted, strict=True))
    accumulates = generator.random() < 0.3

    def assign(y, x):
        y[into] = x[source].transpose(order) + (y[into] if accumulates else 1)

    with forced_choice(generator.choice([0, 0, 1, 2, 3, 4])):
        rs.jit(assign)(*tensors)
    assign(*arrays)
    assert_same(tensors[0], arrays[0])


def test_whole_texels_move_at_once():
    from raster.codegen.generate import generate

    for channels in (3, 8, 9):
        x = image(np.zeros((2, channels, 5, 6), np.float16))
        plan = rs.jit(lambda x, y: x + y).executor(x, x.copy()).plan
        (launch,) = plan.launches
        code = generate(launch, plan.arena, open_device("vulkan").target).source.split("#define OWN")[1]
        assert (code.count("load_texel16("), code.count("store_texel16("), plan.scratch_bytes) == (2, 1, 0)


def test_a_replayed_program_takes_new_images():
    @rs.jit
    def subtract_often(x):
        for _ in range(4):
            x[:, 0] = x[:, 0] - x[:, 1]
        return x

    for seed in range(3):
        x = sample(1, 4, 3, 3, seed=seed)
        got = subtract_often(image(x))
        x[:, 0] -= 4 * x[:, 1]
        assert_same(got, x)
    assert len(subtract_often.executor(got).plan.launches) >= 8


def test_barriers_go_by_image():
    queue, double = open_device("vulkan").queue, rs.jit(lambda x, out: rs.add(x, x, out=out))
    a, b, c, d = (image(sample(1, 4, 3, 3)) for _ in range(4))
    double(a, b)
    rs.synchronize()
    before = queue.barriers
    double(a, b), double(c, d)
    assert queue.barriers == before
    double(b, c)
    assert queue.barriers == before + 1


def test_dropped_images_are_reused_and_can_be_released():
    x = sample(1, 4, 11, 13)
    gc.collect()
    rs.release_memory("vulkan")
    before, tensor = rs.memory("vulkan"), image(x)
    assert rs.memory("vulkan").used >= before.used + x.nbytes
    address, tensor = tensor.address, None
    assert rs.memory("vulkan").used == before.used and rs.memory("vulkan").pooled >= x.nbytes
    tensor = image(x)
    assert tensor.address == address
    del tensor
    rs.release_memory("vulkan")
    assert rs.memory("vulkan").reserved == before.reserved
    assert_same(image(x), x)


def test_an_image_tensor_has_a_tensors_manners():
    x = sample(1, 3, 2, 2)
    tensor = image(x)
    assert isinstance(tensor, rs.Tensor) and "storage='image'" in repr(tensor)
    assert pickle.loads(pickle.dumps(tensor)).storage == tensor.copy().storage == tensor[0].storage == "image"
    assert tensor.to("cpu").storage == rs.to_device(tensor, "vulkan").storage == "buffer"
    assert_same([np.from_dlpack(tensor), tensor[0, 2, 1, 1], image(x[:0]) + 1], [x, x[0, 2, 1, 1], x[:0]])
    with pytest.raises(ValueError, match="read-only"):
        rs.broadcast_to(tensor, (2, 3, 2, 2))[...] = 0


def test_a_view_that_no_image_can_hold_is_pickled_as_a_buffer():
    x = sample(1, 3, 2, 1)
    wide = (1, 3, 2, open_device("vulkan").images.max_side + 1)
    for view in lambda xp, x: x[0, 1:], lambda xp, x: xp.broadcast_to(x, wide):
        copy = pickle.loads(pickle.dumps(view(rs, image(x))))
        assert copy.storage == "buffer"
        assert_same(copy, view(np, x))


def test_what_no_image_can_hold_is_refused():
    side = open_device("vulkan").images.max_side
    for shape in [(1, 1, 1, side + 1), (1, 5, 1, side // 2 + 1), (2, 1, side // 2 + 1, 1)]:
        with pytest.raises(
            rs.UnsupportedError, match=rf"maxImageDimension2D .* {side}; use storage='buffer'"
        ):
            image(np.zeros(shape, np.uint8))
    for dtype in ("float64", "int64", "bool"):
        with pytest.raises(rs.UnsupportedError, match=f"not {dtype}; use storage='buffer'"):
            image(np.zeros((1, 1, 1, 1), dtype))
    with pytest.raises(ValueError, match=r"4-d \(NCHW\) tensor, not shape \(3, 4\)"):
        image(sample(3, 4))
    with pytest.raises(rs.UnsupportedError, match="only 'vulkan' has storage='image', not 'cpu'"):
        rs.to_device(sample(1, 1, 1, 1), "cpu", storage="image")
