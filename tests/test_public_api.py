"""Every public name and signature in tests/data/public_api.txt keeps working.

A change may add names and optional parameters. `python tests/test_public_api.py` then rewrites the list.
"""

import ast
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import raster as rs
from raster import cli
from raster.ir.ops import LATER, OPS

LIST = Path(__file__).parent / "data" / "public_api.txt"
MODULES = ("raster", "raster.mnn", "raster.dask", "raster.onnx", "raster.torch")
# Of these classes only the listed members are public.
MEMBERS = {
    "Buffer": "view",
    "View": "T transpose reshape broadcast_to",
    "Program": "to_json from_json",
    "Executor": "program plan profile",
    "Tensor": "device storage numpy to shape dtype ndim T reshape transpose astype copy size item tolist",
    "PreparedModel": "run executor profile",
}
PRIVATE = ("origin", "definition")  # parameters of commands
FIRST_OPS = 78  # that the first release has


def spelt(name, thing):
    """`name(parameters)` without annotations, or the name alone where it takes none."""
    is_record = dataclasses.is_dataclass(thing)
    if not (inspect.isfunction(thing) or inspect.ismethod(thing) or is_record or name == "raster.Executor"):
        return name
    parameters = inspect.signature(thing).parameters.values()
    parameters = [x.replace(annotation=x.empty) for x in parameters if x.name not in PRIVATE]
    return f"{name}{inspect.Signature(parameters)}"


def current(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        thing = getattr(module, name)
        yield spelt(f"{module_name}.{name}", thing)
        for member in MEMBERS.get(name, "").split():
            yield spelt(f"{module_name}.{name}.{member}", getattr(thing, member))


def parameters_of(line):
    """Those that a call may pass by position, in order, and those by keyword, each with its default."""
    found = ast.parse(f"def f({line.partition('(')[2] or ')'}: ...").body[0].args
    names = [x.arg for x in found.posonlyargs + found.args]
    defaults = [None] * (len(names) - len(found.defaults)) + found.defaults
    keywords = zip((x.arg for x in found.kwonlyargs), found.kw_defaults, strict=True)
    positional, named = (
        [(k, x and ast.unparse(x)) for k, x in xs] for xs in (zip(names, defaults, strict=True), keywords)
    )
    return positional, {*named, *positional[len(found.posonlyargs) :]}


def still_accepts(new, old):
    (positional, named), (old_positional, old_named) = parameters_of(new), parameters_of(old)
    added = {*positional, *named} - {*old_positional, *old_named}
    kept = positional[: len(old_positional)] == old_positional and named >= old_named
    return kept and all(default is not None for _, default in added)


@pytest.mark.parametrize("module", MODULES)
def test_the_list_is_current_and_nothing_in_it_has_changed(module):
    if module in ("raster.onnx", "raster.torch"):
        pytest.importorskip(module.removeprefix("raster."))
    now = {line.partition("(")[0]: line for line in current(module)}
    stored = dict(section.split("\n", 1) for section in LIST.read_text().split("# ")[1:])[module].split("\n")
    promised = {line.partition("(")[0]: line for line in stored if line}
    assert [
        old for name, old in promised.items() if name not in now or not still_accepts(now[name], old)
    ] == []
    assert now == promised, "something was added; run python tests/test_public_api.py"


def test_what_calls_return_keeps_its_attributes():
    function, x = rs.jit(lambda x: x + 1), np.ones(4, "f4")
    profile = function.profile(x)
    promised = [
        (rs.memory("cpu"), "used pooled peak reserved"),
        (function.executor(x).plan, "launches"),
        (function.executor(x).program, "buffers"),
        (rs.add, "executor"),
        (profile, "seconds launches save"),
        (profile.launches[0], "kernel seconds origins"),
    ]
    assert [name for thing, names in promised for name in names.split() if not hasattr(thing, name)] == []


FLAGS = {
    "devices": "",
    "explain": "--device --inputs",
    "run": "--device --inputs --out --profile --tune",
    "compile": "--device --out --arch --deterministic --precision --constant --inputs --tune",
    "cache": "show clear",
    "bench": "--device --list -b --tune --quick --peers --arrays --json --csv --plot --sweep --seed --cases",
}


@pytest.mark.parametrize("command", FLAGS)
def test_the_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"[-\w]+", capsys.readouterr().out))


def test_no_new_op_takes_a_name_that_a_program_may_have_registered():
    assert sum(not name.startswith(LATER) for name in OPS) == FIRST_OPS


def test_what_counts_as_a_break():
    assert still_accepts("f(a, b=1, c=2, *, d=3)", "f(a, b=1)")
    assert not any(
        still_accepts(new, "f(a, b=1)") for new in ("f(a, b=2)", "f(x, b=1)", "f(a, b=1, *, c)", "f(a)")
    )


if __name__ == "__main__":
    LIST.write_text(
        "".join(f"# {module}\n" + "".join(f"{x}\n" for x in current(module)) for module in MODULES)
    )
