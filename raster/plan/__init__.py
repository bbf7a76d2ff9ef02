"""Pure functions from a Program and a description of a device to launches. Start at planner.py.

    facts, launches, report     what comes in, and what goes out
    nodes, exprs                the one kind of work that every pass handles
    axes, rewriting, scratch    ways to change a node, and to give it scratch
    overlap, compose            whether addresses meet, and where one box lies in another

The passes, in order:

    lowering/                   commands to nodes
    loops/, limits              iterations as one more axis, where they are independent
    fusion/                     computing scratch inside its readers
    constants/                  work that is the same in every call
    onto_images, texels         arguments that are Vulkan images
    scans/, persistent/         loops that become one kernel
    scatters/                   destinations that repeat
    simplify                    the fewest axes
    schedule, decisions, alike  a kernel for each node
    arena                       one allocation for all scratch

Kernel families are maps/, folds/, products/, convolutions/ and windows/, with `lanes` for their vector
widths. The CPU's are in nests/.
"""
