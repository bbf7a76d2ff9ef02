"""From commands to nodes.

`commands` lowers each one, with `convolution` for Conv2d. `layouts` then folds strided arguments in.
"""
