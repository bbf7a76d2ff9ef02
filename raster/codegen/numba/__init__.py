"""Launches as source for Numba. Only `emit`, which compiles that source, needs Numba itself."""

from raster.codegen.numba.launch import generate

__all__ = ["generate"]
