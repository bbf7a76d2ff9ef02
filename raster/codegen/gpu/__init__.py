"""One C-like printer for CUDA and GLSL. It writes the functions that the kernel files call.

`launch` assembles a kernel from an entry point (`entries`), the way to reach memory (`memory`) and each
piece's code. That comes from the printer of its family, such as `maps` or `reductions`, which builds on:

    text, holes, phases      statements, arguments and affine addresses; sizes that pieces may differ in
    points                   the coordinates of an item's lanes: the elements that a thread takes together
    values                   expressions, for each lane
    accesses, bits, texels   the widest loads and stores that cover the lanes
    family                   storing a node's value, and wrapping a kernel file
"""
