"""Launches as source for Numba. Only `emit`, which that source imports, needs Numba itself."""

from raster.codegen.numba.launch import generate

__all__ = ["generate"]
