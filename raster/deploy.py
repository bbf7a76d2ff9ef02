"""`raster compile` and `raster cache`."""

import argparse
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

import raster as rs
from raster import files, model_files
from raster.bench.command import add_tune
from raster.devices import disk
from raster.devices.cuda import cards
from raster.devices.registry import resolve, split_name
from raster.errors import RasterIndexError, RasterValueError
from raster.runtime.arguments import listed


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
    model_files.add_inputs(parser)
    add_tune(parser)


def compile_program(arguments: argparse.Namespace, out: Console, err: Console) -> int:
    from raster.runtime import ahead  # the planner is slow to import

    if arguments.arch and arguments.device and split_name(arguments.device)[0] != "cuda":
        raise RasterValueError(f"--arch is for CUDA, not for {arguments.device!r}")
    if arguments.arch and arguments.tune != "none":
        raise RasterValueError("--tune needs the card itself; give --device cuda in place of --arch")
    device = resolve(device_of(arguments)) if arguments.arch is None else cards.typical(arguments.arch)
    read = _model if model_files.is_model(arguments.program) else _program
    executor, call = read(arguments, "cpu" if arguments.arch else device_of(arguments))
    runner = executor._runner
    count = ahead.precompile(runner.program, arguments.out, device, runner.options, runner.constants)
    if arguments.tune != "none":
        with suppress(RasterIndexError):  # zeros are not the program's data
            call()
        assert runner.latest
        ahead.precompile_tuned(runner.latest, arguments.tune, arguments.out)
    kernels = f"{count} kernel{'' if count == 1 else 's'}"
    out.print(
        f"{kernels} for {arguments.arch or device}; run with RASTER_CACHE_DIR={arguments.out.absolute()}"
    )
    return 0


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("tune", "deterministic", "precision")}


def _program(arguments: argparse.Namespace, device: str) -> tuple[rs.Executor, Callable[[], object]]:
    """Its executor, and a call to tune it by."""
    program = files.read_program(arguments.program)
    buffers = {buffer.name: buffer for buffer in program.arguments}
    if arguments.inputs:
        raise RasterValueError("a program's kernels do not depend on --inputs, which is for .onnx files")
    only_read = [name for name in buffers if name not in program.written]
    if unknown := set(arguments.constant).difference(only_read):
        raise RasterValueError(
            f"--constant {min(unknown)!r} is not a buffer that the program only reads; "
            f"those are {listed(only_read) or 'none'}"
        )

    def zeros(names: Iterable[str]) -> dict[str, Any]:
        return {name: files.zeros_for(buffers[name]) for name in names}

    executor = rs.Executor(program, device, constants=zeros(arguments.constant), **_options(arguments))
    return executor, lambda: executor(**zeros(buffers.keys() - set(arguments.constant)))


def _model(arguments: argparse.Namespace, device: str) -> tuple[rs.Executor, Callable[[], object]]:
    if arguments.constant:
        raise RasterValueError("a model's constants are its initializers; leave out --constant")
    model = model_files.prepared(arguments.program, device, **_options(arguments))
    inputs = model_files.with_stand_ins(model, model_files.read_inputs(model, arguments.inputs))
    return model.executor(inputs), partial(model.run, inputs)


def add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=("show", "clear"), default="show", help="(default: show)"
    )


def cache(arguments: argparse.Namespace, out: Console, err: Console) -> int:
    entries = disk.entries()
    size = decimal(sum(entry.nbytes for entry in entries))
    if arguments.action == "clear":
        disk.clear()
        out.print(f"removed {len(entries)} entries ({size}) from {disk.folder()}")
        return 0
    out.print(f"{disk.folder()}: {len(entries)} entries, {size} of at most {decimal(disk.limit())}")
    if not disk.is_writable():
        out.print("It cannot be written, so whatever it lacks is compiled again in every process.")
    columns = (Column(name, justify="right") for name in ("entries", "precompiled", "size"))
    table = Table("kind", *columns, box=None, pad_edge=False)
    for kind, title in disk.KINDS.items():
        if found := [entry for entry in entries if entry.kind == kind]:
            precompiled, nbytes = sum(x.precompiled for x in found), sum(x.nbytes for x in found)
            table.add_row(title, str(len(found)), str(precompiled), decimal(nbytes))
    if entries:
        out.print(table)
    return 0
