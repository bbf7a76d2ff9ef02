"""The report as a picture. Needs Matplotlib."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from raster.bench.results import Report, Row, geometric_mean, ratio
from raster.bench.table import figure
from raster.errors import RasterValueError

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
COLOURS = ("#1f6fb2", "#e08a2e", "#3f9b6d", "#8f63b8", "#b8504f")
INK, GREY, FAINT = "#22272e", "#7d8691", "#e6e9ed"


def format_of(path: Path) -> str:
    file_format = path.suffix[1:].lower() or "png"
    if file_format not in FORMATS:
        raise RasterValueError(f"{path}: a plot's name ends in one of .{', .'.join(FORMATS)}")
    return file_format


def draw(report: Report, file_format: str) -> bytes:
    """Throughput on the left and, if peers ran, speed against the best of them on the right."""
    names = list(dict.fromkeys(row.name for row in report.rows))
    devices = report.by_series()
    has_peers = any(row.speedup for row in report.rows)
    height = 1.7 + len(names) * (0.14 + 0.13 * len(devices))
    picture = Figure(figsize=(11.5 if has_peers else 8, height), dpi=130, layout="constrained")
    panels = picture.subplots(1, 1 + has_peers, sharey=True, squeeze=False)[0]

    _throughput(panels[0], report, names)
    if has_peers:
        _speedup(panels[1], report, names)
    panels[0].set_yticks(range(len(names)), names, fontfamily="monospace", fontsize=9)
    panels[0].set_ylim(len(names) - 0.4, -0.6)

    models = " and ".join(dict.fromkeys(row.model for row in report.rows))
    picture.suptitle(f"raster on {models}", color=INK, fontsize=13, fontweight="bold")
    legend: dict[str, Any] = {}
    for panel in panels:
        _style(panel)
        handles, labels = panel.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    labels = sorted(legend, key=lambda label: not label.startswith("raster"))
    handles = [legend[label] for label in labels]
    picture.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False, fontsize=9)

    image = io.BytesIO()
    picture.savefig(image, format=file_format)
    return image.getvalue()


def _throughput(panel: Any, report: Report, names: list[str]) -> None:
    def rate(row: Row, seconds: float | None) -> float | None:
        return ratio(row.least_bytes / 1e9, seconds)

    def label(row: Row) -> str:
        return figure(row.seconds * 1e6, " µs") if row.seconds else "failed"

    def best_peer(row: Row) -> float | None:
        return rate(row, min(row.peer_seconds.values(), default=None))

    _bars(panel, report, names, lambda row: rate(row, row.seconds), label, best_peer, "best peer", GREY, "D")
    for rows, colour in zip(report.by_series().values(), COLOURS, strict=False):
        if rows[-1].copy_rate:
            panel.axvline(
                rows[-1].copy_rate / 1e9, color=colour, ls="--", lw=0.9, zorder=1, label="copy rate"
            )
    panel.set_xlim(left=0)
    panel.set_title("Throughput, and the time of a call", color=INK, fontsize=10.5, loc="left")
    panel.set_xlabel("GB/s of the least bytes that the work must move", color=INK, fontsize=9)


def _speedup(panel: Any, report: Report, names: list[str]) -> None:
    def label(row: Row) -> str:
        return f"{figure(row.speedup, 'x')} {row.best_peer}" if row.speedup else ""

    # Bars grow either way from level, on a scale where twice as fast is as long as half as fast.
    panel.set_xscale("log", base=2)
    _bars(panel, report, names, lambda row: row.speedup, label, lambda row: row.goal, "goal", INK, "|", 1)
    panel.set_xlim(left=min(panel.get_xlim()[0], 0.5), right=max(panel.get_xlim()[1], 2))
    panel.axvline(1, color=GREY, lw=0.9, zorder=1)
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    means = {
        device: geometric_mean(row.speedup for row in rows) for device, rows in report.by_series().items()
    }
    text = ", ".join(f"{figure(mean, 'x')} on {device}" for device, mean in means.items() if mean)
    panel.set_title("Speed against each row's best peer", color=INK, fontsize=10.5, loc="left")
    panel.set_xlabel(f"geometric mean: {text}", color=INK, fontsize=9)


def _bars(
    panel: Any,
    report: Report,
    names: list[str],
    length: Callable[[Row], float | None],
    label: Callable[[Row], str],
    mark: Callable[[Row], float | None],
    mark_name: str,
    mark_colour: str,
    marker: str,
    start: float = 0,
) -> None:
    """A bar for each row and device, a mark on it to compare with, and its label in a column at the right."""
    devices = report.by_series()
    thickness = 0.74 / len(devices)
    for number, (device, rows) in enumerate(devices.items()):
        colour = COLOURS[number % len(COLOURS)]
        heights = [names.index(row.name) + (number - (len(devices) - 1) / 2) * thickness for row in rows]
        lengths = [(length(row) or start) - start for row in rows]
        panel.barh(
            heights, lengths, thickness * 0.9, start, color=colour, zorder=2, label=f"raster on {device}"
        )
        marks = [(mark(row), y) for row, y in zip(rows, heights, strict=True) if mark(row)]
        if marks:
            size, edge = (8, mark_colour) if marker == "|" else (4.5, "white")
            style = {"marker": marker, "ms": size, "mec": edge, "mew": 1.5 if marker == "|" else 0.6}
            panel.plot(
                *zip(*marks, strict=True), ls="", color=mark_colour, zorder=3, label=mark_name, **style
            )
        for row, y in zip(rows, heights, strict=True):
            place = panel.get_yaxis_transform()
            panel.text(1.01, y, label(row), transform=place, va="center", fontsize=7.5, color=colour)


def _style(panel: Any) -> None:
    panel.grid(axis="x", color=FAINT)
    panel.set_axisbelow(True)
    panel.tick_params(length=0, colors=INK)
    panel.tick_params(axis="x", labelsize=9)
    panel.spines[:].set_visible(False)
