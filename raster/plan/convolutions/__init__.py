"""Convolutions whose windows overlap, so that a patch of the image in shared memory serves every tap.

`recognise` finds one in a product, `patches` lays out the patch, and `choices` ranks the kernels of `tiles`
and `tensor_cores`.
"""
