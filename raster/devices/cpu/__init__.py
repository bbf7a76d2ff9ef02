"""The CPU, through Numba. Importing this does not import Numba."""

from raster.devices.cpu.device import count, open

__all__ = ["count", "open"]
