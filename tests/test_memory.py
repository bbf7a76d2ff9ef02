"""What `rs.memory` reports, what the pools give back, and running out."""

import gc
from dataclasses import replace

import numpy as np
import pytest
from long_run import assert_changing_shapes_leave_everything_flat

import raster as rs
from raster.devices.registry import HOSTS, open_device
from raster.plan.arena import _Arena
from raster.runtime.kinds import NUMPY
from raster.runtime.memory import allocated

MIB = 1 << 20


@pytest.fixture
def emptied(device):
    gc.collect()
    rs.release_memory(device)
    return device


def test_memory_follows_arrays(emptied):
    before = rs.memory(emptied)
    assert before.pooled == 0
    x = rs.empty(48 * MIB, "uint8", device=emptied)
    view, during = x[5:], rs.memory(emptied)
    assert during.used == before.used + 48 * MIB <= during.peak
    del x
    assert rs.memory(emptied) == during
    del view
    after = rs.memory(emptied)
    assert (after.used, after.peak) == (before.used, during.peak)
    assert after.reserved == during.reserved and after.pooled >= after.reserved - before.reserved
    rs.release_memory()
    assert rs.memory(emptied) == replace(before, peak=during.peak)


def test_a_block_serves_nearby_sizes(emptied):
    rs.empty(48 * MIB, "uint8", device=emptied)
    reserved = rs.memory(emptied).reserved
    for size in range(45 * MIB, 48 * MIB, 100_001):
        rs.empty(size, "uint8", device=emptied)
        assert rs.memory(emptied).reserved == reserved


def test_releasing_keeps_live_arrays_and_queued_work(emptied):
    values = np.arange(2 * MIB, dtype=np.int32)
    result = rs.to_device(values, emptied) + 1  # its input is dropped while it may still be queued
    rs.release_memory(emptied)
    other = rs.to_device(-values, emptied)
    assert np.array_equal(result.numpy(), values + 1) and np.array_equal(other.numpy(), -values)


def test_too_large_an_array_leaves_the_device_usable(device):
    for size in 2**46, 2**62:
        with pytest.raises(MemoryError) as caught:
            rs.empty(size, "uint8", device=device)
        assert isinstance(caught.value, rs.RasterError)
    assert rs.to_device(np.int32([3]), device).tolist() == [3]


def test_a_full_gpu_empties_its_pool_before_it_refuses(emptied, monkeypatch):
    if emptied in HOSTS:
        pytest.skip("the host's limit is the system's")
    pool = open_device(emptied).pool
    sizes = [block.slab.size for block in pool._blocks]
    unit = max([8 * MIB, *sizes]) + 4 * MIB  # more than any block has free
    monkeypatch.setattr(pool, "capacity", sum(sizes) + 3 * unit)
    rs.empty(unit, "uint8", device=emptied)
    kept = rs.empty(2 * unit + MIB, "uint8", device=emptied)
    with pytest.raises(MemoryError, match=f"{unit} bytes on device {emptied}"):
        rs.empty(unit, "uint8", device=emptied)
    del kept
    assert rs.zeros(unit, "uint8", device=emptied)[-2:].tolist() == [0, 0]


def test_a_frameworks_allocator_gets_our_pooled_memory(emptied, monkeypatch):
    if emptied in HOSTS:
        pytest.skip("only GPUs are shared with frameworks")

    def allocate():
        if rs.memory(emptied).pooled:
            raise MemoryError
        return "an array"

    monkeypatch.setattr(NUMPY, "out_of_memory", (MemoryError,))
    rs.empty(48 * MIB, "uint8", device=emptied)
    assert allocated(NUMPY, emptied, allocate) == "an array"


def test_scratch_grows_with_what_is_alive_at_once():
    @rs.jit
    def growing(x):
        for _ in range(30):
            x = rs.cumulative_sum(rs.concat([x, x[:256]]))
        return x

    last_bytes = 4 * 32 * 256
    assert growing.executor(np.ones(512, np.float32)).plan.scratch_bytes <= 4 * last_bytes


def test_the_arena_never_gives_out_a_byte_twice():
    rng, arena, live = np.random.default_rng(1), _Arena(), []
    for _ in range(2000):
        if len(live) > rng.integers(12):
            arena.free(*live.pop(rng.integers(len(live))))
        else:
            size = int(rng.integers(0, 9))
            live.append((arena.take(size), size))
        taken = [byte for start, size in live for byte in range(start, start + size)]
        assert len(set(taken)) == len(taken) and max(taken, default=0) <= arena.size <= 100
    for piece in live:
        arena.free(*piece)
    assert arena.take(arena.size) == 0


def test_changing_shapes_leave_everything_flat(device, monkeypatch):
    if device == "reference":
        pytest.skip("it keeps nothing")
    assert_changing_shapes_leave_everything_flat(device, monkeypatch)


def test_an_unknown_device_is_refused():
    for function in rs.memory, rs.release_memory:
        with pytest.raises(ValueError, match="unknown device 'tpu'"):
            function("tpu")
