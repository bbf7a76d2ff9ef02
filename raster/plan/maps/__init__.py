"""Copies and elementwise work on a GPU.

`choices` ranks the `linear` schedules, which may work in `layers`, and the `tiles`. For those, `tile_choices`
weighs the `tile_boxes` by `tile_cost`, and `stages` lays them out in shared memory. `sharing` puts
independent maps in one launch, on the CPU too, and `weave` walks narrow neighbours as one.
"""
