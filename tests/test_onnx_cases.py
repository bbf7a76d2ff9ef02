"""ONNX's own node cases: each gives ONNX's result or raises UnsupportedError.

The reference runs them all, and other devices a seeded sample. RASTER_TEST_ONNX=all runs them all everywhere.
"""

import os
import random
from pathlib import Path

import pytest
from harness import FULL

onnx = pytest.importorskip("onnx")

from onnx_cases import node_cases, passes  # noqa: E402
from onnx_table import table  # noqa: E402

SAMPLE = None if os.environ.get("RASTER_TEST_ONNX") == "all" else 250 if FULL else 120
PINNED = pytest.mark.skipif(not onnx.__version__.startswith("1.24."), reason="it counts on onnx 1.24's ops")


def outcomes(cases, device):
    """The cases that pass. All are tried before any failure is reported."""
    passed, failures = [], []
    for case in cases:
        try:
            passed += [case] * passes(case, device)
        except Exception as error:
            failures.append(f"{case.name}: {error!r:.300}")
    assert not failures, "\n".join(failures)
    return passed


@PINNED
def test_the_reference_passes_or_refuses_every_case():
    assert len(outcomes(node_cases(), "reference")) >= 1853


def test_what_the_reference_passes_passes_on_every_device(device):
    if device == "reference":
        pytest.skip("it runs every case above")
    cases = outcomes(random.Random(0).sample(node_cases(), SAMPLE or len(node_cases())), "reference")
    passed = {case.name for case in outcomes(cases, device)}
    # A device may lack float64, and nothing else.
    refused = [case for case in cases if case.name not in passed]
    assert [case.name for case in refused if device == "cpu" or not uses_float64(case)] == []


def uses_float64(case):
    graph = case.model.graph
    return any(x.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for x in (*graph.input, *graph.output))


@PINNED
def test_the_table_of_ops_is_current():
    page = Path(__file__).parent.parent / "docs" / "onnx.md"
    assert table() in page.read_text(encoding="utf-8"), "run tests/onnx_table.py, and paste what it prints"
