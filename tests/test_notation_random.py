"""Random functions mean under rs.jit what they mean in NumPy."""

import numpy as np
import pytest
from harness import FULL
from random_functions import RandomFunction, make_arguments, make_memory

import raster as rs

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")


def assert_same(got, expected, source):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), source
    np.testing.assert_allclose(got, expected, rtol=1e-6, err_msg=source)


def agrees(seed, device):
    """False if the function is one of the few that are refused."""
    function, expected_memory = RandomFunction(seed), make_memory(seed)
    expected = function.numpy(*make_arguments(seed, expected_memory))
    memory = [rs.to_device(x, device) if seed % 2 else x for x in make_memory(seed)]
    try:
        results = rs.jit(function.raster, device=device)(*make_arguments(seed, memory))
    except rs.RasterError as error:
        assert "is a view only because of the strides" in str(error), f"seed {seed}\n{function.source}"
        return False
    for got, wanted in zip([*results, *memory], [*expected, *expected_memory], strict=True):
        assert_same(got, wanted, f"seed {seed}\n{function.source}")
    return True


@pytest.mark.parametrize("batch", range(20 if FULL else 3))
def test_many_on_the_reference(batch):
    assert sum(agrees(seed, "reference") for seed in range(200 * batch, 200 * batch + 200)) >= 195


@pytest.mark.parametrize("seed", range(10_000, 10_080 if FULL else 10_008))
def test_a_sample_on_each_device(seed, device):
    if not agrees(seed, device):
        pytest.skip("refused, with the documented error")
