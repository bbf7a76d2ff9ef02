"""A sweep as a picture: every contender's cases from its slowest to its fastest. Needs Matplotlib."""

import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from raster.bench.plot import FAINT, GREY
from raster.bench.results import Report
from raster.bench.sweep.report import is_product, shares_by_contender


def draw(report: Report, file_format: str) -> bytes:
    picture = Figure(figsize=(11.5, 4.5), dpi=130, layout="constrained")
    memory, products = picture.subplots(1, 2)
    shares: dict[str, list[float]] = {}
    for series, rows in report.by_series().items():
        shares = shares_by_contender(rows) | shares
        _curve(
            products, f"raster on {series}", sorted(x.speedup for x in rows if is_product(x) and x.speedup)
        )
    for who in sorted(shares, key=lambda who: (not who.startswith("raster"), who)):
        _curve(memory, who, shares[who])
    memory.set(title="Bound by memory", ylabel="share of the copy rate", ylim=(0, None))
    memory.yaxis.set_major_formatter(PercentFormatter(1))
    products.set(title="Batched products", ylabel="speed against the best peer", yscale="log")
    for panel in memory, products:
        panel.axhline(1, color=GREY, lw=0.9)
        panel.set_xlabel("percentile of the cases")
        panel.grid(color=FAINT)
    picture.suptitle(f"Random cases on {' and '.join(dict.fromkeys(row.model for row in report.rows))}")
    image = io.BytesIO()
    picture.savefig(image, format=file_format)
    return image.getvalue()


def _curve(panel: Any, who: str, values: list[float]) -> None:
    if values:
        style = "-" if who.startswith("raster") else "--"
        panel.plot(np.linspace(0, 100, len(values)), values, style, marker=".", ms=2, label=who)
        panel.legend(frameon=False)
