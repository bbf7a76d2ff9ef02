"""Loops whose bodies are elementwise: one launch that keeps their state in registers.

`recognition` turns a loop into the Scan of `node`. `running` finds those that are one running fold, which
can be cut along time, and `prologues` lets those compute their own terms. `choices` ranks the ways to run
them, from the kernels in `schedules`.
"""
