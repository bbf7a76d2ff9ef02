"""The cache on disk, and folders compiled ahead of time. Only a new process shows an entry in use."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import raster as rs
from raster import cli
from raster.codegen.generate import generate
from raster.devices import disk
from raster.devices.cpu import objects
from raster.devices.cuda import cards
from raster.devices.cuda import nvrtc as cuda_compiler
from raster.devices.registry import open_device
from raster.plan.facts import Options, Placement
from raster.plan.planner import make_plan
from raster.runtime.prepared import program_key

# Transposes and scales on each device named, checks the result, and prints the kinds of entry that it missed.
CLIENT = """
import json, sys
import numpy as np, raster as rs
from raster.devices import disk
missed, write = [], disk.write
disk.write = lambda kind, *rest: (missed.append(kind), write(kind, *rest))
{setup}
x = np.arange(24, dtype=np.int32).reshape(4, 6)
for device in sys.argv[1:]:
    assert (rs.jit(lambda x: x.T * 3, device=device, {options})(x) == x.T * 3).all()
print(json.dumps(sorted(set(missed))))
"""
KINDS = {"cpu": ["object"], "vulkan": ["pipeline", "spirv"], "cuda": ["cubin"]}
NO_COMPILERS = """
import os
sys.modules["hephaistos"] = sys.modules["cuda.bindings"] = None
os.environ["PATH"] = ""
"""


@pytest.fixture
def device(device):
    if device not in KINDS:
        pytest.skip(f"{device} has no kinds of entry of its own")
    return device


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RASTER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(rs.__file__).parent.parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


def start(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return json.loads(out)


def misses(*devices, setup="", options=""):
    return finish(start(CLIENT.format(setup=setup, options=options), *devices))


def flip(path, place):
    contents = bytearray(path.read_bytes())
    contents[place] ^= 1
    path.write_bytes(contents)


def test_the_suite_has_a_cache_of_its_own(monkeypatch, pytestconfig):
    monkeypatch.undo()
    assert disk.folder().is_relative_to(pytestconfig.rootpath)


def test_a_second_process_makes_nothing_unless_a_byte_is_flipped(device):
    every, tuning = sorted([*KINDS[device], "tuning"]), "tune='normal'"
    assert misses(device, options=tuning) == every
    slow_imports = "sys.modules['numba.core'] = sys.modules['ml_dtypes'] = None"
    assert misses(device, options=tuning, setup=slow_imports) == []
    for entry in disk.entries():
        flip(entry.path, entry.nbytes * 3 // 4)
    assert misses(device, options=tuning) == every


@pytest.mark.parametrize("kind", disk.KINDS)
@pytest.mark.parametrize("precompiled", [False, True])
def test_any_damage_is_a_miss(kind, precompiled, folder):
    def store(key):
        if precompiled:
            with disk.filling(folder):
                return disk.write(kind, key, b"contents")
        disk.write(kind, key, b"contents")

    store(("one",))
    (entry,) = disk.entries()
    good = entry.path.read_bytes()
    assert disk.read(kind, ("one",), precompiled) == b"contents"
    for place in range(len(good)):
        entry.path.write_bytes(good[:place])
        assert disk.read(kind, ("one",), precompiled) is None
        entry.path.write_bytes(good)
        flip(entry.path, place)
        assert disk.read(kind, ("one",), precompiled) is None
    store(("two",))
    entry.path.write_bytes(disk._path(kind, ("two",), precompiled).read_bytes())
    assert disk.read(kind, ("one",), precompiled) is None


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_process_killed_while_it_writes():
    dying = """
import os, pathlib, signal
def write_bytes(path, contents, whole=pathlib.Path.write_bytes):
    whole(path, contents[: len(contents) // 2])
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_bytes = write_bytes
"""
    process = start(CLIENT.format(setup=dying, options=""), "cpu")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert [entry.path.suffix for entry in disk.entries()] == [".draft"]
    assert misses("cpu") == ["object"]
    disk.clear()
    assert not list(disk.folder().iterdir())


def test_eight_processes_share_one_cache(vulkan, monkeypatch):
    """They make the same kernel, and then fight over few entries, in a cache so small that it evicts."""
    fight = """
for n in range(300):
    contents = bytes([n % 100]) * 20_000
    assert disk.compiled("cubin", (n % 100,), lambda: 1, lambda: contents) == contents
"""
    monkeypatch.setenv("RASTER_CACHE_MB", "1")
    script = CLIENT.format(setup="", options="") + fight
    for process in [start(script, vulkan) for _ in range(8)]:
        assert set(finish(process)) <= set(KINDS[vulkan])
    assert 0 < sum(entry.nbytes for entry in disk.entries()) <= 10**6
    assert {entry.path.suffix for entry in disk.entries()} == {".cached"}


def test_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setenv("RASTER_CACHE_MB", "1")
    keys = [(n,) for n in range(200) if disk._path("cubin", (n,), False).parent.name == "0"]
    with disk.filling(folder):
        disk.write("cubin", keys[4], bytes(100_000))
    for age, key in enumerate(keys[:3]):  # three fit
        disk.write("cubin", key, bytes(20_000))
        os.utime(disk._path("cubin", key, False), (age, age))
    disk.read("cubin", keys[0])
    disk.write("cubin", keys[3], bytes(20_000))
    assert [disk.read("cubin", key) is not None for key in keys[:4]] == [True, False, True, True]
    assert disk.read("cubin", keys[4], precompiled=True)


def test_the_limit_is_checked_and_zero_stores_nothing(folder, monkeypatch):
    monkeypatch.setenv("RASTER_CACHE_MB", "0")
    disk.write("cubin", (), b"")
    assert not folder.exists()
    monkeypatch.setenv("RASTER_CACHE_MB", "1G")
    with pytest.raises(ValueError, match=r"RASTER_CACHE_MB.*'1G'"):
        disk.write("cubin", (), b"")


def test_a_cache_that_cannot_be_written_only_costs_time(folder, monkeypatch):
    def fetch(contents):
        return disk.compiled("cubin", (contents,), lambda: 1, lambda: contents)

    def refuse(*_):
        raise PermissionError

    folder.write_text("a file where the folder should be")
    assert fetch(b"a") == b"a" and disk.entries() == []
    folder.unlink()
    fetch(b"a")
    for name in ("replace", "utime", "mkdir"):  # permissions would not stop root
        monkeypatch.setattr(os, name, refuse)
    assert (fetch(b"a"), fetch(b"b"), len(disk.entries())) == (b"a", b"b", 1)


def test_a_user_with_no_home_folder_only_loses_time(monkeypatch, capsys):
    monkeypatch.delenv("RASTER_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # as it does for a user id with no entry
    assert disk.compiled("cubin", (), lambda: 1, lambda: b"a") == b"a" and not disk.holds_precompiled("cubin")
    assert cli.main(["cache"]) == 1 and "set RASTER_CACHE_DIR" in capsys.readouterr().err
    assert not os.listdir()


def test_the_command_says_where_the_folder_is_and_if_it_is_of_no_use(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RASTER_CACHE_DIR", "~/kernels/new")
    assert cli.main(["cache"]) == 0
    assert capsys.readouterr().out == f"{tmp_path}/kernels/new: 0 entries, 0 bytes of at most 1.0 GB\n"
    Path("kernels").write_text("a file")
    assert cli.main(["cache"]) == 0 and "cannot be written" in capsys.readouterr().out


def test_an_architecture_that_the_compiler_lacks(nvrtc):
    with pytest.raises(rs.UnsupportedError, match="not sm_10; rasterloop"):
        nvrtc("", 10)


def test_another_compiler_or_architecture_is_a_miss(monkeypatch):
    made = []
    monkeypatch.setattr(cuda_compiler, "compile_cubin", lambda *call: made.append(call) or b"cubin")
    for release, arch in [((13, 0), 80), ((13, 0), 80), ((13, 1), 80), ((13, 1), 90)]:
        monkeypatch.setattr(cuda_compiler, "version", lambda release=release: release)
        cuda_compiler.cubin("source", arch)
    assert [arch for _, arch in made] == [80, 80, 90]


@pytest.mark.parametrize(
    "change",
    [(objects, "processor"), (objects, "compiler"), (disk, "fingerprint")],
    ids=["processor", "compiler", "emitter"],
)
def test_what_makes_a_cpu_kernel_stale(change, monkeypatch):
    for _ in range(2):
        open_device("cpu").precompile("def kernel(k, first, last): pass")
    monkeypatch.setattr(*change, lambda *_: "another")
    open_device("cpu").precompile("def kernel(k, first, last): pass")
    assert len(disk.entries()) == 2


def test_a_fingerprint_covers_all_that_the_emitter_imports():
    package = Path(rs.__file__).parent
    covered = {path for pattern in objects._EMITTING_CODE for path in package.glob(pattern)}
    lines = (
        line for path in package.glob("codegen/numba/emit/*.py") for line in path.read_text().splitlines()
    )
    imported = {line.split()[1] for line in lines if line.startswith("from raster.")}
    imported.discard("raster.codegen.numba.emit")  # the emitter's own folder
    assert {package.parent.joinpath(*name.split(".")).with_suffix(".py") for name in imported} <= covered


def test_the_command_shows_and_clears_only_its_own_files(folder, capsys):
    assert cli.main(["cache"]) == 0 and f"{folder}: 0 entries" in capsys.readouterr().out
    disk.write("spirv", (), bytes(1968))
    (entry,) = disk.entries()
    others = [folder / "notes.txt", entry.path.with_suffix(".cubin"), entry.path.with_name("0" * 64)]
    for path in others:
        path.write_text("not ours")
    assert cli.main(["cache"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["Vulkan", "shaders", "1", "0", "2.0", "kB"]
    assert cli.main(["cache", "clear"]) == 0
    assert {path for path in folder.rglob("*") if path.is_file()} == set(others)


# Ahead of time


def layer(size=64):
    x, w, y = (rs.Buffer(name, size * size, "float16").view(size, size) for name in "xwy")
    scale, product = rs.Buffer("scale", 1, "float16"), rs.Buffer("product", size * size, "float16", True)
    steps = [
        rs.MatMul(product.view(size, size), x, w.T),
        rs.Binary("multiply", y, product.view(size, size), scale.view()),
    ]
    Path("layer.json").write_text(rs.Program(steps).to_json())
    return rs.Program(steps)


RUN_LAYER = """
import json, sys
{setup}
import numpy as np, raster as rs
from raster.devices import disk
missed = []
disk.write = lambda kind, *_: missed.append(kind)
program, device = rs.Program.from_json(open("layer.json").read()), sys.argv[1]
for move in (np.asarray, lambda array: rs.to_device(array, device)):
    arrays = {{buffer.name: move(np.full(buffer.count, 2, buffer.dtype)) for buffer in program.arguments}}
    rs.Executor(program, device, {options})(**arrays)
    assert (np.asarray(arrays["y"]) == 512).all()
print(json.dumps(missed))
"""


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], ""),
        (
            ["--constant", "w", "--deterministic", "--tune"],
            "constants={'w': arrays.pop('w')}, deterministic=True, tune='normal'",
        ),
    ],
    ids=["plain", "with options"],
)
def test_a_precompiled_program_needs_no_compiler(device, flags, options, monkeypatch):
    layer()
    assert cli.main(["compile", "layer.json", "--device", device, "--out", "built", *flags]) == 0
    os.rename("built", "moved")
    monkeypatch.setenv("RASTER_CACHE_DIR", "moved")
    assert finish(start(RUN_LAYER.format(setup=NO_COMPILERS, options=options), device)) == []


def test_a_precompiled_model(vulkan, folder):
    onnx = pytest.importorskip("onnx")
    graph = "g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {graph}'), "m.onnx")
    np.savez("in.npz", x=np.ones((3, 2), np.float32))
    arguments = ["m.onnx", "--inputs", "in.npz", "--device", vulkan, "--out"]
    assert cli.main(["compile", *arguments, str(folder)]) == 0
    script = f"import sys\n{NO_COMPILERS}\nfrom raster import cli\nprint(cli.main(sys.argv[1:]))"
    assert finish(start(script, "run", *arguments, "out.npz")) == 0
    assert np.load("out.npz")["y"].tolist() == [[4, 6]] * 3


def test_a_precompiled_program_can_be_profiled(vulkan, folder):
    layer()
    assert cli.main(["compile", "layer.json", "--device", vulkan, "--out", str(folder)]) == 0
    run = "sys.stdout = sys.stderr; code = cli.main(sys.argv[1:]); print(code, file=sys.__stdout__)"
    script = f"import sys\n{NO_COMPILERS}\nfrom raster import cli\n{run}"
    flags = ["--device", vulkan, "--out", "out.npz", "--profile", "trace.json"]
    assert finish(start(script, "run", "layer.json", *flags)) == 0


def test_source_is_the_same_in_every_process(monkeypatch):
    """Or nothing would be found again. Sets are in another order there, and JSON has no source lines."""
    script = """
import json, sys, zlib
import numpy as np, raster as rs, random_programs
from raster.runtime import ahead
programs = [random_programs.case(seed)[0] for seed in range(40)]
programs.append(rs.jit(lambda x, ids: x[ids]).executor(np.ones((9, 4)), np.arange(3)).program)
if sys.argv[1] == "2":
    programs = [rs.Program.from_json(program.to_json()) for program in programs]
targets = ahead.cards.typical("sm_90"), ahead.Target("cpu", 4)
kernels = (k for p in programs for t in targets for k in ahead._kernels(ahead.make_plan(p, t), t))
print([zlib.crc32(kernel.source.encode()) for kernel in kernels])
"""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    found = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        found.append(finish(start(script, seed)))
    assert found[0] == found[1] and len(found[0]) > 80


def test_another_program_says_that_the_compiler_is_missing(vulkan, folder):
    layer()
    cli.main(["compile", "layer.json", "--device", vulkan, "--out", str(folder)])
    error = start(CLIENT.format(setup=NO_COMPILERS, options=""), vulkan).communicate()[1]
    assert f"{folder} was not precompiled for this call" in error and "no GLSL compiler" in error


def test_an_architecture_needs_no_gpu_and_serves_each_of_its_cards(nvrtc, folder, monkeypatch):
    program = layer(256)
    assert cli.main(["compile", "layer.json", "--arch", "sm_90", "--out", str(folder)]) == 0
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    for processors, planned in (132, 132), (144, 132), (78, 60):
        card = cards.as_planned(program_key(program), replace(cards.typical("sm_90"), processors=processors))
        assert card.processors == planned
        plan = make_plan(program, card, [Placement()] * 4, Options())
        for launch in plan.distinct_launches():
            assert cuda_compiler.cubin(generate(launch, plan.arena, card).source, 90)[:4] == b"\x7fELF"
    assert cards.as_planned("another program", replace(card, processors=78)).processors == 78


def test_the_card_is_what_its_architecture_says(cuda):
    card = open_device(cuda).target
    assert card in cards.relatives(
        replace(cards.typical(f"sm_{card.capability}"), processors=card.processors)
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arch", "sm_9"], "unknown architecture 'sm_9'"),
        (["--arch", ""], "unknown architecture ''"),
        (["--arch", "sm_90", "--device", "vulkan"], "--arch is for CUDA"),
        (["--arch", "sm_90", "--tune"], "needs the card"),
        (["--device", "reference"], "compiles nothing"),
        (["--constant", "y"], "only reads; those are 'x', 'w', 'scale'"),
        (["--out", "layer.json"], "layer.json"),
    ],
)
def test_compile_refuses(flags, message, capsys):
    layer()
    assert cli.main(["compile", "layer.json", "--out", "built", *flags]) == 1
    assert message in capsys.readouterr().err and not Path("built").exists()
