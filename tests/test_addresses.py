"""Each of the planner's address arguments against brute force: the same addresses, or a safe "they may"."""

from collections import Counter
from itertools import product
from math import prod

import numpy as np
import pytest
from harness import FULL

from raster.ir.geometry import dense_strides
from raster.plan.axes import Remap, split
from raster.plan.compose import Box, fits, locate
from raster.plan.fusion.fuse import fuse
from raster.plan.lowering.layouts import without_layouts
from raster.plan.nodes import Access, Load, Node, Storage
from raster.plan.overlap import colliding_axes, footprint, meet, meet_across
from raster.plan.simplify import simplified

TRIALS = 6000 if FULL else 600
SOURCE, TARGET = (Storage(name, np.dtype("float32"), 0, 1 << 20, k) for k, name in enumerate("xy"))
SCRATCH = Storage("t", np.dtype("float32"), 0, 1 << 20)


@pytest.fixture
def rng():
    return np.random.default_rng(2)


def addresses(offset, sizes, strides):
    return [offset + int(np.dot(point, strides)) for point in product(*map(range, sizes))]


def of(access, sizes, iteration=0):
    return addresses(access.offset + iteration * access.step, sizes, access.strides)


def moves(node):
    """The (destination, source) pairs of a copy."""
    return list(zip(of(node.store, node.sizes), of(node.value.access, node.sizes), strict=True))


def any_sizes(rng, most_axes=4):
    return tuple(rng.integers(1, 5, rng.integers(0, most_axes + 1)).tolist())


def any_access(rng, storage, sizes):
    return Access(storage, int(rng.integers(0, 30)), tuple(rng.integers(-9, 10, len(sizes)).tolist()))


def array_access(storage, array, base):
    offset = (array.ctypes.data - base.ctypes.data) // base.itemsize
    return Access(storage, offset, tuple(stride // base.itemsize for stride in array.strides))


def any_view(rng, array):
    """Transposed, sliced and flipped at random."""
    array = array.transpose(rng.permutation(array.ndim))
    keys = [
        slice(None),
        slice(None),
        slice(None, None, -1),
        slice(None, None, 2),
        slice(1, None),
        slice(0, -1),
    ]
    return array[tuple(keys[rng.integers(len(keys) if size > 1 else 1)] for size in array.shape)]


def any_shape(rng, count):
    shape = []
    while count > 1:
        shape.append(int(rng.choice([d for d in range(2, count + 1) if count % d == 0])))
        count //= shape[-1]
    return shape or [1]


def test_simplifying_keeps_every_move(rng):
    shortened = 0
    for _ in range(TRIALS):
        base = np.zeros(rng.integers(2, 5, rng.integers(1, 5)), np.float32)
        dst = any_view(rng, base)
        store = array_access(TARGET, dst, base)
        source = store._replace(storage=SOURCE) if rng.random() < 0.5 else any_access(rng, SOURCE, dst.shape)
        node = Node(dst.shape, store, Load(source))
        simple = simplified(node)
        assert sorted(moves(simple)) == sorted(moves(node))
        assert list(simple.store.strides) == sorted(map(abs, simple.store.strides), reverse=True)
        assert 1 not in simple.sizes
        shortened += len(simple.sizes) < len(node.sizes)
    assert shortened > TRIALS // 5


def test_splitting_keeps_every_move_in_order(rng):
    for _ in range(TRIALS // 10):
        sizes = (3, 12, 2)
        node = Node(sizes, any_access(rng, TARGET, sizes), Load(any_access(rng, SOURCE, sizes)))
        assert moves(split(node, 1, int(rng.choice([2, 3, 4, 6])))) == moves(node)


def test_located_addresses_are_the_same_addresses(rng):
    located = 0
    for _ in range(TRIALS * 3):
        base = np.zeros(rng.integers(2, 6, rng.integers(1, 4)), np.float32)
        written = any_view(rng, base)
        store = array_access(SCRATCH, written, base)
        box = Box.of(store, written.shape)
        assert sorted(of(store, written.shape)) == addresses(box.offset, *map(list, unzip(box.axes)))
        read = any_view(rng, base.reshape(any_shape(rng, base.size)))
        access = array_access(SCRATCH, read, base)
        axes = list(zip(read.shape, access.strides, strict=True))
        if fits(access.offset, axes, box):
            assert set(of(access, read.shape)) <= set(of(store, written.shape))
        if isinstance(remap := locate(access.offset, axes, box), Remap):
            offset, strides = remap.affine(box.offset, unzip(box.axes)[1])
            assert addresses(offset, read.shape, strides) == of(access, read.shape)
            located += 1
    assert located > TRIALS // 2


def unzip(axes):
    return [size for size, _ in axes], [stride for _, stride in axes]


def test_fused_copies_move_the_same_elements(rng):
    fused = 0
    for _ in range(TRIALS):
        base = np.zeros(rng.integers(2, 7, rng.integers(1, 4)), np.float32)
        first = any_view(rng, base)
        middle = np.zeros(first.size, np.float32)
        second = any_view(rng, middle.reshape(any_shape(rng, middle.size)))
        writer = Node(
            first.shape,
            Access(SCRATCH, 0, dense_strides(first.shape)),
            Load(array_access(SOURCE, first, base)),
        )
        reader = Node(
            second.shape,
            Access(TARGET, 0, dense_strides(second.shape)),
            Load(array_access(SCRATCH, second, middle)),
        )
        result = fuse([writer, reader], lambda storage: storage is SCRATCH)
        if len(result) == 1:
            origin = dict(moves(writer))
            assert moves(result[0]) == [(dst, origin[src]) for dst, src in moves(reader)]
            fused += 1
    assert fused > TRIALS * 0.7


def test_composed_layouts_reach_the_same_elements(rng):
    composed = 0
    for _ in range(TRIALS):
        base = np.zeros(rng.integers(2, 7, rng.integers(1, 4)), np.float32)
        array = any_view(rng, base)
        strides = array_access(SOURCE, array, base).strides
        positions = np.zeros(array.size, np.float32)
        view = any_view(rng, positions.reshape(any_shape(rng, array.size)))
        read = array_access(SOURCE, view, positions)._replace(
            layout=tuple(zip(array.shape, strides, strict=True))
        )
        node = without_layouts(Node(view.shape, Access(TARGET, 0, dense_strides(view.shape)), Load(read)), 1)
        if not node.value.access.layout:
            memory = addresses(0, array.shape, strides)
            assert moves(node) == list(enumerate(memory[position] for position in of(read, view.shape)))
            composed += 1
    assert composed > TRIALS // 2


def test_overlap_is_exact_on_small_boxes_of_any_widths(rng):
    answers = Counter()
    for _ in range(TRIALS):
        count, prints, touched = int(rng.integers(2, 4)), [], []
        for name in "ab":
            dtype, sizes = np.dtype(f"u{rng.choice([1, 2, 4])}"), any_sizes(rng, 2)
            storage = Storage(name, dtype, 0, 1000, 0, group=0, origin=4 * int(rng.integers(3)))
            access = any_access(rng, storage, sizes)._replace(step=int(rng.integers(-20, 21)))
            prints.append(footprint(access, sizes))
            width = dtype.itemsize
            touched.append(
                [
                    {storage.origin + at * width + k for at in of(access, sizes, i) for k in range(width)}
                    for i in range(count)
                ]
            )
        a, b = touched
        within = any(a[i] & b[i] for i in range(count))
        across = any(a[i] & b[j] for i in range(count) for j in range(count) if i != j)
        assert meet(*prints, count) == within
        assert meet_across(*prints, count) or not across
        answers[within, meet_across(*prints, count)] += 1
    assert len(answers) == 4


def test_colliding_axes_are_exactly_those_along_which_addresses_repeat(rng):
    for _ in range(TRIALS):
        sizes = any_sizes(rng, 3)
        access = any_access(rng, TARGET, sizes)
        points = list(zip(product(*map(range, sizes)), of(access, sizes), strict=True))
        truth = {k for p, a in points for q, b in points if a == b for k in range(len(sizes)) if p[k] != q[k]}
        assert set(colliding_axes(access, sizes)) == truth


def test_huge_boxes_are_not_enumerated():
    sizes = (1 << 30, 1 << 20)
    left, right = (footprint(Access(TARGET, at, (1 << 21, 1)), sizes) for at in (0, 1 << 20))
    assert prod(sizes) > 1 << 49 and not meet(left, right) and meet(left, left)
