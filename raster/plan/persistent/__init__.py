"""A sequential loop as one GPU launch, in which each workgroup carries a slice through every iteration.

Start at choices.py. The words used here:

    slice    one point of the axes along which the whole body is independent, such as one sequence of a batch
    team     the workgroups that carry some slices together: one, a cluster or a grid
    unit     one position along the next axis, which a team deals out among its workgroups
    share    the outputs of a node, and the part of their folds, that one thread takes
    image    a copy of some state in shared memory; nothing to do with Vulkan's images
    board    global memory on which the workgroups of a grid post state for one another
"""
