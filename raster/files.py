"""The command's files: .npz archives, and outputs that appear whole or not at all."""

import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from raster.errors import RasterError, RasterMemoryError, RasterValueError
from raster.ir.checks import MAX_JSON_BYTES
from raster.ir.dtypes import DType, is_bfloat16
from raster.ir.program import Program
from raster.ir.views import Buffer


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    with _blaming(path):
        if _is_stream(path):
            with path.open("wb") as stream:
                yield stream
            return
        with _draft(path) as (draft, file):
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(os.path.realpath(path))


def check_writable(path: Path) -> None:
    """Refuse now what `replacing` would refuse after the work is done."""
    with _blaming(path):
        if path.is_dir():
            raise RasterValueError(f"cannot write {path}: it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise RasterValueError(f"cannot write {path}: it is read-only")
        if not _is_stream(path):
            with _draft(path):
                pass


def read_program(path: Path) -> Program:
    with path.open("rb") as file:
        text = file.read(MAX_JSON_BYTES + 1)  # enough to refuse a longer one
    try:
        return Program.from_json(text)
    except RasterError as error:
        hint = "" if path.suffix.lower() == ".json" else " (only a file named *.onnx is read as a model)"
        raise RasterValueError(f"{path}: {error}{hint}") from error


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    """Unlike np.load, this reads nothing but an archive of arrays, and never confuses "x" with "x.npy"."""
    arrays: dict[str, NDArray[Any]] = {}
    with path.open("rb") as file:
        place = f"{path} is not a readable .npz file"
        try:
            with zipfile.ZipFile(file) as archive:
                for member in archive.namelist():
                    name = member.removesuffix(".npy")
                    place = f"{path}: cannot read array {name!r}"
                    if name in arrays:
                        raise ValueError("the archive holds two of that name")
                    with archive.open(member) as stream:
                        arrays[name] = np.lib.format.read_array(stream, allow_pickle=False)
                        if stream.read(1):  # only a read to the end compares the checksum
                            raise ValueError("it holds more bytes than its header says")
        except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
            raise RasterValueError(f"{place}: {error}") from error
    return arrays


def as_saved(array: NDArray[Any], dtype: DType | None) -> NDArray[Any]:
    """An array from `read_npz` that is meant to have this dtype, as it was before it was saved."""
    if dtype is not None and is_bfloat16(dtype) and array.dtype == np.dtype("V2"):
        return array.view(dtype)  # the format has no bfloat16, so NumPy saves it as two bytes
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def zeros_for(buffer: Buffer) -> NDArray[Any]:
    """What stands in for an array that no file holds."""
    try:
        return np.zeros(buffer.count, buffer.dtype)
    except (MemoryError, ValueError) as error:
        raise RasterMemoryError(
            f"buffer {buffer.name!r}: no memory for {buffer.count} elements of {buffer.dtype}"
        ) from error


def write_npz(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Unlike np.savez, this takes any name, "file" and "allow_pickle" included."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array, allow_pickle=False)


def check_npz_name(name: str) -> None:
    member = f"{name}.npy"
    if zipfile.ZipInfo(member).filename != member or len(member.encode(errors="replace")) >= 1 << 16:
        raise RasterValueError(f"an .npz file cannot hold an array named {name[:80]!r}; rename that buffer")


def _is_stream(path: Path) -> bool:
    """A pipe or a device such as /dev/stdout, which must be written to and not replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file in the folder where `path` really lies. It is removed unless it has been renamed."""
    draft = Path(os.path.realpath(path)).with_name(f".raster-{secrets.token_hex(8)}")
    with draft.open("xb") as file:
        try:
            yield draft, file
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RasterValueError(f"cannot write {path}: {error.strerror or error}") from error
