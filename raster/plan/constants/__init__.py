"""What a plan computes from constants alone runs once, before its first call, and is kept.

`derived` finds such scratch. `folding` makes more of it before scheduling, and `packings` takes its nodes
out of the call afterwards.
"""
