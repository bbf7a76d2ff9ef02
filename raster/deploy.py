"""`raster compile` and `raster cache`."""

import argparse
from contextlib import suppress
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

import raster as rs
from raster import files
from raster.bench.command import add_tune
from raster.devices import disk
from raster.devices.cuda import cards
from raster.devices.registry import resolve, split_name
from raster.errors import RasterIndexError, RasterValueError
from raster.plan.facts import Options
from raster.runtime.prepared import Prepared


def device_of(arguments: argparse.Namespace) -> str:
    return "cpu" if arguments.device in (None, "auto") else str(arguments.device)


def add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="the folder to make or add to")
    parser.add_argument(
        "--arch", metavar="sm_NN", help="build for this CUDA architecture, with no GPU needed"
    )
    parser.add_argument("--deterministic", action="store_true", help="for an Executor with that option")
    parser.add_argument("--precision", choices=("full", "reduced"), default="full", help="likewise")
    parser.add_argument(
        "--constant", action="append", default=[], metavar="NAME", help="a buffer that it binds; may repeat"
    )
    add_tune(parser)


def compile_program(arguments: argparse.Namespace, out: Console, err: Console) -> int:
    from raster.runtime import ahead  # the planner is slow to import

    program, constants = files.read_program(arguments.program), arguments.constant
    if unknown := set(constants) - ({buffer.name for buffer in program.arguments} - program.written):
        raise RasterValueError(f"--constant {min(unknown)!r} is not a buffer that the program only reads")
    if arguments.arch and arguments.device and split_name(arguments.device)[0] != "cuda":
        raise RasterValueError(f"--arch is for CUDA, not for {arguments.device!r}")
    if arguments.arch and arguments.tune != "none":
        raise RasterValueError("--tune needs the card itself; give --device cuda in place of --arch")
    device = cards.typical(arguments.arch) if arguments.arch else resolve(device_of(arguments))
    options = Options(arguments.deterministic, reduced_precision=arguments.precision == "reduced")
    count = ahead.precompile(program, arguments.out, device, options, constants)
    if arguments.tune != "none":
        ahead.precompile_tuned(_tuned(program, arguments), arguments.tune, arguments.out)
    kernels = f"{count} kernel{'' if count == 1 else 's'}"
    out.print(f"{kernels} for {arguments.arch or device}; run with RASTER_CACHE_DIR={arguments.out}")
    return 0


def _tuned(program: rs.Program, arguments: argparse.Namespace) -> Prepared:
    """The plan that tuning on zeros gives."""
    arrays = {buffer.name: np.zeros(buffer.count, buffer.dtype) for buffer in program.arguments}
    executor = rs.Executor(
        program,
        device_of(arguments),
        constants={name: arrays.pop(name) for name in set(arguments.constant)},
        tune=arguments.tune,
        deterministic=arguments.deterministic,
        precision=arguments.precision,
    )
    with suppress(RasterIndexError):  # zeros are not the program's data
        executor(**arrays)
    assert executor._runner.latest
    return executor._runner.latest


def add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=("show", "clear"), default="show", help="(default: show)"
    )
    parser.add_argument("--clear", action="store_true", help="the same as `clear`")


def cache(arguments: argparse.Namespace, out: Console, err: Console) -> int:
    entries = disk.entries()
    size = decimal(sum(entry.nbytes for entry in entries))
    if arguments.clear or arguments.action == "clear":
        disk.clear()
        out.print(f"removed {len(entries)} entries ({size}) from {disk.folder()}")
        return 0
    out.print(f"{disk.folder()}: {len(entries)} entries, {size} of at most {decimal(disk.limit())}")
    columns = (Column(name, justify="right") for name in ("entries", "precompiled", "size"))
    table = Table("kind", *columns, box=None, pad_edge=False)
    for kind, title in disk.KINDS.items():
        if found := [entry for entry in entries if entry.kind == kind]:
            precompiled, nbytes = sum(x.precompiled for x in found), sum(x.nbytes for x in found)
            table.add_row(title, str(len(found)), str(precompiled), decimal(nbytes))
    if entries:
        out.print(table)
    return 0
