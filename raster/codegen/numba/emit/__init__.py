"""Compiling generated source. This package is the only part of raster that imports Numba.

A loop nest is a Python function of an Emitter. It runs once, and emits the LLVM code of its loops for
Numba's code generator to optimise and compile. Going around Numba's bytecode front end gives what its types
lack, such as vectors and 16-bit floats, and saves the time it takes to start and to infer types.
"""
