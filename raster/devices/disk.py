"""The cache on disk: compiled kernels and tuning choices, one file for each.

A file is named by the hash of its key, is renamed into place once it is complete, and starts with a checksum
of its name and contents. So processes need no lock, and whatever is wrong with a file makes it a miss.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_dir

from raster.errors import RasterValueError, UnsupportedError

KINDS = {
    "cubin": "CUDA kernels",
    "spirv": "Vulkan shaders",
    "pipeline": "Vulkan pipelines",
    "object": "CPU kernels",
    "tuning": "tuning choices",
    "cards": "cards planned for",
}
DEFAULT_MEGABYTES = 1024

Key = tuple[object, ...]  # its repr names the entry, so it holds nothing that prints differently next time

_SHARDS = "0123456789abcdef"  # subfolders with equal shares of the limit: a write looks through only one
_OURS = re.compile(rf"[0-9a-f]{{64}}\.({'|'.join(KINDS)})\.(cached|precompiled)(\.[0-9a-f]{{16}}\.draft)?")
_CHECKSUM_BYTES = 32
_PACKAGE = Path(__file__).parent.parent

_filling: ContextVar[Path | None] = ContextVar("filling", default=None)


class Entry(NamedTuple):
    used: int  # when it was last read or written
    nbytes: int
    path: Path
    kind: str
    precompiled: bool


def folder() -> Path:
    """Raises OSError for a user who has no home folder, as in some containers."""
    if destination := _filling.get():
        return destination
    try:
        return Path(os.environ.get("RASTER_CACHE_DIR") or user_cache_dir("rasterloop", False)).expanduser()
    except RuntimeError:
        raise FileNotFoundError("there is no home folder for the cache; set RASTER_CACHE_DIR") from None


def limit() -> int:
    """In bytes. Precompiled entries do not count, and are never evicted."""
    setting = os.environ.get("RASTER_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not (setting.isdecimal() and len(setting) <= 12):
        raise RasterValueError(f"RASTER_CACHE_MB must be a whole number of megabytes, not {setting!r}")
    return int(setting) * 10**6


@contextmanager
def filling(destination: Path) -> Iterator[None]:
    """Meanwhile this thread stores precompiled entries in `destination`, and raises if it cannot."""
    destination.mkdir(parents=True, exist_ok=True)
    token = _filling.set(destination)
    try:
        yield
    finally:
        _filling.reset(token)


def compiled(
    kind: str, key: Key, compiler: Callable[[], object], compile: Callable[[], bytes], fresh: bool = False
) -> bytes:
    """What `compile` returns, from the disk if it is there and `fresh` does not rule that out.

    `compiler` gives its version. A precompiled entry serves whichever compiler is installed, or none.
    """
    if not fresh and (found := read(kind, key, precompiled=True)) is not None:
        return found
    if not _filling.get():
        key = (*key, _version(kind, compiler))
        if not fresh and (found := read(kind, key)) is not None:
            return found
    write(kind, key, contents := compile())
    return contents


def _version(kind: str, compiler: Callable[[], object]) -> object:
    try:
        return compiler()
    except UnsupportedError as missing:
        if not holds_precompiled(kind):
            raise
        raise UnsupportedError(
            f"{folder()} was not precompiled for this call (its program, constants and options, on dense, "
            f"separate arrays), and {missing}"
        ) from None


def read(kind: str, key: Key, precompiled: bool = False) -> bytes | None:
    try:
        path = _path(kind, key, precompiled)
        stored = path.read_bytes()
    except OSError:
        return None
    contents = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(path, contents):
        return None
    if not precompiled:
        with suppress(OSError):
            os.utime(path)
    return contents


def write(kind: str, key: Key, contents: bytes) -> None:
    if _filling.get():
        return _replace(_path(kind, key, precompiled=True), contents)
    share = limit() // len(_SHARDS)
    if _CHECKSUM_BYTES + len(contents) <= share:
        with suppress(OSError):
            folder().mkdir(0o700, parents=True, exist_ok=True)  # it holds code that this user will run
            _replace(path := _path(kind, key, precompiled=False), contents)
            _evict(path.parent, share)


def entries() -> list[Entry]:
    """Drafts too, which a process leaves behind if it is killed while it writes."""
    return [entry for shard in _SHARDS for entry in _entries_in(folder() / shard)]


def holds_precompiled(kind: str) -> bool:
    try:
        return any(folder().glob(f"?/*.{kind}.precompiled"))
    except OSError:
        return False


def is_writable() -> bool:
    """Whether the folder takes entries, or could be made."""
    nearest = next(path for path in (folder(), *folder().absolute().parents) if path.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def clear() -> None:
    """Remove every entry, and nothing else."""
    for entry in entries():
        entry.path.unlink(missing_ok=True)
        with suppress(OSError):  # until it is empty
            entry.path.parent.rmdir()


@cache
def fingerprint(*patterns: str) -> str:
    """A hash of the package's own files that match, for the key of whatever that code produces."""
    paths = sorted(path for pattern in patterns for path in _PACKAGE.glob(pattern))
    return sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()


def _path(kind: str, key: Key, precompiled: bool) -> Path:
    name = sha256(ascii(key).encode()).hexdigest()
    return folder() / name[0] / f"{name}.{kind}.{'precompiled' if precompiled else 'cached'}"


def _checksum(path: Path, contents: bytes) -> bytes:
    return sha256(path.name.encode() + contents).digest()


def _replace(path: Path, contents: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}.draft")
    try:
        draft.write_bytes(_checksum(path, contents) + contents)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _entries_in(shard: Path) -> Iterator[Entry]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(shard) as files:
        for file in files:
            if (name := _OURS.fullmatch(file.name)) and file.is_file():
                with suppress(FileNotFoundError):  # another process has just evicted it
                    status, precompiled = file.stat(), name[2] == "precompiled" and not name[3]
                    yield Entry(status.st_mtime_ns, status.st_size, Path(file), name[1], precompiled)


def _evict(shard: Path, share: int) -> None:
    for entry in sorted((entry for entry in _entries_in(shard) if not entry.precompiled), reverse=True):
        share -= entry.nbytes
        if share < 0:
            entry.path.unlink(missing_ok=True)
