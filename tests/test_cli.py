import io
import os
import stat
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import raster as rs
from raster import cli, files
from raster.cli import main

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
IDS = np.int32([3, 1])
RUN = ["run", "program.json", "--inputs", "in.npz", "--out", "out.npz"]


def view(name, shape, dtype="float32"):
    return rs.Buffer(name, int(np.prod(shape)), dtype).view(shape)


def save_program(*steps):
    Path("program.json").write_text(rs.Program(steps).to_json())


def save_inputs(arrays):
    with open("in.npz", "wb") as file:
        files.write_npz(file, arrays)


def outputs():
    with np.load("out.npz") as archive:
        return dict(archive)


@pytest.fixture(autouse=True)
def gather(tmp_path, monkeypatch):
    """A folder with a program that gathers two rows of a table, and its inputs."""
    monkeypatch.chdir(tmp_path)
    row = rs.Lookup(view("ids", (2, 1), "int32"), stride=3, extent=4)
    save_program(
        rs.Region(view("rows", (2, 3)), rs.View(view("table", (4, 3)).buffer, (2, 3), (0, 1), lookups=[row]))
    )
    np.savez("in.npz", table=TABLE, ids=IDS)


@pytest.fixture
def refused(capsys):
    """Runs the command, which must fail in one line that holds each of the words, and change no file."""

    def check(arguments, *words):
        Path("out.npz").write_bytes(b"an earlier result")
        before = {path: path.read_bytes() for path in Path().iterdir()}
        assert main(arguments) == 1
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1), err
        assert err.startswith("raster: error: ")
        assert all(word.lower() in err.lower() for word in words), err
        assert {path: path.read_bytes() for path in Path().iterdir()} == before

    return check


def test_run_saves_what_the_program_writes(device):
    assert main([*RUN, "--device", device]) == 0
    assert {name: array.tolist() for name, array in outputs().items()} == {"rows": [9, 10, 11, 3, 4, 5]}
    assert sorted(os.listdir()) == ["in.npz", "out.npz", "program.json"]


def test_missing_buffers_start_as_zeros():
    save_program(rs.Binary("add", view("y", (3,)), view("x", (3,)), 2))
    assert main(["run", "program.json", "--out", "out.npz"]) == 0
    assert outputs()["y"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("stored", [TABLE, np.asfortranarray(TABLE), TABLE.astype(">f4")])
def test_a_written_input_keeps_its_shape_however_it_was_stored(stored):
    save_program(rs.Region(view("x", (12,))[:2], -1))
    np.savez_compressed("in.npz", x=stored)
    assert main(RUN) == 0
    assert outputs()["x"].tolist() == [[-1, -1, 2], *TABLE[1:].tolist()]


def test_bfloat16():
    save_program(rs.Unary("negative", view("y", (2,), "bfloat16"), view("x", (2,), "bfloat16")))
    np.savez("in.npz", x=np.array([1.5, -3], ml_dtypes.bfloat16))
    assert main(RUN) == 0
    assert outputs()["y"].view(ml_dtypes.bfloat16).tolist() == [-1.5, 3]


def test_any_buffer_name():
    names = ["file", "allow_pickle", "a/b", "../up", "/root", "x", "x.npy", "größe [bold]", "two\nlines"]
    save_program(*(rs.Region(view(name, (1,)), 10, accumulate="add") for name in names))
    save_inputs({name: np.float32([number]) for number, name in enumerate(names)})
    assert main([*RUN, "--device", "reference"]) == 0
    found = files.read_npz(Path("out.npz"))
    assert {name: array.item() for name, array in found.items()} == {
        name: 10 + n for n, name in enumerate(names)
    }
    assert outputs()["a/b"] == 12


@pytest.mark.parametrize("name", ["nul\0", "long" * 20000])
def test_a_name_that_no_archive_can_hold(name, refused):
    save_program(rs.Region(view(name, (1,)), 1))
    refused(["run", "program.json", "--out", "out.npz"], "rename that buffer")


def test_a_program_saved_on_windows():
    path = Path("program.json")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert main(RUN) == 0
    assert outputs()["rows"].tolist() == [9, 10, 11, 3, 4, 5]


def test_out_keeps_its_name_its_link_and_its_mode():
    Path("real").write_bytes(b"old")
    Path("real").chmod(0o640)
    Path("link").symlink_to("real")
    assert main([*RUN, "--out", "link"]) == 0
    assert Path("link").is_symlink()
    assert stat.S_IMODE(Path("real").stat().st_mode) == 0o640
    assert list(files.read_npz(Path("real"))) == ["rows"]


def test_out_may_be_a_pipe():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert main([*RUN, "--out", "pipe"]) == 0
    with open(reader, "rb") as pipe:
        assert np.load(io.BytesIO(pipe.read()))["rows"].tolist() == [9, 10, 11, 3, 4, 5]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"table": TABLE.astype("float64"), "ids": IDS}, ["table", "float32", "float64"]),
        ({"table": TABLE[:3], "ids": IDS}, ["table", "12", "9"]),
        ({"table": np.array(["text"]), "ids": IDS}, ["table"]),
        ({"tabel": TABLE, "ids": IDS}, ["in.npz holds 'tabel'", "'table'"]),
    ],
)
def test_wrong_arrays(arrays, words, refused):
    np.savez("in.npz", **arrays)
    refused(RUN, *words)


def test_names_that_differ_only_in_how_an_accent_is_encoded(refused):
    save_program(rs.Region(view("e\u0301", (1,)), 1))
    save_inputs({"\xe9": np.float32([0])})
    refused(RUN, r"holds '\xe9'", r"only 'e\u0301'")


def test_a_stray_index(device, refused):
    np.savez("in.npz", table=TABLE, ids=np.int32([1, 77]))
    refused([*RUN, "--device", device], "77")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled(refused):
    np.savez("in.npz", table=np.array([MakesAFolder()]))
    refused(RUN, "in.npz", "'table'")


def flip_a_bit_of_the_table(data):
    at = data.index(TABLE.tobytes()) + 9
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: b"1,2,3\n", lambda data: data[: len(data) // 2], flip_a_bit_of_the_table],
)
def test_a_damaged_archive(damage, refused):
    Path("in.npz").write_bytes(damage(Path("in.npz").read_bytes()))
    refused(RUN, "in.npz")


def test_two_arrays_of_one_name(refused):
    with zipfile.ZipFile("in.npz", "a") as archive:
        archive.writestr("ids", archive.read("ids.npy"))
    refused(RUN, "in.npz", "'ids'", "two")


def test_a_program_is_read_no_further_than_the_limit(capsys):
    with open("model.pb", "wb") as file:
        file.truncate(1 << 40)  # sparse
    assert main(["explain", "model.pb"]) == 1
    assert "64 MiB (only a file named *.onnx" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(2,), (10**15,)])
def test_a_header_that_disagrees_with_its_data(shape, refused):
    with zipfile.ZipFile("in.npz", "w") as archive, archive.open("ids.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<i4", "fortran_order": False, "shape": shape})
        member.write(bytes(12))
    refused(RUN, "in.npz", "'ids'")


@pytest.mark.parametrize("command", [RUN, ["explain", "program.json"]])
@pytest.mark.parametrize("text", [b"", b"[1, 2]", b'{"version": 1, "ste', b"\xff\xfe\xfd", b"[" * 100_000])
def test_a_damaged_program(command, text, refused):
    Path("program.json").write_bytes(text)
    refused(command, "program.json")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["explain", "absent.json"], ["absent.json", "No such file"]),
        (["explain", "."], ["directory"]),
        (["explain", "program.json", "--device", "metal"], ["unknown device 'metal'"]),
        ([*RUN, "--device", "cuda:99"], ["cuda"]),
        ([*RUN, "--inputs", "absent.npz"], ["absent.npz", "No such file"]),
        ([*RUN, "--out", "absent/out.npz"], ["cannot write absent/out.npz"]),
        ([*RUN, "--out", "."], ["folder"]),
        ([*RUN, "--out", "program.json"], ["overwrite the program"]),
        ([*RUN, "--out", "in.npz"], ["overwrite the inputs"]),
    ],
)
def test_wrong_paths_and_devices(arguments, words, refused):
    refused(arguments, *words)


@pytest.mark.parametrize("count", [1 << 50, 1 << 59])
def test_a_buffer_too_large(count, refused):
    save_program(rs.Region(view("huge", (count,))[:1], 1))
    refused(["run", "program.json", "--out", "out.npz"], "'huge'", str(count))


def failing_halfway(error):
    def write(file, arrays):
        file.write(b"half")
        raise error

    return write


def test_a_full_disk_loses_nothing(monkeypatch, refused):
    monkeypatch.setattr(files, "write_npz", failing_halfway(OSError(28, "No space left on device")))
    refused(RUN, "cannot write out.npz: No space left")


def test_ctrl_c_is_quiet_and_leaves_no_file(monkeypatch, capsys):
    monkeypatch.setattr(files, "write_npz", failing_halfway(KeyboardInterrupt()))
    assert main(RUN) == 130
    assert capsys.readouterr() == ("", "")
    assert sorted(os.listdir()) == ["in.npz", "program.json"]


@pytest.mark.parametrize("arguments", [["bench", "--list"], ["--help"]])
def test_a_closed_pipe_is_quiet(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "raster", *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""
    assert done.returncode in (0, 141)  # argparse may swallow the error itself


def test_explain_prints_the_plan(device, capsys):
    assert main(["explain", "program.json", "--device", device]) == 0
    plan = rs.Executor(rs.Program.from_json(Path("program.json").read_text()), device).plan
    assert capsys.readouterr().out.split() == str(plan).split()


def test_devices_lists_those_present(capsys):
    assert main(["devices"]) == 0
    headings = [line for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    assert [line.split(": ")[0] for line in headings if "not available" not in line] == rs.devices()


def test_devices_says_why_one_is_missing(monkeypatch, capsys):
    def missing(name):
        raise rs.UnsupportedError(f"install the [{name}] extra")

    monkeypatch.setattr(cli, "open_device", missing)
    assert main(["devices"]) == 0
    assert "vulkan: not available\n  reason  install the [vulkan] extra\n" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["frobnicate"], ["run", "program.json"], ["bench", "--fast"]])
def test_bad_usage_is_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert "--help" in line


def test_no_command_shows_the_commands(capsys):
    assert main([]) == 0
    assert {"devices", "explain", "run", "bench"} <= set(capsys.readouterr().out.split())


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"raster {project['version']}\n"
