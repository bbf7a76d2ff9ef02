"""A sweep as a few figures: the median, the 10th percentile, and the worst cases with how to repeat them."""

from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import Console
from rich.table import Table

from raster.bench.results import Report, Row, ratio
from raster.bench.sweep.cases import kind_of
from raster.bench.table import figure, heading

_WORST = 5  # cases that are listed


def is_product(row: Row) -> bool:
    return kind_of(row.name) == "product"


def share(row: Row, seconds: float | None) -> float | None:
    """Of the copy rate, for whoever took so long over the row."""
    return ratio(ratio(row.least_bytes, seconds), row.copy_rate)


def shares_by_contender(rows: Sequence[Row]) -> dict[str, list[float]]:
    """Over the cases that are bound by memory, in ascending order."""
    found: dict[str, list[float]] = {}
    for row in rows:
        for who, seconds in {f"raster on {row.series}": row.seconds, **row.peer_seconds}.items():
            if not is_product(row) and (value := share(row, seconds)):
                found.setdefault(who, []).append(value)
    return {who: sorted(values) for who, values in found.items()}


def show(report: Report, command: str, out: Console) -> None:
    """`command` ran the sweep; a case's own line adds to it."""
    for rows in report.by_series().values():
        out.print()
        out.print(heading(rows), style="bold")
        out.print(_percentiles(rows))
        for row, verdict in _worst(rows):
            out.print(
                f"\n{verdict}: {row.work}\n  {command} --device {row.device} -b {row.name}", soft_wrap=True
            )


def _percentiles(rows: Sequence[Row]) -> Table:
    table = Table("", "cases", "median", "10th percentile", "worst", box=None, pad_edge=False)

    def add(label: str, values: Sequence[float], scale: float, unit: str) -> None:
        if values:
            points = np.percentile(values, (50, 10, 0))
            table.add_row(label, str(len(values)), *(figure(scale * point, unit) for point in points))

    for who, values in shares_by_contender(rows).items():
        add(f"{who}, of the copy rate", values, 100, "%")
    for kind in dict.fromkeys(kind_of(row.name) for row in rows if not is_product(row)):
        add(
            f"  raster's {kind}",
            [x.copy_share for x in rows if kind_of(x.name) == kind and x.copy_share],
            100,
            "%",
        )
    add("products, against the best peer", [x.speedup for x in rows if is_product(x) and x.speedup], 1, "x")
    return table


def _worst(rows: Sequence[Row]) -> Iterator[tuple[Row, str]]:
    bound = [(row.copy_share, row) for row in rows if not is_product(row) and row.copy_share]
    for value, row in sorted(bound, key=lambda pair: pair[0])[:_WORST]:
        yield row, f"{figure(100 * value, '%')} of the copy rate"
    products = [(row.speedup, row) for row in rows if is_product(row) and row.speedup]
    for value, row in sorted(products, key=lambda pair: pair[0])[:_WORST]:
        yield row, f"{figure(value, 'x')} {row.best_peer}"
