"""What sharding costs: `raster.dask.run` of a plain copy on two workers on this machine."""

import statistics
import timeit

import numpy as np
from distributed import Client

import raster as rs
import raster.dask

ROWS = 64


def seconds(client, nbytes):
    width = nbytes // ROWS
    x, y = (rs.View(rs.Buffer(name, nbytes, "uint8"), (width,), (1,), step=width) for name in "xy")
    loop = rs.Loop(ROWS, [rs.Region(y, x)], parallel=True)
    source = np.random.default_rng(0).integers(256, size=nbytes, dtype="uint8")
    result = np.empty_like(source)
    times = timeit.repeat(lambda: raster.dask.run(loop, client, x=source, y=result), number=1, repeat=6)
    assert np.array_equal(result, source)
    return statistics.median(times[1:])


if __name__ == "__main__":
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:
        size = 256 << 20
        print(f"a call: {seconds(client, 4096) * 1e3:.0f} ms")
        print(f"sent and returned together: {2 * size / seconds(client, size) / 1e9:.2f} GB/s")
