"""The harness notices each way in which a device can be wrong."""

import numpy as np
import pytest
from harness import check
from numpy.lib.stride_tricks import as_strided

import raster as rs
from raster.errors import RasterIndexError


def stray_index(x, y):
    raise RasterIndexError


MISTAKES = {
    "buffer 'y': 1 of 4": lambda x, y: np.put(y, 0, -0.0),
    r"around \['x'\]": lambda x, y: np.put(x, 1, 9),
    r"around \['y'\].* first at \[26": lambda x, y: as_strided(y, (2,), (4,))[1:].fill(0),  # in a gap
    r"around \['y'\].* first at \[28": lambda x, y: as_strided(y, (5,), y.strides)[4:].fill(
        0
    ),  # past the end
    "IndexError is True": stray_index,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_fails_the_check(message, monkeypatch):
    def device(x, y):
        y[...] = x
        MISTAKES[message](x, y)

    monkeypatch.setattr(rs, "Executor", lambda program, **options: device)
    copy = rs.Region(*(rs.Buffer(name, 4, "float32").view() for name in "yx"))
    with pytest.raises(AssertionError, match=message):
        check(copy, {"x": np.arange(4, dtype="float32"), "y": np.ones(8, "float32")[::2]}, "cpu")
