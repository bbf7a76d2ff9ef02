"""Copies and elementwise work on a GPU.

`choices` ranks the `linear` and the tiled schedules (`tiles`). `sharing` puts independent maps in one
launch, on the CPU too, and `weave` walks narrow neighbours as one.
"""
