"""Folds over a window that slides: depthwise convolutions and pooling, and on the CPU every convolution.

`recognise` finds the window and `sweeps` its rows and columns. `blocks` is the GPU's kernel; the CPU's is
`nests/patches.py`.
"""
