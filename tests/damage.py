"""Every way to spoil one value in a table, for the readers of JSON and of MNN's tables."""

import raster as rs

JUNK = (None, True, -1, 0, 2**70, 1.5, "", "x", [], [[]], [None], {}, {"x": 1})


def damaged(data):
    """Copies of nested dicts and lists, each with one value replaced or left out."""
    yield from JUNK
    if isinstance(data, dict):
        for key, value in data.items():
            yield {other: data[other] for other in data if other != key}
            yield from ({**data, key: new} for new in damaged(value))
    elif isinstance(data, list):
        for k, value in enumerate(data):
            yield data[:k] + data[k + 1 :]
            yield from ([*data[:k], new, *data[k + 1 :]] for new in damaged(value))


def refusals(data, read):
    """How many damaged copies `read` refuses. Anything but a RasterError escapes, and fails the test."""
    count = 0
    for copy in damaged(data):
        try:
            read(copy)
        except rs.RasterError:
            count += 1
    return count
