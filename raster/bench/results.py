"""What a run found, and its stored forms: Google Benchmark's JSON, and CSV."""

import csv
import io
import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raster.bench.timing import Timing

Outcome = Timing | str  # the figure, or why there is none


@dataclass(frozen=True, kw_only=True)
class Row:
    """One workload on one of our devices, with the peers that ran beside it."""

    name: str
    work: str
    device: str
    model: str
    arrays: str = "raster"
    least_bytes: int  # 0 where the time says nothing of bandwidth
    operations: int
    copy_rate: float | None  # the device's, in bytes a second
    ours: Outcome
    peer_device: str
    peers: dict[str, Outcome]
    goal_seconds: float | None
    own: Outcome | None = None  # where `ours` called cuBLAS: the same work without it
    image: Outcome | None = None  # the same work on Vulkan's images

    @property
    def series(self) -> str:
        """What sets this row apart from the workload's others."""
        return self.device if self.arrays == "raster" else f"{self.device} with {self.arrays} arrays"

    @property
    def seconds(self) -> float | None:
        return self.ours.seconds if isinstance(self.ours, Timing) else None

    @property
    def own_seconds(self) -> float | None:
        return self.own.seconds if isinstance(self.own, Timing) else None

    @property
    def image_seconds(self) -> float | None:
        return self.image.seconds if isinstance(self.image, Timing) else None

    @property
    def failures(self) -> list[str]:
        return [outcome for outcome in (self.ours, self.own, self.image) if isinstance(outcome, str)]

    @property
    def peer_seconds(self) -> dict[str, float]:
        return seconds_of(self.peers)

    @property
    def rival_seconds(self) -> dict[str, float]:
        return rivals(self.peers, measures_call=not self.least_bytes)

    @property
    def best_peer(self) -> str | None:
        times = self.rival_seconds
        return min(times, key=times.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        """Our speed as a multiple of the best peer's."""
        return ratio(min(self.rival_seconds.values(), default=None), self.seconds)

    @property
    def goal(self) -> float | None:
        """The speedup that meets the goal."""
        return ratio(min(self.rival_seconds.values(), default=None), self.goal_seconds)

    @property
    def meets_goal(self) -> bool | None:
        return self.seconds <= self.goal_seconds if self.seconds and self.goal_seconds else None

    @property
    def bytes_per_second(self) -> float | None:
        return ratio(self.least_bytes, self.seconds)

    @property
    def flops(self) -> float | None:
        return ratio(self.operations, self.seconds)

    @property
    def copy_share(self) -> float | None:
        return ratio(self.bytes_per_second, self.copy_rate)


@dataclass
class Report:
    context: dict[str, Any]  # the machine and the libraries
    rows: list[Row] = field(default_factory=list)

    def by_series(self) -> dict[str, list[Row]]:
        series: dict[str, list[Row]] = {}
        for row in self.rows:
            series.setdefault(row.series, []).append(row)
        return series


def seconds_of(outcomes: dict[str, Outcome]) -> dict[str, float]:
    return {name: outcome.seconds for name, outcome in outcomes.items() if isinstance(outcome, Timing)}


def rivals(outcomes: dict[str, Outcome], measures_call: bool) -> dict[str, float]:
    """The times to beat. A graph's replay takes no arguments and allocates nothing, so it is not a call."""
    times = seconds_of(outcomes)
    return {name: time for name, time in times.items() if not (measures_call and name == "torch-graph")}


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def geometric_mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are known."""
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def load(paths: Iterable[Path]) -> Report:
    """One table from several stored runs. A later row replaces an earlier one, together with its peers."""
    reports = [from_json(path.read_bytes()) for path in paths]
    rows = {(row.name, row.series): row for report in reports for row in report.rows}
    return Report(reports[-1].context, list(rows.values()))


def to_json(report: Report) -> str:
    """Each of our rows is named for its workload, and is followed by its peers as "workload/peer"."""
    entries = []
    for row in report.rows:
        details = {
            "label": row.work,
            "device": row.device,
            "model": row.model,
            "arrays": row.arrays,
            "least_bytes": row.least_bytes,
            "operations": row.operations,
            "copy_bytes_per_second": row.copy_rate,
            "copy_share": row.copy_share,
            "peer_device": row.peer_device,
            "best_peer": row.best_peer,
            "speedup": row.speedup,
            "goal": row.goal,
            "goal_time": _microseconds(row.goal_seconds),
        }
        entries.append(_entry(row.name, row, row.ours, details))
        if row.own is not None:
            details = {"own_kernels": True, "device": row.device, "beside": row.series}
            entries.append(_entry(f"{row.name}/own-kernels", row, row.own, details))
        if row.image is not None:
            details = {"storage": "image", "device": row.device, "beside": row.series}
            entries.append(_entry(f"{row.name}/images", row, row.image, details))
        for peer, outcome in row.peers.items():
            details = {"peer": peer, "device": row.peer_device, "beside": row.series}
            entries.append(_entry(f"{row.name}/{peer}", row, outcome, details))
    return json.dumps({"context": report.context, "benchmarks": entries}, indent=1) + "\n"


def from_json(text: str | bytes) -> Report:
    document = json.loads(text)
    report = Report(document["context"])
    for entry in document["benchmarks"]:
        if "peer" in entry:
            report.rows[-1].peers[entry["peer"]] = _outcome(entry)
            continue
        if "own_kernels" in entry:
            report.rows[-1] = replace(report.rows[-1], own=_outcome(entry))
            continue
        if entry.get("storage") == "image":
            report.rows[-1] = replace(report.rows[-1], image=_outcome(entry))
            continue
        row = Row(
            name=entry["name"],
            work=entry["label"],
            device=entry["device"],
            model=entry["model"],
            arrays=entry.get("arrays", "raster"),
            least_bytes=entry["least_bytes"],
            operations=entry["operations"],
            copy_rate=entry.get("copy_bytes_per_second"),
            ours=_outcome(entry),
            peer_device=entry["peer_device"],
            peers={},
            goal_seconds=ratio(entry.get("goal_time"), 1e6),
        )
        report.rows.append(row)
    return report


def to_csv(report: Report) -> str:
    """A line for each workload and device, with a column for each peer."""
    peers = dict.fromkeys(peer for row in report.rows for peer in row.peers)
    lines = [
        {
            "name": row.name,
            "device": row.device,
            "arrays": row.arrays,
            "work": row.work,
            "time_us": _microseconds(row.seconds),
            "own_kernels_us": _microseconds(row.own_seconds),
            "images_us": _microseconds(row.image_seconds),
            "spread": row.ours.spread if isinstance(row.ours, Timing) else None,
            "gb_per_s": ratio(row.bytes_per_second, 1e9),
            "tflop_per_s": ratio(row.flops, 1e12),
            "copy_share": row.copy_share,
            **{f"{peer}_us": _microseconds(row.peer_seconds.get(peer)) for peer in peers},
            "best_peer": row.best_peer,
            "speedup": row.speedup,
            "goal": row.goal,
            "error": f"failed: {row.failures[0]}" if row.failures else None,
        }
        for row in report.rows
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(lines[0])
    writer.writerows(
        [f"{cell:.6g}" if isinstance(cell, float) else cell for cell in line.values()] for line in lines
    )
    return text.getvalue()


def _entry(name: str, row: Row, outcome: Outcome, details: dict[str, Any]) -> dict[str, Any]:
    timing = outcome if isinstance(outcome, Timing) else Timing(0.0, 0.0, 0, 0.0)
    entry = {
        "name": name,
        "run_name": name,
        "run_type": "iteration",
        "repetitions": 1,
        "repetition_index": 0,
        "threads": 1,
        **({"error_occurred": True, "error_message": outcome} if isinstance(outcome, str) else {}),
        "iterations": timing.calls,
        "real_time": timing.seconds * 1e6,
        "cpu_time": timing.cpu_seconds * 1e6,
        "time_unit": "us",
        "spread": timing.spread,
        "bytes_per_second": ratio(row.least_bytes, timing.seconds),
        "flops": ratio(row.operations, timing.seconds),
        **details,
    }
    return {key: value for key, value in entry.items() if value is not None}


def _outcome(entry: dict[str, Any]) -> Outcome:
    if entry.get("error_occurred"):
        return str(entry["error_message"])
    return Timing(entry["real_time"] / 1e6, entry["spread"], entry["iterations"], entry["cpu_time"] / 1e6)


def _microseconds(seconds: float | None) -> float | None:
    return seconds and seconds * 1e6
