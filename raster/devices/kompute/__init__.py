"""The Kompute device: the Vulkan kernels, run through `kp`. Importing this package loads no library."""

import sys
from typing import Any

from raster.devices.base import Device
from raster.errors import DeviceError, UnsupportedError


def is_manager(value: Any) -> bool:
    return "kp" in sys.modules and isinstance(value, sys.modules["kp"].Manager)


def count() -> int:
    """How many devices kp may open. Where none works, `open(0)` says why."""
    return len(_adapters())


def open(index: int) -> Device:
    """On a manager of raster's own."""
    name = f"kompute:{index}" if index else "kompute"
    present = _adapters()
    if not 0 <= index < len(present):
        raise UnsupportedError(f"there is no device {name}: Vulkan offers {len(present)}")
    try:
        manager = _kp().Manager(present[index])
    except RuntimeError as error:
        raise DeviceError(f"kp cannot open device {name}: {error}") from None
    return adopt(manager, name)


def adopt(manager: Any, name: str) -> Device:
    from raster.devices.kompute.device import KomputeDevice

    return KomputeDevice(manager, name)


def _adapters() -> list[int]:
    """Vulkan's numbers for its physical devices, fastest kind first."""
    _kp()
    from raster.devices.vulkan.instance import all_adapters

    ranks = [adapter.rank for adapter in all_adapters()]
    return sorted(range(len(ranks)), key=ranks.__getitem__)


def _kp() -> Any:
    import logging  # slow to import

    # Importing kp calls logging.basicConfig(), which does nothing while the root logger has a handler.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        import kp
    except ImportError as error:
        raise UnsupportedError(
            f"'kompute' needs kp ({error}): `make kompute` in the checkout builds it"
        ) from None
    finally:
        logging.root.removeHandler(placeholder)
    return kp
