"""Device names, and the one open Device behind each."""

import os
import re
import threading
from contextlib import suppress
from importlib import import_module
from typing import Any

from raster.devices import kompute
from raster.devices.base import Device
from raster.errors import DeviceError, RasterMemoryError, RasterTypeError, RasterValueError, UnsupportedError

KINDS = ("cuda", "vulkan", "kompute", "cpu", "reference")  # best first
HOSTS = ("cpu", "reference")  # these work on host memory in place
ANY_MANAGER = "kp"  # where a kp tensor is, until a call has shown which manager it belongs to

# Too slow for `import raster`, so opening a device imports them and a first call need not.
_FOR_EVERY_CALL = ("plan.planner", "codegen.generate", "runtime.runner", "runtime.fastpath")

_NAME = re.compile(r"(cuda|vulkan|kompute|cpu|reference)(?::([0-9]{1,4}))?")
_MANAGED = "kompute@"  # and a number: the name of an application's own kp.Manager
_managers: dict[Any, str] = {}
_opened: dict[str, Device] = {}
_started: set[str] = set()  # kinds of GPU whose driver this process has called
_inherited: set[str] = set()  # those that a parent process had called before fork
_lock = threading.RLock()


def numbered(kind: str, index: int) -> str:
    return f"{kind}:{index}" if index else kind


def split_name(name: str) -> tuple[str, int]:
    """The kind of device and its number."""
    if not isinstance(name, str):
        raise RasterTypeError(f"a device is a name such as 'cpu' or 'cuda:1', not {name!r}")
    if is_managed(name) and name in _managers.values():
        return "kompute", 0
    match = _NAME.fullmatch(name)
    if not match:
        raise RasterValueError(
            f"unknown device {name!r}; use {', '.join(KINDS)}, with ':1' for a second card"
        )
    return match[1], int(match[2] or 0)


def is_managed(name: str) -> bool:
    return name.startswith(_MANAGED)


def _name_of_manager(manager: Any) -> str:
    refuse_after_fork("kompute")
    with _lock:
        if manager not in _managers:
            name = f"{_MANAGED}{len(_managers) + 1}"
            _opened[name], _managers[manager] = kompute.adopt(manager, name), name
            _started.add("kompute")
        return _managers[manager]


def resolve(name: Any) -> str:
    """The usual spelling of a working device's name. Raises UnsupportedError if it is missing."""
    if isinstance(name, str) and name in _opened:
        return name
    if kompute.is_manager(name):
        return _name_of_manager(name)
    return "reference" if split_name(name) == ("reference", 0) else open_device(name).name


def open_device(name: str) -> Device:
    """The device of this name. "reference" only interprets, and borrows the CPU's description."""
    if isinstance(name, str) and name in _opened:  # a fork takes the GPUs out
        return _opened[name]
    kind, index = split_name(name)
    refuse_after_fork(kind)
    if is_managed(name):
        return _opened[name]
    if kind in HOSTS:
        if index:
            raise UnsupportedError(f"there is no device {name!r}: {kind!r} is the only one of its kind")
        kind = "cpu"
    name = numbered(kind, index)
    if name not in _opened:
        with _lock:
            if name not in _opened:
                _opened[name] = import_module(f"raster.devices.{kind}").open(index)
                _started.add(kind)
                for module in _FOR_EVERY_CALL:
                    import_module(f"raster.{module}")
    return _opened[name]


def refuse_after_fork(kind: str) -> None:
    if kind in _inherited:
        raise DeviceError(
            f"{kind!r} was in use before this process forked, and its driver does not survive that; "
            "start processes with the 'spawn' method"
        )


def open_gpus() -> list[Device]:
    return [device for name, device in list(_opened.items()) if name not in HOSTS]


def release_gpu_memory() -> None:
    """For when memory runs out. Another device's pool may hold it, since two can be the same card."""
    for gpu in open_gpus():
        with suppress(DeviceError):  # one that is lost says so when it is next used
            gpu.release_memory()


def devices() -> list[str]:
    """The names of the devices that work here, best first.

    ```python
    import raster as rs

    assert "cpu" in rs.devices()
    ```
    """
    return [name for kind in KINDS if kind != "reference" for name in _working(kind)] + ["reference"]


def _working(kind: str) -> list[str]:
    try:
        refuse_after_fork(kind)
        count = import_module(f"raster.devices.{kind}").count()
    except (UnsupportedError, DeviceError):
        return []
    return [name for index in range(count) if _opens(name := numbered(kind, index))]


def _opens(name: str) -> bool:
    try:
        open_device(name)
    except (UnsupportedError, DeviceError, RasterMemoryError):  # other processes may have filled the card
        return False
    return True


_abandoned: list[Device] = []  # kept alive, since even releasing them would call the parent's driver


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _inherited.update(_started.difference(HOSTS))
    _abandoned.extend(_opened.pop(device.name) for device in open_gpus())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
