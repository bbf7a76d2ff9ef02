"""ONNX's own node cases, and what it takes to pass one."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import raster as rs
import raster.onnx


@cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow and divide by zero on purpose
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def passes(case, device):
    """True if the case gives ONNX's results, and False if it is refused. Otherwise it raises."""
    try:
        model = raster.onnx.prepare(case.model, device)
        results = [model.run([as_array(x) for x in inputs]) for inputs, _ in case.data_sets]
    except rs.UnsupportedError:
        return False
    for outputs, (_, expected) in zip(results, case.data_sets, strict=True):
        for actual, wanted in zip(outputs, map(as_array, expected), strict=True):
            assert_same(actual, np.asarray(wanted), case.rtol, case.atol)
    return True


def assert_same(actual, wanted, rtol, atol):
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, wanted)
        return
    if wanted.dtype.name == "bfloat16":
        rtol = max(rtol, 2**-6)  # as in ONNX's runner
    np.testing.assert_allclose(actual.astype(np.float64), wanted.astype(np.float64), rtol, atol)
