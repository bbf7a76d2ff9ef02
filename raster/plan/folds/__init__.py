"""Sums, products, minima and maxima along axes.

`stages` cuts those that are too long. `choices` ranks one thread to an output against the teams of threads
in `reductions`.
"""
