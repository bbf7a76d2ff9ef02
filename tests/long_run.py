"""A short run of bench/growth.py, with the caches made small enough to fill."""

import runpy
import sys
from pathlib import Path

from raster.ir.views import _dense_scratch
from raster.runtime import calls
from raster.runtime.operands import dense_strides

SHAPES = 10  # between two reports


def assert_changing_shapes_leave_everything_flat(device, monkeypatch):
    monkeypatch.setattr(calls, "_KEYS", 3)
    monkeypatch.setattr(sys.modules["raster.notation.jit"], "_TRACES", 3)
    growth = runpy.run_path(str(Path(__file__).parent.parent / "bench" / "growth.py"))
    reports = []
    for report in growth["measure"](device, 3 * SHAPES * growth["CALLS_A_SHAPE"], reports=3, widths=1):
        reports.append(report)
        for memo in _dense_scratch, dense_strides:  # these would take hundreds of shapes to fill
            assert memo.cache_info().maxsize
            memo.cache_clear()
    _, full, later = reports
    assert later["Vulkan objects"] == full["Vulkan objects"]
    assert later["device bytes"] <= full["device bytes"] + (4 << 20)
    # A plan that stayed would be over 500 blocks.
    assert later["Python blocks"] - full["Python blocks"] < 30 * SHAPES
