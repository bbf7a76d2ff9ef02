"""Every Python block in the README, the docs and the docstrings runs as it stands, and so do the examples."""

import ast
import inspect
import re
import runpy
import textwrap
from pathlib import Path

import pytest
from conftest import require

import raster as rs
from raster.ops import table

ROOT = Path(__file__).parent.parent
SOURCES = sorted((ROOT / "raster").rglob("*.py"))
API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
LAYERS = ("ir", "plan", "codegen", "devices", "runtime", "notation", "ops", "bench")
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def blocks():
    for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("[db]*/*.md"))]:
        text = path.read_text(encoding="utf-8")
        for found in BLOCK.finditer(text):
            line = text.count("\n", 0, found.start()) + 1
            yield pytest.param(found[1], id=f"{path.relative_to(ROOT)}:{line}")
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                for code in BLOCK.findall(ast.get_docstring(node) or ""):
                    yield pytest.param(code, id=f"{path.relative_to(ROOT)}:{getattr(node, 'name', '')}")
    for name in sorted(set(vars(table)) & set(rs.__all__)):  # these docstrings are put together on import
        yield pytest.param(BLOCK.search(getattr(rs, name).__doc__)[1], id=f"rs.{name}")


@pytest.mark.parametrize("code", list(blocks()))
def test_a_block_runs(code, tmp_path, monkeypatch):
    code = textwrap.dedent(code)
    constants = {node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)}
    for device in constants & {"vulkan", "cuda"}:
        require(device)
    if "import kp" in code:
        require("kompute")
    if "import torch" in code:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec(compile(code, "example.py", "exec"), {"__name__": "example"})


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_checks_itself(path, device, monkeypatch, capsys):
    if "import torch" in path.read_text(encoding="utf-8"):
        pytest.importorskip("torch")
    monkeypatch.setattr("sys.argv", [path.name, "--device", device])
    runpy.run_path(str(path), run_name="__main__")
    assert f"on {device}: matches" in capsys.readouterr().out


def public_names():
    """Those of every `__all__` outside the layers, whose own lists say what they offer the next layer."""
    for path in SOURCES:
        parts = path.relative_to(ROOT).with_suffix("").parts
        module = ".".join(part for part in parts if part != "__init__")
        for node in ast.parse(path.read_text(encoding="utf-8")).body if parts[1] not in LAYERS else ():
            if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "__all__":
                yield from (
                    f"{module}.{name}".removeprefix("raster.") for name in ast.literal_eval(node.value)
                )


def test_the_reference_page_lists_the_whole_api():
    listed = set(re.findall(r"`(?:raster\.)?([\w.]+)[`(]", API))
    assert set(rs.__all__) <= set(public_names()) <= listed


def test_the_reference_page_has_the_true_parameters():
    for name, listed in re.findall(r"`(\w+)\(((?!\.\.\.).*?)\)`", API):
        if name in rs.__all__:
            true = [x for x in inspect.signature(getattr(rs, name)).parameters if x not in ("out", "origin")]
            shown = re.findall(r"(?:^|, )([a-z_]\w*)", listed)
            assert shown == true[: len(shown)], name
            assert set(true[len(shown) :]) <= {"device", "definition"}, name


def test_every_operator_has_an_example():
    functions = [getattr(rs, name) for name in rs.__all__]
    operators = [f for f in functions if hasattr(f, "executor") or f.__module__.startswith("raster.ops")]
    assert len(operators) > 100 and all(BLOCK.search(f.__doc__) for f in operators)
