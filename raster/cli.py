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
from raster import deploy, files, model_files
from raster.bench import command as bench
from raster.devices.registry import KINDS, open_device
from raster.errors import RasterTypeError, RasterValueError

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
        what = "as Program.to_json() writes it, or a MODEL.onnx"
        command.add_argument("program", type=Path, metavar="PROGRAM.json", help=what)
        command.add_argument(
            "--device", metavar="NAME", help="one that `raster devices` lists (default: cpu)"
        )

    add(
        "devices",
        devices,
        "list the devices and their limits",
        "For a missing one, say why and what to install.",
    )
    explainer = add(
        "explain",
        explain,
        "print a program's plan",
        "It shows each launch for dense arrays, and runs nothing.",
    )
    add_program(explainer)
    model_files.add_inputs(explainer)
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
    runner.add_argument(
        "--profile", type=Path, metavar="FILE", help="print each launch's time, and save a trace for Perfetto"
    )
    bench.add_tune(runner)
    compiler = add(
        "compile",
        deploy.compile_program,
        "compile a program ahead of time",
        "With RASTER_CACHE_DIR=DIR it then runs on dense, separate arrays without compiling.",
    )
    add_program(compiler)
    deploy.add_compile_arguments(compiler)
    deploy.add_cache_arguments(
        add(
            "cache",
            deploy.cache,
            "show or clear the cache of kernels and tuning choices",
            "RASTER_CACHE_DIR moves it, and RASTER_CACHE_MB bounds it.",
        )
    )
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
    path, device = arguments.program, deploy.device_of(arguments)
    if model_files.is_model(path):
        model = model_files.prepared(path, device)
        inputs = model_files.with_stand_ins(model, model_files.read_inputs(model, arguments.inputs))
        out.print("For " + (", ".join(f"{name!r} {x.shape}" for name, x in inputs.items()) or "no inputs"))
        out.print(str(model.executor(inputs).plan))
    elif arguments.inputs:
        raise RasterValueError("a program's plan does not depend on --inputs, which is for .onnx files")
    else:
        out.print(str(rs.Executor(files.read_program(path), device).plan))
    return 0


def run(arguments: argparse.Namespace, out: Console, err: Console) -> int:
    results, profile = (_run_model if model_files.is_model(arguments.program) else _run_program)(arguments)
    rs.synchronize()  # a GPU reports a stray index only now
    with files.replacing(arguments.out) as file:
        files.write_npz(file, results)
    if profile:
        with files.replacing(arguments.profile) as file:
            file.write(profile.chrome_trace().encode())
    return 0


def _run_program(arguments: argparse.Namespace) -> tuple[dict[str, NDArray[Any]], Any]:
    program = files.read_program(arguments.program)
    written = [buffer.name for buffer in program.arguments if buffer.name in program.written]
    _check_outputs(arguments, written)
    executor = rs.Executor(program, deploy.device_of(arguments), tune=arguments.tune)

    given = files.read_npz(arguments.inputs) if arguments.inputs else {}
    _check_names(given, program, arguments.inputs)
    arrays = {buffer.name: _array_for(buffer, given.get(buffer.name)) for buffer in program.arguments}
    profile = (executor.profile if arguments.profile else executor)(**arrays)
    return {name: arrays[name] for name in written}, profile


def _run_model(arguments: argparse.Namespace) -> tuple[dict[str, NDArray[Any]], Any]:
    model = model_files.prepared(arguments.program, deploy.device_of(arguments), tune=arguments.tune)
    _check_outputs(arguments, model.outputs)
    inputs = model_files.read_inputs(model, arguments.inputs)
    profile = model.profile(inputs) if arguments.profile else None
    return dict(zip(model.outputs, model.run(inputs), strict=True)), profile


def _check_outputs(arguments: argparse.Namespace, names: Sequence[str]) -> None:
    for name in names:
        files.check_npz_name(name)
    outputs = {"--out": arguments.out, **({"--profile": arguments.profile} if arguments.profile else {})}
    for flag, output in outputs.items():
        files.check_writable(output)
        for what, path in ("program", arguments.program), ("inputs", arguments.inputs):
            if path and output.is_file() and output.samefile(path):
                raise RasterValueError(f"{flag} {output} would overwrite the {what}")
    if len({output.resolve() for output in outputs.values()}) < len(outputs):
        raise RasterValueError("--out and --profile each need a file of their own")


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
    return files.zeros_for(buffer) if given is None else files.as_saved(given, buffer.dtype)
