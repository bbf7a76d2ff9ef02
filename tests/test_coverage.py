"""Proofs that some boxes reach all of a buffer."""

import random

import numpy as np

import raster as rs
from raster.ir.coverage import covers


def pieces(generator, key):
    """A box, cut again and again across any of its axes."""
    axis = generator.randrange(len(key))
    along = key[axis]
    if len(along) < 2 or generator.random() < 0.2:
        return [key]
    cut = generator.randrange(1, len(along))
    halves = generator.choice([(along[:cut], along[cut:])] * 5 + [(along[::2], along[1::2])])
    return [x for half in halves for x in pieces(generator, (*key[:axis], half, *key[axis + 1 :]))]


def test_a_tiling_is_proved_and_one_with_a_hole_is_not():
    generator, whole, proved = random.Random(0), rs.Buffer("x", 60, "int8").view(3, 4, 5), 0
    for _ in range(300):
        keys = pieces(generator, tuple(map(range, whole.size)))
        views = [whole[tuple(slice(x.start, x.stop, x.step) for x in key)] for key in keys]
        proved += covers([(x.offset, x.size, x.strides) for x in views], 60)
        views[0] = generator.choice(views)
        reached = np.zeros(60, bool)
        for x in views:
            reached[x.offset + np.tensordot(x.strides, np.indices(x.size), 1)] = True
        assert reached.all() or not covers([(x.offset, x.size, x.strides) for x in views], 60)
    assert proved == 300


def test_a_pinwheel():
    whole = rs.Buffer("x", 81, "int8").view(9, 9)
    views = whole[:3, :6], whole[:6, 6:], whole[6:, 3:], whole[3:, :3], whole[3:6, 3:6]
    assert covers([(x.offset, x.size, x.strides) for x in views], 81)
