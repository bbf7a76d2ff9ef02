"""A device's rows as text: the cells, and a table of them for the terminal or for Markdown."""

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from raster.bench.results import Row, geometric_mean, ratio
from raster.bench.setting import CPU_MEAN_GOAL, CPU_PEERS
from raster.bench.timing import Timing

LEFT_ALIGNED = ("workload", "best peer", "")
OUR_TIMES = ("own µs", "image µs")
STYLES = {"met": "green", "short": "yellow", "FAILED": "bold red", "failed": "red"}


def heading(rows: Sequence[Row]) -> str:
    row = rows[-1]
    text = f"{row.series}: {row.model}"
    if row.copy_rate:
        text += f", copy rate {figure(row.copy_rate / 1e9)} GB/s"
    return text + (f"; peers on {row.peer_device}" if row.peers and row.peer_device != row.device else "")


def figure(value: float | None, suffix: str = "") -> str:
    """Three significant digits, and more only before the point."""
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}{suffix}"


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """The header, a line for each row, and the geometric means. Empty columns are left out."""
    peers = list(dict.fromkeys(peer for row in rows for peer in row.peers))
    means = {
        "workload": "geometric mean",
        "speed": figure(geometric_mean(row.speedup for row in rows), "x"),
        "goal": figure(geometric_mean(row.goal for row in rows), "x"),
    }
    lines = [*(_line(row, peers) for row in rows), means]
    columns = [column for column in lines[0] if any(line.get(column) for line in lines)]
    return [columns, *([line.get(column, "") for column in columns] for line in lines)]


def summary(rows: Sequence[Row]) -> list[str]:
    """Sentences to follow the table."""
    sentences = []
    means = {
        peer: geometric_mean(ratio(row.peer_seconds.get(peer), row.seconds) for row in rows)
        for peer in dict.fromkeys(peer for row in rows for peer in row.peers)
    }
    if against := [f"{figure(mean, 'x')} {peer}" for peer, mean in means.items() if mean]:
        sentences.append(f"Geometric mean against each peer: {', '.join(against)}.")
    if any(row.own is not None for row in rows):
        sentences.append('Rows with "own µs" ran on cuBLAS; that is their time on raster\'s own kernels.')
    judged = [row for row in rows if row.meets_goal is not None]
    if goals := sum(bool(row.goal_seconds) for row in rows):
        sentences.append(f"Goals met: {sum(bool(row.meets_goal) for row in judged)} of {goals}.")
    if judged and rows[0].device == "cpu":
        times = [
            min(row.peer_seconds[peer] for peer in CPU_PEERS if peer in row.peer_seconds) for row in judged
        ]
        mean = geometric_mean(ratio(time, row.seconds) for time, row in zip(times, judged, strict=True))
        sentences.append(
            f"Against the faster of NumPy and PyTorch: {figure(mean, 'x')}, with a goal of {CPU_MEAN_GOAL}x."
        )
    return sentences


def terminal_tables(rows: Sequence[Row]) -> list[Table]:
    """The peers' times, if any ran, and then ours. As one table they would not fit a terminal."""
    name, *columns = zip(*cells(rows), strict=True)
    peers = [column for column in columns if column[0].endswith(" µs") and column[0] not in OUR_TIMES]
    ours = _table([name, *(column for column in columns if column not in peers)])
    ours.rows[-1].style = "bold"
    return [_table([column[:-1] for column in (name, *peers)]), ours] if peers else [ours]


def _table(columns: Sequence[Sequence[str]]) -> Table:
    header, *lines = zip(*columns, strict=True)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in header:
        table.add_column(title, justify="left" if title in LEFT_ALIGNED else "right")
    for line in lines:
        table.add_row(*(Text(cell, STYLES.get(cell, "")) for cell in line))
    return table


def markdown(rows: Sequence[Row]) -> str:
    header, *lines = cells(rows)
    for line in lines[:-1]:
        line[0] = f"`{line[0]}`"
    rule = ["---" if column in LEFT_ALIGNED else "--:" for column in header]
    table = "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines))
    return "\n\n".join(filter(None, (f"### {heading(rows)}", table, " ".join(summary(rows)))))


def _line(row: Row, peers: Sequence[str]) -> dict[str, str]:
    times = {peer: "failed" for peer in row.peers} | {
        peer: figure(seconds * 1e6) for peer, seconds in row.peer_seconds.items()
    }
    return {
        "workload": row.name,
        "µs": figure(row.seconds * 1e6) if row.seconds else "FAILED",
        "own µs": "FAILED" if isinstance(row.own, str) else figure(ratio(row.own_seconds, 1e-6)),
        "image µs": "FAILED" if isinstance(row.image, str) else figure(ratio(row.image_seconds, 1e-6)),
        "spread": _percent(row.ours.spread) if isinstance(row.ours, Timing) else "",
        "GB/s": figure(ratio(row.bytes_per_second, 1e9)),
        "TFLOP/s": figure(ratio(row.flops, 1e12)),
        "of copy": _percent(row.copy_share),
        **{f"{peer} µs": times.get(peer, "") for peer in peers},
        "best peer": row.best_peer or "",
        "speed": figure(row.speedup, "x"),
        "goal": figure(row.goal, "x") or figure(row.goal_seconds and row.goal_seconds * 1e6, " µs"),
        "": {True: "met", False: "short", None: ""}[row.meets_goal],
    }


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"
