"""The CPU's schedules, each a loop nest. `products.candidates` ranks them for any node.

schedules, accesses     what a nest is, and how a node's accesses move along its axes
machine, vectors        the processor, and the vectors and units that suit it
general                 any node, by way of `maps` or `folds`
boxes, cells            maps with short axes
bands                   long folds of columns
products, patches       products and convolutions
scans, loops            recurrences
"""
