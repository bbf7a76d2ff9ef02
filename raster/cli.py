"""The `raster` command."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
from rich.console import Console

import raster as rs
from raster import files
from raster.bench import command as bench
from raster.devices.registry import KINDS, open_device
from raster.errors import RasterMemoryError, RasterTypeError, RasterValueError
from raster.ir.dtypes import BFLOAT16

REFERENCE = {"model": f"NumPy {np.__version__}", "use": "defines every result, slowly"}
INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"raster: error: {message}; see `{self.prog} --help`\n")


class _Console(Console):
    """Prints text as it is, never as markup, and wraps or crops nothing: no figure may lose a digit."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
        if not stderr:
            self.width = 1000
        if isinstance(self.file, io.TextIOWrapper):
            self.file.reconfigure(errors="backslashreplace")  # not every terminal has µ, or a buffer's name

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            arguments = _parser().parse_args(argv)
            return int(arguments.command(arguments, _Console(stderr=False), _Console(stderr=True)))
        finally:
            sys.stdout.flush()  # so that a closed pipe shows here, and not as Python exits
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit
        return PIPE_CLOSED
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (rs.RasterError, MemoryError) as error:
        return _fail(str(error) or "out of memory")


def _fail(message: str) -> int:
    print("raster: error:", " ".join(message.splitlines()), file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="raster",
        description="Strided copies and indexed loops on CUDA, Vulkan and the CPU.",
        epilog="Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"raster {rs.__version__}")
    parser.set_defaults(command=usage)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, function: Callable[..., int], summary: str, more: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {more}"
        command = commands.add_parser(name, help=summary, description=description)
        command.set_defaults(command=function)
        return command

    def add_program(command: argparse.ArgumentParser) -> None:
        command.add_argument(
            "program", type=Path, metavar="PROGRAM.json", help="as Program.to_json() writes it"
        )
        command.add_argument(
            "--device", default="cpu", metavar="NAME", help="one that `raster devices` lists (default: cpu)"
        )

    add(
        "devices",
        devices,
        "list the devices and their limits",
        "For a missing one, say why and what to install.",
    )
    add_program(
        add(
            "explain",
            explain,
            "print a program's plan",
            "It shows each launch for dense arrays, and runs nothing.",
        )
    )
    runner = add(
        "run",
        run,
        "run a program on arrays from a file",
        "Buffers that IN.npz lacks start as zeros, and those that the program writes are saved.",
    )
    add_program(runner)
    runner.add_argument(
        "--inputs", type=Path, metavar="IN.npz", help="arrays by buffer name, as np.savez writes them"
    )
    runner.add_argument("--out", type=Path, metavar="OUT.npz", required=True, help="where the results go")
    bench.add_arguments(
        add(
            "bench",
            bench.bench,
            "time the workloads",
            "Sizes scale to the device, and each result is checked first.",
        )
    )
    return parser


def usage(arguments: argparse.Namespace, out: Console, err: Console) -> int:
    _parser().print_help()
    return 0


def devices(arguments: argparse.Namespace, out: Console, err: Console) -> int:
    present = rs.devices()
    for kind in KINDS:
        for name in [name for name in present if name.partition(":")[0] == kind] or [kind]:
            try:
                facts = dict(REFERENCE if kind == "reference" else open_device(name).describe())
            except rs.RasterError as error:
                _print_device(out, name, "not available", {"reason": str(error)})
            else:
                _print_device(out, name, facts.pop("model"), facts)
    return 0


def _print_device(out: Console, name: str, model: str, facts: dict[str, str]) -> None:
    out.print(f"{name}: {model}", style="bold")
    width = max(map(len, facts), default=0)
    for key, value in facts.items():
        out.print(f"  {key:{width}}  {value}")


def explain(arguments: argparse.Namespace, out: Console, err: Console) -> int:
    out.print(str(rs.Executor(_read_program(arguments.program), arguments.device).plan))
    return 0


def run(arguments: argparse.Namespace, out: Console, err: Console) -> int:
    program = _read_program(arguments.program)
    written = [buffer.name for buffer in program.arguments if buffer.name in program.written]
    for name in written:
        files.check_npz_name(name)
    files.check_writable(arguments.out)
    for what, path in ("program", arguments.program), ("inputs", arguments.inputs):
        if path and arguments.out.is_file() and arguments.out.samefile(path):
            raise RasterValueError(f"--out {arguments.out} would overwrite the {what}")
    executor = rs.Executor(program, arguments.device)

    given = files.read_npz(arguments.inputs) if arguments.inputs else {}
    _check_names(given, program, arguments.inputs)
    arrays = {buffer.name: _array_for(buffer, given.get(buffer.name)) for buffer in program.arguments}
    executor(**arrays)
    rs.synchronize()  # a GPU reports a stray index only now
    with files.replacing(arguments.out) as file:
        files.write_npz(file, {name: arrays[name] for name in written})
    return 0


def _read_program(path: Path) -> rs.Program:
    try:
        return rs.Program.from_json(path.read_bytes())
    except rs.RasterError as error:
        raise RasterValueError(f"{path}: {error}") from error


def _check_names(given: dict[str, NDArray[Any]], program: rs.Program, path: Path) -> None:
    """A misspelt name would otherwise leave its buffer as zeros."""
    names = [buffer.name for buffer in program.arguments]
    if unknown := sorted(given.keys() - set(names)):
        # An accent can be typed in two ways that look the same; only escapes show the difference.
        alike = {normalize("NFKC", name) for name in names} & {normalize("NFKC", name) for name in unknown}
        spell = ascii if alike else repr
        raise RasterTypeError(
            f"{path} holds {_some(unknown, spell)}, but the program takes only {_some(names, spell)}"
        )


def _some(names: Sequence[str], spell: Callable[[str], str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(spell, names[:most])) + rest or "scratch"


def _array_for(buffer: rs.Buffer, given: NDArray[Any] | None) -> NDArray[Any]:
    if given is None:
        try:
            return np.zeros(buffer.count, buffer.dtype)
        except (MemoryError, ValueError) as error:
            raise RasterMemoryError(
                f"buffer {buffer.name!r}: no memory for {buffer.count} elements of {buffer.dtype}"
            ) from error
    if buffer.dtype == BFLOAT16 and given.dtype == np.dtype("V2"):
        return given.view(BFLOAT16)  # the format has no bfloat16, so NumPy saves it as two bytes
    return given.astype(given.dtype.newbyteorder("="), copy=False)
