"""More than 2^31 elements in a copy, a gather, a reduction and a product."""

import numpy as np
import pytest
from harness import FULL

import raster as rs
from raster.bench.setting import is_gpu
from raster.devices.registry import open_device

ROWS, COLUMNS = 65539, 32776  # 2^31 elements end in row 65520
CHECKED = np.array([0, 1, 32767, 65519, 65520, 65521, ROWS - 1])


def pattern(rows):
    """Differs between any two addresses that are 2^31 apart."""
    return ((np.asarray(rows)[:, None] * 3 + np.arange(COLUMNS)) % 13).astype(np.uint8)


@pytest.fixture
def x(device):
    on_card = device in ("cuda", "vulkan") and is_gpu(device)
    if not (on_card or (FULL and device == "cpu")):
        pytest.skip("for real GPUs, and with RASTER_TEST_FULL=1 for the CPU")
    if open_device(device).total_memory() < 12 << 30:
        pytest.skip("needs 12 GB")
    columns = rs.to_device(np.arange(COLUMNS, dtype=np.int32), device)
    return rs.jit(lambda columns: ((rs.arange(ROWS)[:, None] * 3 + columns) % 13).astype("uint8"))(columns)


def rows_of(tensor, rows=CHECKED):
    return np.stack([tensor[int(row)].numpy() for row in rows])


def test_a_copy(x):
    assert np.array_equal(rows_of(x[::-1].copy()), pattern(ROWS - 1 - CHECKED))
    columns = [0, 32767, COLUMNS - 1]
    expected = (np.arange(ROWS) * 3 + np.array(columns)[:, None]) % 13
    assert np.array_equal(rows_of(x.T.copy(), columns), expected)


def test_a_gather(x):
    ids = np.random.default_rng(0).permutation(ROWS).astype(np.int32)
    rows = np.concatenate([CHECKED, np.flatnonzero(ids >= 65519)])
    assert np.array_equal(rows_of(rs.take(x, ids), rows), pattern(ids[rows]))


def test_a_reduction(x):
    period = pattern(range(13)).astype(np.int64)
    by_row = period.sum(1)[np.arange(ROWS) % 13]
    assert np.array_equal(rs.sum(x, 1).numpy(), by_row)
    assert np.array_equal(rs.sum(x, 0).numpy(), np.bincount(np.arange(ROWS) % 13) @ period)
    assert rs.sum(x).numpy() == by_row.sum()


def as_halves(make):
    """They take more than 4 GiB, which Vulkan drivers refuse in one allocation."""
    try:
        return make()
    except MemoryError as error:
        if "in one allocation" not in str(error):
            raise
        pytest.skip(str(error))


def test_a_product_of_a_large_operand(x):
    w = np.random.default_rng(1).integers(-1, 2, (COLUMNS, 16)).astype(np.float16)
    y = rs.matmul(as_halves(lambda: x.astype("float16")), w, dtype="float32")
    assert np.array_equal(rows_of(y), pattern(CHECKED) @ w.astype(np.float32))


def test_a_product_with_a_large_result(x):
    a, b = x[:, :16].astype("float16"), x[:16].astype("float16")
    y = as_halves(lambda: a @ b)
    assert np.array_equal(rows_of(y), pattern(CHECKED)[:, :16] @ pattern(range(16)).astype(np.float32))
