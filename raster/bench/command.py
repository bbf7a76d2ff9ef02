"""`raster bench`: its flags, its progress and its outputs."""

import argparse
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from raster import files
from raster.bench import results, table
from raster.bench.case import Workload
from raster.bench.peers import PEERS
from raster.bench.results import Report, Row
from raster.bench.runner import Runner
from raster.bench.setting import Setting, setting_for
from raster.bench.sweep import cases as sweep_cases
from raster.bench.sweep import report as sweep_report
from raster.bench.workloads import WORKLOADS
from raster.errors import RasterValueError, UnsupportedError

ARRAYS = ("raster", "numpy", "torch", "cupy", "jax")
SWEEP_CASES = 360
Output = tuple[Path, Callable[[Report], bytes]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default="auto",
        metavar="NAMES",
        help="one device, or several with commas, such as cuda,vulkan (default: the best one present)",
    )
    parser.add_argument("--list", action="store_true", help="list the workloads and time nothing")
    parser.add_argument(
        "-b",
        "--benchmark",
        action="append",
        metavar="GLOB",
        help="only the workloads that match, such as 'transpose*'; may repeat",
    )
    parser.add_argument("--sweep", action="store_true", help="time random cases in place of the workloads")
    parser.add_argument("--seed", type=int, metavar="N", help="of the sweep (default: 0)")
    parser.add_argument("--cases", type=int, metavar="N", help=f"in the sweep (default: {SWEEP_CASES})")
    parser.add_argument("--quick", action="store_true", help="a sixteenth of the size, to see that all works")
    parser.add_argument(
        "--peers",
        nargs="*",
        metavar="NAMES",
        help=f"also time these, or with no name all that are installed: {', '.join(PEERS)}",
    )
    parser.add_argument(
        "--arrays",
        default="raster",
        metavar="KINDS",
        help=f"call raster on these kinds of array, with commas: {', '.join(ARRAYS)} (default: raster)",
    )
    add_tune(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save in Google Benchmark's JSON schema")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="save as CSV")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf (needs Matplotlib)"
    )


def add_tune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tune",
        nargs="?",
        const="normal",
        default="none",
        choices=("none", "normal", "wide"),
        help="time the best few schedules (normal, or no value) or all (wide), and keep the fastest",
    )


def bench(arguments: argparse.Namespace, out: Console, err: Console) -> int:
    workloads = _select(arguments.benchmark or ["*"], _sweep(arguments) or WORKLOADS)
    if arguments.list:
        out.print(_listing(workloads))
        return 0
    peers = None if arguments.peers is None else _chosen("peer", arguments.peers, PEERS)
    outputs = _outputs(arguments)
    settings = _settings(arguments)

    report = _measure(workloads, settings, peers, arguments.tune, err)
    if arguments.sweep:
        report.context["sweep_seed"] = arguments.seed or 0
    try:
        for path, render in outputs:
            with files.replacing(path) as file:
                file.write(render(report))
    finally:  # a full disk must not cost the figures, nor a closed pipe the files
        if arguments.sweep:
            sweep_report.show(report, _sweep_command(arguments), out)
        else:
            _show(report, out)
    failed = [f"{row.name} on {row.series}" for row in report.rows if row.failures]
    if failed:
        err.print(f"raster: error: wrong or failed: {', '.join(failed)}")
    return 1 if failed else 0


def _split(words: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^,\s]+", " ".join(words))))


def _sweep(arguments: argparse.Namespace) -> dict[str, Workload] | None:
    if not arguments.sweep:
        if arguments.seed is not None or arguments.cases is not None:
            raise RasterValueError("--seed and --cases go with --sweep")
        return None
    count = SWEEP_CASES if arguments.cases is None else arguments.cases
    if not 1 <= count <= 100_000:
        raise RasterValueError(f"--cases must be from 1 to 100,000, not {count}")
    return sweep_cases.workloads(arguments.seed or 0, count)


def _sweep_command(arguments: argparse.Namespace) -> str:
    """The flags that decide what a case's name stands for."""
    more = f" --cases {arguments.cases}" if (arguments.cases or 0) > SWEEP_CASES else ""
    return f"raster bench --sweep --seed {arguments.seed or 0}{more}" + " --quick" * arguments.quick


def _select(patterns: Sequence[str], workloads: Mapping[str, Workload]) -> list[Workload]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in workloads):
            raise RasterValueError(f"no workload matches {pattern!r}; `raster bench --list` names them")
    return [row for name, row in workloads.items() if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _chosen(what: str, words: Sequence[str], choices: Collection[str]) -> list[str]:
    names = _split(words)
    for name in names:
        if name not in choices:
            raise RasterValueError(f"unknown {what} {name!r}; choose from {', '.join(choices)}")
    return names


def _settings(arguments: argparse.Namespace) -> list[Setting]:
    """Each kind of array on each of the devices where it can live."""
    devices = [setting_for(name, arguments.quick) for name in _split([arguments.device]) or ["auto"]]
    settings = []
    for kind in _chosen("kind of array", [arguments.arrays], ARRAYS) or ["raster"]:
        homes = [home for home in devices if kind == "raster" or PEERS[kind].runs_on(home.device)]
        if not homes:
            raise RasterValueError(f"{kind} arrays need --device {' or '.join(PEERS[kind].kinds)}")
        settings += [replace(home, arrays=kind) for home in homes]
    return list(dict.fromkeys(settings))


def _outputs(arguments: argparse.Namespace) -> list[Output]:
    """The files to write, each tried now so that a long run does not end in a refusal."""
    outputs: list[Output] = []
    if arguments.json:
        outputs.append((arguments.json, lambda report: results.to_json(report).encode()))
    if arguments.csv:
        outputs.append((arguments.csv, lambda report: results.to_csv(report).encode()))
    if arguments.plot:
        outputs.append((arguments.plot, _plotter(arguments.plot, arguments.sweep)))
    for path, _ in outputs:
        files.check_writable(path)
    if len({path.resolve() for path, _ in outputs}) < len(outputs):
        raise RasterValueError("--json, --csv and --plot each need a file of their own")
    return outputs


def _plotter(path: Path, is_sweep: bool) -> Callable[[Report], bytes]:
    try:
        from raster.bench import plot
        from raster.bench.sweep import plot as sweep_plot
    except ImportError as error:
        raise UnsupportedError(f"--plot needs Matplotlib: pip install matplotlib ({error})") from error
    file_format = plot.format_of(path)
    return lambda report: (sweep_plot if is_sweep else plot).draw(report, file_format)


def _listing(workloads: Sequence[Workload]) -> Table:
    listing = Table("workload", "work at full size", "goal on CUDA", box=None, pad_edge=False)
    for workload in workloads:
        listing.add_row(workload.name, workload.case(0).work, f"{workload.goal:g}x the best peer")
    return listing


def _measure(
    workloads: Sequence[Workload],
    settings: Sequence[Setting],
    peers: Sequence[str] | None,
    tune: str,
    err: Console,
) -> Report:
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # Redrawn only between measurements: a thread that animates it would take time from them.
    progress = Progress(
        *columns, console=err, transient=True, auto_refresh=False, disable=not err.is_terminal
    )
    with progress:
        task = progress.add_task("", total=len(workloads))
        runner = Runner(
            settings,
            peers,
            lambda step: progress.update(task, description=step, refresh=True),
            err.print,
            tune,
        )
        report = runner.new_report()
        for number, workload in enumerate(workloads, 1):
            for row in runner.rows(workload):
                report.rows.append(row)
                _log(row, f"[{number}/{len(workloads)}]", err)
            progress.advance(task)
    return report


def _log(row: Row, count: str, err: Console) -> None:
    """Failures, and without a progress bar the figures too, which a log then keeps if the run is cut off."""
    others = {f"{row.series} without cuBLAS": row.own, f"{row.series} on images": row.image}
    beside = {name: outcome for name, outcome in others.items() if outcome is not None}
    outcomes = {row.series: row.ours, **beside, **row.peers}
    if not err.is_terminal:
        times = results.seconds_of(outcomes).items()
        err.print(f"{count} {row.name}:", ", ".join(f"{who} {table.figure(t * 1e6)} µs" for who, t in times))
    for who, outcome in outcomes.items():
        if isinstance(outcome, str):
            err.print(f"{row.name} on {who}: {outcome}", style="red")


def _show(report: Report, out: Console) -> None:
    for rows in report.by_series().values():
        out.print()
        out.print(table.heading(rows), style="bold")
        for part in table.terminal_tables(rows):
            out.print()
            out.print(part)
        for sentence in table.summary(rows):
            out.print(sentence)
